"""The stages that change weights and state, and those that prepare for them."""

import collections
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import warn
from ..gradients.norm import format_names, nonfinite_names
from ..gradients.store import stack_factors
from ..kernels.ops import is_number
from ..runtime.device import to_host
from ..runtime.executor import DeviceCounter, Executor, NonFiniteFlag, scalar_rows
from ..runtime.sharding import ProcessGroup
from .buckets import Bucket
from .context import Stage, StepContext
from .kernels import norms_kernel
from .matrices import MatrixUpdate, Member, batches
from .sparse import step_sparse
from .tables import add_totals, by_executor, first_pass

MASKED = "those elements were left as they were"


class TensorFactors:
    """Gives each stored gradient a scalar "factor": the step's factor times the sum's pending one.

    It appends to the tensors' other scalars, so it must run again after a stage that replaces
    those.
    """

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets

    def __call__(self, context: StepContext) -> None:
        for bucket in self._buckets:
            given = context.operands[bucket]
            if all(is_number(it.factor) and it.factor == 1 for it in given.sums):
                continue
            by_position = dict(zip(given.active, (it.factor for it in given.sums)))
            pending = [by_position.get(at, 1.0) for at in range(len(bucket.names))]
            common = context.scalars[0]["factor"]
            others: Any
            names, others = given.tensor_scalars or ((), [[]] * len(pending))
            if "factor" in names:
                continue
            if bucket.table.counters is None:
                rows: Any = [[*row, common * float(x)] for row, x in zip(others, pending)]
            else:
                with bucket.device.guard():
                    rows = (stack_factors(bucket.device, pending) * common)[:, None]
                    rows = bucket.device.xp.concat([others, rows], axis=1) if names else rows
            given.tensor_scalars = (*names, "factor"), rows


class TensorNorms:
    """Sums the squares of a rule's `norms` over each tensor. The update takes them as scalars."""

    def __init__(self, executor: Executor, buckets: Sequence[Bucket]) -> None:
        self._executor, self._buckets = executor, buckets
        self._tables = [first_pass(it.table, norms_kernel(it.spec)) for it in buckets]
        self._launch = executor.bind(self._tables)

    def __call__(self, context: StepContext) -> None:
        operands = list(map(context.operands.__getitem__, self._buckets))
        results = self._launch(operands, context.scalars, context.should_step)
        for given, table, totals in zip(operands, self._tables, results):
            given.tensor_scalars = table.kernel.totals, self._executor.tensor_sums(table, totals)


class AllReduceNorms:
    """All-reduces the sums of `TensorNorms` over each tensor's shards.

    Each of the optimizer's `count` parameters has a row, since processes may bucket them
    differently.
    """

    def __init__(self, process_group: ProcessGroup, buckets: Sequence[Bucket], count: int) -> None:
        self._process_group, self._buckets = process_group, buckets
        self._shape = count, len(norms_kernel(buckets[0].spec).totals)
        self._device = None if buckets[0].table.counters is None else buckets[0].device
        self._rows: list[Any] = [it.indices for it in buckets]
        if device := self._device:
            with device.guard():
                self._rows = [device.xp.asarray(rows, device=device.native) for rows in self._rows]

    def __call__(self, context: StepContext) -> None:
        operands = list(map(context.operands.__getitem__, self._buckets))
        joint: Any = [[0.0] * self._shape[1]] * self._shape[0]
        if self._device:
            joint = self._device.zeros(self._shape, self._device.widest_float)
        for rows, given in zip(self._rows, operands):
            sums = given.tensor_scalars[1]
            for row, values in [(rows, sums)] if self._device else zip(rows, sums):
                joint[row] = values
        joint = self._process_group.sum(joint)
        for rows, given in zip(self._rows, operands):
            sums = joint[rows] if self._device else [joint[row] for row in rows]
            given.tensor_scalars = given.tensor_scalars[0], sums


class Update:
    """Runs the step's kernel on some buckets of one device."""

    def __init__(
        self,
        executor: Executor,
        buckets: Sequence[Bucket],
        nonfinite_flag: NonFiniteFlag | None = None,
        counter: DeviceCounter | None = None,
    ) -> None:
        self._buckets, self._has_flag = buckets, nonfinite_flag is not None
        self._launch = executor.bind([it.table for it in buckets], nonfinite_flag, counter)

    def __call__(self, context: StepContext) -> None:
        operands = list(map(context.operands.__getitem__, self._buckets))
        results = self._launch(operands, context.scalars, context.should_step)
        for bucket, totals in zip(self._buckets, results):
            add_totals(context, bucket.names, totals, self._has_flag)


def norm_stages(buckets: Sequence[Bucket]) -> list[Stage]:
    """Return the stages that compute `norms`, for the rules that have any."""
    measured = [it for it in buckets if it.spec.norms]
    return list(itertools.starmap(TensorNorms, by_executor(measured).items()))


def update_stages(
    buckets: Sequence[Bucket],
    flag_for: Callable[[Executor], NonFiniteFlag | None] = lambda _: None,
    counter: tuple[Executor, DeviceCounter] | None = None,
    sharded: Sequence[Member] = (),
) -> list[Stage]:
    """Return the updates of the buckets with dense state. One of them advances `counter`.

    `sharded` has the shards of matrices, in an order that is the same on every process.
    """
    parts = {it.bucket for it in sharded}
    whole = [
        it for it in buckets if it.spec.rule.matrix and all(it.table.sizes) and it not in parts
    ]
    shared = by_executor([it for it in buckets if it not in whole and it not in parts])
    counters = dict([counter] if counter else ())
    stages: list[Stage] = [
        Update(it, shared[it], flag_for(it), counters.get(it)) for it in {**shared, **counters}
    ]
    members = [Member(it, at, shape) for it in whole for at, shape in enumerate(it.shapes)]
    return stages + [MatrixUpdate(it, flag_for) for it in batches([*members, *sharded])]


class SparseUpdate:
    """Steps a bucket with sparse state, a tensor at a time."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def __call__(self, context: StepContext) -> None:
        bucket, given = self._bucket, context.operands[self._bucket]
        assert bucket.sparse
        if not given.active:
            return
        rows, order = scalar_rows(bucket.table, given, context.scalars)
        given.arrays["indices"] = [state["indices"] for state in given.states]
        for place, at in enumerate(given.active):
            arrays = {name: column[place] for name, column in given.arrays.items()}
            scalars, key = rows[order[place]], bucket.table.keys[at]
            with bucket.device.guard():
                totals = step_sparse(
                    bucket.device, bucket.spec, bucket.sparse, arrays, scalars, key
                )
            add_totals(context, [bucket.names[at]], totals, has_flag=False)
            for name, column in given.arrays.items():
                column[place] = arrays[name]


def deliver_signals(context: StepContext) -> None:
    """Deliver Ctrl-C now, while a step on immutable arrays can still be abandoned whole."""
    context.signals.deliver()


class WriteBack:
    """Gives the front end the new arrays of the buckets that may not have been written in place."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets

    def __call__(self, context: StepContext) -> None:
        for bucket in self._buckets:
            bucket.write_back(context.inputs, context.operands[bucket])


class CountSteps:
    """Records the step in the states whose counts are on the host, and calls `count_step`."""

    def __init__(self, buckets: Sequence[Bucket], count_step: Callable[[], None]) -> None:
        self._buckets, self._count_step = buckets, count_step

    def __call__(self, context: StepContext) -> None:
        for given in map(context.operands.__getitem__, self._buckets):
            # dict's own method does not raise the state's revision, and `map` keeps the loop in C.
            names = itertools.repeat("step")
            collections.deque(map(dict.__setitem__, given.states, names, given.steps), 0)
        self._count_step()


def warn_of_masked(context: StepContext) -> None:
    """Warn of masked elements, on the devices that have no `NonFiniteFlag` to report them later."""
    faulty = []
    for named in context.update_totals:
        if (partials := to_host(named.totals.partials)).nonzero()[0].size:
            context.nonfinite.append(float(partials.sum()))
            faulty.append(named)
    if faulty:
        names = format_names(nonfinite_names(faulty))
        warn(f"the gradient or update of {names} was not finite in places; {MASKED}")
