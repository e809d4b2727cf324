"""Reads and writes factored buffers on the portable path, a run of elements at a time.

For such a buffer a tensor is viewed as three axes, with an entry for each index of the first and
the last: see `Buffer.axes`. Reading broadcasts along the middle axis, and writing sums over it.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from array_api_compat import device, is_writeable_array

from ..arrays import Array, Namespace, Scalar
from .kernel import Buffer, Kernel, MatrixShape
from .ops import Ops

#: The most terms in one call of a library's `sum`. Some libraries add in sequence, which loses
#: digits.
_TERMS = 32


@functools.cache
def expanded(kernel: Kernel) -> Kernel:
    """Return the kernel with each factored buffer replaced by one with an entry per element."""
    if not kernel.factored:
        return kernel

    def function(
        ops: Ops, inputs: Mapping[str, Array], scalars: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        results = dict(kernel.function(ops, inputs, scalars))
        return results | {n: ops.convert(results[n], buffers[n].element) for n in kernel.summed}

    buffers = {
        name: dataclasses.replace(buffer, per="element", role="scratch")
        if buffer.factored
        else buffer
        for name, buffer in kernel.buffers.items()
    }
    return dataclasses.replace(kernel, function=function, buffers=buffers)


def piece_length(limit: int, block: int, matrix_shape: MatrixShape) -> int:
    """Return a length of whole blocks up to `limit`, and of whole matrices or rows if possible."""
    units = (math.lcm(block, it) for it in (math.prod(matrix_shape), matrix_shape[1], 1))
    return next(limit - limit % unit for unit in units if unit <= limit)


class _Box(NamedTuple):
    """A run of elements that forms a box along the three axes, and so has consecutive entries."""

    start: int
    shape: tuple[int, int, int]
    #: Its first index along the middle axis, and its first entry.
    term: int
    entry: int


def _boxes(terms: int, width: int, start: int, stop: int) -> Iterator[_Box]:
    """Yield the boxes that cover elements [start, stop), in order. There are at most five."""
    while start < stop:
        line, offset = divmod(start, width)
        (outer, term), left = divmod(line, terms), stop - start
        if offset or left < width:
            shape = 1, 1, min(width - offset, left)
        elif term or left < terms * width:
            shape = 1, min(terms - term, left // width), width
        else:
            shape = left // (terms * width), terms, width
        yield _Box(start, shape, term, outer * width + offset)
        start += shape[0] * shape[1] * shape[2]


def joined(xp: Namespace, vectors: list[Array]) -> Array:
    return vectors[0] if len(vectors) == 1 else xp.concat(vectors)


def broadcast(
    xp: Namespace,
    buffer: Buffer,
    matrix_shape: MatrixShape,
    entries: Callable[[int, int], Array],
    start: int,
    stop: int,
) -> Array:
    """Return the entry for each of elements [start, stop). `entries` reads a run of the buffer."""
    parts = []
    for box in _boxes(*buffer.axes(matrix_shape), start, stop):
        outer, _, width = box.shape
        run = xp.reshape(entries(box.entry, box.entry + outer * width), (outer, 1, width))
        parts.append(xp.reshape(xp.broadcast_to(run, box.shape), (-1,)))
    return joined(xp, parts)


def _sum(xp: Namespace, x: Array) -> Array:
    """Sum over the middle axis as a tree, `_TERMS` at a time."""
    outer, terms, width = x.shape
    if terms <= _TERMS:
        return xp.sum(x, axis=1)
    whole = terms - terms % _TERMS
    folded = xp.sum(xp.reshape(x[:, :whole, :], (outer, _TERMS, whole // _TERMS, width)), axis=1)
    total = _sum(xp, folded)
    return total + xp.sum(x[:, whole:, :], axis=1) if whole < terms else total


class Sums:
    """Sums a tensor's values into one factored buffer, as they arrive in order.

    It keeps only the unfinished sums, and their rounding errors.
    """

    def __init__(self, xp: Namespace, buffer: Buffer, matrix_shape: MatrixShape) -> None:
        self._xp, (self._terms, self._width) = xp, buffer.axes(matrix_shape)
        self._position = 0
        self._open: Array = None
        #: How many entries have been returned.
        self.finished = 0

    def add(self, values: Array) -> Array | None:
        """Add the next values, and return the entries that they complete, if any."""
        xp, start, done = self._xp, self._position, []
        self._position += values.shape[0]
        for box in _boxes(self._terms, self._width, start, self._position):
            outer, terms, width = box.shape
            run = values[box.start - start : box.start - start + outer * terms * width]
            sums = xp.reshape(_sum(xp, xp.reshape(run, box.shape)), (-1,))
            if terms < self._terms:
                sums = self._carry(sums, box.entry % self._width, first=box.term == 0)
            if box.term + terms == self._terms:
                done.append(sums)
                self.finished += outer * width
        return joined(xp, done) if done else None

    def _carry(self, sums: Array, start: int, first: bool) -> Array:
        """Add to the unfinished sums from `start` on, with Kahan's compensation."""
        xp, stop, error = self._xp, start + sums.shape[0], self._xp.zeros_like(sums)
        if self._open is None:
            self._open = xp.zeros((2, self._width), dtype=sums.dtype, device=device(sums))
        if not first:
            before, term = self._open[0, start:stop], sums - self._open[1, start:stop]
            sums = before + term
            error = xp.where(xp.isfinite(sums), (sums - before) - term, error)
        both = xp.stack([sums, error])
        if stop - start == self._width:
            self._open = both
        elif is_writeable_array(self._open):
            self._open[:, start:stop] = both
        else:
            after = [self._open[:, stop:]] if stop < self._width else []
            self._open = xp.concat([self._open[:, :start], both, *after], axis=1)
        return sums
