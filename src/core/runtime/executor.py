"""The contract between a step and the launchers that run its kernels.

Any launcher can be called with a `Batch`. A `TableLauncher` also binds its kernel to a `TensorTable`
once, and then takes only the `Operands` of each step. It names the `Executor` that runs a device's
launches, and the executor's capabilities say how much of a step can stay on the device.
"""

import abc
import collections
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ..arrays import Array, Scalar, dtype_name
from ..kernels.kernel import Batch, Kernel, Launcher, MatrixShape, Totals
from ..kernels.ops import SCALARS, Ops
from .batches import batch_totals, run, tensor_totals
from .copying import run_copying
from .device import Device

Scalars: TypeAlias = Mapping[str, Scalar]
#: A row of sums for each tensor: a list of lists on the host, or a matrix on a device.
TensorSums: TypeAlias = Any


@functools.total_ordering
class DeviceCounter:
    """A step count that a device advances, in a 0-d array of its widest float. Reading it waits."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __int__(self) -> int:
        return int(self.array)

    __index__ = __int__

    def __eq__(self, other: object) -> bool:
        return int(self) == other

    def __lt__(self, other: float) -> bool:
        return int(self) < other

    def __repr__(self) -> str:
        return repr(int(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def device_counters(device: Device, counts: Sequence[int]) -> list[DeviceCounter]:
    """Counters that start at `counts`, made with one copy to the device."""
    if not counts:
        return []
    values = device.from_numbers(counts)
    with device.guard():
        return [DeviceCounter(values[index, ...]) for index in range(len(counts))]


@dataclass(frozen=True)
class TensorTable:
    """A kernel and the facts about its tensors that stay the same from step to step.

    Each sequence has an entry per tensor. The table holds no weight, gradient or state array.
    """

    kernel: Kernel
    #: Whether every array is contiguous, aligned and not empty. A launcher binds only such tables.
    direct: bool
    sizes: Sequence[int]
    #: The seed of each tensor's rounding noise.
    keys: Sequence[int]
    #: Which of a call's sets of scalars each tensor takes.
    groups: Sequence[int]
    #: By buffer name, for weights and state. Other buffers' addresses come with each call.
    addresses: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: The steps that each tensor has taken, if the device counts them. Each has a 0-d `array`, and
    #: the kernel's scalar "step" is that plus one.
    counters: Sequence[DeviceCounter] | None = None
    #: Whether a call adds `live` to the counters of its active tensors.
    advances: bool = False
    #: Each tensor's rows and columns, for a factored kernel.
    matrix_shapes: Sequence[MatrixShape] = ()
    #: The buffers in pinned memory that are faster to copy to the device than to use in place.
    #: `Executor.bind` does that, and calls the launcher with a `Batch` for each piece.
    copied: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.kernel.check_shapes(self.sizes, self.matrix_shapes)


@dataclass(slots=True)
class Operands:
    """The arrays for one call of a bound kernel. Each list has an entry per active tensor."""

    #: The table's tensors that take part, in order. The rest count as having no elements.
    active: Sequence[int]
    #: By buffer name. An array that cannot be written is replaced here by its result.
    arrays: dict[str, list[Array]]
    #: By buffer name, where the caller has looked them up already.
    addresses: dict[str, list[int]]
    #: The scalar "step" of each tensor, if the host counts steps.
    steps: Sequence[int] | None = None
    #: The names of scalars that differ by tensor, and their values for all of the table's tensors.
    tensor_scalars: tuple[Sequence[str], TensorSums] | None = None

    def select(self, column: Sequence[Any]) -> Sequence[Any]:
        """The active tensors' entries, out of one for each tensor of the table."""
        if len(self.active) == len(column):
            return column
        if len(self.active) < 2:
            return [column[at] for at in self.active]
        return list(operator.itemgetter(*self.active)(column))


def scalar_rows(
    table: TensorTable, operands: Operands, scalars: Sequence[Scalars]
) -> tuple[list[Scalars], Sequence[int]]:
    """Return the distinct sets of scalars in a call, and which of them each active tensor takes."""
    groups, steps = operands.select(table.groups), operands.steps
    if table.counters is not None:
        steps = [counter.array + 1 for counter in operands.select(table.counters)]
    if steps is None:
        return list(scalars), groups
    if table.counters is not None or operands.tensor_scalars:
        names, sums = operands.tensor_scalars or ((), [])
        own = ({name: sums[at][n] for n, name in enumerate(names)} for at in operands.active)
        rows: list[Scalars] = [
            {**scalars[group], "step": step, **more}
            for group, step, more in zip(groups, steps, own)
        ]
        return rows, range(len(rows))
    if len(steps) == 1 or groups.count(groups[0]) == steps.count(steps[0]) == len(steps):
        return [{**scalars[groups[0]], "step": steps[0]}], [0] * len(steps)
    numbers: dict[tuple[int, int], int] = collections.defaultdict(itertools.count().__next__)
    order = list(map(numbers.__getitem__, zip(groups, steps)))
    return [{**scalars[group], "step": step} for group, step in numbers], order


class ColumnSum(NamedTuple):
    """A scalar that is the sum of one column of a matrix on the device."""

    matrix: Array
    column: int


class NonFiniteFlag:
    """Tells the host, without making it wait, that a device has counted a non-finite value."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pending: collections.deque[Callable[[], float | None]] = collections.deque()

    def watch(self, count: Array) -> None:
        """Raise the flag once the 0-d array `count` has reached the host, if it is above zero."""
        self._pending.append(self._device.watch(count))

    def poll(self) -> bool:
        """Whether a count above zero has arrived since the last call."""
        raised = False
        while self._pending and (count := self._pending[0]()) is not None:
            self._pending.popleft()
            raised |= count > 0
        return raised


#: Runs a table's kernel on its operands, with the sets of scalars that `TensorTable.groups` indexes.
#: It changes nothing if the last argument, `live`, is zero. It returns the totals, with a place for
#: every tensor of the table, and the next call may overwrite them.
BoundKernel = Callable[[Operands, Sequence[Scalars], Scalar], Totals | None]
#: The same for several tables, with each one's operands and totals.
Launch = Callable[[Sequence[Operands], Sequence[Scalars], Scalar], Sequence[Totals | None]]
ScalarFunction = Callable[[Ops, Scalars], Scalars]


class Executor:
    """Runs a step's launches, and the arithmetic between them, on one device.

    This class works with any launcher, or with none, and computes with the array library's own
    operations. A subclass declares what its launchers can do beyond that, and may override `bind`
    to serve several tables with one launch, or `bind_scalars` to decide a step with one.
    """

    #: Whether its launchers' bound kernels read and advance `TensorTable.counters`, and take 0-d
    #: arrays as scalars and as `live`. On a device with `Backend.watch`, counts then stay there.
    counts_steps = False
    #: Whether its work can be recorded in a graph and replayed, which `capturable=True` needs.
    capturable = False

    def __init__(self, device: Device) -> None:
        self.device, self.device_kind = device, device.id.kind

    def nonfinite_flag(self) -> NonFiniteFlag:
        """Make a flag for `bind` and `bind_scalars` to raise."""
        return NonFiniteFlag(self.device)

    def bind(
        self,
        tables: Sequence[TensorTable],
        nonfinite_flag: NonFiniteFlag | None = None,
        counter: DeviceCounter | None = None,
    ) -> Launch:
        """Return a function that runs each table's kernel.

        It also adds `live` to `counter`, and raises `nonfinite_flag` if a last total is not zero.
        """
        device, kernels = self.device, [_bind_table(self.device, table) for table in tables]

        def launch(
            operands: Sequence[Operands], scalars: Sequence[Scalars], live: Scalar
        ) -> list[Totals | None]:
            with device.guard():
                results = [
                    kernel(given, scalars, live) if given.active else None
                    for kernel, given in zip(kernels, operands)
                ]
                if counter is not None:
                    counter.array += live
                if nonfinite_flag is not None:
                    for totals in filter(None, results):
                        nonfinite_flag.watch(batch_totals(totals)[-1])
            return results

        return launch

    def bind_scalars(
        self, function: ScalarFunction, nonfinite_flag: NonFiniteFlag | None = None
    ) -> Callable[[Scalars], Scalars]:
        """Return a function that evaluates `function` on the device.

        Its inputs are numbers, 0-d arrays and sums of a `matrix` along one `column`.

        A result "nonfinite" above zero raises `nonfinite_flag`. The next call may overwrite the results.
        """

        def evaluate(inputs: Scalars) -> Scalars:
            with self.device.guard():
                results = function(SCALARS, {name: self.total(x) for name, x in inputs.items()})
                if nonfinite_flag:
                    nonfinite_flag.watch(results["nonfinite"])
            return results

        return evaluate

    def total(self, value: Scalar) -> Scalar:
        """Return an input of `bind_scalars` as a number or a 0-d array, without waiting."""
        if not isinstance(value, ColumnSum):
            return value
        return self.device.column_sums(value.matrix[:, value.column])

    def tensor_sums(self, table: TensorTable, totals: Totals | None) -> TensorSums:
        """Return each tensor's totals. They stay on the device if the table's counters are there."""
        device, shape = self.device, (len(table.sizes), len(table.kernel.totals))
        if table.counters is None:
            return tensor_totals(totals) if totals else [[0.0] * shape[1]] * shape[0]
        if totals is None:
            return device.zeros(shape, device.widest_float)
        has_a_row_each = totals.ends == range(1, shape[0] + 1)
        if has_a_row_each and dtype_name(totals.partials) == device.widest_float:
            return totals.partials
        bounds = itertools.pairwise([0, *totals.ends])
        with device.guard():
            return device.xp.stack([device.column_sums(totals.partials[a:b, :]) for a, b in bounds])

    def scratch(self, shape: tuple[int, ...], dtype: str) -> Array:
        return self.device.zeros(shape, dtype)

    def transform(self, function: Callable[[Ops, Array], Array], scratch: Array) -> Array:
        """`function` of a scratch array, with the dtype and layout of that array."""
        with self.device.guard():
            result = function(self.device.ops(), scratch)
            # Under torch.autocast, products come back narrower than a kernel reads them.
            result = self.device.xp.astype(result, scratch.dtype, copy=False)
            if self.device.direct(result) or not self.device.writable(scratch):
                return result
            scratch[...] = result
            return scratch


class TableLauncher(abc.ABC):
    """A launcher that packs its arguments once for a table of tensors, and not at every step."""

    #: Makes the executor for a device. Launchers with the same one share it.
    executor: Callable[[Device], Executor] = Executor

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

    @abc.abstractmethod
    def bind(self, table: TensorTable) -> BoundKernel | None:
        """Return a function that runs the kernel on this table, or None to be called with a `Batch`."""

    def __call__(self, batch: Batch) -> Totals | None:
        """Run the kernel once, by binding a table for the batch."""
        bound = self.bind(table_of(self.kernel, batch))
        assert bound, "a launcher that binds no table must define __call__"
        operands = Operands(range(len(batch.sizes)), batch.arrays, batch.addresses)
        return bound(operands, batch.scalars, batch.live)


def table_of(kernel: Kernel, batch: Batch) -> TensorTable:
    """The table of a batch's tensors."""
    shapes = batch.matrix_shapes
    return TensorTable(kernel, True, batch.sizes, batch.keys, batch.rows, matrix_shapes=shapes)


@functools.cache
def _shared_executor(device: Device, make: Callable[[Device], Executor]) -> Executor:
    return make(device)


def executor_for(device: Device, launcher: Launcher | None) -> Executor:
    """The executor that goes with a launcher, or with the portable path."""
    make = launcher.executor if isinstance(launcher, TableLauncher) else Executor
    return _shared_executor(device, make)


def _bind_table(device: Device, table: TensorTable) -> BoundKernel:
    """Bind a table through its launcher if that can, and otherwise run it as a batch."""
    can_bind = table.direct and all(table.sizes) and not table.copied
    launcher = device.launcher(table.kernel) if can_bind else None
    can_count = table.counters is None or executor_for(device, launcher).counts_steps
    bound = launcher.bind(table) if isinstance(launcher, TableLauncher) and can_count else None

    def run_bound(operands: Operands, scalars: Sequence[Scalars], live: Scalar) -> Totals | None:
        assert bound
        totals = bound(operands, scalars, live)
        device.mark_written(table.kernel, operands.arrays)
        return totals

    def run_batch(operands: Operands, scalars: Sequence[Scalars], live: Scalar) -> Totals | None:
        totals = _run_as_batch(device, table, operands, scalars, live) if all(table.sizes) else None
        for counter in operands.select(table.counters) if table.counters and table.advances else ():
            counter.array += live
        return totals

    return run_bound if bound else run_batch


def _run_as_batch(
    device: Device,
    table: TensorTable,
    operands: Operands,
    scalars: Sequence[Scalars],
    live: Scalar,
) -> Totals | None:
    """Run a table with a launcher that takes only a `Batch`, or on the portable path."""
    names, select = table.kernel.buffers, operands.select
    arrays = {name: operands.arrays[name] for name in names}
    addresses = {name: list(select(column)) for name, column in table.addresses.items()}
    addresses = {name: x for name, x in (addresses | operands.addresses).items() if name in names}
    rows, order = scalar_rows(table, operands, scalars)
    sizes, keys = select(table.sizes), select(table.keys)
    shapes = table.matrix_shapes and select(table.matrix_shapes)
    batch = Batch(sizes, arrays, rows, order, keys, addresses, live, shapes)
    if table.copied:
        totals = run_copying(device, table.kernel, batch, table.copied)
    else:
        totals = run(device, table.kernel, batch, table.direct)
    if totals is None or len(operands.active) == len(table.sizes):
        return totals
    ends = [0] * len(table.sizes)
    for position, end in zip(operands.active, totals.ends):
        ends[position] = end
    return Totals(totals.partials, list(itertools.accumulate(ends, max)))
