"""Seeded property-based tests."""

import array_api_compat.numpy as xp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import slimstep as ss
from slimstep.core import arrays
from slimstep.core.elements import ELEMENTS
from slimstep.core.kernels.ops import Ops, float_from_bits, float_to_bits
from slimstep.core.quantization.rounding import Dither, round_to_16_bits

FORMATS = ["fp32", "fp16", "bf16", "int8", "int4", "int2"]
finite = st.floats(width=32, allow_nan=False, allow_infinity=False)
vectors = hnp.arrays("f", st.integers(1, 600), elements=finite)


@given(vectors)
def test_bits_by_arithmetic_are_the_real_ones(x):
    layout = ELEMENTS["float32"]
    np.testing.assert_array_equal(float_to_bits(xp, x, layout), x.view("i"))
    np.testing.assert_array_equal(float_from_bits(xp, x.view("i"), layout).view("i"), x.view("i"))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_pattern(dtype, rng):
    name, patterns = np.dtype(dtype).name, np.arange(-(2**15), 2**15, dtype="i")
    with np.errstate(invalid="ignore"):
        values = patterns.astype("h").view(dtype).astype("f")
    patterns, values = patterns[np.isfinite(values)], values[np.isfinite(values)]
    np.testing.assert_array_equal(float_from_bits(xp, patterns, ELEMENTS[name]), values)
    np.testing.assert_array_equal(float_to_bits(xp, values, ELEMENTS[name]), patterns)
    between = values * rng.uniform(0.5, 1, values.size).astype("f")
    np.testing.assert_array_equal(
        round_to_16_bits(Ops(xp), between, name, None), between.astype(dtype).astype("f")
    )
    noise = Dither(rng.integers(-(2**31), 2**31, values.size, "i"))
    np.testing.assert_array_equal(round_to_16_bits(Ops(xp), values, name, noise), values)


@given(hnp.array_shapes(min_dims=1, max_dims=4, max_side=5), st.data())
def test_runs_of_a_strided_array(shape, data):
    x = np.arange(np.prod(shape)).reshape(shape).T
    start = data.draw(st.integers(0, x.size - 1))
    stop = data.draw(st.integers(start + 1, x.size))
    expected = x.flatten()
    np.testing.assert_array_equal(arrays.read_run(xp, x, start, stop), expected[start:stop])
    expected[start:stop] = -np.arange(stop - start)
    arrays.write_run(xp, x, start, expected[start:stop])
    np.testing.assert_array_equal(x.flatten(), expected)


@given(
    vectors, st.sampled_from([("fp16", 2**-10), ("bf16", 2**-7), ("int8", 0.02), ("int4", 0.17)])
)
def test_any_finite_array_comes_back_near(x, case):
    format, error = case
    back = np.float64(ss.LowPrecisionState.from_f32(x, format).to_f32())
    assert np.all(np.abs(back - x) <= error * np.float64(np.abs(x).max()) + 1e-33)


@pytest.mark.filterwarnings("ignore::slimstep.SlimstepWarning")
@given(
    hnp.arrays("f", st.tuples(st.just(4), st.integers(1, 1300)), elements=st.floats(width=32)),
    st.sampled_from(FORMATS),
    st.sampled_from([ss.AdamW, ss.Adagrad, ss.Lion]),
    st.sampled_from(["numpy", "portable"]),
)
def test_no_gradient_can_poison_weights_or_state(grads, state, kind, backend):
    optimizer, param = kind(state=state, min_size=0, backend=backend), np.ones(grads.shape[1], "f")
    for grad in grads:
        optimizer.step(param, grad)
        assert optimizer.last_step.nonfinite >= np.sum(~(np.abs(grad) < 1.85e19))
    assert all(np.isfinite(x).all() for x in (param, *optimizer.moments().values()))
    kind(state=state, min_size=0).load_state_dict(optimizer.state_dict())


@given(st.lists(vectors, max_size=4), st.floats(1e-3, 1e3))
def test_clipping_keeps_the_direction(grads, limit):
    before = np.concatenate([np.zeros(0), *grads])
    norm = np.linalg.norm(before)
    assert ss.global_norm(grads) == pytest.approx(norm, rel=1e-5, abs=1e-36)
    after = np.concatenate([np.zeros(0), *ss.clip_by_norm(grads, limit)])
    np.testing.assert_allclose(after, before * (limit / max(norm, limit)), rtol=1e-5, atol=1e-25)
