"""`GradientAccumulator` with arrays under several names, and its memory."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import slimstep as ss

SIZE = 4096
#: For each of three names, which of a micro-batch's arrays it has, if any.
SHARING = st.tuples(*[st.sampled_from([0, 1, 2, None])] * 3)


def stepped(ties, grads):
    """The weights after a step of SGD. Names with equal numbers in `ties` share a weight."""
    weights = np.zeros((3, SIZE), "float32")
    ss.SGD(lr=1.0).step({name: weights[at] for name, at in zip("abc", ties)}, grads)
    return weights


@pytest.mark.parametrize(("format", "error"), [("fp32", 1e-5), ("int8", 0.3)])
@settings(max_examples=30)
@given(
    st.sampled_from([(0, 1, 2), (0, 0, 1), (0, 0, 0)]), st.lists(SHARING, min_size=1, max_size=3)
)
def test_a_step_is_the_mean_of_its_micro_batches_steps(format, error, ties, micro_batches):
    accumulator, expected = ss.GradientAccumulator(format=format), 0
    for seed, sharing in enumerate(micro_batches):
        arrays = list(np.random.default_rng(seed).standard_normal((3, SIZE), "float32"))
        grads = {name: None if at is None else arrays[at] for name, at in zip("abc", sharing)}
        accumulator.add(grads)
        expected += stepped(ties, grads) / len(micro_batches)
    np.testing.assert_allclose(stepped(ties, accumulator), expected, atol=error)


@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_one_array_under_two_names_comes_out_as_one(format):
    accumulator, ones = ss.GradientAccumulator(format=format), np.ones(SIZE, "float32")
    accumulator.add({"a": ones, "b": ones, "c": None})
    accumulator = pickle.loads(pickle.dumps(accumulator))
    accumulator.add({"a": ones, "b": ones[:], "c": None})
    assert stepped((0, 0, 1), accumulator.pop())[0].mean() == pytest.approx(-1, rel=1e-3)


def test_the_estimate_counts_a_second_byte_past_32_micro_batches():
    param, accumulator = np.zeros(SIZE, "float32"), ss.GradientAccumulator(format="int8")
    for micro_batches, each in (32, 1.04), (33, 2.04):
        while accumulator.count < micro_batches:
            accumulator.add(param)
        estimate = ss.SGD().estimate_memory(param, accumulator, micro_batches=micro_batches)
        used = sum(x.nbytes for x in accumulator._sums().arrays.values())
        assert estimate.gradients == used and each - 0.04 < used / SIZE <= each
