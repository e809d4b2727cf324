"""A format for each state: an average and the magnitude that it is relative to may differ in theirs."""

import numpy as np
import pytest

from slimstep.conformance import oracle
from slimstep.conformance.subject import relative_error


@pytest.mark.parametrize(
    ("m", "v", "limit"),
    [
        ("int4", "int8", 0.25),
        ("int8", "int4", 0.1),
        ("int8", "bf16", 0.02),
        ("int2", "int8", 0.4),
        ("int2", "fp32", 0.4),
    ],
)
def test_mixed_formats_follow_the_oracle(subject, m, v, limit, rng):
    """Elements differ in size by 100 within a block, and each must take steps of its own size."""
    grads = (rng.normal(size=(20, 1000)) + 0.3) * 10 ** rng.uniform(-2, 0, 1000)
    optimizer, got = subject.train(np.zeros(1000), grads, state={"m": m, "v": v})
    assert optimizer.last_step.fused == subject.fused
    assert relative_error(got, oracle.trained(0, grads)) < limit
