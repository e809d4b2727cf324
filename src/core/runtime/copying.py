"""The copying path for `offload="cpu"`: pinned arrays visit the device a piece at a time.

A GPU's kernels can also use pinned memory in place. Which way is faster depends on the card, so both
are timed once. They give the same bits.
"""

import dataclasses
import functools
import itertools
import os
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from array_api_compat import array_namespace

from ..arrays import ITEM_BYTES, Array, Scalar, ceil_div
from ..kernels.kernel import Batch, Buffer, Kernel, Totals
from ..kernels.ops import Ops
from ..quantization.rounding import int32
from .batches import run
from .device import Device
from .offload import Arena
from .placement import Offload

#: The size of each of the two buffers on the device.
BUFFER_BYTES = 48 << 20
#: Segments start at multiples of this many elements, which keeps them aligned and on whole blocks.
_GRAIN = 256


class _Segment(NamedTuple):
    """The elements [start, stop) of one of a batch's tensors, and their offset in a buffer."""

    tensor: int
    start: int
    stop: int
    offset: int


def _pieces(sizes: Sequence[int], capacity: int) -> Iterator[list[_Segment]]:
    """Pack the tensors, in order, into pieces of at most `capacity` elements."""
    piece: list[_Segment] = []
    used = 0
    for tensor, size in enumerate(sizes):
        start = 0
        while start < size:
            if used == capacity:
                yield piece
                piece, used = [], 0
            count = min(size - start, capacity - used)
            piece.append(_Segment(tensor, start, start + count, used))
            start, used = start + count, used + ceil_div(count, _GRAIN) * _GRAIN
    yield piece


def _bytes(kernel: Kernel, names: Collection[str], size: int) -> int:
    """The bytes of these buffers for a tensor of `size` elements."""
    buffers = [kernel.buffers[name] for name in names]
    return sum(it.length(size, kernel.block) * ITEM_BYTES[it.held_as] for it in buffers)


class _Pipeline:
    """One call of a kernel, with the buffers `copied` staged through two buffers on the device."""

    def __init__(self, device: Device, kernel: Kernel, batch: Batch, copied: Collection[str]):
        self._device, self._kernel, self._batch = device, kernel, batch
        grains = sum(ceil_div(size, _GRAIN) for size in batch.sizes)
        capacity = _GRAIN * min(grains, max(1, BUFFER_BYTES // _bytes(kernel, copied, _GRAIN)))
        self.pieces = list(_pieces(batch.sizes, capacity))
        self._buffers = [
            {name: self._allocate(name, capacity) for name in copied} for _ in self.pieces[:2]
        ]

    def _allocate(self, name: str, size: int) -> Array:
        buffer, xp = self._kernel.buffers[name], self._device.xp
        shape = (buffer.length(size, self._kernel.block),)
        return xp.empty(shape, dtype=getattr(xp, buffer.held_as), device=self._device.native)

    def _slice(self, name: str, vector: Array, start: int, stop: int) -> Array:
        length, block = self._kernel.buffers[name].length, self._kernel.block
        return vector[length(start, block) : length(stop, block)]

    def _original(self, name: str, it: _Segment) -> Array:
        vector = self._device.xp.reshape(self._batch.arrays[name][it.tensor], (-1,))
        return self._slice(name, vector, it.start, it.stop)

    def _on_device(self, number: int, name: str, it: _Segment) -> Array:
        if name not in (buffers := self._buffers[number % 2]):
            return self._original(name, it)
        return self._slice(name, buffers[name], it.offset, it.offset + it.stop - it.start)

    def pairs(self, number: int, names: Collection[str]) -> list[tuple[Array, Array]]:
        """Return a piece's arrays, as pairs of one on the device and one on the host."""
        cells = itertools.product(names, self.pieces[number])
        return [(self._on_device(number, *cell), self._original(*cell)) for cell in cells]

    def compute(self, number: int) -> Totals | None:
        kernel, batch, piece = self._kernel, self._batch, self.pieces[number]
        part = dataclasses.replace(
            batch,
            sizes=[it.stop - it.start for it in piece],
            arrays={
                name: [self._on_device(number, name, it) for it in piece] for name in kernel.buffers
            },
            rows=[batch.rows[it.tensor] for it in piece],
            keys=[int32(batch.keys[it.tensor] + it.start // kernel.block) for it in piece],
            addresses={},
        )
        return run(self._device, kernel, part, direct=True)


def run_copying(
    device: Device, kernel: Kernel, batch: Batch, copied: Collection[str]
) -> Totals | None:
    """Run contiguous tensors whose buffers `copied` are in pinned memory. The host does not wait."""
    copy, written = device.copy_async, [name for name in kernel.written if name in copied]
    assert copy
    with device.guard():
        pipeline = _Pipeline(device, kernel, batch, copied)
        results, count = [], len(pipeline.pieces)
        uploads = [copy(pipeline.pairs(0, copied))]
        downloads: list[Callable[[], None]] = []
        try:
            for number in range(count):
                if downloads:  # The next upload overwrites the buffer that this one reads.
                    downloads.pop()()
                if number + 1 < count:
                    uploads.append(copy(pipeline.pairs(number + 1, copied)))
                uploads.pop(0)()
                results.append(pipeline.compute(number))
                if written:
                    downloads.append(copy([it[::-1] for it in pipeline.pairs(number, written)]))
        finally:  # The buffers are freed next, for the current stream to reuse.
            for wait in uploads + downloads:
                wait()
        return _join_totals(pipeline.pieces, results) if kernel.totals else None


def _join_totals(pieces: Sequence[Sequence[_Segment]], results: Sequence[Totals | None]) -> Totals:
    ends, partials, rows = {}, [], 0
    for piece, totals in zip(pieces, results):
        assert totals
        ends.update({it.tensor: rows + end for it, end in zip(piece, totals.ends)})
        partials.append(totals.partials)
        rows += totals.partials.shape[0]
    return Totals(array_namespace(partials[0]).concat(partials), list(ends.values()))


def _swap(ops: Ops, inputs: Mapping[str, Array], _: Mapping[str, Scalar]) -> dict[str, Array]:
    return {"m": inputs["v"], "v": inputs["m"]}


#: The kernel for timing both paths. It reads and writes memory as a step does with int8 state.
_TRIAL = Kernel("the timing of offload", _swap, {"m": Buffer("int8"), "v": Buffer("int8")})


def _seconds(device: Device, work: Callable[[], object]) -> float:
    """Return the shortest of a few runs' times. The first run also compiles and allocates."""
    assert device.backend.synchronize
    times = []
    for _ in range(3):
        device.backend.synchronize(device.id)
        start = time.perf_counter()
        work()
        device.backend.synchronize(device.id)
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def _is_copying_faster(device: Device) -> bool:
    memory, size = device.host.backend.memory, 2 * BUFFER_BYTES
    assert memory
    try:
        arena = Arena(device, Offload("cpu", None), [(size, "int8")] * 2)
    except MemoryError:
        return False
    arrays = {name: [arena.zeros((size, "int8"))] for name in _TRIAL.buffers}
    addresses = {name: [memory.address(array)] for name, (array,) in arrays.items()}
    batch = Batch([size], arrays, [{}], [0], [0], addresses)
    in_place = _seconds(device, lambda: run(device, _TRIAL, batch, direct=True))
    return _seconds(device, lambda: run_copying(device, _TRIAL, batch, list(arrays))) < in_place


def should_copy(device: Device, kernel: Kernel, size: int, pinned: Collection[str]) -> bool:
    """Whether to take the copying path for `size` elements whose buffers `pinned` are pinned.

    The variable SLIMSTEP_OFFLOAD can choose. Otherwise this may wait for the device, to time it.
    """
    if (choice := os.environ.get("SLIMSTEP_OFFLOAD", "")) not in ("", "copy", "in_place"):
        raise ValueError(f'SLIMSTEP_OFFLOAD must be "copy" or "in_place", got {choice!r}')
    if kernel.factored or not (device.copy_async and device.can_pin):
        return False
    if choice:
        return choice == "copy"
    # With one piece, no copy would overlap anything.
    return _bytes(kernel, pinned, size) > BUFFER_BYTES and _is_copying_faster(device)
