"""Launches in two phases: bind kernels to tables of tensors once, then call them at each step."""

import collections
import functools
import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ..arrays import Array, Scalar
from ..kernels.kernel import Batch, Kernel, MatrixShape, Totals
from ..kernels.ops import SCALARS, Ops
from .batches import batch_totals, run, tensor_totals
from .device import Device

Scalars: TypeAlias = Mapping[str, Scalar]
#: A row of sums for each tensor: a list of lists on the host, or a float64 matrix on a device.
TensorSums: TypeAlias = Any


@functools.total_ordering
class DeviceCounter:
    """A step count that a device advances, in a 0-d float64 array. Reading it waits."""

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
    with device.guard():
        values = device.xp.asarray(counts, dtype=device.xp.float64, device=device.native)
        return [DeviceCounter(values[index, ...]) for index in range(len(counts))]


@dataclass(frozen=True)
class TensorTable:
    """What stays the same between a kernel's calls. Each sequence has an entry per tensor.

    It holds no weight, gradient or state array.
    """

    kernel: Kernel
    #: Whether a fused kernel can take the arrays as they lie. Only other tables have empty tensors.
    direct: bool
    sizes: Sequence[int]
    #: Identities for rounding noise.
    keys: Sequence[int]
    #: Which of a call's sets of scalars each tensor takes.
    groups: Sequence[int]
    #: By buffer name, for weights and state. Other buffers' addresses come with each call.
    addresses: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: The steps that each tensor has taken, if the device counts them.
    counters: Sequence[DeviceCounter] | None = None
    #: Whether a call advances those counters.
    advances: bool = False
    #: For a factored kernel.
    matrix_shapes: Sequence[MatrixShape] = ()

    def __post_init__(self) -> None:
        self.kernel.check_shapes(self.sizes, self.matrix_shapes)

    @classmethod
    def of(cls, kernel: Kernel, batch: Batch) -> "TensorTable":
        """For a launcher that serves a batch by binding it."""
        shapes = batch.matrix_shapes
        return cls(kernel, True, batch.sizes, batch.keys, batch.rows, matrix_shapes=shapes)


@dataclass(slots=True)
class Operands:
    """What one call gives a table. Each list has an entry per active tensor."""

    #: The table's tensors that take part, in order. The rest count as having no elements.
    active: Sequence[int]
    #: By buffer name. An array that cannot be written is replaced here by its result.
    arrays: dict[str, list[Array]]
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
    """The distinct sets of scalars in a call, and which of them each active tensor takes."""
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
        assert self._device.read_async
        self._pending.append(self._device.read_async(count))

    def poll(self) -> bool:
        """Whether a count above zero has arrived since the last call."""
        raised = False
        while self._pending and (count := self._pending[0]()) is not None:
            self._pending.popleft()
            raised |= count > 0
        return raised


#: Takes each table's operands, the sets of scalars, and whether to go ahead. Returns each table's
#: totals, with a place for every tensor. They may be overwritten by the next call.
Launch = Callable[[Sequence[Operands], Sequence[Scalars], Scalar], Sequence[Totals | None]]
#: The same for one table. A launcher's optional method `bind(table)` returns one.
BoundKernel = Callable[[Operands, Sequence[Scalars], Scalar], Totals | None]
ScalarFunction = Callable[[Ops, Scalars], Scalars]


class Executor:
    """Does the work of a step's stages on one device.

    This class works with any launcher, or none. A launcher that can do better has a method
    `executor(device)` that makes a subclass, as CUDA's does to serve all tables with one launch.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.device_kind = device, device.id.kind

    def nonfinite_flag(self) -> NonFiniteFlag:
        return NonFiniteFlag(self.device)

    def bind(
        self,
        tables: Sequence[TensorTable],
        nonfinite_flag: NonFiniteFlag | None = None,
        counter: DeviceCounter | None = None,
    ) -> Launch:
        """Each call also advances `counter`, and raises `nonfinite_flag` if a last total is not zero."""
        device, kernels = self.device, list(map(self._bind_one, tables))
        counters = [table.counters if table.advances else None for table in tables]

        def launch(
            operands: Sequence[Operands], scalars: Sequence[Scalars], should_step: Scalar
        ) -> list[Totals | None]:
            results = []
            with device.guard():
                for kernel, given, advanced in zip(kernels, operands, counters):
                    results.append(kernel(given, scalars, should_step) if given.active else None)
                    for it in given.select(advanced) if advanced else ():
                        it.array += should_step
                if counter is not None:
                    counter.array += should_step
                if nonfinite_flag is not None:
                    for totals in filter(None, results):
                        nonfinite_flag.watch(batch_totals(totals)[-1])
            return results

        return launch

    def _bind_one(self, table: TensorTable) -> BoundKernel:
        device, kernel = self.device, table.kernel
        if not all(table.sizes):
            return lambda *_: None
        bind = table.direct and getattr(device.launcher(kernel), "bind", None)
        if not bind:
            return functools.partial(_run_as_batch, device, table)
        bound: BoundKernel = bind(table)

        def run_bound(
            operands: Operands, scalars: Sequence[Scalars], should_step: Scalar
        ) -> Totals | None:
            totals = bound(operands, scalars, should_step)
            device.mark_written(kernel, operands.arrays)
            return totals

        return run_bound

    def bind_scalars(
        self, function: ScalarFunction, nonfinite_flag: NonFiniteFlag | None = None
    ) -> Callable[[Scalars], Scalars]:
        """Evaluate `function` on the device, from numbers, 0-d arrays and `ColumnSum`s.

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
        """The value itself, or a `ColumnSum` added up in float64 without leaving the device."""
        if not isinstance(value, ColumnSum):
            return value
        xp = self.device.xp
        return xp.sum(value.matrix[:, value.column], dtype=xp.float64)

    def tensor_sums(self, table: TensorTable, totals: Totals | None) -> TensorSums:
        """Each tensor's totals. They stay on the device if its counters do."""
        shape = len(table.sizes), len(table.kernel.totals)
        if table.counters is None:
            return tensor_totals(totals) if totals else [[0.0] * shape[1]] * shape[0]
        if totals is None:
            return self.device.zeros(shape, "float64")
        xp, bounds = self.device.xp, itertools.pairwise([0, *totals.ends])
        with self.device.guard():
            parts = [totals.partials[start:stop, :] for start, stop in bounds]
            return xp.stack([xp.sum(part, axis=0, dtype=xp.float64) for part in parts])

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


@functools.cache
def executor_for(device: Device, make: Callable[[Device], Executor]) -> Executor:
    return make(device)


def _run_as_batch(
    device: Device,
    table: TensorTable,
    operands: Operands,
    scalars: Sequence[Scalars],
    should_step: Scalar,
) -> Totals | None:
    """The binding of a launcher that takes only a `Batch`, and of the portable path."""
    names, select = table.kernel.buffers, operands.select
    arrays = {name: operands.arrays[name] for name in names}
    addresses = {name: list(select(column)) for name, column in table.addresses.items()}
    addresses = {name: x for name, x in (addresses | operands.addresses).items() if name in names}
    rows, order = scalar_rows(table, operands, scalars)
    sizes, keys = select(table.sizes), select(table.keys)
    shapes = table.matrix_shapes and select(table.matrix_shapes)
    batch = Batch(sizes, arrays, rows, order, keys, addresses, should_step, shapes)
    totals = run(device, table.kernel, batch, table.direct)
    if totals is None or len(operands.active) == len(table.sizes):
        return totals
    ends = [0] * len(table.sizes)
    for position, end in zip(operands.active, totals.ends):
        ends[position] = end
    return Totals(totals.partials, list(itertools.accumulate(ends, max)))
