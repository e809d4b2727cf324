"""How a tensor is divided into blocks, so that no block crosses a shard.

A block is a box, and the blocks form a grid with the tensor's rank. An array with an entry for
each block has the grid's shape, so it takes the tensor's sharding wherever the number of shards
divides the grid. The grid follows from the shape and not from the mesh, so a checkpoint fits any.
"""

import math
from dataclasses import dataclass

import jax.numpy as jnp

from ..core.arrays import Array, ceil_div
from ..core.kernels.kernel import Buffer
from ..core.quantization.formats import factor_shape

Shape = tuple[int, ...]

#: The block lengths that have fused kernels. At the smallest, scales add a sixteenth to 8-bit codes.
FUSED_BLOCKS = (256, 128, 64)
_LEAST_BLOCK = FUSED_BLOCKS[-1]
#: A block exceeds its format's length only in a narrow tensor whose rows have no smaller divisor.
_LARGEST_BLOCK = 4096


def largest_divisor(number: int, limit: int) -> int:
    """The largest divisor of `number` that is at most `limit`, or 1."""
    return next(it for it in range(max(1, min(number, limit)), 0, -1) if number % it == 0)


@dataclass(frozen=True)
class Tiling:
    """The blocks of one tensor, which has at least one axis.

    The last axis consists of equal `segments`, each padded to whole blocks of `width` elements.
    Along the other axes, blocks divide the tensor exactly.
    """

    shape: Shape
    grid: Shape
    width: int
    segments: int

    @classmethod
    def of(cls, shape: Shape, grid: Shape) -> "Tiling":
        """Return the tiling with this grid. A shard of the tensor and of the grid gives the same blocks."""
        length, count = shape[-1], grid[-1]
        width = 2 * ceil_div(length, 2 * count) if length % count else length // count
        return cls(shape, grid, width, math.gcd(length, count))

    @classmethod
    def flat(cls, size: int, block: int) -> "Tiling":
        """Return the tiling that the other front ends use: consecutive blocks of a vector."""
        return cls((size,), (ceil_div(size, block),), block, 1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def box(self) -> Shape:
        """The shape of a block."""
        return (*(a // b for a, b in zip(self.shape[:-1], self.grid)), self.width)

    @property
    def block(self) -> int:
        return math.prod(self.box)

    @property
    def padded(self) -> bool:
        return self.grid[-1] * self.width != self.shape[-1]

    @property
    def is_whole(self) -> bool:
        """Whether the grid divides every axis but the last, and is no longer than that one."""
        return self.grid[-1] <= self.shape[-1] and not any(
            map(int.__mod__, self.shape[:-1], self.grid)
        )

    def shape_of(self, buffer: Buffer) -> Shape:
        """The shape of the array that holds a buffer."""
        if buffer.per == "block":
            return self.grid
        # Each block's packed codes start in a byte of their own.
        blocks, rest = divmod(self.shape[-1] // self.segments, self.width)
        length = blocks * self.box_of(buffer)[-1] + buffer.length(rest, self.width)
        return (*self.shape[:-1], self.segments * length)

    def box_of(self, buffer: Buffer) -> Shape:
        """The shape of one block's entries in that array."""
        if buffer.per == "block":
            return (1,) * len(self.grid)
        return (*self.box[:-1], buffer.length(self.width, self.width))

    def to_blocks(self, x: Array, buffer: Buffer) -> Array:
        """Return a buffer's array with two axes for each of the tensor's: the grid's and the box's."""
        box = self.box_of(buffer)
        if self.padded and buffer.per == "element":
            x = x.reshape(*self.shape[:-1], self.segments, -1)
            x = resized(x, self.grid[-1] // self.segments * box[-1])
        return x.reshape([it for pair in zip(self.grid, box) for it in pair])

    def from_blocks(self, x: Array, buffer: Buffer) -> Array:
        """The inverse of `to_blocks`."""
        shape = self.shape_of(buffer)
        if self.padded and buffer.per == "element":
            x = resized(x.reshape(*shape[:-1], self.segments, -1), shape[-1] // self.segments)
        return x.reshape(shape)


def array_shape(buffer: Buffer, tiling: Tiling | None, shape: Shape) -> Shape:
    """Return the shape of a buffer's array, for a parameter of this shape that may have no blocks."""
    if buffer.factored:
        return factor_shape(buffer.per, shape)
    return tiling.shape_of(buffer) if tiling else shape


def resized(x: Array, length: int) -> Array:
    """Return x with its last axis cut short, or padded with zeros."""
    if length <= x.shape[-1]:
        return x[..., :length]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length - x.shape[-1])])


def _width(length: int, rows: int, block: int) -> int:
    """Return a block's extent along the last axis, in a shard with `rows` rows of this length."""
    power = math.gcd(length, block)
    if power >= _LEAST_BLOCK or (power >= 16 and rows % (_LEAST_BLOCK // power) == 0):
        return power
    width = largest_divisor(length, block)
    is_small = width * largest_divisor(rows, block // width) < block // 2
    # If no divisor will do, the blocks are padded.
    return block if is_small and width < _LEAST_BLOCK < length else width


def _extent(length: int, inner: int, block: int) -> int:
    """Return a block's extent along another axis, if it has `inner` elements along the later ones."""
    if inner >= _LEAST_BLOCK:
        return 1
    for extent in math.gcd(length, block // inner), largest_divisor(length, block // inner):
        if extent * inner >= _LEAST_BLOCK:
            return extent
    longer = range(block // inner + 1, min(length, _LARGEST_BLOCK // inner) + 1)
    return next((it for it in longer if length % it == 0), extent)


def _tiling_within(shape: Shape, parts: Shape, block: int) -> Tiling:
    """Return blocks of about `block` elements, which stay whole if each axis is split into `parts`."""
    *lengths, last = (length // count for length, count in zip(shape, parts))
    inner = _width(last, math.prod(lengths), block)
    grid = [ceil_div(last, inner) * parts[-1]]
    for axis in reversed(range(len(lengths))):
        extent = _extent(lengths[axis], inner, block)
        grid, inner = [shape[axis] // extent, *grid], inner * extent
    return Tiling.of(shape, tuple(grid))


def choose_tiling(shape: Shape, block: int, shards: int) -> Tiling:
    """Return a tiling whose every axis can be split in any number of ways that divides `shards`.

    Blocks lie within a row if rows are long enough. A factor of 3 is allowed for too, if it is free.
    """
    tilings = [
        _tiling_within(shape, tuple(math.gcd(length, ways) for length in shape), block)
        for ways in (3 * shards, shards)
    ]
    return max(
        tilings,
        key=lambda it: (
            it.width in FUSED_BLOCKS,
            min(it.block, _LEAST_BLOCK),
            it.block <= block,
            not it.padded,
        ),
    )
