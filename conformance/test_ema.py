"""`ema=`: a moving average of the weights, kept by the step's own kernel."""

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance.subject import SPACING, relative_error, rounded


@pytest.mark.parametrize(
    ("kind", "format", "dtype", "options"),
    [
        (ss.AdamW, "int8", "bfloat16", {}),
        (ss.AdamW, "int4", "float32", {}),
        (ss.AdamW, "fp32", "float16", {"master_bits": 24}),
        (ss.SGD, "bf16", "float32", {}),
    ],
)
def test_it_is_the_average_of_the_weights_and_changes_no_step(
    subject, rng, kind, format, dtype, options
):
    subject.need(dtype)
    start, *grads = rounded(rng.normal(size=(9, 1100)), dtype)
    options = {"kind": kind, "state": format, "lr": 0.05, **options}
    optimizer, param = subject.optimizer(ema=0.8, **options), subject.put(start, dtype)
    expected = start
    for grad in grads:
        param = optimizer.step(param, subject.put(grad, dtype))
        expected = 0.8 * expected + 0.2 * subject.get(param)
    own = subject.get(param)
    assert optimizer.last_step.fused == subject.fused
    np.testing.assert_array_equal(own, subject.train(start, grads, dtype, **options)[1])

    with optimizer.ema_weights(param) as averaged:
        error = np.abs(subject.get(averaged) - expected)
    # The weights' dtype rounds the average, and 16 bits round its distance from the weights.
    assert np.all(error <= SPACING[dtype] * np.abs(expected) + 0.01 * np.abs(expected - own).max())
    assert relative_error(own, expected) > 0.05
    np.testing.assert_array_equal(subject.get(param), own)


def test_a_masked_element_keeps_its_average(subject, rng):
    start, first, second = rng.normal(size=(3, 300))
    optimizer, before = subject.train(start, [first], kind=ss.SGD, lr=0.1, ema=0.5, min_size=4096)
    lag, second[7] = subject.get(optimizer.moments()["param_ema"]), np.inf
    with pytest.warns(ss.SlimstepWarning, match="not finite"):
        param = optimizer.step(subject.put(before), subject.put(second))
        optimizer.step(param, None)  # A GPU's warning comes one step later.
    changed = subject.get(optimizer.moments()["param_ema"]) != lag
    assert np.flatnonzero(~changed).tolist() == [7]
