"""Momentum in 4 and 2 bits, whose single steps are inexact by design, and whose sums must be right."""

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance import oracle
from slimstep.conformance.subject import relative_error, rounded
from slimstep.core.rules.hyperparameters import default_hyperparameters

SHAPE = (8, 128)
corrected_formats = pytest.mark.parametrize("format", ["int4", "int2"])


def run(subject, kind, state, grads, schedule=None, start=0.0, dtype="float32", **options):
    """Return the optimizer, the weights after each step, and the oracle's after the last.

    `schedule` gives hyperparameters from the step's number.
    """
    options = {"weight_decay": 0.0, **options}
    optimizer, path = subject.optimizer(kind, state=state, **options), []
    expected = rounded(np.broadcast_to(start, SHAPE), dtype)
    param, moments = subject.put(expected, dtype), oracle.initial_state(options)
    for t, grad in enumerate(rounded(grads, dtype), 1):
        changed = schedule(t) if schedule else {}
        for name, value in changed.items():
            setattr(optimizer, name, value)
        h = default_hyperparameters(kind.rule) | options | changed
        expected, moments = oracle.step(kind.rule.name, expected, grad, moments, t, h)
        param = optimizer.step(param, subject.put(grad, dtype))
        path.append(subject.get(param))
    return optimizer, np.array(path), expected


def noisy(rng, steps, mean=0.5):
    return rng.normal(mean, 1, (steps, *SHAPE))


@corrected_formats
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ss.SGD, {"momentum": 0.9, "dampening": 0.2}),
        (ss.SGD, {"momentum": 0.8, "nesterov": True}),
        (ss.Adafactor, {"momentum": 0.8, "eps": (1e-9, 1.0), "scale_parameter": False}),
    ],
)
def test_the_correction_is_exact_where_the_step_is_a_multiple_of_momentum(
    subject, format, kind, options, rng
):
    """Once the gradients have stopped and the momentum has run out, no rounding has left a trace."""
    grads = np.concatenate([noisy(rng, 20), np.zeros((130, *SHAPE))])
    _, path, expected = run(subject, kind, format, grads, **options)
    assert relative_error(path[-1], expected) < 1e-4


@corrected_formats
def test_idle_elements_rest_and_untouched_ones_never_move(subject, format, rng):
    """Of every three elements, one never has a gradient, and one's stops at step 50."""
    grads, start = noisy(rng, 130), rng.normal(size=SHAPE)
    grads[..., 0::3], grads[50:, :, 1::3] = 0, 0
    for kind, options in (ss.AdamW, {}), (ss.SGD, {"momentum": 0.9}):
        _, path, expected = run(subject, kind, format, grads, start=start, **options)
        assert np.all(path[..., 0::3] == np.float32(start)[:, 0::3])
        assert np.all(path[64:, :, 1::3] == path[64, :, 1::3])
        assert relative_error((path[-1] - start)[:, 1::3], (expected - start)[:, 1::3]) < 0.12


@corrected_formats
def test_an_element_whose_gradient_all_but_stops_does_not_drift(subject, format, rng):
    """With this β₂, a code that stayed as it is would move its weight by 0.06 lr in every step."""
    grads = noisy(rng, 200)
    grads[50:, :, ::2] *= 1e-9
    _, path, _ = run(subject, ss.AdamW, format, grads, lr=1.0, betas=(0.9, 0.95))
    assert np.abs(path[-1] - path[70])[:, ::2].max() < 0.1


@corrected_formats
@pytest.mark.parametrize(("kind", "options"), [(ss.AdamW, {}), (ss.SGD, {"momentum": 0.9})])
def test_small_elements_travel_as_far_as_the_oracles(subject, format, kind, options, rng):
    grads = noisy(rng, 200) * np.where(np.arange(SHAPE[1]) % 64 == 7, 1, 1e-3)
    _, path, expected = run(subject, kind, format, grads, **options)
    small = np.arange(SHAPE[1]) % 64 != 7
    assert path[-1][:, small].mean() / expected[:, small].mean() == pytest.approx(1, abs=0.07)


@corrected_formats
def test_elements_below_eps_are_not_thrown_about(subject, format, rng):
    """Their m / √v is as large as their neighbours', but their steps are a hundredth as long."""
    grads = noisy(rng, 100) * np.tile([1, 1e-3], SHAPE[1] // 2)
    _, path, expected = run(subject, ss.AdamW, format, grads, eps=0.1)
    assert relative_error(path[-1][:, 1::2], expected[:, 1::2]) < 0.15


SCHEDULES = {
    "warm-up from zero": lambda t: {"lr": 1e-3 * min((t - 1) / 50, 1)},
    "one cycle": lambda t: {
        "lr": 1e-3 * np.sin(np.pi * t / 200) ** 2,
        "betas": (0.95 - 0.1 * np.sin(np.pi * t / 200) ** 2, 0.999),
    },
    "restarts": lambda t: {"lr": 1e-3 * (1 - t % 40 / 40)},
    "a β₁ that needs a wider format": lambda t: {"betas": (0.975 if t > 150 else 0.9, 0.999)},
}


@corrected_formats
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_changing_hyperparameters(subject, format, schedule, rng):
    _, path, expected = run(subject, ss.AdamW, format, noisy(rng, 200), SCHEDULES[schedule])
    assert relative_error(path[-1], expected) < 0.12
    assert path[-1].mean() / expected.mean() == pytest.approx(1, abs=0.04)


@corrected_formats
def test_nothing_moves_at_a_learning_rate_of_zero(subject, format, rng):
    _, path, _ = run(subject, ss.AdamW, format, noisy(rng, 9), start=1.5, lr=0.0)
    assert np.all(path == 1.5)


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", None), ("float16", 24)])
def test_16_bit_weights_take_corrections_below_their_spacing(subject, dtype, bits, rng):
    subject.need(dtype)
    options = {"start": 1.5, "dtype": dtype, "master_bits": bits, "lr": 2e-4}
    _, path, expected = run(subject, ss.AdamW, "int2", noisy(rng, 200, mean=2), **options)
    assert (path[-1] - 1.5).mean() / (expected - 1.5).mean() == pytest.approx(1, abs=0.05)


def test_a_correction_cannot_overflow_a_weight(subject):
    """The second element's momentum rounds to zero, so its weight would take ten steps at once."""
    subject.need("float16")
    optimizer = subject.optimizer(ss.SGD, state="int2", momentum=0.9, lr=1.0)
    param, grad = subject.put([0, 65000], "float16"), subject.put([1000, -100], "float16")
    with pytest.warns(ss.SlimstepWarning, match="not finite"):
        param = optimizer.step(param, grad)
        optimizer.step(param, None)  # A GPU's warning comes one step later.
    assert subject.get(param)[1] == rounded(65000, "float16")


@corrected_formats
def test_skipped_steps_leave_no_trace(subject, format, rng):
    grads = noisy(rng, 40)
    _, expected = subject.train(np.zeros(SHAPE), grads, state=format, nonfinite="skip")
    interrupted = np.insert(grads, [1, 31], np.inf, axis=0)
    _, got = subject.train(np.zeros(SHAPE), interrupted, state=format, nonfinite="skip")
    np.testing.assert_array_equal(got, expected)


@corrected_formats
@pytest.mark.parametrize("stiff", ["one element", "a dense direction"])
def test_sgd_stays_stable_where_only_momentum_makes_it_so(subject, format, stiff, rng):
    """Without momentum, steps of lr / (1 − β) would be stable only up to a curvature of 0.2.

    float32's limit is 3.8. Along a dense direction, rounding lowers that to a little under 3 in int4,
    and two bits keep only part of the momentum.
    """
    curvature = {"int2": 1, "int4": 2}[format] if stiff == "a dense direction" else 3
    direction = np.eye(256)[7] if stiff == "one element" else rng.normal(size=256) / 16
    direction /= np.linalg.norm(direction)
    optimizer = subject.optimizer(ss.SGD, state=format, momentum=0.9, lr=1.0)
    param = subject.put(rng.normal(size=256))
    for _ in range(300):
        weights = subject.get(param)
        grad = 0.01 * weights + curvature * direction * (direction @ weights)
        param = optimizer.step(param, subject.put(grad))
    assert np.abs(subject.get(param)).max() < 0.1  # It began at about 3.
