"""How slimstep.jax cuts a tensor into blocks, and the ways in which it runs a kernel on them."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from quick_xla import quick_compilation  # noqa: F401

import slimstep.jax
from slimstep.core.kernels.kernel import Buffer, Kernel
from slimstep.jax import portable
from slimstep.jax.tiling import Tiling, choose_tiling

pytestmark = pytest.mark.slow

LENGTHS = st.builds(
    math.prod, st.tuples(st.sampled_from([1, 2, 4, 8, 24, 256]), st.integers(1, 400))
)


@settings(max_examples=300)
@given(
    st.lists(LENGTHS, min_size=1, max_size=3),
    st.sampled_from([128, 256]),
    st.sampled_from([8, 20, 64]),
)
def test_any_allowed_shard_has_the_blocks_of_the_whole(shape, block, shards):
    tiling = choose_tiling(tuple(shape), block, shards)
    assert tiling.is_whole and tiling.block <= 4096 and tiling.grid[-1] * tiling.width >= shape[-1]
    ways = [math.gcd(length, shards) for length in shape]
    assert not any(count % it for count, it in zip(tiling.grid, ways))
    shard = Tiling.of(*(tuple(np.floor_divide(it, ways).tolist()) for it in (shape, tiling.grid)))
    assert shard.box == tiling.box and shard.segments * ways[-1] == tiling.segments


@settings(max_examples=300)
@given(LENGTHS, LENGTHS)
def test_a_matrixs_scales_keep_adams_state_within_027_of_float32s(rows, columns):
    tiling = choose_tiling((rows, columns), 256, 8)
    assert tiling.size < 2**16 or 2 + 8 * math.prod(tiling.grid) / tiling.size <= 0.27 * 8


def _count_and_peak(ops, inputs, scalars):
    return {"x": inputs["x"] + 1, "peak": ops.block_max(inputs["x"]), "key": ops.block_key}


@pytest.mark.parametrize(("shape", "devices"), [((14, 1000), 2), ((5003,), 1), ((6, 40, 16), 4)])
def test_the_loop_visits_each_block_once(rng, shape, devices):
    buffers = {
        "x": Buffer("int32"),
        "peak": Buffer("int32", "block"),
        "key": Buffer("int32", "block"),
    }
    kernel, tiling = Kernel("test", _count_and_peak, buffers), choose_tiling(shape, 256, 8)
    x, zeros = rng.integers(1, 10**6, shape, "i"), np.zeros(tiling.grid, "i")
    got = jax.jit(lambda it: portable.evaluate_in_pieces(kernel, tiling, it, 5, {}, 3, devices))(
        {"x": x, "peak": zeros, "key": zeros}
    )
    np.testing.assert_array_equal(got["x"], x + 1)
    np.testing.assert_array_equal(np.ravel(got["key"]), 5 + np.arange(zeros.size))
    for index in np.ndindex(tiling.grid):
        box = tuple(slice(at * size, (at + 1) * size) for at, size in zip(index, tiling.box))
        assert got["peak"][index] == x[box].max()


@pytest.mark.parametrize(
    ("shape", "state", "dtype"),
    [
        ((16, 1024), "int8", "float32"),
        ((64, 304), "int4", "bfloat16"),
        ((64, 320), "int2", "bfloat16"),
    ],
)
def test_the_fused_kernel_is_called_unless_exported_and_agrees_with_xla(rng, shape, state, dtype):
    tx = slimstep.jax.adam(0.1, state=state)
    grads = rng.standard_normal((3, *shape), "f").astype(dtype)
    grads[1, 5, 7] = np.nan
    update, start = jax.jit(tx.update), tx.init(grads[0])
    assert "callback" in update.lower(grads[0], start).as_text()
    never = jax.jit(slimstep.jax.adam(0.1, state=state, backend="portable").update)
    assert "callback" not in never.lower(grads[0], start).as_text()

    exported, results = jax.export.export(update)(grads[0], start), []
    assert "callback" not in exported.mlir_module()
    for step in update, jax.jit(exported.call):
        current = start
        for grad in grads:
            change, current = step(grad, current)
        results.append(np.float32(change))
    assert np.isfinite(results).all() and np.mean(np.abs(np.subtract(*results)) > 1e-6) < 0.01


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_an_accelerator(platform):
    tx, grad = slimstep.jax.adam(0.1), jax.ShapeDtypeStruct((8192, 8192), "float32")
    export = jax.export.export(jax.jit(tx.update), platforms=[platform])
    program = export(grad, jax.eval_shape(tx.init, grad)).mlir_module()
    assert "stablehlo.while" in program and "custom_call" not in program


def test_float32_state_is_updated_in_place():
    tx, param = slimstep.jax.adamw(0.1, state="fp32"), jax.ShapeDtypeStruct((512, 512), "float32")

    def step(param, state, grad):
        update, state = tx.update(grad, state, param)
        return param + update, state

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        param, jax.eval_shape(tx.init, param), param
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < param.size


def test_vmap_and_differentiation(rng):
    tx, grads = slimstep.jax.adam(0.5, eps=1.0), rng.standard_normal((2, 16, 1024), "f")
    state = tx.init(grads[0])

    def update(grad):
        return tx.update(grad, state)[0]

    expected = -0.5 * grads / (np.abs(grads) + 1)
    np.testing.assert_allclose(
        jax.jit(lambda it: jax.vmap(update)(it))(grads), expected, atol=0.005
    )
    derivative = jax.jit(lambda it: jax.jvp(update, (it,), (jnp.ones_like(it),))[1])(grads[0])
    np.testing.assert_allclose(derivative, -0.5 / (np.abs(grads[0]) + 1) ** 2, rtol=1e-3)
