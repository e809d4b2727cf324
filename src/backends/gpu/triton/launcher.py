"""Runs a kernel's Triton module on tables of torch tensors, without waiting for the device."""

import contextlib
import dataclasses
import functools
import hashlib
import linecache
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import triton.language as tl

from ... import (
    Batch,
    DeviceId,
    Executor,
    Kernel,
    Operands,
    TableLauncher,
    TensorTable,
    Totals,
    Unavailable,
    scalar_rows,
)
from ...codegen import probe
from .layout import CHUNK, TERMS, Cell, Work
from .library import add_parts
from .source import TritonSource

#: One warp for each program, and only the multiply-adds that the tracer has formed.
OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}


class Tiles(NamedTuple):
    """How much a program takes at a time."""

    #: Elements in `run_blocks`, and tensors in `prepare`.
    elements: int
    tensors: int
    #: Items and terms in a `sum_N`.
    items: int
    terms: int
    #: Partial sums in `add_parts`.
    parts: int


#: A GPU is limited by its registers. The interpreter pays for each operation, whatever its size.
GPU_TILES, INTERPRETER_TILES = Tiles(256, 64, 16, 32, 1024), Tiles(4096, 64, 512, 32, 16384)


def load_module(text: str) -> Any:
    """Import generated source. Triton reads it back through `linecache`, so it needs no file."""
    name = f"slimstep_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    module, filename = types.ModuleType(name), f"{name}.py"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    exec(compile(text, filename, "exec"), vars(module))
    return module


class TritonExecutor(Executor):
    counts_steps = True


class TritonLauncher(TableLauncher):
    """Compiles and probes a kernel, or raises `Unavailable`."""

    executor = TritonExecutor

    def __init__(
        self, kernel: Kernel, source: TritonSource, device: DeviceId, has_float64: bool
    ) -> None:
        super().__init__(kernel)
        self.source, self.device = source, torch.device(device.kind, device.number)
        self.widest = "float64" if has_float64 else "float32"
        self.tiles = INTERPRETER_TILES if device.kind == "cpu" else GPU_TILES
        try:
            self.module = load_module(source.text)
            probe(kernel, self._trial, self.upload, lambda tensor: tensor.numpy(force=True))
        except (Unavailable, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton runs several compilers, each with errors of its own.
            raise Unavailable(f"Triton could not run it: {error!r:.1000}") from error

    def _trial(self, batch: Batch) -> Totals | None:
        """Run the probe's batch with its scalars on the device, so that `prepare` is tried too."""
        names, (row,) = self.source.scalars.inputs, batch.scalars
        values = self.upload(np.array([row[name] for name in names], self.widest))
        return self(dataclasses.replace(batch, scalars=[dict(zip(names, values))]))

    def bind(self, table: TensorTable) -> "_BoundTable":
        return _BoundTable(self, table)

    def upload(self, values: Any) -> torch.Tensor:
        tensor = torch.from_numpy(values)
        if self.device.type == "cpu":
            return tensor
        # From pinned memory the copy is queued, and torch keeps the source until it has run.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def guard(self) -> contextlib.AbstractContextManager[Any]:
        """Triton launches on the current device, and its interpreter computes with NumPy."""
        if self.device.type == "cpu":
            return np.errstate(all="ignore")
        return torch.get_device_module(self.device).device(self.device)  # type: ignore[no-any-return]


class _Pass:
    """One launch over all elements of a table, and one more that adds up any partial sums.

    It sums the factored buffer `name`. With None it is `run_blocks`, whose sums are the totals.
    """

    def __init__(self, launcher: TritonLauncher, table: TensorTable, name: str | None) -> None:
        kernel, tiles, sizes = table.kernel, launcher.tiles, np.array(table.sizes)
        doubles = any(it.element == "float64" for it in kernel.buffers.values())
        self._launcher, self._dtype, across = launcher, "float64" if doubles else "float32", 4
        if name is None:
            self._function, self._column = launcher.module.run_blocks, int(Cell.TOTALS)
            self._shape = {"ROWS": max(1, tiles.elements // kernel.block)}
            entries, result = np.full_like(sizes, len(kernel.totals)), launcher.widest
            programs = parts = -(-sizes // CHUNK)
        else:
            buffer, number = kernel.buffers[name], list(kernel.buffers).index(name)
            self._function = getattr(launcher.module, f"sum_{number}")
            self._column = Cell.BUFFERS + number
            self._shape = {"ITEMS": tiles.items, "STEP": tiles.terms}
            terms = np.array([buffer.axes(it)[0] for it in table.matrix_shapes])
            entries, parts, result = sizes // terms, -(-terms // TERMS), buffer.element
            programs = -(-entries * parts // tiles.items)
            across = tiles.parts // 8 if buffer.per != "matrix" else tiles.parts // 256
        self._adding = {"RESULT": getattr(tl, result), "ACROSS": across}
        self._adding |= {"WIDEST": getattr(tl, launcher.widest), "DOWN": tiles.parts // across}
        work = np.empty((len(sizes), len(Work)), np.int64)
        work[:, Work.END], work[:, Work.ADD_END] = (
            programs.cumsum(),
            (-(-entries // across)).cumsum(),
        )
        work[:, Work.PARTS], work[:, Work.ENTRIES] = parts, entries
        work[:, Work.OFFSET] = (parts * entries).cumsum() - parts * entries
        self._work, self._last = launcher.upload(work), work[-1].tolist()
        self._scratch = int(parts @ entries)

    def __call__(self, table: torch.Tensor, scalars: torch.Tensor) -> None:
        (tensors, width), last = table.shape, self._last
        partials = self._launcher.empty((self._scratch + 1,), self._dtype)
        launch = self._function[(last[Work.END],)]
        launch(table, self._work, scalars, partials, tensors, **self._shape, **OPTIONS)
        if self._scratch:
            launch = add_parts[(last[Work.ADD_END],)]
            launch(table, self._work, partials, tensors, width, self._column, **self._adding)


class _BoundTable:
    """A table's kernel. Each call uploads the addresses and the numbers that it was given."""

    def __init__(self, launcher: TritonLauncher, table: TensorTable) -> None:
        self._launcher, self._table, kernel = launcher, table, table.kernel
        self._program, count = launcher.source.scalars, len(table.sizes)
        self._live_column = Cell.BUFFERS + len(kernel.buffers)
        # Unsigned, as Intel's addresses have their top bit set.
        cells = np.zeros((count, self._live_column + 1 + len(self._program.inputs)), np.uint64)
        cells[:, Cell.KEY] = [key % 2**32 for key in table.keys]
        if table.counters is not None:
            cells[:, Cell.COUNTER] = [it.array.data_ptr() for it in table.counters]
        if kernel.factored:
            cells[:, [Cell.MATRIX_ROWS, Cell.MATRIX_COLUMNS]] = table.matrix_shapes
        for column, name in enumerate(kernel.buffers, Cell.BUFFERS):
            cells[:, column] = table.addresses.get(name, 0)
        totals = launcher.empty((count, len(kernel.totals)), launcher.widest)
        cells[:, Cell.TOTALS] = _addresses_of_rows(totals)
        self._cells = cells
        self._totals = Totals(totals, range(1, count + 1)) if kernel.totals else None
        # Factored sums come first, as `run_blocks` may overwrite what they read.
        names = [*kernel.summed, *[None] * launcher.source.has_blocks]
        self._passes = [_Pass(launcher, table, name) for name in names]

    def __call__(
        self, operands: Operands, scalars: Sequence[Mapping[str, Any]], live: Any
    ) -> Totals | None:
        launcher, table, cells = self._launcher, self._table, self._cells.copy()
        active, count = list(operands.active), len(table.sizes)
        cells[active, Cell.SIZE] = operands.select(table.sizes)
        for column, name in enumerate(table.kernel.buffers, Cell.BUFFERS):
            if name not in table.addresses:
                addresses = operands.addresses.get(name)
                cells[active, column] = addresses or [x.data_ptr() for x in operands.arrays[name]]
        with launcher.guard():
            numbers, _kept_until_queued = self._place_scalars(cells, operands, scalars, live)
            uploaded = launcher.upload(cells.view(np.int64))
            results = launcher.empty((count, 1 + len(self._program.outputs)), launcher.widest)
            launcher.module.prepare[(math.ceil(count / launcher.tiles.tensors),)](
                *(uploaded, launcher.upload(numbers), results, count, int(table.advances)),
                WIDEST=getattr(tl, launcher.widest),
                LANES=launcher.tiles.tensors,
                **OPTIONS,
            )
            for run_pass in self._passes:
                run_pass(uploaded, results)
        return self._totals

    def _place_scalars(
        self, cells: Any, operands: Operands, scalars: Sequence[Mapping[str, Any]], live: Any
    ) -> tuple[Any, list[torch.Tensor]]:
        """Note in `cells` where each tensor's scalars are.

        Returns the rows of numbers for `prepare`, and the arrays whose addresses it has noted.
        """
        launcher, table, names = self._launcher, self._table, self._program.inputs
        dtype, arrays = getattr(torch, launcher.widest), []

        @functools.cache
        def converted(array: torch.Tensor) -> torch.Tensor:
            arrays.append(array.to(launcher.device, dtype))
            return arrays[-1]

        own: dict[str, Any] = {}
        if table.counters is None:
            scalars, order = scalar_rows(table, operands, scalars)
        else:
            order, own = operands.select(table.groups), {"step": 0}
            for column, name in enumerate(
                operands.tensor_scalars[0] if operands.tensor_scalars else ()
            ):
                own[name] = _addresses_of_rows(converted(operands.tensor_scalars[1])[:, column])
        used, order = np.unique(order, return_inverse=True)
        numbers, addresses = [], []
        for row in used:
            values = [live, *(math.nan if it in own else scalars[row][it] for it in names)]
            addresses.append([converted(x).data_ptr() if torch.is_tensor(x) else 0 for x in values])
            first, *inputs = (math.nan if torch.is_tensor(x) else x for x in values)
            numbers.append([first, *self._program.fold(inputs)])
        active = list(operands.active)
        cells[active, Cell.NUMBERS] = order
        cells[active, self._live_column :] = np.array(addresses, np.uint64)[order]
        for column, name in enumerate(names, self._live_column + 1):
            if name in own:
                cells[:, column] = own[name]
        with np.errstate(over="ignore"):
            return np.array(numbers, launcher.widest), arrays


def _addresses_of_rows(tensor: torch.Tensor) -> Any:
    stride = tensor.stride(0) * tensor.element_size()
    return np.arange(len(tensor), dtype=np.uint64) * np.uint64(stride) + np.uint64(
        tensor.data_ptr()
    )
