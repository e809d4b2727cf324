"""Norms, scaling, clipping and accumulation."""

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance.subject import DTYPES, SPACING, rounded

every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.mark.array_api(value=3e38)
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", 1.0), ("float32", 1e19), ("float32", 3e38), ("float32", 1e-30), ("float32", 0.0),
        ("float16", 5000.0), ("bfloat16", 1e30), ("float64", 1e200), ("float64", 1e-200),
    ],
)  # fmt: skip
def test_norms_stay_in_range(subject, dtype, value, rng):
    subject.need(dtype)
    x = rounded(rng.uniform(-1, 1, 4300) * value, dtype)
    grads = {"a": subject.put(x[:128], dtype), "b": [subject.put(x[128:], dtype), None]}
    unit = np.linalg.norm(x / (value or 1))
    assert ss.global_norm(grads, backend=subject.name) == pytest.approx(
        unit * value, rel=1e-5, abs=0
    )
    assert ss.is_finite(grads, backend=subject.name)
    clipped = ss.clip_by_norm(grads, 0.5, backend=subject.name)
    expected = x / value / unit * 0.5 if unit * value > 0.5 else x
    got = np.r_[subject.get(clipped["a"]), subject.get(clipped["b"][0])]
    np.testing.assert_allclose(
        got, expected, rtol=1e-5 + SPACING[dtype], atol=1e-7 * (dtype == "float16")
    )


@every_dtype
@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan])
def test_one_bad_element_is_found_and_kept(subject, dtype, value):
    subject.need(dtype)
    for at in (0, 300, 512):
        x = np.full(513, 2.0)
        x[at] = value
        grad = subject.put(x, dtype)
        assert not ss.is_finite(grad, backend=subject.name)
        assert not np.isfinite(ss.global_norm(grad, backend=subject.name))
        with pytest.warns(ss.SlimstepWarning, match="nothing was clipped"):
            grad = ss.clip_by_norm(grad, 1.0, backend=subject.name)
        np.testing.assert_array_equal(subject.get(grad), x)
        grad = ss.scale_gradient(grad, 0.5, backend=subject.name)
        np.testing.assert_array_equal(subject.get(grad), x / 2)


@every_dtype
def test_scaling_rounds_to_nearest(subject, dtype, rng):
    subject.need(dtype)
    x = rounded(rng.normal(size=(7, 101)), dtype)
    got = ss.scale_gradient(subject.put(x, dtype), -0.75, backend=subject.name)
    np.testing.assert_array_equal(subject.get(got), rounded(x * -0.75, dtype))


@pytest.mark.array_api(dtype="float32")
@every_dtype
def test_clipping_by_value(subject, dtype, rng):
    subject.need(dtype)
    x = rounded(np.r_[rng.normal(size=600), np.inf, -np.inf, np.nan], dtype)
    got = ss.clip_by_value(subject.put(x, dtype), -0.5, 0.25, backend=subject.name)
    np.testing.assert_array_equal(subject.get(got), np.clip(x, -0.5, 0.25))


@every_dtype
def test_weighted_micro_batches_give_the_full_batch(subject, dtype, rng):
    subject.need(dtype)
    short, long = rounded(rng.normal(size=(2, 601)), dtype)
    accumulator = ss.GradientAccumulator(backend=subject.name)
    given = subject.put(short, dtype)
    accumulator.add({"w": given}, weight=10)
    accumulator.add({"w": subject.put(long, dtype)}, weight=100)
    np.testing.assert_allclose(
        subject.get(accumulator.pop()["w"]), (10 * short + 100 * long) / 110, atol=1e-6
    )
    np.testing.assert_array_equal(subject.get(given), short)
