"""Faults that only compressed state can have. The reference is AdamW in float64."""

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance import oracle
from slimstep.conformance.subject import FORMATS, relative_error

CODED = ("int8", "int4")
#: Where these drop an element's momentum in the first step, its weight takes the two later steps'
#: worth that the momentum stood for. See test_corrected_momentum.py.
CORRECTED = ("int4", "int2")


@pytest.mark.parametrize("format", [it for it in FORMATS if it != "int2"])
def test_small_elements_move_beside_a_large_one(subject, format):
    """They are beyond int4's range of 2¹⁶, whose lower bound then stands in for their √v."""
    grad, usual = np.r_[1.0, np.full(127, 1e-6)], 1e-6 * 2**16 if format == "int4" else 1
    optimizer, param = subject.optimizer(state=format, weight_decay=0.0), subject.put(np.zeros(128))
    for t in range(10):
        longest = 3 if format == "int4" and t == 0 else 1.5
        before = subject.get(param)
        param = optimizer.step(param, subject.put(grad))
        steps = (before - subject.get(param)) / optimizer.lr
        assert steps.min() > 0 and steps[1:].mean() > 0.5 * usual and steps.max() < longest


@pytest.mark.long
@pytest.mark.parametrize("format", CODED)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (ss.AdamW, {"betas": (0.95, 0.5)}),
        (ss.AdamW, {"betas": (0.95, 0.5), "amsgrad": True}),
        (ss.AdEMAMix, {"betas": (0.9, 0.5, 0.99)}),
    ],
)
def test_momentum_does_not_grow_without_a_gradient(subject, format, kind, options, rng):
    """These moments outlast √v, which is soon clamped at every step. They must not grow with it."""
    grads = rng.uniform(0.5, 2, (150, 256))
    grads[10:, ::2] = 0
    (exact, expected), (coded, got) = (
        subject.train(np.zeros(256), grads, kind=kind, state=state, **options)
        for state in ("fp32", format)
    )
    assert np.abs(got).max() < 2 * np.abs(expected).max()
    for name in {"m", "slow"} & exact.moments().keys():
        sizes = [np.abs(subject.get(x.moments()[name])[::2]).mean() for x in (coded, exact)]
        assert sizes[0] < 2 * sizes[1]


@pytest.mark.parametrize("format", CODED)
@pytest.mark.parametrize("kind", [ss.AdamW, ss.RMSprop])
def test_a_gradient_whose_square_underflows_leaves_its_block_alone(subject, format, kind, rng):
    """Its average survives beside a v of zero, and their quotient is huge."""
    grads = rng.normal(size=(10, 256))
    grads[:, ::16] = 1e-21
    options = {"centered": True, "alpha": 0.9} if kind is ss.RMSprop else {}
    expected, got = (
        subject.train(np.zeros(256), grads, kind=kind, state=state, **options)[1]
        for state in ("fp32", format)
    )
    assert relative_error(got, expected) < {"int8": 0.02, "int4": 0.25}[format]


@pytest.mark.parametrize("format", CODED)
def test_only_zero_is_stored_as_zero(subject, format):
    """An element that lost its second moment would start afresh, with steps that are too long."""
    grad = np.tile([1.0, 0.0, 1e-3, 1e-12], 300)
    optimizer, _ = subject.train(np.zeros(1200), [grad], state=format)
    np.testing.assert_array_equal(subject.get(optimizer.moments()["v"]) == 0, grad == 0)


@pytest.mark.parametrize("format", CODED)
def test_a_lone_zero_comes_and_stays_without_coarsening_its_block(subject, format, rng):
    """One element in every 1,025 is zero, which puts one at each place in a run of 1,024."""
    size = 1025 * 1024
    first = rng.uniform(1, 2, size)
    grad = first * (np.arange(size) % 1025 > 0)
    for grads, betas in ([first, grad], (0.0, 0.0)), ([grad, grad], (0.9, 0.5)):
        optimizer, _ = subject.train(np.zeros(size), grads, state=format, betas=betas)
        expected = grad**2 * (1 - betas[1] ** 2)
        tolerance = {"int8": 0.02, "int4": 0.25}[format]  # Two levels of a grid over one octave.
        np.testing.assert_allclose(subject.get(optimizer.moments()["v"]), expected, rtol=tolerance)


@pytest.mark.parametrize(("option", "value"), [("eps", 0.0), ("state", "int4")])
def test_errors_that_eps_hides_do_not_grow_without_it(subject, option, value, rng):
    """Half of these gradients are far below eps, so int8 keeps their momentum only coarsely."""
    grads = rng.normal(size=(11, 8192)) * np.tile([1e-3, 1e-7], 4096)
    optimizer, _ = subject.train(np.zeros(8192), grads[:10], state="int8", eps=1e-3)
    setattr(optimizer, option, value)
    param = optimizer.step(subject.put(np.zeros(8192)), subject.put(grads[10]))
    state = {name: subject.get(x) for name, x in optimizer.moments().items()}
    assert np.abs(subject.get(param)).max() < 2e-3
    assert np.all(np.abs(state["m"]) <= 15 * np.sqrt(state["v"]))


@pytest.mark.long
@pytest.mark.parametrize("format", CODED)
def test_zero_gradients_leave_weights_to_the_bit(subject, format, rng):
    start = np.float32(rng.normal(size=256))
    grads = rng.normal(size=(500, 256)) * (np.arange(256) % 3 > 0)
    _, got = subject.train(start, grads, state=format, weight_decay=0.0)
    np.testing.assert_array_equal(got[::3], start[::3])
    assert np.all(got[1::3] != start[1::3])


@pytest.mark.long
@pytest.mark.parametrize("format", CODED)
def test_a_weight_comes_to_rest_when_its_gradient_stops(subject, format, rng):
    grads = rng.normal(size=(300, 256)) + 1
    grads[50:, ::2] = 0
    optimizer, got = subject.train(np.zeros(256), grads, state=format, weight_decay=0.0)
    assert not subject.get(optimizer.moments()["m"])[::2].any()
    expected = oracle.trained(0, grads, weight_decay=0.0)
    assert relative_error(got[::2], expected[::2]) < {"int8": 0.02, "int4": 0.2}[format]


@pytest.mark.long
@pytest.mark.parametrize("format", FORMATS)
def test_the_second_moment_decays(subject, format, rng):
    """A step changes it by less than half a level, so rounding to nearest would freeze it."""
    first, steady = rng.uniform(0.5, 2, 1024), np.arange(1024) % 64 == 0
    optimizer, _ = subject.train(np.zeros(1024), [first, *[steady] * 1000], state=format)
    left = subject.get(optimizer.moments()["v"]) / (1e-3 * first**2)
    # int4's dither leans downward to offset a noisy root's bias. Without noise, that takes 10% off.
    tolerance = 0.15 if format in CORRECTED else 0.1
    assert np.mean(left[~steady]) == pytest.approx(0.999**1000, rel=tolerance)


@pytest.mark.long
@pytest.mark.parametrize("format", CODED)
def test_a_rare_row_follows_the_reference(subject, format, rng):
    """The rows that share its blocks have constant gradients, a thousand times larger."""
    rows, rare = 1000 if subject.fused else 20, np.zeros((620, 48))
    rare[[50, 550]] = 1e-3 * rng.normal(size=(2, 48))
    grads = (np.insert(rng.standard_normal((rows - 1, 48), "f"), 7, row, axis=0) for row in rare)
    _, got = subject.train(np.zeros((rows, 48)), grads, state=format, weight_decay=0.0)
    expected = oracle.trained(0, rare, weight_decay=0.0)
    assert relative_error(got[7], expected) < {"int8": 0.05, "int4": 0.4}[format]


@pytest.mark.long
@pytest.mark.parametrize("format", CODED)
def test_steps_are_as_long_as_the_references_on_average(subject, format, rng):
    """Dividing by a noisy root biases a step, unless the rounding allows for it."""
    sizes = np.exp(rng.normal(size=4096))
    grads = np.float32(sizes * (1 + rng.normal(size=(300, 4096))))
    _, got = subject.train(np.zeros(4096), grads, state=format, weight_decay=0.0)
    assert np.mean(got / oracle.trained(0, grads, weight_decay=0.0)) == pytest.approx(1, abs=0.01)


@pytest.mark.long
@pytest.mark.parametrize("format", CODED)
def test_slow_sums_do_not_stall(subject, format, rng):
    """Late in this run, a step adds far less than one level to either."""
    grad = rng.uniform(0.5, 2, 1024)
    for kind, name, expected in (
        (ss.Adagrad, "sum", 600 * grad**2),
        (ss.AdEMAMix, "slow", (1 - 0.9999**600) * grad),
    ):
        optimizer, _ = subject.train(np.zeros(1024), [grad] * 600, kind=kind, state=format)
        assert np.mean(subject.get(optimizer.moments()[name]) / expected) == pytest.approx(
            1, rel=0.05
        )


@pytest.mark.parametrize("format", FORMATS)
def test_extreme_gradients_poison_nothing(subject, format, rng):
    grads = rng.choice([0, 1e-44, -1e-30, 1e-19, 1.0, -1.8e19], size=(5, 600))
    optimizer, got = subject.train(np.ones(600), grads, state=format, eps=0.0)
    assert np.abs(got - 1).max() < 0.1
    assert all(np.isfinite(subject.get(x)).all() for x in optimizer.moments().values())


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("kind", "options", "longest"),
    [
        (ss.AdamW, {"betas": (0.9, 0.9999)}, 1),
        (ss.AdEMAMix, {"betas": (0.9, 0.9999, 0.9999)}, 1),
        (ss.RMSprop, {"alpha": 0.9999}, 100),
        (ss.Adagrad, {}, 1),
    ],
)
def test_a_step_is_bounded_where_the_second_moment_underflows(
    subject, format, kind, options, longest
):
    """`longest` is the first step in exact arithmetic, which a gradient of any size takes."""
    grad = np.logspace(-25, -12, 256)
    _, got = subject.train(
        np.zeros(256), [grad], kind=kind, state=format, lr=1.0, eps=1e-30, **options
    )
    is_corrected = format in CORRECTED and kind in (ss.AdamW, ss.AdEMAMix)
    assert 0.99 * longest < np.abs(got).max() < (3 if is_corrected else 1.01) * longest


SAMPLES = {
    "odd": np.linspace(-1, 2, 301),
    "trailing zeros": np.r_[1.0, -2.0, np.zeros(299)].reshape(7, 43),
    "zeros": np.zeros(301),
    "constant": np.full(301, -0.37),
    "empty": np.zeros((0, 3)),
    "scalar": np.array(2.5),
}
#: The largest error as a fraction of the largest value, and the bytes for 301 elements.
STORAGE = {
    "fp16": (2**-11, 610), "bf16": (2**-8, 602), "int8": (0.02, 309), "int4": (0.17, 163),
    "int2": (0.5, 88),
}  # fmt: skip


@pytest.mark.array_api(sample="odd")
@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("format", [*STORAGE, ss.Sparse()], ids=str)
def test_values_come_back(subject, format, sample):
    x = np.float32(SAMPLES[sample])
    stored = ss.LowPrecisionState.from_f32(subject.put(x), format, backend=subject.name)
    back = stored.to_f32()
    assert subject.backend.device_of(back) == subject.device
    assert subject.get(back).shape == x.shape
    error, size = STORAGE.get(format, (0, 8 * np.count_nonzero(x)))
    assert np.all(np.abs(subject.get(back) - x) <= error * np.abs(x).max(initial=0))
    assert not subject.get(back)[x == 0].any()
    assert x.size != 301 or stored.memory_footprint() == size
