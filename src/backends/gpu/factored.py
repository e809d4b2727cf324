"""How a GPU goes through a kernel with factored buffers. factored.h is the device's side.

A buffer that is read costs the loop over blocks one load. One that is summed takes two passes before
that loop: warps sum tiles of the tensor, and then the tiles' partial sums are merged in order.
"""

import dataclasses
import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ...core.arrays import ceil_div
from ...core.kernels.kernel import Kernel, MatrixShape
from .templates import CHUNK, fill

#: The columns and the rows that one lane takes of a tile.
SLOTS, STEPS = 8, 64


class Pass(enum.Enum):
    TILES = enum.auto()
    MERGE = enum.auto()
    BLOCKS = enum.auto()


@functools.cache
def passes(kernel: Kernel) -> list[tuple[Kernel, Pass]]:
    """Return a kernel's passes, each with the kernel that it runs. The tiles must finish first."""
    if not kernel.summed:
        return [(kernel, Pass.BLOCKS)]
    buffers = {name: it for name, it in kernel.buffers.items() if name not in kernel.summed}
    rest = dataclasses.replace(kernel, buffers=buffers)
    last = [(rest, Pass.BLOCKS)] if rest.written or rest.totals else []
    return [(kernel, Pass.TILES), (kernel, Pass.MERGE), *last]


def _power_of_two(least: int, limit: int) -> int:
    return min(1 << (least - 1).bit_length(), limit)


class Stack(NamedTuple):
    """A tensor's matrices, and how they are cut into tiles."""

    matrices: int
    rows: int
    columns: int
    #: The lanes along a row and along a column. Any others of a warp take further matrices.
    across: int
    down: int
    #: The tiles along a row and along a column.
    bands: int
    strips: int

    @classmethod
    def of(cls, size: int, matrix_shape: MatrixShape) -> "Stack":
        rows, columns = matrix_shape
        across = _power_of_two(ceil_div(columns, SLOTS), 32)
        down = _power_of_two(ceil_div(rows, SLOTS), 32 // across)
        tiles = ceil_div(columns, across * SLOTS), ceil_div(rows, down * STEPS)
        return cls(size // (rows * columns), rows, columns, across, down, *tiles)

    def _split(self, kernel: Kernel) -> list[tuple[str, int, int]]:
        """For each summed buffer: its kind, the entries that span tiles, and how many each spans."""
        parts = {"row": self.bands, "column": self.strips, "matrix": self.bands * self.strips}
        each = {"row": self.rows, "column": self.columns, "matrix": 1}
        kinds = (kernel.buffers[name].per for name in kernel.summed)
        return [(per, self.matrices * each[per] * (parts[per] > 1), parts[per]) for per in kinds]

    def workspace(self, kernel: Kernel) -> list[int]:
        """How many partial sums each summed buffer needs room for."""
        return [entries * parts for _, entries, parts in self._split(kernel)]

    def warps(self, kernel: Kernel, which: Pass) -> int:
        if which == Pass.TILES:
            return ceil_div(self.matrices * self.across * self.down, 32) * self.bands * self.strips
        split = self._split(kernel)
        return max(1, *(n if per == "matrix" else ceil_div(n, 32) for per, n, _ in split))


def extra_cells(kernel: Kernel) -> int:
    """The number of table rows after the buffers': a `Stack`, and the addresses of partial sums."""
    return (len(Stack._fields) + len(kernel.summed)) * kernel.factored


def factored_header(kernels: Sequence[Kernel], widest: str) -> list[str]:
    if not any(kernel.factored for kernel in kernels):
        return []
    constants = f"PER_ROW, PER_COLUMN, PER_MATRIX, {SLOTS = }, {STEPS = }, REACH = {CHUNK}"
    return [f"typedef {widest} Widest;", fill("factored.h", constants=constants)]
