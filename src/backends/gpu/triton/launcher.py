"""Binds a kernel's Triton module to tables of torch tensors. No call waits for the device."""

import dataclasses
import hashlib
import linecache
import math
import types
from collections.abc import Mapping, Sequence
from typing import Any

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
from ..codegen import probe
from .layout import Cell
from .passes import blocks_pass, factored_pass
from .source import triton_source
from .target import GPU_TILES, INTERPRETER_TILES, OPTIONS, Target

#: Each group's hyperparameters: numbers, or 0-d tensors on the device.
GroupScalars = Sequence[Mapping[str, Any]]


def _load_module(text: str) -> Any:
    """Import generated source. Triton reads it back through `linecache`, so it needs no file."""
    name = f"slimstep_{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    module, filename = types.ModuleType(name), f"{name}.py"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    exec(compile(text, filename, "exec"), vars(module))
    return module


class TritonExecutor(Executor):
    counts_steps = True


class TritonLauncher(TableLauncher):
    executor = TritonExecutor

    def __init__(self, kernel: Kernel, target: Target) -> None:
        super().__init__(kernel)
        self.target, self.source = target, triton_source(kernel)
        self.module = _load_module(self.source.text)

    def bind(self, table: TensorTable) -> "_BoundTable":
        return _BoundTable(self, table)


def probed_launcher(kernel: Kernel, device: DeviceId, has_float64: bool) -> TritonLauncher:
    """Return a launcher that has matched the portable path, or raise `Unavailable`."""
    tiles = INTERPRETER_TILES if device.kind == "cpu" else GPU_TILES
    target = Target(torch.device(*device), "float64" if has_float64 else "float32", tiles)
    launcher = TritonLauncher(kernel, target)

    def trial(batch: Batch) -> Totals | None:
        """Run a batch with its scalars on the device, so that `prepare` has to compute."""
        names, (row,) = launcher.source.scalars.inputs, batch.scalars
        values = target.upload(np.array([row[name] for name in names], target.widest))
        return launcher(dataclasses.replace(batch, scalars=[dict(zip(names, values))]))

    try:
        probe(kernel, trial, target.upload, lambda tensor: tensor.numpy(force=True))
    except torch.OutOfMemoryError:  # It may pass, and is no reason to give up the kernel.
        raise
    except Exception as error:  # Triton runs several compilers, each with errors of its own.
        raise Unavailable(f"with Triton, {type(error).__name__}: {error!s:.1000}") from error
    return launcher


def _row_addresses(tensor: torch.Tensor) -> list[int]:
    first, stride = tensor.data_ptr(), tensor.stride(0) * tensor.element_size()
    return [first + row * stride for row in range(len(tensor))]


class _BoundTable:
    """Runs a kernel on one table. Each call uploads the addresses and numbers that it was given."""

    def __init__(self, launcher: TritonLauncher, table: TensorTable) -> None:
        target, module, kernel = launcher.target, launcher.module, table.kernel
        self._target, self._table, self._prepare = target, table, module.prepare
        self._program, count = launcher.source.scalars, len(table.sizes)
        self._passes = [factored_pass(target, module, table, name) for name in kernel.summed]
        if launcher.source.has_blocks:  # It comes last, as it may overwrite what the others read.
            self._passes.append(blocks_pass(target, module, table))
        totals = target.empty((count, len(kernel.totals)), target.widest)
        self._totals = Totals(totals, range(1, count + 1)) if kernel.totals else None

        self._live_column = Cell.BUFFERS + len(kernel.buffers)
        width = self._live_column + 1 + len(self._program.inputs)
        self._cells = cells = np.zeros((count, width), np.uint64)  # Intel's addresses fill 64 bits.
        cells[:, Cell.KEY] = [key % 2**32 for key in table.keys]
        cells[:, Cell.TOTALS] = _row_addresses(totals)
        if table.counters is not None:
            cells[:, Cell.COUNTER] = [it.array.data_ptr() for it in table.counters]
        if kernel.factored:
            cells[:, [Cell.MATRIX_ROWS, Cell.MATRIX_COLUMNS]] = table.matrix_shapes
        for column, name in enumerate(kernel.buffers, Cell.BUFFERS):
            cells[:, column] = table.addresses.get(name, 0)

    def __call__(self, operands: Operands, scalars: GroupScalars, live: Any) -> Totals | None:
        target, table, cells = self._target, self._table, self._cells.copy()
        active, count = list(operands.active), len(table.sizes)
        cells[active, Cell.SIZE] = operands.select(table.sizes)
        for column, name in enumerate(table.kernel.buffers, Cell.BUFFERS):
            if name not in table.addresses:
                addresses = operands.addresses.get(name)
                cells[active, column] = addresses or [x.data_ptr() for x in operands.arrays[name]]
        with target.launching():
            kept: list[torch.Tensor] = []
            numbers = target.upload(self._place_scalars(cells, operands, scalars, live, kept))
            uploaded = target.upload(cells.view(np.int64))
            results = target.empty((count, 1 + len(self._program.outputs)), target.widest)
            self._prepare[(math.ceil(count / target.tiles.tensors),)](
                *(uploaded, numbers, results, count, int(table.advances)),
                WIDEST=getattr(tl, target.widest),
                LANES=target.tiles.tensors,
                **OPTIONS,
            )
            for run_pass in self._passes:
                run_pass(uploaded, results)
        return self._totals

    def _place_scalars(
        self,
        cells: Any,
        operands: Operands,
        scalars: GroupScalars,
        live: Any,
        kept: list[torch.Tensor],
    ) -> Any:
        """Return the rows of numbers for `prepare`, and note in `cells` where the other scalars are.

        `kept` gains the tensors that hold those, which must live until the launch is queued.
        """
        target, table, names = self._target, self._table, self._program.inputs

        def readable(tensor: torch.Tensor) -> torch.Tensor:
            kept.append(tensor.to(target.device, getattr(torch, target.widest)))
            return kept[-1]

        # The addresses of the scalars that differ by tensor. `prepare` finds the step by itself.
        by_tensor: dict[str, Any] = {}
        if table.counters is None:
            scalars, order = scalar_rows(table, operands, scalars)
        else:
            order, by_tensor["step"] = operands.select(table.groups), 0
            if operands.tensor_scalars:
                own_names, matrix = operands.tensor_scalars
                by_tensor.update(zip(own_names, map(_row_addresses, readable(matrix).T)))
        used, rows = np.unique(order, return_inverse=True)
        numbers, addresses = [], []
        for row in map(scalars.__getitem__, used):
            values = [live, *(math.nan if name in by_tensor else row[name] for name in names)]
            addresses.append([readable(x).data_ptr() if torch.is_tensor(x) else 0 for x in values])
            known_live, *known = (math.nan if torch.is_tensor(x) else x for x in values)
            numbers.append([known_live, *self._program.fold(known)])
        active = list(operands.active)
        cells[active, Cell.NUMBERS] = rows
        cells[active, self._live_column :] = np.array(addresses, np.uint64)[rows]
        for column, name in enumerate(names, self._live_column + 1):
            if name in by_tensor:
                cells[:, column] = by_tensor[name]
        with np.errstate(over="ignore"):
            return np.array(numbers, target.widest)
