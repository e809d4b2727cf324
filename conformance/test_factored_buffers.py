"""Kernels with a buffer for each row, column or matrix, against NumPy in float64."""

import functools
import math

import numpy as np
import pytest

from slimstep.backends import Batch, Buffer, Kernel
from slimstep.conformance.subject import rounded
from slimstep.core.runtime import batches
from slimstep.core.runtime.device import device_of
from slimstep.core.runtime.executor import Operands, TensorTable, executor_for

AXES = {"row": 2, "column": 1, "matrix": (1, 2)}
#: Matrices, rows and columns. Widths fall on both sides of a vector's, a block's and a chunk's.
SHAPES = [
    (1, 1, 1), (1, 700, 1), (1, 1, 700), (500, 1, 1), (1, 1500, 3), (600, 3, 3), (3, 5, 17),
    (2, 37, 117), (1, 9, 256), (2, 7, 768), (1, 3, 4099), (40, 2, 65),
]  # fmt: skip
#: These take several threads, pieces or chunks, some of which end within a row.
LARGE_SHAPES = [(1, 181, 768), (1, 2, 70001), (3, 211, 209), (1, 45000, 3), (15000, 3, 3)]


@functools.cache
def squares_kernel(dtype="float32", grad=None):
    """The first pass of a factored second moment."""

    def function(ops, inputs, scalars):
        return dict.fromkeys(AXES, inputs["grad"] * inputs["grad"] + scalars["eps"])

    buffers = {per: Buffer(dtype, per, "write", "scratch") for per in AXES}
    buffers["grad"] = Buffer(grad or dtype, access="read", role="gradient")
    return Kernel(f"sums of squares in {dtype}", function, buffers)


@functools.cache
def mixed_kernel(sums_peaks=False):
    """Reads and sums factored buffers, beside all that other kernels do."""

    def function(ops, inputs, scalars):
        factor = inputs["row"] / ops.sqrt(inputs["matrix"] + 1.0) * inputs["column"]
        finite = ops.all_finite(inputs["grad"])
        change = ops.where(finite, inputs["grad"], 0.0) * factor * inputs["scale"]
        peak = ops.from_bits(ops.block_max(ops.bits(ops.abs(change))))
        return {
            "param": inputs["param"] + change,
            "scale": peak,
            "by_row": change + 1.0,
            "by_column": ops.abs(change) - (peak if sums_peaks else inputs["scale"]),
            "by_matrix": scalars["eps"],
            "factors": factor,
        }

    buffers = {
        "param": Buffer("float32", role="weight"),
        "grad": Buffer("float32", access="read", role="gradient"),
        "unused": Buffer("float32", "row", "read"),
        "scale": Buffer("float32", "block"),
        **{per: Buffer("float32", per, "read") for per in AXES},
        **{f"by_{per}": Buffer("float32", per, "write") for per in AXES},
    }
    return Kernel("a mix of factored buffers", function, buffers, 128, ("factors",))


def make_values(kernel, shape, rng):
    """Every buffer, flat. What is only written starts as NaN."""
    values = {}
    for name, buffer in kernel.buffers.items():
        length = buffer.length(math.prod(shape), kernel.block, matrix_shape=shape[1:])
        x = rng.uniform(0.5, 2, length) if buffer.role == "state" else rng.normal(size=length)
        values[name] = rounded(x * (np.nan if buffer.access == "write" else 1), buffer.element)
    return values


def expected_of(kernel, shape, values):
    """Each result, and the sum of the magnitudes of its terms, to which an error is relative."""
    grad = values["grad"].reshape(shape)
    if "param" not in values:
        return {per: 2 * [(grad**2 + 0.25).sum(axis).ravel()] for per, axis in AXES.items()}
    matrices, size = shape[0], grad.size
    factor = values["row"].reshape(matrices, -1, 1) * values["column"].reshape(matrices, 1, -1)
    factor = factor / np.sqrt(values["matrix"].reshape(matrices, 1, 1) + 1)

    def by_block(x):
        return np.repeat(x, kernel.block)[:size].reshape(shape)

    change = np.where(np.isfinite(grad), grad, 0) * factor * by_block(values["scale"])
    peak = np.maximum.reduceat(np.abs(change).ravel(), np.arange(0, size, kernel.block))
    offset = by_block(peak if kernel is mixed_kernel(True) else values["scale"])
    terms = {
        "row": (change + 1, np.abs(change) + 1),
        "column": (np.abs(change) - offset, np.abs(change) + offset),
        "matrix": 2 * [np.full(shape, 0.25)],
    }
    return {
        "param": (
            values["param"] + change.ravel(),
            np.abs(values["param"]) + by_block(peak).ravel(),
        ),
        "scale": (peak, peak),
        "factors": 2 * [factor.sum()],
        **{f"by_{per}": [x.sum(AXES[per]).ravel() for x in terms[per]] for per in AXES},
    }


def run(subject, kernel, shapes, values, direct=True, put=None):
    """What one call leaves in each tensor's buffers and totals."""
    put = put or (lambda name, x: subject.put(x, kernel.buffers[name].element))
    arrays = {name: [put(name, it[name]) for it in values] for name in kernel.buffers}
    device, zeros = device_of(arrays["grad"][0], subject.name), [0] * len(shapes)
    sizes, matrix_shapes = list(map(math.prod, shapes)), [shape[1:] for shape in shapes]
    batch = Batch(sizes, arrays, [{"eps": 0.25}], zeros, zeros, matrix_shapes=matrix_shapes)
    totals = batches.run(device, kernel, batch, direct)
    sums = batches.tensor_totals(totals) if totals else [[]] * len(shapes)
    return [
        {name: read(subject, arrays[name][at]) for name in kernel.buffers}
        | dict(zip(kernel.totals, sums[at]))
        for at in range(len(shapes))
    ]


def read(subject, array):
    return array.astype(np.float64) if isinstance(array, np.ndarray) else subject.get(array)


def check(kernel, shapes, values, results, tolerance=1e-6):
    for shape, given, got in zip(shapes, values, results, strict=True):
        for name, (expected, scale) in expected_of(kernel, shape, given).items():
            allowed = tolerance * (10 if name in kernel.totals else 1) * scale
            assert np.all(np.abs(np.ravel(got[name]) - expected) <= allowed), (shape, name)
        for name in kernel.buffers.keys() - kernel.written:
            np.testing.assert_array_equal(np.ravel(got[name]), given[name])


every_kernel = pytest.mark.parametrize("make", [squares_kernel, mixed_kernel], ids=["sum", "mixed"])


@every_kernel
def test_factored_buffers_of_any_shape(subject, make, rng):
    shapes = SHAPES + LARGE_SHAPES
    values = [make_values(make(), shape, rng) for shape in shapes]
    check(make(), shapes, values, run(subject, make(), shapes, values))
    if subject.backend.compile_factored and subject.fused:
        assert device_of(subject.put([0.0]), subject.name).launcher(make())


@every_kernel
def test_factored_buffers_of_random_shapes(subject, make, rng):
    drawn = np.exp(rng.uniform(0, np.log([40, 300, 1200]), (400, 3))).astype(int).tolist()
    shapes = [tuple(shape) for shape in drawn if math.prod(shape) < 12_000][:60]
    values = [make_values(make(), shape, rng) for shape in shapes]
    check(make(), shapes, values, run(subject, make(), shapes, values))


@pytest.mark.parametrize(("dtype", "grad"), [("float64", "float64"), ("float32", "bfloat16")])
def test_sums_of_other_dtypes(subject, dtype, grad, rng):
    subject.need(grad)
    kernel = squares_kernel(dtype, grad)
    values = [make_values(kernel, shape, rng) for shape in SHAPES]
    results = run(subject, kernel, SHAPES, values)
    check(kernel, SHAPES, values, results, 1e-14 if dtype == "float64" else 1e-6)


def test_sums_that_depend_on_a_blocks_extremes(subject, rng):
    kernel = mixed_kernel(True)
    values = [make_values(kernel, shape, rng) for shape in SHAPES]
    check(kernel, SHAPES, values, run(subject, kernel, SHAPES, values))


def test_a_sum_of_many_equal_terms_is_accurate(subject, rng):
    """Their rounding errors all go the same way."""
    kernel, shapes = squares_kernel(), [(1, 50257, 3), (1, 3, 50257), (1, 50257, 16)]
    values = [make_values(kernel, shape, rng) for shape in shapes]
    for given in values:
        given["grad"][:] = np.float32(0.3)
    check(kernel, shapes, values, run(subject, kernel, shapes, values))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_nonfinite_value_reaches_its_own_sums_alone(subject, bad, rng):
    shapes = [(2, 37, 117), (2, 7, 768), (600, 3, 3)]
    for kernel in (squares_kernel(), mixed_kernel()):
        values = [make_values(kernel, shape, rng) for shape in shapes]
        for given in values:
            given["grad"][[5, 4200]] = bad
        results = run(subject, kernel, shapes, values)
        if kernel is mixed_kernel():  # It leaves them out, which takes a fused kernel a second try.
            check(kernel, shapes, values, results)
            continue
        for shape, given, got in zip(shapes, values, results):
            for name, (expected, _) in expected_of(kernel, shape, given).items():
                np.testing.assert_allclose(got[name], expected, rtol=1e-6)


@pytest.mark.array_api
def test_staged_factored_buffers(subject, rng, monkeypatch):
    """In pieces that end anywhere, from a transposed gradient and factors on the host."""
    kernel, shapes = mixed_kernel(), [(1, 400, 3), (150, 3, 3), (2, 9, 117), (2, 2, 700)]
    values = [make_values(kernel, shape, rng) for shape in shapes]
    device = device_of(subject.put([0.0]), subject.name)
    monkeypatch.setattr(device, "piece", 256)
    monkeypatch.setattr(batches, "STAGING", 256)
    monkeypatch.setattr(batches, "OFFLOAD_STAGING", 384)

    for on_host in (False, True):

        def put(name, x, on_host=on_host):
            if name == "grad":
                transposed = subject.put(x.reshape(-1, 2).T.copy())
                return device.xp.permute_dims(transposed, (1, 0))
            return (
                x.astype("float32") if on_host and kernel.buffers[name].factored else subject.put(x)
            )

        check(kernel, shapes, values, run(subject, kernel, shapes, values, False, put))


def test_a_bound_factored_kernel_repeats_its_bits(subject, rng, monkeypatch):
    """Whatever the threads, and whichever other tensors take part."""
    kernel, shapes = squares_kernel(), [(1, 500, 768), (600, 3, 3), (2, 150, 333)]
    values = [make_values(kernel, shape, rng) for shape in shapes]
    device, zeros = device_of(subject.put([0.0]), subject.name), [0] * len(shapes)
    sizes, matrix_shapes = list(map(math.prod, shapes)), [shape[1:] for shape in shapes]
    table = TensorTable(kernel, True, sizes, zeros, zeros, matrix_shapes=matrix_shapes)
    launch = executor_for(device, device.launcher(kernel)).bind([table])
    first = None
    for threads, active in ((1, [0, 1, 2]), (3, [0, 2]), (2, [1, 2])):
        monkeypatch.setenv("SLIMSTEP_NUM_THREADS", str(threads))
        arrays = {name: [subject.put(values[at][name]) for at in active] for name in kernel.buffers}
        launch([Operands(active, arrays, {})], [{"eps": 0.25}], True)
        got = [
            {name: subject.get(it[n]) for name, it in arrays.items()} for n in range(len(active))
        ]
        first = first or got
        np.testing.assert_equal(got, [first[at] for at in active])
    check(kernel, shapes, values, first)
