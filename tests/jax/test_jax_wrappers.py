"""slimstep.jax inside optax's wrappers and JAX's transformations."""

import jax
import numpy as np
import optax
import pytest
from quick_xla import quick_compilation  # noqa: F401
from test_jax import MASK, OPTIMIZERS, error, optaxs, trees

import slimstep.jax

pytestmark = pytest.mark.slow

#: What optax's own functions need to be told is static.
STATIC = {"adafactor": ["min_dim_size_to_factor"], "muon": ["ns_steps"]}
WRAPPERS = {
    "masked": lambda tx: optax.masked(tx, MASK),
    "flatten": optax.flatten,
    "conditionally_mask": lambda tx: optax.conditionally_mask(tx, lambda step: step % 2 == 0),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2).gradient_transformation(),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_inject_hyperparams_takes_every_function(name):
    params, grads = trees(2)
    arguments = {"static_args": STATIC.get(name, ())}
    tx = optax.inject_hyperparams(getattr(slimstep.jax, name), **arguments)(0.1, min_size=1000)
    if name in ("adafactor", "schedule_free_adamw"):
        theirs = optax.inject_hyperparams(optaxs(name), **arguments)(0.1)
        got, expected = (
            jax.jit(it.update)(grads, it.init(params), params)[0] for it in (tx, theirs)
        )
        assert error(got, expected) < 1e-4
    state = tx.init(params)
    _, new = jax.eval_shape(tx.update, grads, state, params)
    assert jax.tree.map(lambda x: x.dtype, new) == jax.tree.map(lambda x: x.dtype, state)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_switch_inside_a_wrapper_goes_on_under_scan(wrapper):
    params, *grads = trees(5)
    ours, theirs = map(WRAPPERS[wrapper], (slimstep.jax.adam(0.1, min_size=1000), optax.adam(0.1)))
    stacked = jax.tree.map(lambda *x: np.stack(x), *grads)

    def scan(tx, state):
        return jax.lax.scan(lambda it, grad: tx.update(grad, it, params)[::-1], state, stacked)

    state, _ = scan(theirs, theirs.init(params))
    converted = slimstep.jax.from_optax_state(ours, state, params)
    assert 1e-4 < error(scan(ours, converted)[1], scan(theirs, state)[1]) < 0.02


def test_vmap_over_whole_runs_with_their_own_learning_rates():
    (params,), rates = trees(1), np.float32([0.1, 0.2])

    def first_update(rate):
        tx = slimstep.jax.adam(rate, min_size=1000)
        return tx.update(params, tx.init(params))[0]["w"]

    expected = -rates[:, None, None] * np.sign(params["w"])
    assert error(jax.jit(jax.vmap(first_update))(rates), expected) < 0.01
