"""Packs tables of tensors into CUDA launches. arguments.py has the layout."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ....core.arrays import ITEM_BYTES, Array, Scalar, ceil_div, dtype_name
from ....core.kernels.kernel import Kernel, Totals
from ....core.kernels.ops import is_number
from ....core.runtime.executor import DeviceCounter, Operands, Scalars, TensorTable
from ...fusion.table import scalar_dtype
from ..factored import Pass, Stack, extra_cells, passes
from ..templates import CHUNK, THREADS
from .arguments import Header, Row, ScalarLocation, box
from .source import cuda_cases, cuda_kernel

#: Launches this many groups of `THREADS` threads, with the words at this address as the argument.
StartKernel = Callable[[int, int], None]
_LOCATIONS = {"float32": ScalarLocation.FLOAT_AT, "float64": ScalarLocation.DOUBLE_AT}


@dataclass(frozen=True)
class CudaCalls:
    """The calls into a library that can run a CUDA kernel. Only `download` waits for the device."""

    #: Raises `Unavailable` if the source does not compile. Launches go to the current stream.
    compile: Callable[[str], StartKernel]
    address: Callable[[Array], int]
    upload: Callable[[Any], Array]
    download: Callable[[Array], Any]
    #: A float64 vector on the device.
    zeros: Callable[[int], Array]
    #: An int64 NumPy vector of zeros in pinned memory, which the device reaches at its address.
    pinned: Callable[[int], Any]
    #: The most words of arguments that a launch can carry.
    capacity: int


class Words:
    """The arguments of a launch. The driver copies them, so they can be reused at once."""

    def __init__(self, calls: CudaCalls, count: int) -> None:
        self._calls, self.array = calls, np.zeros(count, np.int64)
        self.address: int = self.array.ctypes.data
        self.integers = self.array.data.cast("B").cast("q")
        self._doubles = self.array.data.cast("B").cast("d")

    def set_scalar(self, index: int, value: Scalar) -> None:
        """Pass a number by value, or a float32 or float64 array on the device by its address."""
        if is_number(value):
            self._doubles[index] = value
        else:
            self.integers[index] = box(_LOCATIONS[dtype_name(value)], self._calls.address(value))


class _Job(NamedTuple):
    """One pass over a table. Only a kernel with sums has more than one."""

    #: The index of the table among those that are bound.
    number: int
    table: TensorTable
    which: Pass
    inputs: list[str]


def _jobs(tables: Sequence[TensorTable]) -> list[_Job]:
    """Return every table's passes, those over tiles first. A table's last advances its counters."""
    jobs = []
    for number, table in enumerate(tables):
        for kernel, which in (cases := passes(table.kernel)):
            advances = table.advances and which == cases[-1][1]
            own = dataclasses.replace(table, kernel=kernel, advances=advances)
            jobs.append(_Job(number, own, which, cuda_kernel(kernel, which).inputs))
    return sorted(jobs, key=lambda job: job.which != Pass.TILES)


@dataclass
class _Segment:
    """Consecutive tensors of one job, within one launch."""

    job: int
    start: int
    stop: int
    #: The first word of each group's scalars, and of the addresses of each buffer that varies.
    rows: dict[int, int] = field(default_factory=dict)
    varying: dict[str, int] = field(default_factory=dict)


def _varying(table: TensorTable) -> list[str]:
    return [name for name in table.kernel.buffers if name not in table.addresses]


def _split(
    jobs: Sequence[_Job], capacity: int, table_words: int
) -> Iterator[tuple[list[_Segment], int]]:
    """The segments and the number of words of each launch.

    One launch is enough for nearly any model. Tiles take another, as the rest must wait for them.
    """
    segments: list[_Segment] = []
    used = len(Header)
    after_tiles = sum(job.which == Pass.TILES for job in jobs)
    for number, job in enumerate(jobs):
        each, row = len(_varying(job.table)) + table_words, len(job.inputs) + 1
        for position, group in enumerate(job.table.groups):
            if segments and (
                used + each + row > capacity or (number, position) == (after_tiles, 0)
            ):
                yield segments, used
                segments, used = [], len(Header)
            if not segments or segments[-1].job != number:
                segments.append(_Segment(number, position, position))
            used += each + row * (group not in segments[-1].rows)
            segments[-1].stop += 1
            segments[-1].rows[group] = 0
    yield segments, used


class _Part(NamedTuple):
    start: StartKernel
    groups: int
    words: Words
    segments: list[_Segment]


class PackedLaunch:
    """Tables of contiguous, aligned tensors, bound to one compiled entry point.

    `entry_for(words)` returns an entry point for `kernels` that takes at least that many words, and
    its capacity. With `inline` the table is passed among the arguments, which suits a single call.
    Otherwise it is copied to the device once.
    """

    def __init__(
        self,
        calls: CudaCalls,
        entry_for: Callable[[int], tuple[StartKernel, int]],
        kernels: Sequence[Kernel],
        tables: Sequence[TensorTable],
        *,
        inline: bool = False,
        nonfinite_flag: int = 0,
        counter: DeviceCounter | None = None,
    ) -> None:
        self._calls, self._cases, self._tables = calls, cuda_cases(kernels), tables
        self._jobs = _jobs(tables)
        self._height = Row.BUFFERS + max(len(it.buffers) + extra_cells(it) for it in kernels)
        #: Keeps alive the device's arrays whose addresses the launches carry.
        self._owned: list[Any] = [counter]
        self._totals: list[Totals | None] = [None] * len(tables)
        #: By table, the cells that say where its partial sums go.
        self._parts_at: dict[int, Any] = {}
        columns = list(map(self._columns, self._jobs))
        splits = list(_split(self._jobs, calls.capacity, self._height * inline))
        start, capacity = entry_for(max(used for _, used in splits))
        self._parts = []
        for segments, _ in splits:
            words = Words(calls, capacity)
            cells, used = self._place(segments, columns)
            if inline:
                words.array[used : used + cells.size], where = cells.ravel(), used
            else:
                self._owned.append(calls.upload(cells))
                where = calls.address(self._owned[-1])
            words.array[[Header.TABLE, Header.TENSORS, Header.NONFINITE_FLAG]] = (
                where,
                cells.shape[1],
                nonfinite_flag,
            )
            groups = ceil_div(32 * int(cells[Row.END_CHUNK, -1]), THREADS)
            self._parts.append(_Part(start, groups, words, segments))
        if counter is not None:
            self._parts[0].words.array[Header.OPTIMIZER_COUNTER] = calls.address(counter.array)

    def _columns(self, job: _Job) -> Any:
        """Allocate a job's workspace, and return its table without the rows that depend on the launch."""
        table = job.table
        kernel, count, address = table.kernel, len(table.sizes), self._calls.address
        cells = np.zeros((self._height, count), np.int64)
        totals = len(kernel.totals) if job.which == Pass.BLOCKS else 0
        cells[Row.SIZE], cells[Row.KEY], cells[Row.POSITION] = table.sizes, table.keys, range(count)
        cells[Row.KERNEL], cells[Row.TOTALS] = self._cases.index((kernel, job.which)), totals
        if kernel.factored:
            self._describe_matrices(job, cells)
        cells[Row.END_CHUNK] = (cells[Row.SIZE] + (CHUNK - 1)) // CHUNK
        for row, name in enumerate(kernel.buffers, Row.BUFFERS):
            cells[row] = table.addresses.get(name, 0)
        if table.counters is not None:
            cells[Row.COUNTER] = [address(counter.array) for counter in table.counters]
            cells[Row.ADVANCED] = cells[Row.COUNTER] * table.advances
        if totals or table.advances:
            lengths = 1 + cells[Row.END_CHUNK] * totals
            ends = count * totals + np.cumsum(lengths)
            self._owned.append(memory := self._calls.zeros(int(ends[-1])))
            cells[Row.SUMS] = address(memory) + 8 * totals * cells[Row.POSITION]
            cells[Row.WORKSPACE] = address(memory) + 8 * (ends - lengths)
        if totals:
            sums = memory[: count * totals].reshape(count, totals)
            self._totals[job.number] = Totals(sums, range(1, count + 1))
        return cells

    def _describe_matrices(self, job: _Job, cells: Any) -> None:
        """Fill in `extra_cells`. The pass over tiles allocates the partial sums that the merge reads."""
        kernel = job.table.kernel
        stacks = list(map(Stack.of, job.table.sizes, job.table.matrix_shapes))
        extra = cells[Row.BUFFERS + len(kernel.buffers) :][: extra_cells(kernel)]
        extra[: len(Stack._fields)] = np.transpose(stacks)
        if job.which == Pass.BLOCKS:
            return
        if job.which == Pass.TILES:
            room = (
                np.array([it.workspace(kernel) for it in stacks]).T
                * ITEM_BYTES[scalar_dtype(kernel)]
            )
            self._owned.append(memory := self._calls.zeros(int(room.sum()) // 8 + 1))
            starts = np.cumsum(room).reshape(room.shape) - room
            self._parts_at[job.number] = self._calls.address(memory) + starts
        extra[len(Stack._fields) :] = self._parts_at[job.number]
        cells[Row.SIZE] = [CHUNK * it.warps(kernel, job.which) for it in stacks]

    def _place(self, segments: Sequence[_Segment], columns: Sequence[Any]) -> tuple[Any, int]:
        """Assign the segments their arguments. Return the launch's table, and the first free word."""
        used, parts = len(Header), []
        for it in segments:
            table, count = self._jobs[it.job].table, it.stop - it.start
            parts.append(cells := columns[it.job][:, it.start : it.stop].copy())
            for group in it.rows:
                it.rows[group], used = used, used + len(self._jobs[it.job].inputs) + 1
            cells[Row.SCALARS] = [it.rows[group] for group in table.groups[it.start : it.stop]]
            cells[Row.PRESENT] = Header.TENSORS
            for name in _varying(table):
                it.varying[name], used = used, used + count
                row = Row.BUFFERS + list(table.kernel.buffers).index(name)
                cells[row] = cells[Row.PRESENT] = range(used - count, used)
        joined = np.concatenate(parts, axis=1)
        np.cumsum(joined[Row.END_CHUNK], out=joined[Row.END_CHUNK])
        return joined, used

    def _addresses(self, table: TensorTable, given: Operands) -> dict[str, Any]:
        """Return the addresses that change between calls, by buffer. An inactive tensor's is 0."""
        columns = {}
        for name in _varying(table):
            column: Any = given.addresses.get(name) or list(
                map(self._calls.address, given.arrays[name])
            )
            if len(given.active) < len(table.sizes):
                column, active = np.zeros(len(table.sizes), np.int64), column
                column[list(given.active)] = active
            columns[name] = column
        return columns

    def _on_device(self, table: TensorTable, given: Operands) -> tuple[dict[str, int], int]:
        """The words of the scalars that differ by tensor, and the bytes between tensors' sums."""
        words = {} if table.counters is None else {"step": box(ScalarLocation.NEXT_STEP)}
        if given.tensor_scalars is None:
            return words, 0
        names, sums = given.tensor_scalars
        addresses = itertools.count(self._calls.address(sums), 8)
        words |= {name: box(ScalarLocation.TENSOR_SCALAR, at) for name, at in zip(names, addresses)}
        return words, 8 * len(names)

    def __call__(
        self, operands: Sequence[Operands], scalars: Sequence[Scalars], should_step: Scalar
    ) -> Sequence[Totals | None]:
        addresses = list(map(self._addresses, self._tables, operands))
        on_device = list(map(self._on_device, self._tables, operands))
        for start, groups, words, segments in self._parts:
            words.set_scalar(Header.SHOULD_STEP, should_step)
            for it in segments:
                number, _, _, inputs = self._jobs[it.job]
                for name, first in it.varying.items():
                    column = addresses[number][name][it.start : it.stop]
                    words.array[first : first + len(column)] = column
                known, stride = on_device[number]
                for group, first in it.rows.items():
                    for index, name in enumerate(inputs, first):
                        if name in known:
                            words.integers[index] = known[name]
                        else:
                            words.set_scalar(index, scalars[group][name])
                    words.integers[first + len(inputs)] = stride
            start(groups, words.address)
        return self._totals
