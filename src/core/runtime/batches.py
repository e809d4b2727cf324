"""Run a kernel on a batch: fused where possible, otherwise piece by piece in bounded memory."""

import functools
import itertools
import math
from collections.abc import Mapping

from array_api_compat import array_namespace

from ..arrays import Array, Scalar, pieces, read_run, size_of, write_run
from ..kernels import factored, reference
from ..kernels.kernel import Batch, Kernel, Launcher, MatrixShape, Totals
from ..quantization.rounding import int32
from .device import Device, device_of, to_host
from .offload import wait_for_writers

#: The elements that are copied at a time for a fused kernel, if an array is not contiguous and
#: aligned.
STAGING = 1 << 19
#: The same for offloaded arrays. It is larger, as each piece waits for the device. At 40 bytes an
#: element, as for amsgrad on float64 weights, a piece and its results take 160 MiB.
OFFLOAD_STAGING = 1 << 21


def run(device: Device, kernel: Kernel, batch: Batch, direct: bool) -> Totals | None:
    """Run a kernel on non-empty tensors. `direct` says that all arrays are contiguous and aligned."""
    with device.guard():
        launcher = device.launcher(kernel)
        if launcher and direct:
            totals = launcher(batch)
            device.mark_written(kernel, batch.arrays)
            return totals
        if kernel.factored:
            kernel.check_shapes(batch.sizes, batch.matrix_shapes)
            launcher = device.launcher(factored.expanded(kernel))
        rows = [_run_in_pieces(device, kernel, launcher, batch, i) for i in range(len(batch.sizes))]
        if not kernel.totals:
            return None
        partials = array_namespace(rows[0][0]).concat([part for parts in rows for part in parts])
    counts = (sum(part.shape[0] for part in parts) for parts in rows)
    return Totals(partials, list(itertools.accumulate(counts)))


def run_one(
    device: Device,
    kernel: Kernel,
    arrays: dict[str, Array],
    size: int,
    scalars: Mapping[str, Scalar] | None = None,
    key: int = 0,
    pinned: Mapping[str, int] | None = None,
    matrix_shape: MatrixShape | None = None,
) -> Totals | None:
    """Run one tensor. An array that cannot be written is replaced in `arrays` by its result.

    `pinned` has the addresses of any arrays on the host that the device can use in place.
    """
    if size == 0:
        return None
    written = kernel.written
    columns = {name: [arrays[name]] for name in kernel.buffers}
    addresses = {name: [address] for name, address in (pinned or {}).items()}
    shapes = [matrix_shape] if matrix_shape else []
    batch = Batch([size], columns, [scalars or {}], [0], [key], addresses, matrix_shapes=shapes)
    direct = all(
        device.holds(arrays[name]) and device.direct(arrays[name], name in written)
        for name in kernel.buffers.keys() - addresses.keys()
    )
    totals = run(device, kernel, batch, direct)
    arrays.update({name: batch.arrays[name][0] for name in written})
    return totals


def _run_in_pieces(
    device: Device, kernel: Kernel, launcher: Launcher | None, batch: Batch, index: int
) -> list[Array]:
    """Run one tensor a piece at a time, and return each piece's partial sums.

    Offloaded arrays are staged through the device. Factored buffers are broadcast and summed here,
    so `launcher` is for the expanded kernel.
    """
    xp = device.xp
    arrays = {name: device.gather(batch.arrays[name][index]) for name in kernel.buffers}
    scalars = batch.scalars[batch.rows[index]]
    offloaded = {name: array for name, array in arrays.items() if not device.holds(array)}
    wait_for_writers(offloaded.values())
    rebuilt: dict[str, list[Array]] = {
        name: []
        for name in kernel.written
        if name not in offloaded and not device.writable(arrays[name])
    }
    length = (OFFLOAD_STAGING if offloaded else STAGING) if launcher else device.piece
    if kernel.factored:
        length = factored.piece_length(length, kernel.block, batch.matrix_shapes[index])
    plain, partials = factored.expanded(kernel), []
    summed = {
        name: factored.Sums(xp, kernel.buffers[name], batch.matrix_shapes[index])
        for name in kernel.summed
    }

    def stored(name: str, start: int, stop: int) -> Array:
        if name in offloaded:
            return device.to_device(arrays[name][start:stop])
        return read_run(xp, arrays[name], start, stop)

    def read(name: str, start: int, stop: int) -> Array:
        buffer = kernel.buffers[name]
        if not buffer.factored:
            vector = stored(name, *(buffer.length(at, kernel.block) for at in (start, stop)))
            return _plain_copy(device, vector) if launcher and name not in offloaded else vector
        if name in summed:
            return device.zeros(stop - start, buffer.element)
        entries = functools.partial(stored, name)
        vector = factored.broadcast(xp, buffer, batch.matrix_shapes[index], entries, start, stop)
        return _plain_copy(device, vector) if launcher else vector

    for start, stop in pieces(batch.sizes[index], length):
        vectors = {name: read(name, start, stop) for name in arrays}
        key = int32(batch.keys[index] + start // kernel.block)
        if launcher:
            columns = {name: [vector] for name, vector in vectors.items()}
            totals = launcher(Batch([stop - start], columns, [scalars], [0], [key], {}, batch.live))
            outputs = {name: columns[name][0] for name in kernel.written}
            partials += [totals.partials] if totals else []
        else:
            outputs, sums = reference.evaluate(
                device.ops(), plain, vectors, stop - start, key, scalars, device.native
            )
            partials += [xp.stack(sums)[None, :]] if sums else []
            # An output may be a view of an input, so all are copied before any is written.
            outputs = {name: device.copy(output) for name, output in outputs.items()}
        for name, output in outputs.items():
            if name not in summed:
                first = kernel.buffers[name].length(start, kernel.block)
            else:
                first = summed[name].finished
                if (output := summed[name].add(output)) is None:
                    continue
            if name in offloaded:
                place = slice(first, first + output.shape[0])
                to_host(arrays[name])[place] = device.backend.to_host(output)
            elif name in rebuilt:
                rebuilt[name].append(output)
            else:
                write_run(xp, arrays[name], first, output)
    for name, parts in rebuilt.items():
        whole = xp.reshape(xp.concat(parts), arrays[name].shape)
        batch.arrays[name][index] = device.scatter(whole, batch.arrays[name][index])
    return partials


def _plain_copy(device: Device, vector: Array) -> Array:
    """A copy that is contiguous, aligned and in the machine's byte order."""
    dtype = device.xp.result_type(vector.dtype, vector.dtype)
    plain = device.xp.empty((size_of(vector),), dtype=dtype, device=device.native)
    plain[...] = vector
    return plain


def batch_totals(totals: Totals) -> Array:
    """Return each total summed over the batch, as a vector that stays on its device."""
    device = device_of(totals.partials)
    with device.guard():
        return device.xp.sum(totals.partials, axis=0)


def tensor_totals(totals: Totals) -> list[list[float]]:
    """Return each tensor's totals, on the host."""
    rows, zeros = to_host(totals.partials).tolist(), [[0.0] * totals.partials.shape[1]]
    return [
        [math.fsum(column) if math.isfinite(sum(column)) else sum(column) for column in zip(*part)]
        for part in (rows[a:b] or zeros for a, b in itertools.pairwise([0, *totals.ends]))
    ]
