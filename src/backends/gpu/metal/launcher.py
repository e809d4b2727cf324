"""Argument packing and launch geometry for Metal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....core.arrays import Array, ceil_div
from ....core.kernels.kernel import Batch, Kernel, Launcher, Totals
from ...fusion.scalars import ScalarProgram
from ...fusion.table import ADDRESSES, END_CHUNK, KEY, SCALARS, SIZE
from ..factored import Pass, Stack, extra_cells, passes
from ..probe import probe
from ..templates import CHUNK, THREADS
from ..tile_loop import can_tile
from .source import metal_source, metal_sums_source

#: Launches this many groups of `THREADS` threads. Arguments are device arrays and integers.
StartKernel = Callable[[int, Sequence[Any]], None]


@dataclass(frozen=True)
class MetalRuntime:
    """The calls into a library that can run a Metal kernel."""

    #: Raises `Unavailable` if the source does not compile.
    compile: Callable[[str], StartKernel]
    #: An array's offset in bytes within its buffer, which gives its alignment.
    offset: Callable[[Array], int]
    upload: Callable[[Any], Array]
    download: Callable[[Array], Any]
    empty: Callable[[tuple[int, int], str], Array]


def metal_launcher(kernel: Kernel, runtime: MetalRuntime) -> Launcher | None:
    """Compile and probe a kernel, and return its launcher. None leaves it to the portable path."""
    if not can_tile(kernel):
        return None
    makers = {Pass.TILES: _sums, Pass.BLOCKS: _blocks}
    launchers = [makers[which](it, runtime) for it, which in passes(kernel) if which in makers]

    def launch(batch: Batch) -> Totals | None:
        kernel.check_shapes(batch.sizes, batch.matrix_shapes)
        *_, totals = (launcher(batch) for launcher in launchers)
        return totals

    probe(kernel, launch, runtime.upload, runtime.download)
    return launch


def _cells(kernel: Kernel, runtime: MetalRuntime, batch: Batch) -> Any:
    first_extra = ADDRESSES + len(kernel.buffers)
    cells = np.zeros((first_extra + extra_cells(kernel), len(batch.sizes)), np.int64)
    cells[SIZE], cells[KEY], cells[SCALARS] = batch.sizes, batch.keys, batch.rows
    for row, name in enumerate(kernel.buffers, ADDRESSES):
        cells[row] = list(map(runtime.offset, batch.arrays[name]))
    if kernel.factored:
        stacks = list(map(Stack.of, batch.sizes, batch.matrix_shapes))
        cells[first_extra : first_extra + len(Stack._fields)] = np.transpose(stacks)
    return cells


def _scalars(program: ScalarProgram, runtime: MetalRuntime, batch: Batch) -> Array:
    values = [x for row in batch.scalars for x in program.evaluate(row)]
    with np.errstate(over="ignore"):  # A buffer may not be empty.
        return runtime.upload(np.array(values or [0], "float32"))


def _blocks(kernel: Kernel, runtime: MetalRuntime) -> Launcher:
    text, expressions = metal_source(kernel)
    start, program = runtime.compile(text), ScalarProgram(expressions)

    def launch(batch: Batch) -> Totals | None:
        tensors, cells = len(batch.sizes), _cells(kernel, runtime, batch)
        chunks = (cells[SIZE] + (CHUNK - 1)) // CHUNK
        cells[END_CHUNK] = ends = np.cumsum(chunks).tolist()
        table, scalars = runtime.upload(cells), _scalars(program, runtime, batch)
        totals = runtime.empty(
            (ends[-1], len(kernel.totals)) if kernel.totals else (1, 1), "float32"
        )
        for tensor, count in enumerate(chunks.tolist()):
            buffers = [batch.arrays[name][tensor] for name in kernel.buffers]
            start(
                ceil_div(32 * count, THREADS), [*buffers, table, tensors, tensor, scalars, totals]
            )
        return Totals(totals, ends) if kernel.totals else None

    return launch


def _sums(kernel: Kernel, runtime: MetalRuntime) -> Launcher:
    """Return the launcher of the tiles and their merge. All tensors share one workspace, in turn."""
    text, expressions = metal_sums_source(kernel)
    start, program = runtime.compile(text), ScalarProgram(expressions)

    def launch(batch: Batch) -> None:
        tensors, cells = len(batch.sizes), _cells(kernel, runtime, batch)
        stacks = list(map(Stack.of, batch.sizes, batch.matrix_shapes))
        room = np.array([it.workspace(kernel) for it in stacks]).T
        cells[-len(room) :] = np.cumsum(room, axis=0) - room
        table, scalars = runtime.upload(cells), _scalars(program, runtime, batch)
        workspace = runtime.empty((int(room.sum(axis=0).max()) + 1, 1), "float32")
        for tensor, stack in enumerate(stacks):
            buffers = [batch.arrays[name][tensor] for name in kernel.buffers]
            for which in (Pass.TILES, Pass.MERGE)[: 1 + room[:, tensor].any()]:
                warps, merges = stack.warps(kernel, which), int(which == Pass.MERGE)
                arguments = [*buffers, table, tensors, tensor, scalars, workspace, warps, merges]
                start(ceil_div(32 * warps, THREADS), arguments)

    return launch
