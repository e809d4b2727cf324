"""Steps the tensors whose rule has a `matrix` function, like Muon, in batches of one shape."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from ..arrays import Array
from ..kernels.ops import Ops
from ..rules.hyperparameters import hyper_view
from ..rules.rule import matrix_shape
from ..runtime.executor import Executor, NonFiniteFlag, Operands, Scalars, scalar_rows
from ..runtime.sharding import ProcessGroup
from .buckets import Bucket
from .context import StepContext
from .inputs import StepInputs
from .kernels import StepSpec, matrix_kernel
from .tables import add_totals, first_pass, operands_of, pick, rows_of, stack_arrays

#: The most elements in a batch, unless one matrix has more. This bounds the scratch memory. A CPU
#: gains from batches only while the matrices are small.
_CPU_BATCH, _GPU_BATCH = 1 << 20, 1 << 25


class Member(NamedTuple):
    """One of a bucket's tensors."""

    bucket: Bucket
    position: int
    whole_shape: tuple[int, ...]
    #: For a shard: its parameter's index in the inputs, its sharding, and the number of shards.
    param_index: int | None = None
    split: Any = None
    parts: int = 1


def matrix_shards(inputs: StepInputs, buckets: Sequence[Bucket]) -> list[Member]:
    """Return the shards whose rule needs whole matrices, in the order of the inputs."""
    members = {}
    for bucket in (it for it in buckets if it.spec.rule.matrix):
        group = bucket.process_group
        assert group and inputs.shards
        for position, index in enumerate(bucket.indices):
            whole = cast(Any, inputs.shards)[index].whole
            split = group, group.sharding_of(whole)
            members[index] = Member(bucket, position, tuple(whole.shape), index, split, group.size)
    return [members[index] for index in sorted(members)]


def _is_sharded_between_matrices(spec: StepSpec, group: ProcessGroup, whole: Array) -> bool:
    """Whether a stack is sharded only between its matrices, so that no gather is needed."""
    shape = tuple(whole.shape)
    is_stack = matrix_shape(spec.rule, spec.static, shape, "") == shape[-2:]
    return is_stack and max(group.sharded_axes(whole)) < len(shape) - 2


def _batch_limit(device_kind: str) -> int:
    return _CPU_BATCH if device_kind == "cpu" else _GPU_BATCH


def batches(members: Sequence[Member]) -> Iterator[Sequence[Member]]:
    """Yield batches of tensors of one shape and group, each within the limit on scratch memory."""
    alike = collections.defaultdict(list)
    for it in members:
        bucket = it.bucket
        # Shards are keyed by sharding, not by executor: an empty shard has no kernel, so executors
        # differ between processes.
        place = bucket.executor if it.param_index is None else it.split
        key = place, it.whole_shape, bucket.table.groups[it.position], bucket.spec.compute_dtype
        alike[key].append(it)
    for same in alike.values():
        bucket, count = same[0].bucket, 1
        if bucket.spec.rule.as_matrices:
            limit = _batch_limit(bucket.executor.device_kind)
            count = max(1, limit // max(1, math.prod(same[0].whole_shape))) * same[0].parts
        yield from (same[start : start + count] for start in range(0, len(same), count))


def apply_matrix_function(
    spec: StepSpec, scalars: Scalars, device_kind: str, ops: Ops, terms: Array
) -> Array:
    """Apply the rule's matrix function to each tensor along the first axis of `terms`."""
    rule = spec.rule
    assert rule.matrix
    function, h = rule.matrix[1], hyper_view(ops, rule, spec.static, {"step": 1, **scalars})

    def apply(term: Array) -> Array:
        result = function(ops, term, h)
        if result.shape != term.shape:
            raise ValueError(
                f"the matrix function of {rule.name!r} returned shape {tuple(result.shape)}; "
                f"expected {tuple(term.shape)}"
            )
        return result

    if not rule.as_matrices:
        return apply(terms[0, ...])[None, ...] if terms.shape[0] else terms
    del h.step
    h.device = getattr(h, "device", device_kind)
    if 0 in terms.shape:
        return terms
    rows, columns = matrix_shape(rule, spec.static, tuple(terms.shape[1:]), "")
    stack = ops.reshape(terms, (-1, rows, columns))
    count, total = max(1, _batch_limit(device_kind) // (rows * columns)), stack.shape[0]
    results = [apply(stack[at : min(at + count, total), ...]) for at in range(0, total, count)]
    return ops.reshape(results[0] if len(results) == 1 else ops.concat(results), terms.shape)


def try_matrix_function(bucket: Bucket, scalars: Scalars) -> None:
    """Dry-run the matrix function, so that an error comes before any weight is updated."""
    device, spec = bucket.device, bucket.spec
    terms = device.zeros((1, *[2] * len(bucket.shapes[0])), spec.compute_dtype)
    with device.guard():
        apply_matrix_function(spec, scalars, device.id.kind, device.ops(), terms + 1.0)


class _Run:
    """The kernel launches for those tensors of a batch that belong to one bucket."""

    def __init__(
        self, bucket: Bucket, positions: Sequence[int], nonfinite_flag: NonFiniteFlag | None
    ) -> None:
        self.bucket, self.positions, self.has_flag = bucket, positions, nonfinite_flag is not None
        self.table = rows_of(bucket.table, positions)
        self.names = [bucket.names[at] for at in positions]
        bind = bucket.executor.bind
        self.write_terms = bind([first_pass(self.table, matrix_kernel(bucket.spec))])
        self.update = bind([self.table], nonfinite_flag)


class MatrixUpdate:
    """Writes out one batch's terms, applies the matrix function, and updates the weights."""

    def __init__(
        self, members: Sequence[Member], flag_for: Callable[[Executor], NonFiniteFlag | None]
    ) -> None:
        self._members, positions = members, collections.defaultdict(list)
        for it in members:
            positions[it.bucket].append(it.position)
        self._runs = [_Run(it, at, flag_for(it.executor)) for it, at in positions.items()]

    def __call__(self, context: StepContext) -> None:
        calls = [
            (run, *operands_of(context.operands[run.bucket], run.positions)) for run in self._runs
        ]
        calls = [call for call in calls if call[1].active]
        if not calls:
            return
        present = {(run.bucket, run.positions[row]) for run, own, _ in calls for row in own.active}
        members = [it for it in self._members if it[:2] in present]
        slots, bucket = {it[:2]: slot for slot, it in enumerate(members)}, members[0].bucket
        shape = bucket.shapes[members[0].position]
        arguments = context.scalars, context.should_step

        def hand_out(run: _Run, own: Operands, stack: Array) -> list[int]:
            used = [slots[run.bucket, run.positions[row]] for row in own.active]
            own.arrays["matrix"] = [stack[slot, ...] for slot in used]
            return used

        stack = bucket.executor.scratch((len(members), *shape), bucket.spec.compute_dtype)
        replaced: dict[int, Array] = {}
        for run, own, _ in calls:
            used = hand_out(run, own, stack)
            views = list(own.arrays["matrix"])
            run.write_terms([own], *arguments)
            results = zip(used, views, own.arrays["matrix"])
            replaced |= {slot: new for slot, view, new in results if new is not view}
        if replaced:  # The library's arrays are immutable.
            stack = stack_arrays(pick(replaced, range(len(members))))
        stack = bucket.executor.transform(self._function(context, *calls[0][:2]), stack)
        for run, own, places in calls:
            hand_out(run, own, stack)
            (totals,) = run.update([own], *arguments)
            add_totals(context, run.names, totals, run.has_flag)
            for name, column in context.operands[run.bucket].arrays.items():
                for place, array in zip(places, own.arrays[name]):
                    column[place] = array

    def _function(
        self, context: StepContext, run: _Run, own: Operands
    ) -> Callable[[Ops, Array], Array]:
        spec, scalars = run.bucket.spec, context.scalars[run.table.groups[0]]
        if not spec.rule.as_matrices:
            (scalars,), _ = scalar_rows(run.table, own, context.scalars)
        function = functools.partial(
            apply_matrix_function, spec, scalars, run.bucket.executor.device_kind
        )
        if (index := self._members[0].param_index) is None:
            return function
        shard = context.inputs.shards[index]
        if _is_sharded_between_matrices(spec, shard.process_group, shard.whole):
            return function
        return lambda ops, parts: shard.process_group.map_whole(
            functools.partial(function, ops), parts, shard.whole
        )
