"""slimstep.jax with Flax, Equinox and optax's wrappers."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from quick_xla import quick_compilation  # noqa: F401

import slimstep.jax

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).standard_normal((8, 16), "f")
#: Large enough to be compressed and to take the fused kernel, which compiles soonest.
WIDTH = 1024
KERNEL = np.random.default_rng(1).standard_normal((16, WIDTH), "f") / 4


def start(key, shape, dtype):
    return KERNEL.astype(dtype)


def is_compressed(state):
    return any(x.dtype == "int8" and x.size == KERNEL.size for x in jax.tree.leaves(state))


def squared(y):
    return jnp.mean(jnp.float32(y) ** 2)


def test_nnx():
    names = []

    def format(name, _):
        names.append(name)
        return "int8"

    model = nnx.Linear(16, WIDTH, param_dtype="bfloat16", kernel_init=start, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, slimstep.jax.adamw(0.02, state=format), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda it: squared(it(X)))(model)
        optimizer.update(model, grads, value=loss)
        return loss

    losses = [step(model, optimizer) for _ in range(10)]
    assert losses[-1] < 0.3 * losses[0] and is_compressed(nnx.state(optimizer))
    assert model.kernel.dtype == "bfloat16"
    assert names == ["bias", "kernel"]


def test_linen_resumes_from_flax_serialization():
    model = nn.Dense(WIDTH)
    params = {"params": {"kernel": KERNEL, "bias": np.zeros(WIDTH, "f")}}
    fresh = TrainState.create(
        apply_fn=model.apply, params=params, tx=slimstep.jax.adamw(0.02, state="int8")
    )

    @jax.jit
    def step(it):
        return it.apply_gradients(grads=jax.grad(lambda p: squared(model.apply(p, X)))(it.params))

    fresh = fresh.replace(step=np.int32(0))
    trained = step(step(fresh))
    restored = serialization.from_bytes(fresh, serialization.to_bytes(trained))
    assert is_compressed(restored.opt_state)
    np.testing.assert_equal(
        *(jax.device_get(jax.tree.leaves(step(it))) for it in (restored, trained))
    )
    assert squared(model.apply(trained.params, X)) < 0.9 * squared(model.apply(params, X))


def test_equinox_with_a_function_and_an_integer_buffer(tmp_path):
    class Model(eqx.Module):
        kernel: jax.Array
        calls: jax.Array
        activation: object

    model, tx = Model(jnp.array(KERNEL), jnp.zeros((), int), jax.nn.relu), slimstep.jax.adamw(0.02)
    state = fresh = tx.init(eqx.filter(model, eqx.is_array))

    @eqx.filter_jit
    def step(model, state):
        loss, grads = eqx.filter_value_and_grad(lambda it: squared(it.activation(X @ it.kernel)))(
            model
        )
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state, loss

    losses = []
    for _ in range(10):
        model, state, loss = step(model, state)
        losses.append(loss)
    assert losses[-1] < 0.3 * losses[0] and is_compressed(state)
    eqx.tree_serialise_leaves(tmp_path / "state", state)
    assert eqx.tree_equal(eqx.tree_deserialise_leaves(tmp_path / "state", fresh), state)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_optaxs_wrappers_around_one_another(dtype):
    """`inject_hyperparams` traces the integers too, and with bfloat16 weights rounds b2 to 1."""
    injected = optax.inject_hyperparams(slimstep.jax.adam)(0.5, min_size=1000, shards=4, seed=1)
    tx = optax.apply_if_finite(optax.MultiSteps(injected, 2), 3)
    params = {"w": np.zeros(KERNEL.shape, dtype), "b": np.zeros(3, dtype)}
    state, update, sizes = tx.init(params), jax.jit(tx.update), []
    assert is_compressed(state)
    with pytest.raises(TypeError, match="min_size cannot be traced"):
        jax.eval_shape(tx.init, params)
    for value in 1.0, np.nan, 3.0, 2.0, 2.0:
        updates, state = update(
            jax.tree.map(lambda x, g=value: np.full_like(x, g), params), state, params
        )
        assert {x.dtype for x in updates.values()} == {np.dtype(dtype)}
        sizes.append([np.float32(x).mean() for x in updates.values()])
        if value == 3.0:
            state.inner_state.inner_opt_state.hyperparams["learning_rate"] /= 2
    np.testing.assert_allclose(sizes, np.outer([0, 0, -0.5, 0, -0.25], [1, 1]), rtol=0.01)


@pytest.mark.parametrize("name", ["adamw", "lars", "schedule_free_adamw"])
def test_tree_map_params_pairs_each_array_with_its_parameter(name):
    params = {
        "w": jax.ShapeDtypeStruct(KERNEL.shape, "float32"),
        "b": jax.ShapeDtypeStruct((8,), "float32"),
    }
    tx = getattr(slimstep.jax, name)(0.1)
    state = jax.eval_shape(tx.init, params)
    ranks = optax.tree_map_params(
        tx, lambda _, p: p.ndim, state, params, transform_non_params=lambda _: 0
    )
    assert ranks == jax.tree.map(lambda x: x.ndim, state)
