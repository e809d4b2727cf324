"""slimstep.jax beside optax: the same calls, the same updates, and the switch from one to the other."""

import doctest
import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from quick_xla import quick_compilation  # noqa: F401

import slimstep as ss
import slimstep.jax

pytestmark = pytest.mark.slow

FALLING = optax.linear_schedule(0.1, 0.01, 8)
MASK = {"w": True, "b": False}
OPTIMIZERS = [
    name
    for name in slimstep.jax.__all__
    if name.islower() and name not in ("from_optax_state", "from_rule", "schedule_free_eval_params")
]
TRANSPOSED = {"w": optax.contrib.MuonDimensionNumbers(1, 0), "b": None}
VARIANTS = [
    ("adam", {"b1": 0.5, "b2": 0.9, "eps": 0.0, "eps_root": 0.1, "nesterov": True}),
    ("adamw", {"eps": 0.1, "weight_decay": FALLING, "mask": MASK}),
    ("amsgrad", {"bias_correction_mu": False, "bias_correction_nu": False}),
    ("radam", {"nesterov": True, "threshold": 6.5}),
    (
        "ademamix",
        {"b3": optax.linear_schedule(0.9, 0.99, 5), "alpha": FALLING, "weight_decay": 0.1},
    ),
    ("lamb", {"weight_decay": 0.1, "mask": lambda tree: MASK}),
    ("sgd", {"momentum": 0.8, "nesterov": True}),
    ("lars", {"weight_decay": 0.1, "trust_ratio_mask": MASK, "eps": 0.5, "nesterov": True}),
    ("rmsprop", {"centered": True, "momentum": 0.5, "initial_scale": 1.0, "bias_correction": True}),
    ("rmsprop", {"centered": True, "eps_in_sqrt": False, "eps": 0.1}),
    ("adagrad", {"initial_accumulator_value": 0.0, "eps": 0.1}),
    ("adadelta", {"rho": 0.5, "weight_decay": 0.1, "weight_decay_mask": MASK}),
    ("adafactor", {"min_dim_size_to_factor": 8, "momentum": 0.9, "weight_decay_rate": 0.1}),
    ("muon", {"ns_coeffs": "dion", "nesterov": False, "muon_weight_dimension_numbers": TRANSPOSED}),
    ("schedule_free_adamw", {"b1": 0.5, "weight_decay": 0.1, "weight_lr_power": 1.0}),
]


def optaxs(name):
    return getattr(optax, name, None) or getattr(optax.contrib, name)


def trees(count, shape=(16, 64), seed=0):
    rng = np.random.default_rng(seed)
    return [
        {"w": rng.standard_normal(shape, "f"), "b": rng.standard_normal(shape[-1], "f")}
        for _ in range(count)
    ]


def run(update, params, state, grads):
    """The last weights and state, and every update."""
    updates = []
    for grad in grads:
        change, state = update(grad, state, params)
        updates.append(jax.device_get(change))
        params = jax.tree.map(np.add, params, updates[-1])
    return params, state, updates


def error(got, expected):
    """The largest relative error of any leaf."""
    errors = jax.tree.map(lambda a, b: np.linalg.norm(a - b) / np.linalg.norm(b), got, expected)
    return np.max(jax.tree.leaves(errors))


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_signature_is_optaxs_with_five_options(name):
    ours, theirs = (
        [(it.name, it.kind, it.default) for it in inspect.signature(f).parameters.values()]
        for f in (getattr(slimstep.jax, name), optaxs(name))
    )
    assert ours[:-5] == theirs
    options = {name: default for name, _, default in ours[-5:]}
    assert options == {"state": "int8"} | dict.fromkeys(["min_size", "shards", "backend", "seed"])
    assert all(f"    {it}: " in getattr(slimstep.jax, name).__doc__ for it in options)


@pytest.mark.parametrize(("name", "arguments"), [(it, {}) for it in OPTIMIZERS] + VARIANTS)
def test_float32_state_is_optax_from_the_start_and_after_a_switch(name, arguments):
    start, *grads = trees(8)
    start = jax.tree.map(
        lambda x: x / 8, start
    )  # optax's schedule-free updates lose digits to them.
    theirs = optaxs(name)(FALLING, **arguments)
    ours = getattr(slimstep.jax, name)(FALLING, **arguments, state="fp32")
    if (
        name == "muon"
    ):  # Its loop would be compiled at each step. The others share their operations.
        ours, theirs = (it._replace(update=jax.jit(it.update)) for it in (ours, theirs))
    params, state, expected = run(theirs.update, start, theirs.init(start), grads[:2])
    expected += run(theirs.update, params, state, grads[2:])[2]
    assert error(run(ours.update, start, ours.init(start), grads)[2], expected) < 1e-5

    state = slimstep.jax.from_optax_state(ours, state, params)
    assert jax.tree.structure(state) == jax.tree.structure(ours.init(params))
    assert error(run(ours.update, params, state, grads[2:4])[2], expected[2:4]) < 1e-5


@pytest.mark.parametrize(
    ("name", "arguments", "state", "size", "limit"),
    [
        ("adamw", {}, "int8", 2.1, 0.015),
        ("lamb", {}, "int2", 1.1, 0.25),
        ("lion", {}, "int2", 1.1, 0.2),
        ("adamw", {}, "bf16", 4, 0.01),
        ("lamb", {}, {"m": "int4"}, 1.6, 0.25),
        ("rmsprop", {"momentum": 0.9}, {"m": "bf16", "v": "int8"}, 3.1, 0.01),
        ("amsgrad", {}, "fp16", 6.1, 1e-3),
        ("ademamix", {}, "int8", 3.1, 0.015),
        ("adamax", {}, "int8", 2.1, 0.015),
        ("adadelta", {}, "bf16", 4 + 1 / 32, 0.01),  # Its v is in fp16, with scales.
        ("adadelta", {}, "int8", 3.1, 0.01),
        ("rmsprop", {"centered": True, "momentum": 0.9}, "int8", 3.1, 0.02),
        ("schedule_free_adamw", {}, "int8", 3.1, 0.01),
    ],
)
def test_compressed_state_is_small_and_follows_optax(name, arguments, state, size, limit):
    start, *grads = (tree["w"] for tree in trees(9, (16, 1024)))
    theirs = optaxs(name)(FALLING, **arguments)
    ours = getattr(slimstep.jax, name)(FALLING, **arguments, state=state)
    _, final, got = run(jax.jit(ours.update), start, ours.init(start), grads)
    assert 1e-5 < error(got, run(theirs.update, start, theirs.init(start), grads)[2]) < limit
    assert sum(x.nbytes for x in jax.tree.leaves(final) if x.ndim) <= size * start.size


@pytest.mark.parametrize(
    ("name", "arguments", "state", "shape", "limit"),
    [
        ("adamw", {}, "int4", (16, 256), 0.1),
        ("adamw", {}, "int2", (16, 262), 0.1),  # Its blocks do not fill whole bytes.
        ("adamw", {"nesterov": True}, "int2", (2048, 2), 0.1),
        ("amsgrad", {}, "int2", (16, 256), 0.15),
        ("radam", {}, "int2", (16, 256), 0.15),
        ("adamax", {}, "int2", (16, 256), 0.1),
        ("ademamix", {}, "int2", (16, 256), 0.1),
        ("sgd", {"momentum": 0.8, "nesterov": True}, "int2", (16, 256), 1e-4),
        ("adafactor", {"momentum": 0.8, "min_dim_size_to_factor": 8}, "int2", (16, 256), 1e-4),
    ],
)
def test_corrected_momentum_sums_to_optaxs_updates(name, arguments, state, shape, limit):
    """The gradients stop after 60 steps, so that all momentum runs out."""
    start, *grads = np.random.default_rng(0).normal(1, 1, (61, *shape)).astype("f")
    grads = np.stack([*grads, *[0 * start] * 60])

    def travel(tx):
        def step(current, grad):
            return tx.update(grad, current, start)[::-1]

        return jax.lax.scan(step, tx.init(start), grads)[1].sum(axis=0)

    ours = getattr(slimstep.jax, name)(0.01, **arguments, state=state)
    assert error(travel(ours), travel(optaxs(name)(0.01, **arguments))) < limit


def test_a_switch_to_int8_inside_wrappers():
    def wrapped(module, **options):
        inject = optax.inject_hyperparams(module.adamw)(learning_rate=FALLING, **options)
        parts = {True: inject, False: module.sgd(0.1, 0.9)}
        return optax.chain(optax.ema(0.5), optax.partition(parts, MASK))

    start, *grads = trees(5)
    theirs, ours = wrapped(optax), wrapped(slimstep.jax, min_size=1000)
    params, state, _ = run(theirs.update, start, theirs.init(start), grads[:3])
    converted = slimstep.jax.from_optax_state(ours, state, params)
    got = run(jax.jit(ours.update), params, converted, grads[3:])[2]
    assert 1e-4 < error(got, run(theirs.update, params, state, grads[3:])[2]) < 0.01


def test_schedule_free_weights_for_evaluation():
    start, *grads = trees(6)
    arguments = {"learning_rate": 0.1, "warmup_steps": 2}
    theirs = optax.contrib.schedule_free_adamw(**arguments)
    params, state, _ = run(theirs.update, start, theirs.init(start), grads)
    expected = optax.contrib.schedule_free_eval_params(state, params)
    ours = optax.chain(slimstep.jax.schedule_free_adamw(**arguments, min_size=1000))
    converted = slimstep.jax.from_optax_state(ours, (state,), params)
    got = slimstep.jax.schedule_free_eval_params(converted, params)
    assert error(*(jax.tree.map(np.subtract, it, params) for it in (got, expected))) < 1e-3


def test_a_state_that_does_not_fit_is_refused():
    (params,), adam = trees(1), slimstep.jax.adam(0.1)
    poisoned = optax.adam(0.1).init(params)
    poisoned[0].nu["b"] *= np.nan
    for tx, state, message in [
        (adam, optax.sgd(0.1, 0.9).init(params), "it has trace in place of mu, nu"),
        (adam, optax.adamw(0.1).init(params), "does not fit"),
        (adam, optax.adam(0.1).init(params["w"]), "for 1 parameters, not 2"),
        (adam, optax.adam(0.1).init(trees(1, (64, 16))[0]), r"has shape \(16,\), not \(64,\)"),
        (adam, poisoned, "'b' holds a NaN"),
        (optax.adam(0.1), optax.adam(0.1).init(params), "has one of slimstep.jax within"),
    ]:
        with pytest.raises(ValueError, match=message):
            slimstep.jax.from_optax_state(tx, state, params)


@pytest.mark.parametrize(
    ("name", "argument", "value"),
    [
        *((it, "mu_dtype", "bfloat16") for it in ("adam", "nadamw", "amsgrad", "lion", "muon")),
        ("sgd", "accumulator_dtype", "bfloat16"),
        ("adafactor", "dtype_momentum", jnp.bfloat16),
        ("schedule_free_adamw", "state_dtype", "bfloat16"),
        ("schedule_free_adamw", "b1", 0.0),
        ("adam", "b2", 1.0),
        ("adam", "eps", -1.0),
        ("adam", "b1", FALLING),
        ("adam", "betas", (0.9, 0.99)),
        ("adam", "state", "int7"),
        ("adam", "state", ss.Sparse()),
        ("adam", "state", {"mu": "int8"}),
        ("adam", "state", {"m": "int7"}),
        ("adam", "max_grad_norm", 1.0),
        ("adam", "shards", 0),
        ("adam", "min_size", 1.5),
        ("adam", "backend", "torch"),
    ],
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(name, argument, value):
    with pytest.raises((TypeError, ValueError), match=argument):
        getattr(slimstep.jax, name)(0.1, **{argument: value})


def test_bad_arrays_and_states_are_refused():
    tx, params = slimstep.jax.adam(0.1, min_size=0), trees(1)[0]
    state = tx.init(params)
    with pytest.raises(TypeError, match="from_optax_state converts"):
        tx.update(params, optax.adam(0.1).init(params))
    with pytest.raises(ValueError, match="another format"):
        slimstep.jax.adam(0.1, state="fp32").update(params, state)
    with pytest.raises(ValueError, match=r"'b' has shape \(64,\); the gradient has shape \(3,\)"):
        tx.update({**params, "b": np.ones(3, "f")}, state)
    with pytest.raises(TypeError, match="gradient of 'b' has dtype int32"):
        tx.update({**params, "b": np.ones(64, "i")}, state)
    with pytest.raises(TypeError, match="'param' has dtype complex64"):
        tx.init(np.ones(3, "F"))


@pytest.mark.parametrize(("name", "dtype"), [("adam", "float32"), ("lion", "bfloat16")])
def test_a_non_finite_gradient_shows_in_its_own_update_and_spares_the_state(name, dtype):
    tx = getattr(slimstep.jax, name)(0.1, min_size=1000)
    start, *grads = jax.tree.map(lambda x: x.astype(dtype), trees(4, (256, 64)))
    for grad in grads[1].values():
        grad.flat[:3] = np.nan, np.inf, 1e30
    state, update = tx.init(start), jax.jit(tx.update)
    for number, grad in enumerate(grads):
        updates, state = update(grad, state, jax.tree.map(np.zeros_like, start))
        for x in map(np.ravel, map(np.float32, updates.values())):
            assert np.isfinite(x[2:]).all() and np.mean(x != 0) > 0.9
            assert (np.isnan(x[:2]).all() and x[2] == 0) if number == 1 else np.isfinite(x).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_non_finite_gradient_behind_clipping_shows_as_in_optax(bad):
    start, grad = trees(2)
    grad["w"][3, 4], results = bad, []
    for adam in slimstep.jax.adam(0.1, min_size=1000), optax.adam(0.1):
        tx = optax.chain(optax.clip_by_global_norm(1.0), adam)
        results.append(jax.tree.map(np.isnan, tx.update(grad, tx.init(start), start)[0]))
    np.testing.assert_equal(*results)
    assert results[0]["w"].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_later_stage_may_scale_the_update_of_16_bit_weights(dtype):
    start = jnp.array(np.random.default_rng(0).uniform(1.1, 1.9, (16, 512)), dtype)
    step = 0.2 * float(jnp.finfo(dtype).eps)
    tx = slimstep.jax.sgd(step)
    states = jax.vmap(lambda it: tx.init(start)._replace(step=it))(jnp.arange(256))
    update, _ = jax.jit(jax.vmap(lambda it: tx.update(jnp.ones_like(start), it, start)))(states)
    assert np.float32(update).mean() == pytest.approx(-step, rel=0.02)
    for scale in 0.4, 0.5, 0.75, 1.0:
        moved = np.float32(optax.apply_updates(start, scale * update)) - np.float32(start)
        assert moved.mean() == pytest.approx(-scale * step, rel=0.02)


def test_a_last_stage_rounds_for_any_chain():
    tx = optax.chain(slimstep.jax.sgd(1e-3), optax.scale(0.1), slimstep.jax.sgd(-1.0, seed=1))
    ones = jnp.ones((64, 64), "bfloat16")

    def step(_, carried):
        updates, state = tx.update(ones, carried[1], carried[0])
        return optax.apply_updates(carried[0], updates), state

    params, _ = jax.lax.fori_loop(0, 200, step, (ones, tx.init(ones)))
    assert np.float32(params).mean() == pytest.approx(0.98, abs=5e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_weights_move_by_steps_below_their_precision(dtype):
    tx, ones = slimstep.jax.sgd(1e-4), jnp.ones((64, 64), dtype)

    def step(_, carried):
        updates, state = tx.update(ones, carried[1], carried[0])
        assert updates.dtype == dtype
        return optax.apply_updates(carried[0], updates), state

    params = np.float32(jax.lax.fori_loop(0, 100, step, (ones, tx.init(ones)))[0])
    assert params.mean() == pytest.approx(0.99, abs=2e-4)
    assert min(params.std(axis=0).min(), params.std(axis=1).min()) > 0


def test_odd_leaves_and_a_format_for_each_name():
    formats = {"a.0": "int4", "a.1": "int8", "empty": "int8", "scalar": "int8"}
    tx = slimstep.jax.sgd(1.0, 0.5, state=lambda name, _: formats[name], min_size=0, seed=3)
    params = {
        "a": [np.ones(301, "f"), np.ones(2, "f")],
        "empty": np.ones((0, 3), "f"),
        "scalar": 1.0,
    }
    state = pickle.loads(pickle.dumps(tx.init(params)))
    assert [x.dtype for x in jax.tree.leaves(state.inner[0].arrays["m"])] == ["B", "b", "f", "f"]
    updates = run(jax.jit(tx.update), params, state, [params] * 2)[2][1]
    for got, like in zip(*map(jax.tree.leaves, (updates, params))):
        np.testing.assert_allclose(got, -1.5 * like, rtol=0.01, strict=got.ndim > 0)


def test_float64_weights_keep_float64_state_or_compress_it():
    with jax.enable_x64():
        start, *grads = (jax.tree.map(np.float64, it) for it in trees(4))
        ours, theirs = slimstep.jax.adamw(0.1, min_size=1000), optax.adamw(0.1)
        got, expected = (
            run(jax.jit(it.update), start, it.init(start), grads)[2] for it in (ours, theirs)
        )
    assert error(got[-1]["b"], expected[-1]["b"]) < 1e-12 < error(got, expected) < 0.01


@pytest.mark.parametrize("name", ["adamw", "from_optax_state", "from_rule"])
def test_a_docstrings_example_runs(name):
    function = getattr(slimstep.jax, name)
    example = doctest.DocTestParser().get_doctest(function.__doc__, {}, "", None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed
