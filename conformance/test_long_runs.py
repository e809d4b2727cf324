"""Errors that build up over many memories of an average. Short memories keep these runs short."""

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance import regimes

pytestmark = pytest.mark.long


@pytest.mark.parametrize(
    ("kind", "betas"), [(ss.AdEMAMix, (0.5, 0.98, 0.998)), (ss.AdamW, (0.99, 0.9))]
)
def test_dead_elements_do_not_coarsen_their_block(subject, kind, betas):
    """These averages outlive √v, so a dead element's ratio of the two grows without bound."""
    names = ["a few die", "half die"]
    result = regimes.replay(subject, kind, {"betas": betas}, ["int8"], names, 1500)
    for figures in result["int8"].values():
        assert not regimes.missed_targets(figures, "int8")


def test_amsgrad_does_not_keep_upward_roundings(subject):
    options = {"amsgrad": True, "betas": (0.9, 0.99)}
    result = regimes.replay(subject, ss.AdamW, options, ["int8", "int4"], ["log-normal"], 1500)
    np.testing.assert_allclose(result["int8"]["log-normal"].length, 1, atol=0.05)
    np.testing.assert_allclose(result["int4"]["log-normal"].travel, 1, atol=0.15)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(ss.AdEMAMix, {}), (ss.AdamW, {"betas": (0.99, 0.9)}), (ss.AdamW, {"amsgrad": True})],
)
def test_a_name_gives_enough_bits_to_a_root_that_long_lived_states_depend_on(
    subject, kind, options
):
    names = ["log-normal", "falls by 10"]
    for figures in regimes.replay(subject, kind, options, ["int2"], names, 1500)["int2"].values():
        np.testing.assert_allclose(figures.travel, 1, atol=0.1)


def test_corrected_momentum_holds_in_every_regime(subject):
    """Apart from a spread of 10⁶ within a block, which is beyond the range of a 4-bit √v."""
    formats, names = ["int4", "int2"], [it for it in regimes.REGIMES if it != "spread"]
    result = regimes.replay(subject, ss.AdamW, {}, formats, names, 1800)
    missed = {
        (format, regime): regimes.missed_targets(figures, format)
        for format in formats
        for regime, figures in result[format].items()
    }
    assert not {case: it for case, it in missed.items() if it}


def test_float16_state_grows_past_a_power_of_two(subject):
    """Each step adds less than the gap between float16's largest value and the next power."""
    grads = [[1.999], *[[0.03]] * 100]
    optimizer, _ = subject.train([0.0], grads, kind=ss.Adagrad, state="fp16")
    assert subject.get(optimizer.moments()["sum"]) == pytest.approx(
        np.sum(np.square(grads)), rel=0.005
    )


#: Fibonacci numbers resonate with a golden-ratio stride, and powers of two with bit reversal.
PERIODS = [*range(2, 35), 55, 64, 89, 109, 128, 144]
STEPS, WIDTH = 1200, 256


def periodic_gradients(rng):
    """A row for each period, whose elements each have a cycle of their own that sums to zero."""
    cycles = [rng.normal(size=(period, WIDTH)) for period in PERIODS]
    rows = [np.resize(cycle - cycle.mean(axis=0), (STEPS, WIDTH)) for cycle in cycles]
    return np.float32(np.stack(rows, axis=1))


def assert_no_resonance(errors, grads, spacing):
    """Independent rounding of a move d, smaller than the spacing s, has variance |d| (s − |d|)."""
    variance = (np.abs(grads) * (spacing - np.abs(grads))).sum(axis=0)
    ratios = np.sqrt(np.mean(errors**2, axis=1) / variance.mean(axis=1))
    assert ratios.max() < 1.4, f"the period {PERIODS[ratios.argmax()]} resonates"


@pytest.mark.parametrize(("dtype", "spacing"), [("bfloat16", 2**-7), ("float16", 2**-10)])
def test_no_period_resonates_with_the_dither_of_weights(subject, dtype, spacing, rng):
    subject.need(dtype)
    grads = periodic_gradients(rng) * np.float32(spacing / 16)
    optimizer = subject.optimizer(ss.SGD, lr=1.0)
    param = subject.put(np.full(grads.shape[1:], 1.5), dtype)
    for grad in grads:
        param = optimizer.step(param, subject.put(grad))
    assert_no_resonance(subject.get(param) - (1.5 - grads.sum(axis=0)), grads, spacing)


def test_no_period_resonates_with_the_dither_of_state(subject, rng):
    """A momentum of 1 makes the state the sum of the gradients."""
    grads = periodic_gradients(rng) * np.float32(2**-7 / 16)
    first = np.full(grads.shape[1:], 1.5)
    optimizer, _ = subject.train(first, [first, *grads], kind=ss.SGD, momentum=1.0, state="bf16")
    errors = subject.get(optimizer.moments()["m"]) - (1.5 + grads.sum(axis=0))
    assert_no_resonance(errors, grads, 2**-7)
