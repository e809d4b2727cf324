"""A short form of benchmarks/regimes.py. Shorter memories stand in for a longer run."""

import dataclasses

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance import regimes
from slimstep.conformance.subject import Subject

pytestmark = pytest.mark.slow

STEPS = 1500
#: Regimes whose blocks span so many octaves that coarse levels miss the targets; docs/benchmarks.md
#: says how. They get bounds just above the measured error, bias in length, and largest step.
WIDE = {"log-normal", "spread", "growing log-normal", "falls by 10"}
WIDE_BOUNDS = (0.12, 0.06, 1.5)
#: The same for int4 and int2, which are judged by the error of a sum and by the bias in its travel.
WIDE_SUM_BOUNDS = (0.8, 0.25)


def replay(kind, options, formats, names=None, steps=STEPS):
    names = names or regimes.well_posed(options)
    return regimes.replay(Subject("numpy", None), kind, options, formats, names, steps)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ss.AdamW, {"betas": (0.9, 0.99), "eps": 1e-30}),
        (ss.AdamW, {"betas": (0.9, 0.99), "amsgrad": True}),
        (ss.SGD, {"momentum": 0.9}),
        (ss.RMSprop, {}),
        (ss.NAdam, {"betas": (0.9, 0.99)}),
    ],
)
def test_every_regime_stays_within_its_bounds(kind, options):
    for format, by_regime in replay(kind, options, ["int8", "int4", "int2"]).items():
        for regime, x in by_regime.items():
            if regime not in WIDE:
                assert not regimes.missed_targets(x, format), (format, regime)
                continue
            bounds, worst = WIDE_BOUNDS, (x.error.max(), np.abs(x.length - 1).max(), x.largest)
            if format != "int8":
                bounds, worst = WIDE_SUM_BOUNDS, (x.sum_error.max(), np.abs(x.travel - 1).max())
                if options.get("amsgrad") and regime == "falls by 10":
                    bounds = 0.95, 0.65  # The maximum forgets the part that was taken for noise.
            assert np.all(np.less(worst, bounds)), (format, regime, worst)


def test_a_rule_that_declares_no_decays_is_guarded_against_dead_elements():
    class Undeclared(ss.Optimizer):
        rule = dataclasses.replace(ss.AdEMAMix.rule, decays=None, linear_in={})

    result = replay(Undeclared, {"betas": (0.5, 0.98, 0.998)}, ["int8"], ["a few die"])
    assert not regimes.missed_targets(result["int8"]["a few die"], "int8")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ss.RAdam, {"betas": (0.9, 0.99)}),
        (ss.Adamax, {"betas": (0.9, 0.99)}),
        (ss.Adadelta, {}),
        (ss.ScheduleFreeAdamW, {"betas": (0.9, 0.99)}),
        (ss.Adafactor, {"momentum": 0.9, "eps": (1e-18, 1.0), "relative_step": False}),
    ],
)
def test_int8_follows_float64_on_noisy_gradients(kind, options):
    names = ["steady", "zero mean", "half wake", "growing", "shrinking"]
    for regime, x in replay(kind, options, ["int8"], names)["int8"].items():
        assert not regimes.missed_targets(x, "int8"), regime


def test_int8_adadelta_does_not_drift_under_a_constant_gradient():
    result = replay(ss.Adadelta, {}, ["int8"], ["constant"], steps=6000)
    assert not regimes.missed_targets(result["int8"]["constant"], "int8")
