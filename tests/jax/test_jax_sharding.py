"""slimstep.jax on meshes, of up to the eight CPU devices that conftest.py asks for."""

import re

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from quick_xla import quick_compilation  # noqa: F401

import slimstep as ss
import slimstep.jax

pytestmark = pytest.mark.slow

COLLECTIVES = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def mesh_of(kind, **axes):
    devices = jax.devices()[: np.prod(list(axes.values()))]
    kinds = kind if isinstance(kind, tuple) else (kind,) * len(axes)
    return jax.make_mesh(tuple(axes.values()), tuple(axes), kinds, devices=devices)


def normal(shape, seed=0, dtype="float32"):
    return np.random.default_rng(seed).standard_normal(shape, "f").astype(dtype)


def bytes_on_a_device(tree):
    return sum(x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(tree))


def sharded_like(param, state):
    arrays = [x for x in jax.tree.leaves(state) if x.ndim]
    return arrays and all(x.sharding.is_equivalent_to(param.sharding, x.ndim) for x in arrays)


def error(got, expected):
    got, expected = np.float32(got), np.float32(expected)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def adams_third_direction(grads):
    m = sum(0.1 * 0.9**age * g for age, g in enumerate(grads[::-1])) / (1 - 0.9**3)
    v = sum(0.001 * 0.999**age * g * g for age, g in enumerate(grads[::-1])) / (1 - 0.999**3)
    return m / (np.sqrt(v) + 1e-8)


@pytest.mark.parametrize(
    ("kind", "axes", "shape", "spec", "state"),
    [
        (AUTO, {"x": 4}, (2048, 2048), P(None, "x"), "int8"),
        (EXPLICIT, {"x": 4}, (1028, 1000), P("x", None), "int8"),
        ((EXPLICIT, AUTO), {"x": 2, "y": 4}, (2, 2048, 300), P("x", None, "y"), "int8"),
        (EXPLICIT, {"x": 2, "y": 2}, (3, 4 * 257), P(None, ("x", "y")), "int4"),
        (EXPLICIT, {"x": 2, "y": 2}, (3, 4 * 257), P(None, ("x", "y")), "int2"),
    ],
)
def test_state_is_sharded_like_its_parameter_and_steps_alone(kind, axes, shape, spec, state):
    sharding, tx = (
        NamedSharding(mesh_of(kind, **axes), spec),
        slimstep.jax.adamw(1.0, state=state, min_size=0),
    )
    grads, param = normal((3, *shape)), jax.device_put(np.zeros(shape, "f"), sharding)
    current, size = tx.init(param), param.addressable_shards[0].data.size
    assert sharded_like(param, current)
    assert bytes_on_a_device(current) <= 0.27 * 8 * size

    step = jax.jit(tx.update, donate_argnums=1).lower(param, current, param).compile()
    assert not re.findall(COLLECTIVES, step.as_text())
    assert size < 2**16 or step.memory_analysis().temp_size_in_bytes <= size
    for grad in grads:
        update, current = step(jax.device_put(grad, sharding), current, param)
    assert sharded_like(param, (update, current))
    # The third update of the narrow formats includes the correction for their rounding.
    limit = {"int8": 0.02, "int4": 0.4, "int2": 1.5}[state]
    assert error(update, -adams_third_direction(grads)) < limit


@pytest.mark.parametrize("kind", [AUTO, EXPLICIT])
def test_init_under_jit_and_a_mesh(kind):
    with jax.set_mesh(mesh_of(kind, x=4, y=2)):
        param = jax.device_put(np.ones((64, 128), "f"), P("y", "x"))
        assert sharded_like(param, jax.jit(slimstep.jax.adamw(0.1).init)(param))


def test_shard_map_steps_shards_of_the_same_state():
    """The shards are below `min_size`, and narrower than a block of an array of their own shape."""
    mesh, tx = mesh_of(EXPLICIT, x=4), slimstep.jax.adam(1.0)
    grads = normal((3, 32, 200))
    param = jax.device_put(np.zeros((32, 200), "f"), NamedSharding(mesh, P(None, "x")))
    state = tx.init(param)
    specs = optax.tree_map_params(
        tx, lambda _: P(None, "x"), state, transform_non_params=lambda _: P()
    )
    both = P(None, "x"), specs
    step = jax.jit(jax.shard_map(tx.update, mesh=mesh, in_specs=both, out_specs=both))
    state = jax.device_put(state, jax.tree.map(lambda it: NamedSharding(mesh, it), specs))
    for grad in grads:
        update, state = step(jax.device_put(grad, param.sharding), state)
    assert 1e-4 < error(update, -adams_third_direction(grads)) < 0.02


def test_orbax_restores_onto_another_mesh_and_the_run_goes_on_to_the_bit(tmp_path):
    tx, shape = optax.apply_if_finite(slimstep.jax.sgd(0.1, momentum=0.9), 3), (40, 200)
    step, grads = jax.jit(tx.update), normal((2, *shape), dtype="bfloat16")
    first = NamedSharding(mesh_of(EXPLICIT, x=4), P("x", None))
    second = NamedSharding(mesh_of(AUTO, y=8), P(None, "y"))
    param = jax.device_put(np.ones(shape, "bfloat16"), first)
    with jax.set_mesh(first.mesh):
        _, state = step(jax.device_put(grads[0], first), jax.jit(tx.init)(param), param)
        expected = step(jax.device_put(grads[1], first), state, param)
    with ocp.StandardCheckpointer() as checkpointer, jax.set_mesh(second.mesh):
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        param = jax.device_put(np.asarray(param), second)
        restored = checkpointer.restore(tmp_path / "state", tx.init(param))
        assert sharded_like(param, restored)
        got = step(jax.device_put(grads[1], second), restored, param)
    np.testing.assert_equal(*map(jax.device_get, map(jax.tree.leaves, (got, expected))))


def test_more_shards_than_the_blocks_allow_is_a_warning_and_still_right():
    sharding = NamedSharding(mesh_of(EXPLICIT, x=5), P(None, "x"))
    grad = jax.device_put(normal((8, 640)), sharding)
    assert sharded_like(grad, slimstep.jax.sgd(1.0, 0.5, shards=5).init(grad))
    tx = slimstep.jax.sgd(1.0, 0.5)
    with pytest.warns(ss.SlimstepWarning, match="Use shards=5"):
        state = tx.init(grad)
    update, _ = jax.jit(lambda g, s: tx.update(g, s))(grad, state)
    assert error(update, -grad) < 1e-6


def test_muon_orthogonalises_a_matrix_with_explicit_axes():
    values = normal((8, 32))
    grad = jax.device_put(values, NamedSharding(mesh_of(EXPLICIT, x=4), P(None, "x")))
    ours, theirs = (
        jax.jit(lambda it, tx=tx: tx.update(it, tx.init(it), it)[0])
        for tx in (optax.inject_hyperparams(slimstep.jax.muon)(0.1), optax.contrib.muon(0.1))
    )
    assert sharded_like(grad, update := ours(grad)) and error(update, theirs(values)) < 1e-5


def test_a_converted_state_is_sharded_too():
    grad = jax.device_put(normal((64, 128)), NamedSharding(mesh_of(EXPLICIT, x=4), P(None, "x")))
    old = optax.sgd(1.0, momentum=0.5)
    _, state = old.update(np.asarray(grad), old.init(np.asarray(grad)))
    tx = slimstep.jax.sgd(1.0, 0.5)
    state = slimstep.jax.from_optax_state(tx, state, grad)
    assert sharded_like(grad, state)
    assert error(jax.jit(tx.update)(grad, state)[0], -1.5 * grad) < 0.01


@pytest.mark.parametrize("kind", [ss.Adafactor, ss.Muon, ss.NAdam])
def test_from_rule_sees_whole_tensors_across_shards(kind):
    values, tx = normal((32, 256)), slimstep.jax.from_rule(kind.rule, 0.1)
    param = jax.device_put(values, NamedSharding(mesh_of(EXPLICIT, x=2, y=4), P("x", "y")))
    update, _ = jax.jit(tx.update)(param, tx.init(param), param)
    expected = kind(0.1, backend="portable").step(values.copy(), values) - values
    assert sharded_like(param, update) and error(update, expected) < 1e-4


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_pmap(dtype):
    tx, grads = slimstep.jax.adam(1.0), normal((3, 4, 16, 256), dtype=dtype)
    params = np.zeros_like(grads[0])
    state, step = jax.pmap(tx.init)(params), jax.pmap(tx.update)
    for grad in grads:
        update, state = step(grad, state, params)
    assert 1e-4 < error(update, -adams_third_direction(np.float32(grads))) < 0.02


@pytest.mark.parametrize("state", ["fp32", ss.Sparse()])
def test_the_eager_optimizer_takes_sharded_arrays(state):
    values, optimizer = normal((8, 12)), ss.AdamW(0.1, weight_decay=0.0, state=state, min_size=0)
    with jax.set_mesh(mesh_of(EXPLICIT, x=4)):
        param = jax.device_put(values, P(None, "x"))
        new = optimizer.step(param, jax.device_put(values, P("x", None)))
    assert new.sharding == param.sharding
    np.testing.assert_allclose(new, values - 0.1 * np.sign(values), atol=1e-5)
