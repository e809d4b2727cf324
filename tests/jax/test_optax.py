"""slimstep.optax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quick_xla import quick_compilation  # noqa: F401

import optax
import slimstep as ss
import slimstep.optax

pytestmark = pytest.mark.slow


def run(tx, params, grads):
    def step(params, state, grad):
        updates, state = tx.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    step, state = jax.jit(step, donate_argnums=(0, 1)), tx.init(params)
    for grad in grads:
        params, state = step(jax.tree.map(jnp.array, params), old := state, grad)
        assert all(leaf.is_deleted() for leaf in jax.tree.leaves(old))
    return params, state


@pytest.fixture
def grads(rng):
    return rng.standard_normal((6, 127, 131), "f")


def test_float32_state_is_optax_adamw_in_a_chain_with_a_schedule(grads):
    schedule, start = (
        optax.linear_schedule(0.0, 0.1, 4),
        {"w": jnp.ones((127, 131)), "none": jnp.ones(0)},
    )
    trees = [{"w": grad, "none": jnp.ones(0)} for grad in grads]
    got, expected = (
        run(
            optax.chain(optax.clip_by_global_norm(1.0), make(schedule, weight_decay=0.1)),
            start,
            trees,
        )[0]
        for make in (slimstep.optax.adamw, optax.adamw)
    )
    np.testing.assert_allclose(
        got["w"], expected["w"], atol=5e-6
    )  # optax's 1 − β₂ᵗ has five digits.


@pytest.mark.parametrize(
    ("kind", "state", "options"),
    [
        (ss.AdamW, "int8", {}),
        (ss.LARS, "bf16", {}),
        (ss.Muon, "int8", {}),
        (ss.AdEMAMix, "int8", {"t_beta3": 4, "t_alpha": 3}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_it_is_the_cores_optimizer(kind, state, options, grads):
    tx = getattr(slimstep.optax, kind.rule.name)(0.1, state=state, **options)
    got, final = run(tx, jnp.ones((127, 131)), grads)
    optimizer, expected = kind(0.1, state=state, **options), np.ones((127, 131), "f")
    for grad in grads:
        optimizer.step(expected, grad)
    assert np.linalg.norm(got - expected) < 0.01 * np.linalg.norm(expected - 1)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(final)) == optimizer.memory_usage() + 4


@pytest.mark.parametrize("backend", [None, "portable"])
def test_a_large_tensor(rng, backend):
    grads = rng.standard_normal((3, 2**15 + 301), "f")
    grads[1, 7000] = np.nan
    tx, start = slimstep.optax.adamw(0.1, state="int4", backend=backend), jnp.ones(grads.shape[1])
    got, _ = run(tx, start, grads)
    optimizer, expected = ss.AdamW4bit(0.1), np.ones(grads.shape[1], "f")
    with pytest.warns(ss.SlimstepWarning, match="not finite"):
        for grad in grads:
            optimizer.step(expected, grad)
    assert np.isfinite(got).all()
    assert np.mean(np.abs(got - expected) > 1e-5) < 1e-3


def test_bfloat16_weights_keep_their_stochastic_rounding():
    got, _ = run(
        slimstep.optax.sgd(1e-4), jnp.ones(4096, "bfloat16"), jnp.ones((100, 4096), "bfloat16")
    )
    assert got.dtype == "bfloat16"
    assert np.float32(got).mean() == pytest.approx(0.99, abs=2e-4)


def test_injected_hyperparameters_and_masked_elements():
    tx = optax.inject_hyperparams(slimstep.optax.adam)(learning_rate=0.5)
    params = {"a": {"b": jnp.ones(2)}}
    updates, state = jax.jit(tx.update)(
        {"a": {"b": jnp.array([1, jnp.nan])}}, tx.init(params), params
    )
    np.testing.assert_allclose(updates["a"]["b"], [-0.5, 0], atol=1e-6)
    np.testing.assert_allclose(slimstep.optax.moments(state.inner_state, "a.b")["m"], [0.1, 0])


def test_bad_input():
    tx, params = slimstep.optax.adamw(0.1), jnp.ones(5000)
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, tx.init(params))
    with pytest.raises(ValueError, match=r"has shape \(3,\)"):
        tx.update(jnp.ones(3), tx.init(params), params)
    with pytest.raises(TypeError, match="no option 'b1'"):
        slimstep.optax.adamw(0.1, b1=0.9)
    with pytest.raises(ValueError, match="backend must be None or 'portable'"):
        slimstep.optax.adamw(0.1, backend="torch")
    with pytest.raises(ValueError, match="Sparse"):
        slimstep.optax.adamw(0.1, state=ss.Sparse()).init(params)
    with pytest.raises(TypeError, match=r"use slimstep\.jax"):
        jax.jit(ss.AdamW().step)(params, params)


@pytest.mark.parametrize(("name", "state", "dtype"), [("lamb", "fp16", "bfloat16")])
def test_the_fused_kernel_is_called_and_agrees_with_xla(rng, name, state, dtype):
    grads, start = rng.standard_normal((3, 130, 131), "f"), jnp.ones((130, 131), dtype)
    schedule, results = optax.linear_schedule(0.1, 0.05, 4), []
    for backend in (None, "portable"):
        tx = getattr(slimstep.optax, name)(schedule, state=state, backend=backend)
        program = jax.jit(tx.update).lower(start, tx.init(start), start).as_text()
        assert ("callback" in program) == (backend is None)
        results.append(np.float32(run(tx, start, grads)[0]) - 1)
    assert np.linalg.norm(results[0] - results[1]) < 0.01 * np.linalg.norm(results[1])


def test_the_fused_kernel_under_jaxs_transformations(rng):
    given = rng.standard_normal((3, 3 << 14), "f")
    grads, start = jnp.array(given), jnp.ones(3 << 14)
    tx = slimstep.optax.sgd(0.5, momentum=0.9)
    state = tx.init(start)

    def update(grad):
        return tx.update(grad, state, start)[0]

    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
    by_device = jax.shard_map(
        lambda g: update(g[0]), mesh=mesh, in_specs=split.spec, out_specs=split.spec
    )
    for got, expected in (
        (update(grads[0]), grads[0]),
        (jax.vmap(update)(grads), grads),
        (jax.jit(update)(jax.device_put(grads[0], split)), grads[0]),
        (jax.jit(by_device)(grads), grads.ravel()),
        (jax.grad(lambda g: update(g) @ grads[1])(grads[0]), grads[1]),
    ):
        np.testing.assert_allclose(got, -0.5 * expected, atol=1e-6)
    # Nothing was donated, so nothing has changed.
    np.testing.assert_array_equal(grads, given)
    assert not slimstep.optax.moments(state)["m"].any()


def test_from_rule_steps_a_scalar_state_and_refuses_a_factored_one(grads):
    kind, expected = ss.ScheduleFreeAdamW, np.ones((127, 131), "f")
    got, _ = run(slimstep.optax.from_rule(kind.rule, 0.1, state="int8"), jnp.array(expected), grads)
    optimizer = kind(0.1, state="int8")
    for grad in grads:
        optimizer.step(expected, grad)
    assert np.linalg.norm(got - expected) < 0.01 * np.linalg.norm(expected - 1)
    with pytest.raises(ValueError, match="adafactor has factored state"):
        slimstep.optax.from_rule(ss.Adafactor.rule, 0.1)
