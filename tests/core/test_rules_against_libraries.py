"""NAdam, RAdam, Adamax, Adadelta, Adafactor, cautious and schedule-free, against other libraries."""

import copy
import functools

import numpy as np
import pytest
import schedulefree
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import slimstep as ss
import slimstep.optim as slim

SHAPES = [(33, 70), (70,), (3, 20, 9), (4, 3, 3, 3), ()]


def parameters(shapes=SHAPES, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    return [torch.nn.Parameter(torch.randn(it, generator=generator).to(dtype)) for it in shapes]


def train(optimizer, steps, scale=1.0, between=None):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        generator = torch.Generator().manual_seed(step + 1)
        for param in params:
            noise, size = torch.randn((2, *param.shape), generator=generator)
            param.grad = (scale * (0.3 + noise) * size.exp()).to(param.dtype)
        optimizer.step()
        if between:
            between()
    return params


def error(got, expected, shapes=SHAPES):
    """The largest for any tensor, relative to how far that has moved."""
    parts = zip(got, expected, parameters(shapes), strict=True)
    return max(((a - b).norm() / (b - start).norm()).item() for a, b, start in parts)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("NAdam", {"weight_decay": 0.1}),
        ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "momentum_decay": 0.5}),
        ("RAdam", {"weight_decay": 0.1, "eps": 1e-2}),
        ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
        ("Adamax", {"weight_decay": 0.1, "eps": 1e-2}),
        ("Adadelta", {"weight_decay": 0.1, "rho": 0.8}),
        ("Adafactor", {}),
        ("Adafactor", {"weight_decay": 0.1, "d": 1.1, "beta2_decay": -0.5, "eps": (1e-2, 2.0)}),
    ],
)
def test_it_is_torchs_under_a_schedule(name, options):
    results = []
    for library in (slim, torch.optim):
        optimizer = getattr(library, name)(parameters(), **options)
        cycles = "betas" in optimizer.defaults
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, 31, cycle_momentum=cycles)
        results.append(train(optimizer, range(30), between=scheduler.step))
    assert error(*results) < 2e-5


@settings(max_examples=25)
@given(
    shapes=st.lists(st.lists(st.integers(1, 40), max_size=3).map(tuple), min_size=1, max_size=3),
    scale=st.sampled_from([1e-9, 1e-4, 1.0, 1e6]),
)
def test_adafactor_is_torchs_for_any_shapes_and_sizes_of_gradient(shapes, scale):
    options = {"lr": 0.3, "eps": (None if scale > 1e-9 else 1e-15, 1e-3)}
    kinds = slim.Adafactor, torch.optim.Adafactor
    results = [train(kind(parameters(shapes), **options), range(3), scale) for kind in kinds]
    assert error(*results, shapes) < 2e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"lr": None, "beta1": 0.9, "clip_threshold": 0.8, "decay_rate": -0.7},
        {"lr": 0.1, "relative_step": False, "scale_parameter": False, "weight_decay": 0.1},
        {"lr": None, "warmup_init": True, "scale_parameter": False},
    ],
    ids=str,
)
def test_adafactor_takes_the_arguments_of_transformers(options):
    from transformers.optimization import Adafactor

    results = []
    for kind in (slim.Adafactor, Adafactor):
        params = [torch.nn.Parameter(x.detach() * 1e-3) for x in parameters()]
        train(kind(params, eps=(1e-30, 1e-3), **options), range(10))
        results.append([x - start * 1e-3 for x, start in zip(params, parameters())])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-8)


@pytest.mark.slow
def test_adafactor_is_optaxs():
    import jax
    import optax

    options = {"momentum": 0.9, "min_dim_size_to_factor": 8}
    ours = ss.Adafactor(0.1, eps=(1e-30, 1e-3), relative_step=False, **options)
    tx, rng = optax.adafactor(0.1, **options), np.random.default_rng(0)
    params = [rng.normal(size=it).astype("f") for it in [(9, 20), (7, 20), (20,)]]
    expected, state, update = jax.tree.map(np.copy, params), tx.init(params), jax.jit(tx.update)
    for _ in range(5):
        grads = [rng.normal(size=it.shape).astype("f") for it in params]
        updates, state = update(grads, state, expected)
        expected = jax.tree.map(np.add, expected, updates)
        ours.step(params, grads)
    for got, it in zip(params, expected):
        np.testing.assert_allclose(got, it, atol=1e-6)
    assert [sorted(ours.moments(name)) for name in "01"] == [
        ["column", "m", "row", "total"],
        ["m", "v"],
    ]


def test_adafactor_with_4_bit_momentum_takes_under_0_56_bytes_a_parameter():
    param = torch.nn.Parameter(torch.empty(768, 3072, device="meta"))
    estimate = slim.Adafactor([param], momentum=0.9, state="int4").estimate_memory()
    assert 0.5 < estimate.state / param.numel() < 0.56


def test_a_nan_leaves_adafactors_other_elements_and_its_factors_sound():
    optimizer, param, grad = ss.Adafactor(), np.ones((3, 4), "f"), np.ones((3, 4), "f")
    grad[1, 2] = np.nan
    with pytest.warns(ss.SlimstepWarning, match="not finite"):
        optimizer.step(param, grad)
    np.testing.assert_array_equal(param == 1, np.isnan(grad))
    np.testing.assert_array_equal(optimizer.moments()["row"], [[1], [0.75], [1]])


def test_factoring_cannot_change_in_a_run():
    optimizer, param = ss.Adafactor(), np.ones((3, 4), "f")
    optimizer.step(param, param.copy())
    optimizer.min_dim_size_to_factor = 4
    with pytest.raises(ValueError, match="How it is factored cannot change"):
        optimizer.step(param, param.copy())


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
def test_cautious_masks_the_update_and_scales_it_up(name):
    """AdamW's plain update is torch's. Lion's is ours, which test_oracles.py checks."""
    options = {"lr": 0.1, "weight_decay": 0.0}
    plain = (torch.optim.AdamW if name == "AdamW" else slim.Lion)(parameters(), **options)
    cautious, expected = getattr(slim, name)(parameters(), cautious=True, **options), parameters()
    for step in range(8):
        before = [x.detach().clone() for x in plain.param_groups[0]["params"]]
        for x, old, total in zip(train(plain, [step]), before, expected):
            mask = ((old - x) * x.grad > 0).float()
            total.data -= (old - x) * mask / mask.mean().clamp(min=1e-3)
    assert error(train(cautious, range(8)), expected) < 2e-5


@pytest.mark.parametrize(
    "options",
    [{}, {"weight_decay": 0.1, "warmup_steps": 4, "r": 0.7, "weight_lr_power": 1.0}],
    ids=str,
)
def test_schedule_free_is_the_packages_in_both_modes(options):
    results = []
    for kind in (slim.ScheduleFreeAdamW, schedulefree.AdamWScheduleFree):
        optimizer = kind(parameters(), lr=0.1, **options)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda t: t % 7 / 7 + t / 20)
        for steps in (range(10), range(10, 25)):
            optimizer.train(), optimizer.train()
            results.append(copy.deepcopy(params := train(optimizer, steps, between=scheduler.step)))
            optimizer.eval(), optimizer.eval()
            results.append(copy.deepcopy(params))
    assert max(map(error, results[:4], results[4:])) < 2e-5


def test_schedule_free_in_eval_mode_refuses_to_step_and_resumes_in_any_front_end(tmp_path):
    first = slim.ScheduleFreeAdamW(params := parameters(), lr=0.1)
    train(first, range(5))
    first.eval()
    with pytest.raises(RuntimeError, match=r"call train\(\)"):
        first.step()
    first.save(tmp_path / "torch")
    plain, arrays = ss.ScheduleFreeAdamW(), [x.detach().numpy().copy() for x in params]
    plain.load(tmp_path / "torch")
    with pytest.raises(RuntimeError, match=r"call train\(\)"):
        plain.step(arrays, arrays)
    plain.save(tmp_path / "plain")
    second = slim.ScheduleFreeAdamW(copy.deepcopy(params))
    second.load(tmp_path / "plain")
    first.train(), second.train()
    torch.testing.assert_close(list(map(torch.tensor, plain.train(arrays))), params, rtol=0, atol=0)
    assert error(train(second, [5]), train(first, [5])) == 0


@pytest.mark.parametrize(("master_bits", "limit"), [(None, 0.02), (24, 0.001)])
def test_an_evaluation_leaves_16_bit_weights_nearly_all_as_they_were(master_bits, limit):
    (param,) = parameters([(64, 64)], torch.bfloat16)
    optimizer = slim.ScheduleFreeAdamW([param], lr=0.03, state="int8", master_bits=master_bits)
    before = train(optimizer, range(20))[0].detach().clone()
    optimizer.eval()
    assert (param != before).float().mean() > 0.5
    optimizer.train()
    assert (param != before).float().mean() < limit


KINDS = {
    "NAdam": slim.NAdam,
    "Adafactor": functools.partial(slim.Adafactor, momentum=0.9),
    "ScheduleFreeAdamW": slim.ScheduleFreeAdamW,
}


@pytest.mark.parametrize("name", KINDS)
def test_scalars_and_factors_survive_checkpoints_formats_and_offload(name, tmp_path):
    shapes = [(5, 300), (3, 4, 50), (300,)]

    def make(params=None, **options):
        params = copy.deepcopy(params) or parameters(shapes)
        return KINDS[name](params, lr=0.1, min_size=0, **{"state": "int8", **options})

    first = make()
    params = train(first, range(3))
    assert first.estimate_memory().state == first.memory_usage()
    first.save(tmp_path / "state")
    others = make(params), make(params, offload="disk"), make(params, state="int4")
    others[0].load_state_dict(first.state_dict())
    for it in others[1:]:
        it.load(tmp_path / "state")
    same, offloaded, converted = (train(it, [3]) for it in others)
    train(first, [3])
    assert error(same, params, shapes) == error(offloaded, params, shapes) == 0
    for it in first, others[2]:  # Steps that are corrected for int4's rounding agree only in sum.
        train(it, range(4, 40))
    assert 0 < error(converted, params, shapes) < 0.15
    with pytest.raises(ValueError, match="cannot use Sparse"):
        train(make(state=ss.Sparse()), [0])


def _lookahead(xp, param, grad, state, h):
    slow = state["slow"] + 0.25 * (param - state["slow"])
    return slow - h.lr * grad / xp.sqrt(state["row"]), {"slow": slow}


@pytest.mark.parametrize("backend", [None, "portable"])
def test_a_rule_of_ones_own_may_copy_the_weights_and_keep_a_state_for_each_row(backend):
    states = {
        "slow": ss.State("average", initial="param", min_bits=32),
        "row": ss.State("sum", per="row"),
    }
    factors = {"row": (lambda xp, p, g, state, h: g * g, lambda xp, old, mean, h: old + mean)}
    rule = ss.Rule("lookahead", _lookahead, states=states, defaults={"lr": 0.1}, factors=factors)
    optimizer = type("Own", (ss.Optimizer,), {"rule": rule})(
        state="int4", min_size=0, backend=backend
    )
    rng = np.random.default_rng(0)
    params = [rng.normal(size=shape).astype("f") for shape in [(7, 50), (50,)]]
    expected, slow, rows = (
        [np.float64(x) for x in params],
        [np.float64(x) for x in params],
        [0, 0],
    )
    for _ in range(3):
        grads = [rng.normal(size=x.shape).astype("f") for x in params]
        optimizer.step(params, grads)
        for at, grad in enumerate(grads):
            rows[at] += np.mean(grad**2, -1, keepdims=True)
            slow[at] = slow[at] + 0.25 * (expected[at] - slow[at])
            expected[at] = slow[at] - 0.1 * grad / np.sqrt(rows[at])
    for got, it in zip(params, expected):
        np.testing.assert_allclose(got, it, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: ss.State("average", per="diagonal"), "per must be"),
        (lambda: ss.State("average", per="row", initial=1.0), "factored state"),
        (lambda: ss.State("magnitude", initial=-1.0), "initial"),
        (lambda: ss.State("magnitude", initial="param"), "only an average"),
        (lambda: ss.State("average", min_bits=12), "min_bits"),
        (
            lambda: ss.Rule("x", print, states={"r": ss.State("sum", per="row")}, defaults={}),
            "factors",
        ),
        (lambda: ss.Adafactor(beta2_decay=0.8), "beta2_decay"),
        (lambda: ss.Adafactor(warmup_init=True, relative_step=False), "warmup_init"),
        (lambda: slim.Adafactor(parameters(), momentum=0.5, beta1=0.9), "disagree"),
        (lambda: ss.Adadelta(rho=1.5), "rho"),
        (lambda: ss.ScheduleFreeAdamW(betas=(0.0, 0.9)), "betas"),
        (lambda: ss.Muon(ns_dtype="half"), "ns_dtype"),
    ],
)
def test_a_bad_declaration_or_option_is_refused_by_name(make, named):
    with pytest.raises(ValueError, match=named):
        make()


def test_a_scalar_state_that_depends_on_the_elements_is_refused():
    def update(xp, param, grad, state, h):
        return param - grad, {"s": state["s"] + grad}

    rule = ss.Rule("bad", update, states={"s": ss.State("scalar")}, defaults={})
    with pytest.raises(ValueError, match="'s' depends on the elements"):
        type("Own", (ss.Optimizer,), {"rule": rule})().step(np.ones(3, "f"), np.ones(3, "f"))
