"""Updates factored states, such as Adafactor's rows and columns, before the update reads them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ..arrays import Array
from ..quantization.formats import FACTOR_AXES, factor_shape
from ..runtime.executor import Operands, TensorTable
from ..runtime.sharding import PartialSum, ProcessGroup
from .buckets import Bucket
from .context import StepContext
from .inputs import StepInputs
from .kernels import factor_kernel, sum_name, sums_kernel
from .tables import by_executor, first_pass, operands_of, pick, rows_of


class _Factor:
    """One factored state of a bucket's tensors, with scratch memory for its sums."""

    def __init__(self, inputs: StepInputs, bucket: Bucket, name: str) -> None:
        self.bucket, self.name, spec, device = bucket, name, bucket.spec, bucket.device
        per = spec.state.factors[name].per
        self.axes = FACTOR_AXES[per]
        lengths = [math.prod(factor_shape(per, shape)) for shape in bucket.shapes]
        self.sums = [device.zeros(length, spec.compute_dtype) for length in lengths]
        #: An empty shard has no rows, but it has the columns of the whole.
        self.positions = [at for at, length in enumerate(lengths) if length]
        fixed = bucket.table.addresses
        table = dataclasses.replace(
            bucket.table,
            kernel=factor_kernel(spec, name),
            sizes=lengths,
            addresses={"entries": fixed[name]} if name in fixed else {},
            advances=False,
            matrix_shapes=(),
        )
        self.table = rows_of(table, self.positions)
        wholes = (_whole_shape(inputs, bucket.indices[at]) for at in self.positions)
        self._terms: Any = [[max(1.0, math.prod(pick((1, 1, *it), self.axes)))] for it in wholes]
        if table.counters is not None:
            self._terms = device.from_numbers(self._terms)

    def operands(self, given: Operands, sums: list[Array]) -> tuple[Operands, list[int]]:
        """Return the operands of this factor's kernel, and their positions in `given`."""
        own = Operands(
            given.active, {"entries": given.arrays[self.name], "sums": sums}, {}, given.steps
        )
        own, places = operands_of(own, self.positions)
        own.tensor_scalars = ["terms"], self._terms
        return own, places


def _whole_shape(inputs: StepInputs, index: int) -> tuple[int, ...]:
    shard = inputs.shards and inputs.shards[index]
    return tuple((shard.whole if shard else inputs.params[index]).shape)


def _sums_table(bucket: Bucket) -> TensorTable:
    return first_pass(bucket.table, sums_kernel(bucket.spec))


class FactorUpdate:
    """Sums the terms along rows and columns, and over shards, and updates the states from those."""

    def __init__(self, inputs: StepInputs, buckets: Sequence[Bucket]) -> None:
        self._factors = [
            _Factor(inputs, it, name) for it in buckets for name in it.spec.state.factors
        ]
        self._sum_launches = [
            (alike, executor.bind(list(map(_sums_table, alike))))
            for executor, alike in by_executor(buckets).items()
        ]
        self._update_launches = []
        for executor in by_executor(buckets):
            if own := [
                it for it in self._factors if it.positions and it.bucket.executor is executor
            ]:
                self._update_launches.append((own, executor.bind([it.table for it in own])))

    def __call__(self, context: StepContext) -> None:
        sums, arguments = self._sum_terms(context), (context.scalars, context.should_step)
        if context.inputs.shards:
            self._complete(context, sums)
        for factors, launch in self._update_launches:
            calls = [it.operands(context.operands[it.bucket], sums[it]) for it in factors]
            launch([own for own, _ in calls], *arguments)
            for factor, (own, places) in zip(factors, calls):
                column = context.operands[factor.bucket].arrays[factor.name]
                for place, array in zip(places, own.arrays["entries"]):
                    column[place] = array

    def _sum_terms(self, context: StepContext) -> dict[_Factor, list[Array]]:
        """Return each factor's sums, for every tensor that has a gradient."""
        operands: dict[Bucket, Operands] = {}
        for it in self._factors:
            given = context.operands[it.bucket]
            own = Operands(
                given.active, dict(given.arrays), given.addresses, given.steps, given.tensor_scalars
            )
            own = operands.setdefault(it.bucket, own)
            own.arrays[sum_name(it.name)] = list(given.select(it.sums))
            # An empty shard runs no kernel, so the last step's all-reduced sums must be cleared
            # here.
            if it.bucket.empty:
                shapes = (x.shape for x in own.arrays[sum_name(it.name)])
                zeros = [
                    it.bucket.device.zeros(shape, it.bucket.spec.compute_dtype) for shape in shapes
                ]
                own.arrays[sum_name(it.name)] = zeros
        for buckets, launch in self._sum_launches:
            launch(pick(operands, buckets), context.scalars, context.should_step)
        return {it: operands[it.bucket].arrays[sum_name(it.name)] for it in self._factors}

    def _complete(self, context: StepContext, sums: dict[_Factor, list[Array]]) -> None:
        shards, partial = context.inputs.shards, {}
        for factor, arrays in sums.items():
            if factor.bucket.process_group:
                indices = context.operands[factor.bucket].select(factor.bucket.indices)
                for index, values in zip(indices, arrays):
                    partial[index, factor.name] = PartialSum(
                        values, shards[index].whole, factor.axes
                    )
        by_group: dict[ProcessGroup, list[PartialSum]] = {}
        for index, name in sorted(partial):  # Collectives need the same order on every process.
            by_group.setdefault(shards[index].process_group, []).append(partial[index, name])
        for group, alike in by_group.items():
            group.complete_sums(alike)
