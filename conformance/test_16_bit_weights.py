"""Weights in bfloat16 and float16, with no float32 copy."""

import numpy as np
import pytest

both = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


@pytest.mark.long
@both
def test_updates_below_one_unit_add_up(subject, dtype):
    subject.need(dtype)
    _, got = subject.train(np.ones(4096), [np.zeros(4096)] * 1000, dtype, state="int8")
    assert np.mean(got) == pytest.approx((1 - 1e-5) ** 1000, abs=5e-4)


@both
def test_zero_gradients_change_nothing(subject, dtype, rng):
    subject.need(dtype)
    start = subject.get(subject.put(np.r_[rng.normal(size=297), 0.0, 1.0, 1e-7], dtype))
    _, got = subject.train(start, [np.zeros(300)] * 3, dtype, weight_decay=0.0)
    np.testing.assert_array_equal(got, start)


@both
def test_noise_is_repeatable_and_differs_between_tensors(subject, dtype):
    subject.need(dtype)

    def run(seed):
        params = {name: subject.put(np.ones(1000), dtype) for name in "ab"}
        grads = {name: subject.put(np.ones(1000), dtype) for name in "ab"}
        params = subject.optimizer(seed=seed, lr=1.3e-3).step(params, grads)
        return [subject.get(param) for param in params.values()]

    np.testing.assert_array_equal(run(0), run(0))
    assert np.mean(np.not_equal(*run(0))) > 0.1
    assert np.mean(np.not_equal(run(0), run(1))) > 0.1


def test_float16_weights_do_not_overflow(subject):
    subject.need("float16")
    with pytest.warns(match="not finite"):
        optimizer, got = subject.train(
            [65000.0, 0.0], [[-1.0, -1.0]] * 2, "float16", lr=1e3, weight_decay=0.0
        )
    np.testing.assert_allclose(got, [64992, 2000], atol=1)
    assert optimizer.last_step.nonfinite == 1
