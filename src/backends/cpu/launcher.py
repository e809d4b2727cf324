"""Calls a compiled kernel on a table of tensors."""

import array
import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array, Scalar
from ...core.kernels.kernel import Kernel, Totals
from ...core.runtime.executor import Operands, Scalars, TableLauncher, TensorTable, scalar_rows
from ..fusion.table import ADDRESSES, END_CHUNK, KEY, SCALARS, SIZE, scalar_dtype
from . import factored
from .grouping import CHUNK
from .jit import compile_kernel
from .source import ARGUMENTS
from .target import host_target
from .threads import run_on_threads

#: Waking another thread costs more than it saves on fewer elements than this.
_ELEMENTS_PER_THREAD = 1 << 17
_TYPE_CODES = {"float32": "f", "float64": "d"}
#: ctypes caches array types weakly, and would make this one again after each garbage collection.
_Arguments = ctypes.c_int64 * len(ARGUMENTS)


class CpuLauncher(TableLauncher):
    """Compiles a kernel for this CPU. With `openmp` it runs on OpenMP's threads, if there are any."""

    def __init__(
        self,
        kernel: Kernel,
        address: Callable[[Array], int],
        threads: Callable[[], int],
        openmp: bool = False,
    ) -> None:
        super().__init__(kernel)
        self.compiled = compile_kernel(kernel, host_target())
        self.address, self.threads, self.openmp = address, threads, openmp

    def bind(self, table: TensorTable) -> "_BoundKernel":
        return _BoundKernel(self, table)


class _BoundKernel:
    """The kernel's arguments, packed once. A call rewrites only the rows that have changed."""

    def __init__(self, launcher: CpuLauncher, table: TensorTable) -> None:
        self._launcher, self._table, kernel = launcher, table, launcher.kernel
        height = (
            ADDRESSES + len(kernel.buffers) + len(factored.MatrixFields._fields) * kernel.factored
        )
        self._cells = np.zeros((height, len(table.sizes)), np.int64)
        self._chunk_lengths = self._describe_matrices() if kernel.factored else CHUNK
        self._cells[KEY], self._sizes = table.keys, np.array(table.sizes, np.int64)
        self._varying = {}
        for row, name in enumerate(kernel.buffers, ADDRESSES):
            if name in table.addresses:
                self._cells[row] = table.addresses[name]
            else:
                self._varying[row] = name
        self._scalar_type = _TYPE_CODES[scalar_dtype(kernel)]
        self._counter = ctypes.c_int64()
        self._partials = np.empty((int(self._chunks(self._sizes).sum()), len(kernel.totals)))
        self._fixed = self._cells.ctypes.data, len(table.sizes), self._partials.ctypes.data
        self._active: Sequence[int] = ()
        self._written: dict[int, Sequence[int]] = {}

    def _describe_matrices(self) -> Any:
        """Fill in `factored.MatrixFields`, and return the length of each tensor's chunks."""
        kernel, sizes, shapes = self._table.kernel, self._table.sizes, self._table.matrix_shapes
        words = np.array([factored.workspace_words(kernel, *it) for it in zip(sizes, shapes)])
        self._workspace = np.zeros(words.sum())
        lengths = np.array([factored.chunk_length(kernel, shape) for shape in shapes])
        addresses = self._workspace.ctypes.data + 8 * (np.cumsum(words) - words)
        self._cells[ADDRESSES + len(kernel.buffers) :] = *np.transpose(shapes), lengths, addresses
        return lengths

    def _chunks(self, sizes: Any) -> Any:
        return (sizes + (self._chunk_lengths - 1)) // self._chunk_lengths

    def _activate(self, active: Sequence[int]) -> None:
        """Choose the tensors that a call runs on. The others get size 0, and so no chunks."""
        cells, everyone = self._cells, len(active) == len(self._sizes)
        self._where: Any = slice(None) if everyone else np.array(active)
        cells[SIZE] = 0
        cells[SIZE, self._where] = self._sizes[self._where]
        np.add.accumulate(self._chunks(cells[SIZE]), out=cells[END_CHUNK])
        self._useful_threads = 1 + int(cells[SIZE].sum()) // _ELEMENTS_PER_THREAD
        ends = cells[END_CHUNK].tolist()
        self._totals = Totals(self._partials[: ends[-1]], ends) if self._partials.size else None
        self._written, self._active = {}, active

    def _write(self, row: int, values: Sequence[int]) -> None:
        if self._written.get(row) != values:  # A list is far quicker to compare than to convert.
            self._cells[row, self._where] = self._written[row] = list(values)

    def __call__(
        self, operands: Operands, scalars: Sequence[Scalars], live: Scalar
    ) -> Totals | None:
        launcher = self._launcher
        if operands.active != self._active:
            self._activate(operands.active)
        for row, name in self._varying.items():
            known = operands.addresses.get(name)
            self._write(row, known or list(map(launcher.address, operands.arrays[name])))
        rows, order = scalar_rows(self._table, operands, scalars)
        self._write(SCALARS, order)
        values = list(itertools.chain.from_iterable(map(launcher.compiled.scalars.evaluate, rows)))
        packed = array.array(self._scalar_type, values)
        cells, tensors, partials = self._fixed
        self._counter.value, threads = 0, launcher.threads()
        arguments = _Arguments(
            cells,
            tensors,
            packed.buffer_info()[0],
            partials,
            ctypes.addressof(self._counter),
            threads,
        )
        # A helper thread may outlive an interrupted call.
        arguments.owners = self, operands, packed  # type: ignore[attr-defined]
        run_on_threads(
            launcher.compiled.function, arguments, threads, self._useful_threads, launcher.openmp
        )
        del arguments.owners  # type: ignore[attr-defined]  # The pool may still hold `arguments`.
        return self._totals
