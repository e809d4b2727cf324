"""Sizes, strides and shared memory."""

import numpy as np
import pytest
from array_api_compat import array_namespace

from slimstep.conformance import oracle
from slimstep.conformance.subject import FORMATS, relative_error


@pytest.mark.parametrize("offset", [64, 67])
@pytest.mark.parametrize("format", FORMATS)
def test_ragged_sizes_stay_inside_their_buffers(subject, format, offset, rng):
    subject.need_views()
    sizes = [0, 1, 255, 257, 4097]
    buffers = [subject.put(np.full(size + 200, 7.0)) for size in sizes]
    params = [buffer[offset : offset + size] for buffer, size in zip(buffers, sizes)]
    grads = [rng.normal(size=size) for size in sizes]
    optimizer = subject.optimizer(state=format, lr=0.1)
    optimizer.step(params, [subject.put(grad) for grad in grads])
    for buffer, grad in zip(buffers, grads):
        expected = np.full(grad.size + 200, 7.0)
        expected[offset : offset + grad.size] = oracle.trained(7.0, [grad], lr=0.1)
        np.testing.assert_allclose(subject.get(buffer), expected, rtol=1e-6)
    least = {"fp32": 0, "fp16": 0.49, "bf16": 0.49, "int8": 0.73, "int4": 0.85, "int2": 0.88}
    assert optimizer.memory_savings_vs_fp32() >= least[format]


@pytest.mark.parametrize("format", FORMATS)
def test_a_scalar_and_an_empty_parameter(subject, format):
    optimizer = subject.optimizer(state=format, lr=0.1)
    params = [subject.put(2.0), subject.put(np.zeros((0, 4)))]
    scalar, empty = optimizer.step(params, [subject.put(3.0), subject.put(np.zeros((0, 4)))])
    assert subject.get(scalar) == pytest.approx(oracle.trained(2.0, [3.0], lr=0.1))
    assert (tuple(scalar.shape), tuple(empty.shape)) == ((), (0, 4))
    assert subject.get(optimizer.moments("0")["m"]) == pytest.approx(0.3, rel=0.01)


VIEWS = {
    "transposed": lambda xp, x: xp.permute_dims(x, (3, 2, 1, 0)),
    "channels last": lambda xp, x: xp.permute_dims(x, (0, 3, 1, 2)),
    "every other": lambda xp, x: x[::2, ...],
    "columns": lambda xp, x: x[..., 1:4],
}


@pytest.mark.parametrize("strided", ["param", "grad"])
@pytest.mark.parametrize("view", VIEWS)
def test_strided_arrays_are_updated_in_place(subject, view, strided, rng):
    subject.need_views()
    values = np.float32(rng.normal(size=(2, 6, 7, 9, 5)))
    whole = subject.put(values[0])
    seen = VIEWS[view](array_namespace(whole), whole)
    other = subject.put(VIEWS[view](np, values[1]).copy())
    param, grad = (seen, other) if strided == "param" else (other, seen)
    start, given = subject.get(param), subject.get(grad)
    _, expected = subject.train(start.copy(), [given.copy()] * 2, state="int8", lr=0.1)
    optimizer = subject.optimizer(state="int8", lr=0.1)
    for _ in range(2):
        assert optimizer.step(param, grad) is param
    assert optimizer.last_step.fused == subject.fused
    np.testing.assert_array_equal(subject.get(param), expected)
    assert (
        relative_error(expected - start, oracle.trained(start, [given] * 2, lr=0.1) - start) < 0.02
    )
    VIEWS[view](np, values[0])[...] = subject.get(seen)
    np.testing.assert_array_equal(subject.get(whole), values[0])


def test_a_tensor_of_many_chunks(subject, rng):
    grads = np.float32(rng.normal(size=(2, 140_001)))
    _, got = subject.train(np.zeros(140_001), grads)
    np.testing.assert_allclose(got, oracle.trained(0, grads), atol=1e-8)


def test_tied_weights_have_one_state_and_one_update(subject, rng):
    subject.need_views()
    weight, grads = subject.put(np.ones(300)), rng.normal(size=(2, 300))
    optimizer = subject.optimizer(eps=1.0)
    optimizer.step({"a": weight, "b": weight}, dict(zip("ab", map(subject.put, grads))))
    np.testing.assert_allclose(
        subject.get(weight), oracle.trained(1, [grads.sum(0)], eps=1.0), rtol=1e-6
    )
    assert optimizer.memory_usage() == 8 * 300


def test_overlapping_views_are_refused(subject):
    subject.need_views()
    if subject.backend.memory is None:
        pytest.skip("it does not say where its arrays are")
    whole, grad = subject.put(np.ones(20)), subject.put(np.ones(10))
    with pytest.raises(ValueError, match="'a' and 'b' overlap"):
        subject.optimizer().step({"a": whole[:10], "b": whole[5:15]}, {"a": grad, "b": grad})
    assert np.all(subject.get(whole) == 1)


def test_a_gradient_that_is_another_weight(subject, rng):
    """The gradient of a · b with respect to a is b itself."""
    start = np.float32(rng.normal(size=(2, 300)))
    a, b = map(subject.put, start)
    got = subject.optimizer(lr=0.5, eps=1.0).step([a, b], [b, a])
    expected = oracle.trained(start, [start[::-1]], lr=0.5, eps=1.0)
    np.testing.assert_allclose([subject.get(x) for x in got], expected, atol=1e-6)
