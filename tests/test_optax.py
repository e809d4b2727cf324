"""slimstep.optax."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax
import slimstep as ss
import slimstep.optax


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
    return rng.standard_normal((6, 65, 67), "f")


def test_float32_state_is_optax_adamw_in_a_chain_with_a_schedule(grads):
    schedule, start = (
        optax.linear_schedule(0.0, 0.1, 4),
        {"w": jnp.ones((65, 67)), "none": jnp.ones(0)},
    )
    trees = [{"w": grad, "none": jnp.ones(0)} for grad in grads]
    got, wanted = (
        run(
            optax.chain(optax.clip_by_global_norm(1.0), make(schedule, weight_decay=0.1)),
            start,
            trees,
        )[0]
        for make in (slimstep.optax.adamw, optax.adamw)
    )
    np.testing.assert_allclose(got["w"], wanted["w"], atol=5e-6)  # optax's 1 − β₂ᵗ has five digits.


@pytest.mark.parametrize(
    ("kind", "state", "options"),
    [
        *((ss.AdamW, state, {}) for state in ("fp16", "bf16", "int8", "int4")),
        *(
            (kind, "int8", {})
            for kind in (ss.Adam, ss.RMSprop, ss.Adagrad, ss.Lion, ss.LAMB, ss.LARS, ss.Muon)
        ),
        (ss.SGD, "int8", {"momentum": 0.9}),
        (ss.AdEMAMix, "int8", {"t_beta3": 4, "t_alpha": 3}),
    ],
    ids=lambda x: getattr(x, "__name__", str(x)),
)
def test_it_is_the_cores_optimizer(kind, state, options, grads):
    tx = getattr(slimstep.optax, kind.rule.name)(0.1, state=state, **options)
    got, final = run(tx, jnp.ones((65, 67)), grads)
    optimizer, wanted = kind(0.1, state=state, **options), np.ones((65, 67), "f")
    for grad in grads:
        optimizer.step(wanted, grad)
    assert np.linalg.norm(got - wanted) < 0.01 * np.linalg.norm(wanted - 1)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(final)) == optimizer.memory_usage() + 4


def test_a_tensor_of_several_pieces(rng):
    grads = rng.standard_normal((3, 2**18 + 301), "f")
    got, _ = run(slimstep.optax.adamw(0.1, state="int4"), jnp.ones(grads.shape[1]), grads)
    optimizer, wanted = ss.AdamW4bit(0.1), np.ones(grads.shape[1], "f")
    for grad in grads:
        optimizer.step(wanted, grad)
    assert np.mean(np.abs(got - wanted) > 1e-5) < 1e-3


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
    with pytest.raises(ValueError, match="Sparse"):
        slimstep.optax.adamw(0.1, state=ss.Sparse()).init(params)
    with pytest.raises(TypeError, match=r"use slimstep\.optax"):
        jax.jit(ss.AdamW().step)(params, params)
