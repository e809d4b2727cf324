"""Helpers for the stages that launch kernels on tables of tensors."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

from array_api_compat import array_namespace

from ..arrays import Array
from ..kernels.kernel import Kernel, Totals
from ..runtime.executor import Executor, Operands, TensorTable
from .buckets import Bucket
from .context import NamedTotals, StepContext


def by_executor(buckets: Sequence[Bucket]) -> dict[Executor, list[Bucket]]:
    grouped = collections.defaultdict(list)
    for bucket in buckets:
        grouped[bucket.executor].append(bucket)
    return grouped


def first_pass(table: TensorTable, kernel: Kernel) -> TensorTable:
    """Return the table for a kernel that reads a step's operands before the update."""
    # Staging it in pieces would change the order in which it sums.
    return dataclasses.replace(table, kernel=kernel, advances=False, copied=())


def add_totals(
    context: StepContext, names: Sequence[str], totals: Totals | None, has_flag: bool
) -> None:
    """Record an update's counts of masked elements in the context."""
    if totals and has_flag:
        context.nonfinite.append(totals)
    elif totals:
        context.update_totals.append(NamedTotals(names, totals))


def pick(column: Any, keys: Sequence[Any]) -> list[Any]:
    return [column[key] for key in keys]


def rows_of(table: TensorTable, positions: Sequence[int]) -> TensorTable:
    """Return the table of the tensors at these positions."""
    return dataclasses.replace(
        table,
        sizes=pick(table.sizes, positions),
        keys=pick(table.keys, positions),
        groups=pick(table.groups, positions),
        addresses={name: pick(column, positions) for name, column in table.addresses.items()},
        counters=table.counters and pick(table.counters, positions),
        matrix_shapes=table.matrix_shapes and pick(table.matrix_shapes, positions),
    )


def operands_of(given: Operands, positions: Sequence[int]) -> tuple[Operands, list[int]]:
    """Return the operands for `rows_of(table, positions)`, and their positions in `given`."""
    place_of = dict(zip(given.active, range(len(given.active))))
    active = [row for row, at in enumerate(positions) if at in place_of]
    places = [place_of[positions[row]] for row in active]
    own = Operands(
        active,
        {name: pick(column, places) for name, column in given.arrays.items()},
        {name: pick(column, places) for name, column in given.addresses.items()},
        given.steps and pick(given.steps, places),
    )
    if given.tensor_scalars:
        names, sums = given.tensor_scalars
        rows = pick(sums, positions)
        own.tensor_scalars = names, rows if isinstance(sums, list) else stack_arrays(rows)
    return own, places


def stack_arrays(arrays: Sequence[Array]) -> Array:
    return array_namespace(arrays[0]).stack(list(arrays))
