"""Shares out a table's elements among programs, and launches them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from ... import TensorTable
from .layout import CHUNK, TERMS, Cell, Work
from .library import add_parts
from .target import OPTIONS, Target


def _ceil_div(x: Any, y: int) -> Any:
    return -(-x // y)


class Sums(NamedTuple):
    """The partial sums that a pass leaves for each tensor, and where their totals go."""

    #: Each tensor has a matrix of `parts` rows and `entries` columns.
    parts: Any
    entries: Any
    #: The dtype of the partial sums, and that of their totals.
    dtype: str
    result: str
    #: The column of the call's table that has the totals' address.
    column: int
    #: The entries that one program of `add_parts` takes.
    across: int


class Pass:
    """One launch over the elements of all of a table's tensors, and one that adds up its sums."""

    def __init__(
        self, target: Target, function: Any, tile: Mapping[str, int], programs: Any, sums: Sums
    ) -> None:
        self._target, self._function, self._tile, self._sums = target, function, tile, sums
        lengths = sums.parts * sums.entries
        work = np.empty((len(programs), len(Work)), np.int64)
        work[:, Work.END] = programs.cumsum()
        work[:, Work.ADD_END] = _ceil_div(sums.entries, sums.across).cumsum()
        work[:, Work.OFFSET] = lengths.cumsum() - lengths
        work[:, Work.PARTS], work[:, Work.ENTRIES] = sums.parts, sums.entries
        self._work, self._ends, self._length = (
            target.upload(work),
            work[-1].tolist(),
            int(lengths.sum()),
        )

    def __call__(self, table: torch.Tensor, scalars: torch.Tensor) -> None:
        target, sums, (tensors, width) = self._target, self._sums, table.shape
        partials = target.empty((max(self._length, 1),), sums.dtype)
        launch = self._function[(self._ends[Work.END],)]
        launch(table, self._work, scalars, partials, tensors, **self._tile, **OPTIONS)
        if self._length:
            add_parts[(self._ends[Work.ADD_END],)](
                *(table, self._work, partials, tensors, width, sums.column),
                RESULT=getattr(tl, sums.result),
                WIDEST=getattr(tl, target.widest),
                DOWN=target.tiles.parts // sums.across,
                ACROSS=sums.across,
            )


def blocks_pass(target: Target, module: Any, table: TensorTable) -> Pass:
    """The pass that writes all but the factored buffers, and sums the kernel's totals."""
    kernel, chunks = table.kernel, _ceil_div(np.array(table.sizes), CHUNK)
    has_doubles = any(it.element == "float64" for it in kernel.buffers.values())
    dtype, entries = (
        "float64" if has_doubles else "float32",
        np.full_like(chunks, len(kernel.totals)),
    )
    sums = Sums(chunks, entries, dtype, target.widest, int(Cell.TOTALS), across=4)
    tile = {"ROWS": max(1, target.tiles.elements // kernel.block)}
    return Pass(target, module.run_blocks, tile, chunks, sums)


def factored_pass(target: Target, module: Any, table: TensorTable, name: str) -> Pass:
    """The pass that sums one factored buffer."""
    tiles, buffer = target.tiles, table.kernel.buffers[name]
    number = list(table.kernel.buffers).index(name)
    terms = np.array([buffer.axes(shape)[0] for shape in table.matrix_shapes])
    parts, entries = _ceil_div(terms, TERMS), np.array(table.sizes) // terms
    # A matrix's sum has many parts. Rows and columns are many, and have few parts each.
    across = tiles.parts // (256 if buffer.per == "matrix" else 8)
    sums = Sums(parts, entries, buffer.element, buffer.element, Cell.BUFFERS + number, across)
    function, tile = getattr(module, f"sum_{number}"), {"ITEMS": tiles.items, "STEP": tiles.terms}
    return Pass(target, function, tile, _ceil_div(parts * entries, tiles.items), sums)
