"""Sums of gradients in each format, and steps that read them as they are stored."""

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance import oracle
from slimstep.conformance.subject import relative_error, rounded
from slimstep.core.arrays import bytes_of
from slimstep.core.gradients.store import GradientStore
from slimstep.core.runtime.device import device_of

SIZE = 4096 + 300
#: The relative error of a sum of four normal gradients.
ERRORS = {"fp32": 2e-7, "bf16": 5e-3, "int8": 0.025}


def filled(subject, format, grads, dtype="float32"):
    accumulator = ss.GradientAccumulator(format=format, backend=subject.name)
    for weight, grad in enumerate(grads, 1):
        accumulator.add(subject.put(grad, dtype), weight)
    return accumulator


@pytest.mark.parametrize(
    ("format", "dtype"), [("bf16", "float32"), ("int8", "float32"), ("int8", "bfloat16")]
)
def test_a_sum_is_near_the_weighted_mean(subject, format, dtype, rng):
    subject.need(dtype)
    grads = rounded(
        rng.normal(size=(4, SIZE)) * np.repeat([1e-20, 1e20], [2048, SIZE - 2048]), dtype
    )
    got = subject.get(filled(subject, format, grads, dtype).pop())
    expected = np.average(grads, axis=0, weights=[1, 2, 3, 4])
    for part in (slice(2048), slice(2048, None)):
        assert 0 < relative_error(got[part], expected[part]) < ERRORS[format]


@pytest.mark.parametrize("format", ["bf16", "int8"])
def test_small_addends_are_not_lost_beside_a_large_sum(subject, format, rng):
    """Each is under a quarter of a level, so rounding to nearest would drop them all."""
    accumulator = filled(subject, format, [start := rng.uniform(1, 2, SIZE)])
    for _ in range(20):
        accumulator.add(subject.put(np.full(SIZE, 0.001)))
    gain = subject.get(accumulator.pop()) * 21 - start
    assert gain.mean() == pytest.approx(0.02, rel=0.2)


def test_equal_micro_batches_sum_without_bias(subject):
    """Noise that is shared or correlated between micro-batches leaves the mean 0.25% short."""
    accumulator, ones = filled(subject, "int8", []), subject.put(np.ones(4 * SIZE))
    for _ in range(8):
        accumulator.add(ones)
    assert subject.get(accumulator.pop()).mean() == pytest.approx(1, abs=1e-3)


def test_zero_and_negligible_elements_get_no_rounding_noise(subject, rng):
    grads = rng.normal(size=(8, SIZE))
    grads[:, 1::4], grads[:, 2::4] = 0, 1e-12
    got = subject.get(sum_of(subject, "int8", grads).decode())
    assert not got[1::4].any() and not got[2::4].any()


@pytest.mark.parametrize(("every", "ratio"), [(64, 1e2), (64, 1e4), (64, 1e6), (2, 1e4)])
def test_elements_beside_outliers_travel_their_way(subject, every, ratio, rng):
    is_small = np.arange(SIZE) % every > 0
    grads = rng.normal(1, 0.5, (20, 2, SIZE)) * np.where(is_small, 1e-3, 1e-3 * ratio)
    optimizer, param = subject.optimizer(), subject.put(np.zeros(SIZE))
    for pair in grads:
        param = optimizer.step(param, filled(subject, "int8", pair))
    expected = oracle.trained(0, np.average(grads, axis=1, weights=[1, 2]))
    assert 0.95 < subject.get(param)[is_small].mean() / expected[is_small].mean() < 1.01


@pytest.mark.long
def test_the_error_stays_small_over_many_micro_batches(subject, rng):
    grads = rng.normal(size=(4096, 512))
    total, start = sum_of(subject, "int8", grads[:1]), 1
    for stop, bytes_each, limit in (32, 1.04, 0.05), (512, 2.04, 0.02), (4096, 2.04, 0.01):
        for grad in grads[start:stop]:
            total.add(subject.put(grad), 1.0, key=1, steps=0)
        assert relative_error(subject.get(total.decode()), grads[:stop].sum(0)) < limit
        stepped = subject.optimizer(ss.SGD, lr=1.0).step(subject.put(np.zeros(512)), total)
        assert relative_error(-subject.get(stepped), grads[:stop].sum(0)) < limit + 0.01
        assert sum(map(bytes_of, total.arrays.values())) <= bytes_each * 512
        start = stop


def test_a_sum_past_its_residuals_start_and_the_next_short_one(subject, rng):
    grads = rng.normal(size=(36, 300))
    total = sum_of(subject, "int8", grads)
    assert relative_error(subject.get(total.decode()), grads.sum(0)) < 0.05
    total.clear()
    total.add(subject.put(grads[0]), 1.0, key=1, steps=0)
    fresh = sum_of(subject, "int8", grads[:1])
    assert np.array_equal(subject.get(total.decode()), subject.get(fresh.decode()))


@pytest.mark.parametrize("format", ERRORS)
def test_extreme_values_come_back_as_they_were(subject, format):
    grads = np.zeros((2, 1024))
    grads[0, :4], grads[1, :5] = [np.nan, np.inf, -np.inf, np.inf], [1, 1, 1, -np.inf, 3]
    grads[0, 256:512], grads[0, 512:768] = np.linspace(-3.3e38, 3.4e38, 256), 1e-34
    got = subject.get(sum_of(subject, format, grads).decode())
    np.testing.assert_allclose(
        got, [np.nan, np.inf, -np.inf, np.nan, *grads[:, 4:].sum(0)], rtol=0.3
    )


@pytest.mark.array_api(format="int8", kind=ss.AdamW, state="int4")
@pytest.mark.parametrize(
    ("format", "kind", "state"),
    [
        ("fp32", ss.AdamW, "fp32"),
        ("bf16", ss.AdamW, "int4"),
        ("int8", ss.AdamW, "int8"),
        ("int8", ss.AdamW, "int4"),
        ("int8", ss.LAMB, "int4"),
        ("int8", ss.Muon, "fp32"),
    ],
    ids=lambda it: getattr(it, "__name__", it),
)
def test_a_step_from_the_store_is_that_from_its_decoded_copy(subject, format, kind, state, rng):
    start, *grads = rng.normal(size=(3, 28, SIZE // 28))
    results, norms = [], []
    for decode in (False, True):
        optimizer = subject.optimizer(kind, lr=0.1, state=state, max_grad_norm=1.0)
        accumulator = filled(subject, format, grads)
        param = optimizer.step(subject.put(start), accumulator.pop() if decode else accumulator)
        assert (accumulator.count, optimizer.last_step.fused) == (0, subject.fused)
        (
            results.append(subject.get(param) - np.float32(start)),
            norms.append(optimizer.last_step.grad_norm),
        )
    assert relative_error(*results) < 1e-3 and norms[0] == pytest.approx(norms[1], rel=1e-3)
    true_norm = np.linalg.norm(np.average(grads, axis=0, weights=[1, 2]))
    assert norms[0] == pytest.approx(true_norm, rel=1e-3)


@pytest.mark.parametrize("format", ERRORS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_one_bad_micro_batch_skips_the_whole_step(subject, format, value, rng):
    grads = rng.normal(size=(3, SIZE))
    grads[0, -1] = value
    optimizer, accumulator = subject.optimizer(eps=1.0), filled(subject, format, grads)
    with pytest.warns(ss.SlimstepWarning, match="skipped"):
        param = optimizer.step(subject.put(np.zeros(SIZE)), accumulator)
        report = optimizer.last_step
        assert (report.skipped, report.nonfinite, subject.get(param).any()) == (True, 1, False)
        accumulator.add(subject.put(grads[1]))
        param = optimizer.step(param, accumulator)  # A GPU's warning comes one step later.
    error = relative_error(subject.get(param), oracle.trained(0, grads[1:2], eps=1.0))
    assert optimizer.step_count == 1 and error < max(ERRORS[format], 1e-5)


def sum_of(subject, format, grads):
    """A `GradientSum` of these gradients."""
    store, device = GradientStore(format, None, None), device_of(subject.put(0.0), subject.name)
    store.allocate([("w", "w", device, store.layout(grads[0].shape, "float32", is_small=False))])
    for grad in grads:
        store.sums["w"].add(subject.put(grad), 1.0, key=1, steps=0)
    return store.sums["w"]


@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_a_pending_factor_reaches_every_use_of_a_sum(subject, format, rng):
    a, b, c = rng.normal(size=(3, SIZE))
    total = sum_of(subject, format, [a])

    def check(expected):
        assert relative_error(subject.get(total.decode()), expected) < 2 * ERRORS[format]
        assert float(total.norm()) == pytest.approx(np.linalg.norm(expected), rel=1e-3)

    total.scale(-3.0), total.scale(subject.put(0.5))
    check(-1.5 * a)
    total.add(subject.put(b), 2.0, key=1, steps=0)
    check(2 * b - 1.5 * a)
    total.scale(np.nan)
    assert float(total.norm()) == np.inf
    total.assign(subject.put(c * 1e-30), key=1, steps=0)
    check(c * 1e-30)
    total.clear()
    assert float(total.norm()) == 0 and not subject.get(total.decode()).any()


@pytest.mark.parametrize("kind", [ss.SGD, ss.LARS, ss.Adafactor], ids=lambda it: it.__name__)
def test_a_step_takes_each_sums_own_factor(subject, kind, rng):
    """The middle tensor has no gradient in the second step."""
    names, factors = "abc", {"a": 100.0, "b": 1.0, "c": -0.01}
    start, *rounds = rng.normal(size=(3, 3, 28, SIZE // 28))
    results = []
    for is_pending in (True, False):
        optimizer = subject.optimizer(kind, lr=0.1, max_grad_norm=1.0)
        params = dict(zip(names, map(subject.put, start)))
        accumulator = ss.GradientAccumulator(format="bf16", backend=subject.name)
        for number, grads in enumerate(rounds):
            grads = dict(zip(names, map(subject.put, grads)))
            accumulator.add(grads | {"b": None} if number else grads)
            for name, total in accumulator._sums().items():
                if total:
                    total.scale(subject.put(factors[name]) if number else factors[name])
            params = optimizer.step(params, accumulator if is_pending else accumulator.pop())
        results.append(np.stack([subject.get(params[name]) for name in names]) - np.float32(start))
    for got, expected in zip(*results):
        assert relative_error(got, expected) < 2e-3
