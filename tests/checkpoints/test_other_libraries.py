"""Coming from other libraries, and going back to torch. test_optim_db.py has each of torch's rules."""

import copy
import functools
import io
import warnings

import bitsandbytes.optim as bnb
import pytest
import schedulefree
import torch
import torchao.optim as ao
from flashoptim_fixture import CASES, PATH
from hypothesis import given
from hypothesis import strategies as st
from transformers.optimization import Adafactor

import slimstep as ss
import slimstep.optim as slim

pytestmark = pytest.mark.slow

SHAPES = [(32, 256), (4099,), (7,)]
OPTIONS = {"lr": 0.02, "betas": (0.8, 0.99), "eps": 1e-6, "weight_decay": 0.0}

DECAY, ABSOLUTE = {"weight_decay": 0.3}, {"relative_step": False, "scale_parameter": False}


def step(optimizer, params, seed):
    """The update that one step makes."""
    torch.manual_seed(seed)
    before = torch.cat([p.detach().flatten() for p in params])
    for param in params:
        param.grad = torch.randn(param.shape)
    with torch.compiler.set_stance("force_eager"):  # torchao would compile for a minute.
        optimizer.step()
    return torch.cat([p.detach().flatten() for p in params]) - before


def started(kind, steps=5, **options):
    params = [torch.nn.Parameter(torch.ones(shape)) for shape in SHAPES]
    optimizer = kind(params, **(OPTIONS if "Adam" in kind.__name__ else {}) | options)
    getattr(optimizer, "train", dict)()
    for seed in range(steps):
        step(optimizer, params, seed)
    return optimizer, params


def through_a_file(state):
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize(("state", "error"), [("fp32", 1e-4), ("int8", 0.02)])
@pytest.mark.parametrize(
    ("theirs", "ours", "options"),
    [
        (torch.optim.AdamW, slim.AdamW, {"weight_decay": 0.3, "amsgrad": True, "fused": True}),
        (torch.optim.Adam, slim.Adam, {"weight_decay": 0.3}),
        (bnb.AdamW8bit, slim.AdamW, {"weight_decay": 0.3}),
        (bnb.Adam8bit, slim.Adam, {}),
        (ao.AdamW8bit, slim.AdamW, {"weight_decay": 0.3}),
        (ao.Adam8bit, slim.Adam, {"weight_decay": 0.3}),
        (ao.AdamW4bit, slim.AdamW, {"weight_decay": 0.3}),
        (ao.Adam4bit, slim.Adam, {}),
        (ao.AdamWFp8, slim.AdamW, {"weight_decay": 0.3}),
        (bnb.AdEMAMix8bit, slim.AdEMAMix, {"lr": 0.02, "betas": (0.8, 0.99, 0.9), "t_alpha": 0}),
        (bnb.AdEMAMix, slim.AdEMAMix, {"lr": 0.02, "alpha": 3.0, "t_alpha": 9, "t_beta3": 7}),
        (bnb.SGD8bit, slim.SGD, {"lr": 0.02, "momentum": 0.8, "dampening": 0.3, **DECAY}),
        (bnb.RMSprop8bit, slim.RMSprop, {"lr": 0.02, "alpha": 0.8, "momentum": 0.5, **DECAY}),
        (bnb.Adagrad8bit, slim.Adagrad, {"lr": 0.02, **DECAY}),
        (torch.optim.NAdam, slim.NAdam, {"momentum_decay": 0.5}),
        (torch.optim.Adamax, slim.Adamax, {}),
        (torch.optim.RMSprop, slim.RMSprop, {"centered": True, "momentum": 0.5, "alpha": 0.8}),
        (Adafactor, slim.Adafactor, {"beta1": 0.8, "decay_rate": -0.5, "clip_threshold": 0.9}),
        (Adafactor, slim.Adafactor, DECAY),
        (schedulefree.AdamWScheduleFree, slim.ScheduleFreeAdamW, {"warmup_steps": 9, "r": 1.5}),
    ],
    ids=lambda x: f"{x.__module__.split('.')[0]}.{x.__name__}" if isinstance(x, type) else "",
)
def test_the_next_step_is_the_other_librarys(theirs, ours, options, state, error):
    other, params = started(theirs, **options)
    copies = copy.deepcopy(params)
    optimizer = ours(copies, state=state)
    optimizer.load_state_dict(through_a_file(other.state_dict()))
    assert optimizer.state[copies[1]]["format"] == state
    assert not optimizer.param_groups[0].keys() & {"k", "weight_sum", "decay_rate"}
    expected = step(other, params, 9)
    assert (step(optimizer, copies, 9) - expected).norm() < error * expected.norm()


def test_adafactor_as_trainer_sets_it_up():
    other, params = started(Adafactor, lr=0.02, **ABSOLUTE, **DECAY)
    optimizer = slim.Adafactor(copies := copy.deepcopy(params), backend="portable")
    optimizer.load_state_dict(through_a_file(other.state_dict()))
    torch.testing.assert_close(step(optimizer, copies, 9), step(other, params, 9))


def test_lion_from_bitsandbytes():
    """A sign turns on the least rounding, so the state is not converted to fewer bits."""
    other, params = started(bnb.Lion8bit, lr=0.02, betas=(0.8, 0.9), **DECAY)
    optimizer = slim.Lion(copies := copy.deepcopy(params))
    optimizer.load_state_dict(through_a_file(other.state_dict()))
    torch.testing.assert_close(step(optimizer, copies, 9), step(other, params, 9))


def test_lamb_from_bitsandbytes_keeps_its_moments_and_warns_of_the_step():
    other, params = started(bnb.LAMB)
    optimizer = slim.LAMB(params)
    with pytest.warns(ss.SlimstepWarning, match="no trust ratio"):
        optimizer.load_state_dict(other.state_dict())
    state = other.state[params[0]]
    expected = {"m": state["state1"], "v": state["state2"]}
    torch.testing.assert_close(optimizer.moments(params[0]), expected)


def test_ademamix_scales_as_bitsandbytes_cuda_kernel_lays_them_out():
    """It keeps the slow average's scale for element i at (size + i) // 256, for i in steps of 256."""
    other, params = started(bnb.AdEMAMix8bit)
    expected, optimizer = slim.AdEMAMix(params), slim.AdEMAMix(params)
    scales = other.state[params[1]]["absmax1"]
    scales[0, -1] = scales[1, 0]  # The kernel has one place for both.
    expected.load_state_dict(other.state_dict())
    scales.view(-1)[4099 // 256 :] = torch.cat([scales[1], torch.zeros(1)])
    optimizer.load_state_dict(other.state_dict())
    torch.testing.assert_close(optimizer.moments(params[1]), expected.moments(params[1]))


@pytest.mark.parametrize("number", range(len(CASES)))
def test_the_next_step_is_flashoptims(number):
    case = torch.load(PATH)[number]
    param, is_narrow = torch.nn.Parameter(case["weight"]), case["weight"].element_size() == 2
    optimizer = getattr(slim, case["name"])([param], master_bits=24 if is_narrow else None)
    optimizer.load_state_dict(case["state"])
    assert not optimizer.param_groups[0].keys() & {"quantize", "master_bytewidth"}

    def master():
        if not is_narrow:
            return param.detach().clone()
        residual = optimizer.state[param]["param_residual"].view(param.shape).int()
        place = 256 if param.dtype == torch.bfloat16 else 32
        return (param.detach().float().view(torch.int32) + residual * place).view(torch.float32)

    rounding = {"rtol": torch.finfo(param.dtype).eps / 128 if is_narrow else 1e-6, "atol": 1e-7}
    torch.testing.assert_close(master(), case["before"], **rounding)
    param.grad = case["grad"]
    optimizer.step()
    torch.testing.assert_close(master(), case["after"], **rounding | {"atol": 2e-6})


@pytest.mark.parametrize("steps", [0, 5])
def test_schedule_free_state_saved_at_the_average(steps):
    other, params = started(schedulefree.AdamWScheduleFree, steps)
    other.eval()
    optimizer = slim.ScheduleFreeAdamW(copies := copy.deepcopy(params))
    optimizer.load_state_dict(other.state_dict())
    for it, own in ((other, params), (optimizer, copies)):
        it.train(), step(it, own, 8), step(it, own, 9), it.eval()
    torch.testing.assert_close(copies, params)


def test_each_group_of_the_reference_muon_resumes_under_its_rule():
    params = [torch.nn.Parameter(torch.ones(4, 6)) for _ in "ab"]
    m, v = torch.rand(2, 4, 6)
    groups = [
        {"params": [0], "use_muon": True, "lr": 0.05, "momentum": 0.9, "weight_decay": 0},
        {"params": [1], "use_muon": False, **OPTIONS},
    ]
    state = {0: {"momentum_buffer": m}, 1: {"exp_avg": m, "exp_avg_sq": v, "step": 3}}
    optimizer = slim.MuonAdamW([{"params": [p], "use_muon": p is params[0]} for p in params])
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    torch.testing.assert_close(list(map(optimizer.moments, params)), [{"m": m}, {"m": m, "v": v}])


def test_older_bitsandbytes_layouts():
    """Flat keys, and blocks of 2,048."""
    param, table = torch.nn.Parameter(torch.zeros(5000)), torch.linspace(0, 1, 256)
    codes, scales = (torch.arange(5000) % 255 + 1).byte(), torch.tensor([1.0, 2.0, 3.0])
    state = {"step": 4} | {
        f"{k}{n}": x
        for k, x in (("state", codes), ("qmap", table), ("absmax", scales))
        for n in "12"
    }
    optimizer = slim.AdamW([param])
    optimizer.load_state_dict({"state": {0: state}, "param_groups": [{"params": [0], **OPTIONS}]})
    expected = table[codes.long()] * scales.repeat_interleave(2048)[:5000]
    torch.testing.assert_close(optimizer.moments(param), {"m": expected, "v": expected})


def test_a_zero_second_moment_beside_a_first_makes_no_leap():
    other, params = started(torch.optim.AdamW)
    other.state[params[0]]["exp_avg_sq"].zero_()
    optimizer = slim.AdamW8bit(params)
    optimizer.load_state_dict(other.state_dict())
    before = params[0].detach().clone()
    params[0].grad.zero_()
    optimizer.step()
    assert 0 < (params[0] - before).abs().max() < 1.5 * OPTIONS["lr"]


@pytest.mark.parametrize(
    ("theirs", "ours", "options", "message"),
    [
        (torch.optim.Adam, slim.AdamW, {"weight_decay": 0.1}, "use Adam$"),
        (bnb.Adam8bit, slim.Adam, {"weight_decay": 0.1}, "use AdamW"),
        (bnb.LARS8bit, slim.LARS, {"lr": 0.1, "momentum": 0.9}, "lacks the trust ratio"),
    ],
)
def test_state_that_means_something_else_is_refused(theirs, ours, options, message):
    other, params = started(theirs, **options)
    with pytest.raises(ss.CheckpointError, match=message):
        ours(params).load_state_dict(other.state_dict())


def rules_that_load(state, params):
    """The names of the classes, and the messages of the others."""
    loaded, messages = set(), []
    for kind in {it.rule.name: it for it in vars(slim).values() if hasattr(it, "rule")}.values():
        try:
            with warnings.catch_warnings(action="ignore"):
                groups = [{"params": params, "rule": kind.rule}]
                kind(groups).load_state_dict(state)
            loaded.add(kind.rule.name)
        except ss.CheckpointError as error:
            messages.append(str(error))
    return loaded, messages


MOMENTUM = {"lr": 0.1, "momentum": 0.9}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize(
    ("kind", "options", "name", "rules", "if_stateless"),
    [
        (bnb.AdamW8bit, DECAY, "AdamW", "adamw", "lamb"),
        (bnb.LAMB8bit, {"weight_decay": 0.1}, "LAMB", "lamb", "adamw"),
        (bnb.AdEMAMix8bit, {}, "AdEMAMix", "ademamix", ""),
        (bnb.Lion8bit, {}, "Lion", "lion", ""),
        (bnb.SGD8bit, MOMENTUM, "SGD", "sgd", ""),
        (bnb.LARS8bit, MOMENTUM, "LARS", "", "sgd"),
        (bnb.PytorchLARS, MOMENTUM, "LARS", "", ""),
        (bnb.RMSprop8bit, {}, "RMSprop", "rmsprop", ""),
        (bnb.RMSprop8bit, MOMENTUM, "RMSprop", "rmsprop", ""),
        (bnb.Adagrad8bit, {}, "Adagrad", "adagrad", ""),
        (ao.AdamW8bit, {}, "AdamW", "adam adamw", ""),
        (Adafactor, {}, "Adafactor", "adafactor", ""),
        (schedulefree.AdamWScheduleFree, {}, "ScheduleFree", "schedule_free_adamw", ""),
        (schedulefree.RAdamScheduleFree, {}, "RAdamScheduleFree", "", ""),
        (schedulefree.SGDScheduleFree, {}, "SGDScheduleFree", "", ""),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_a_checkpoint_loads_only_under_its_rule(kind, options, name, rules, if_stateless, steps):
    """`if_stateless` has the rules whose groups are the same, so that only state tells them apart."""
    params = [torch.nn.Parameter(torch.ones(16, 256))]
    other = kind(params, **options)
    getattr(other, "train", dict)()
    for seed in range(steps):
        step(other, params, seed)
    loaded, messages = rules_that_load(other.state_dict(), params)
    assert loaded == set(f"{rules} {'' if steps else if_stateless}".split())
    assert [it for it in messages if name not in it and "use AdamW" not in it] == []


@pytest.mark.parametrize(("number", "rules"), [(0, "adam adamw"), (3, "lion"), (4, "sgd")])
def test_a_flashoptim_checkpoint_loads_only_under_its_rule(number, rules):
    case = torch.load(PATH)[number]
    for state in (case["state"], case["state"] | {"state": {}}):
        assert rules_that_load(state, [case["weight"].requires_grad_()])[0] == set(rules.split())


def test_unknown_state_beside_adams_is_refused_unless_the_group_is_adams():
    """SOAP, for one, keeps Adam's moments in another basis."""
    other, params = started(torch.optim.AdamW)
    other.state[params[0]]["GG"] = []
    slim.AdamW(params).load_state_dict(state := other.state_dict())
    state["param_groups"] = [{"params": [0, 1, 2], **OPTIONS}]
    with pytest.raises(ss.CheckpointError, match="'GG'"):
        slim.AdamW(params).load_state_dict(state)


def test_another_rules_state_is_refused_without_its_groups():
    """ZeroRedundancyOptimizer loads by writing to the state."""
    other, params = started(torch.optim.NAdam)
    optimizer = slim.Adam8bit(params)
    optimizer.state.update(other.state)
    with pytest.raises(ss.CheckpointError, match="of NAdam; expected the rule 'adam'"):
        optimizer.step()


@pytest.mark.parametrize(
    ("kind", "spoil", "message"),
    [
        ("Adamax", lambda state, _: state["exp_inf"].fill_(-1), "impossible value in 'v'"),
        ("Adamax", lambda state, _: state["exp_inf"].fill_(1e30), "impossible value in 'v'"),
        ("NAdam", lambda state, _: state["mu_product"].fill_(torch.nan), "in 'product'"),
        ("Adadelta", lambda state, _: state.pop("square_avg"), "no 'square_avg'"),
        ("Adafactor", lambda state, _: state["row_var"].fill_(torch.inf), "in 'row'"),
        ("Adafactor", lambda state, _: state["col_var"].t_(), r"expected \(1, 256\)"),
        ("RMSprop", lambda state, _: state["step"].fill_(-1), "its step is -1"),
        ("Adagrad", lambda _, group: group.update(initial_accumulator_value=9), "is below"),
        ("AdamW", lambda _, group: group.update(correct_bias=False), "'correct_bias'"),
    ],
)  # fmt: skip
def test_damaged_or_unknown_state_is_refused_and_changes_nothing(kind, spoil, message):
    other, params = started(getattr(torch.optim, kind), 1, lr=0.5)
    optimizer, state = getattr(slim, kind)(params, lr=0.25), other.state_dict()
    spoil(state["state"][0], state["param_groups"][0])
    with pytest.raises(ss.CheckpointError, match=message):
        optimizer.load_state_dict(state)
    assert optimizer.param_groups[0]["lr"] == 0.25 and not optimizer.state


@given(
    st.sampled_from(
        [
            ("AdamW", {"amsgrad": True}), ("NAdam", {}), ("Adamax", {}), ("Adadelta", {}),
            ("Adafactor", {}), ("Adagrad", {"initial_accumulator_value": 0.3}),
            ("RMSprop", {"centered": True, "momentum": 0.5}), ("SGD", {"momentum": 0.5}),
        ]
    ),
    st.lists(st.integers(1, 7), max_size=4),
    st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    st.integers(-6, 6),
)  # fmt: skip
def test_torchs_state_comes_back_as_it_went_in(case, shape, dtype, exponent):
    torch.manual_seed(0)
    name, options = case
    param = torch.randn(shape[::-1], dtype=dtype).permute([*range(len(shape))][::-1])
    other = getattr(torch.optim, name)([param], **options)
    for _ in range(3):
        param.grad = torch.randn_like(param) * 10.0**exponent
        other.step()
    optimizer = getattr(slim, name)([param], backend="portable")
    optimizer.load_state_dict(other.state_dict())
    got, expected = optimizer.torch_state_dict()["state"], other.state_dict()["state"]
    rtol = {torch.float32: 1e-6, torch.float64: 1e-14, torch.bfloat16: 2**-8}[dtype]
    torch.testing.assert_close(got, expected, rtol=rtol, atol=0, check_dtype=False)


def test_a_sparse_momentum_buffer_loads():
    param = torch.nn.Parameter(torch.zeros(4, 2))
    param.grad = torch.eye(4, 2).to_sparse(1)
    other, optimizer = torch.optim.SGD([param], momentum=0.9), slim.SGD([param])
    other.step(), optimizer.load_state_dict(other.state_dict())
    assert torch.equal(optimizer.moments(param)["m"], torch.eye(4, 2))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (slim.Lion, "no optimizer with the rule lion"),
        (functools.partial(slim.AdamW, cautious=True), "cautious=True"),
        (functools.partial(slim.Adafactor, momentum=0.9), "momentum=0.9"),
        (functools.partial(slim.Adafactor, relative_step=False), "relative_step=False"),
        (functools.partial(slim.Muon, maximize=True), "maximize=True"),
        (slim.Muon, "'1', which is not a matrix"),
        (lambda p: slim.SGD([{"params": p[0]}, {"params": p[1], "rule": "adam"}]), "sgd and adam"),
    ],
)
def test_what_torch_cannot_express_is_not_exported(kind, message):
    optimizer = kind([torch.ones(shape, requires_grad=True) for shape in [(2, 3), (2, 3, 4)]])
    with pytest.raises(TypeError, match=message):
        optimizer.torch_state_dict()


def test_an_option_turned_on_since_the_last_step_is_exported_with_its_state():
    optimizer, params = started(slim.RMSprop)
    optimizer.param_groups[0]["momentum"] = 0.5
    other = torch.optim.RMSprop(copies := copy.deepcopy(params))
    other.load_state_dict(optimizer.torch_state_dict())
    torch.testing.assert_close(step(other, copies, 9), step(optimizer, params, 9))


@pytest.mark.parametrize("name", ["AdamW", "Adam"])
def test_state_exports_to_torch(name):
    optimizer, params = started(getattr(slim, f"{name}8bit"), weight_decay=0.3, amsgrad=True)
    copies = copy.deepcopy(params)
    other = getattr(torch.optim, name)(copies)
    other.load_state_dict(through_a_file(optimizer.torch_state_dict()))
    torch.testing.assert_close(step(other, copies, 9), step(optimizer, params, 9))


def test_exported_state_suits_torchs_fused_step_on_channels_last():
    param = torch.nn.Parameter(torch.zeros(4, 3, 2, 2).to(memory_format=torch.channels_last))
    param.grad = torch.randn_like(param)
    optimizer = slim.AdamW([param])
    optimizer.step()
    twin, state = copy.deepcopy(param), optimizer.torch_state_dict()
    twin.grad = param.grad
    state["param_groups"][0]["fused"] = True
    other = torch.optim.AdamW([twin])
    other.load_state_dict(state)
    other.step(), optimizer.step()
    torch.testing.assert_close(twin, param)


@pytest.mark.parametrize(
    ("kind", "options", "format"),
    [
        (
            slim.AdamW,
            {"foreach": True, "fused": None, "capturable": False, "differentiable": False},
            "fp32",
        ),
        (slim.AdamW, {"optim_bits": 8, "is_paged": False, "percentile_clipping": 100}, "int8"),
        (slim.AdamW8bit, {"optim_bits": 32, "block_wise": True, "args": None}, "int8"),
        (slim.AdamW8bit, {"min_8bit_size": 10_000}, "fp32"),
        (slim.AdamW4bit, {"block_size": 128, "bf16_stochastic_round": True}, "int4"),
        (slim.AdamW8bit, {"bf16_stochastic_round": False}, "int8"),
    ],
)
def test_other_libraries_constructor_calls_work(kind, options, format):
    optimizer, params = started(kind, **options)
    assert optimizer.state[params[0]]["format"] == format


@pytest.mark.parametrize(
    "option",
    [
        {"differentiable": True}, {"percentile_clipping": 5},
        {"block_wise": False}, {"block_size": 2048}, {"optim_bits": 16}, {"max_unorm": 1.0},
        {"decoupled_weight_decay": False}, {"bf16_stochastic_round": False},
    ],
    ids=str,
)  # fmt: skip
def test_what_cannot_be_honoured_is_refused_by_name(option):
    params = [torch.nn.Parameter(torch.ones(3, dtype=torch.bfloat16))]
    with pytest.raises(ValueError, match=next(iter(option))):
        slim.AdamW8bit(params, **option)
    with pytest.raises(ValueError, match=next(iter(option))):
        slim.AdamW8bit([{"params": params, **option}])


def test_a_wrappers_entries_go_in_and_out_with_torchs_state():
    other, params = started(torch.optim.NAdam)
    other.state[params[0]]["syncs"] = 3
    optimizer = slim.NAdam(params)
    optimizer.load_state_dict(other.state_dict())
    assert optimizer.torch_state_dict()["state"][0]["syncs"] == 3
