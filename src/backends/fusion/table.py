"""The table of tensors that lets one call of a compiled kernel serve a whole batch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...core.arrays import Array
from ...core.kernel import Batch, Kernel
from .host import Host, evaluate

#: The table's rows. Each buffer's addresses follow, in the kernel's order.
SIZE, KEY, SCALARS, END_CHUNK, ADDRESSES = range(5)


def scalar_dtype(kernel: Kernel) -> str:
    doubles = any(buffer.element == "float64" for buffer in kernel.buffers.values())
    return "float64" if doubles else "float32"


def pack_tensors(
    kernel: Kernel, batch: Batch, chunk: int, address: Callable[[Array], int], reuse: bool = True
) -> Any:
    """An int64 array with a column per tensor. Work is dealt out in chunks of `chunk` elements.

    With `reuse`, addresses that the batch already has are not looked up again.
    """
    table = np.empty((ADDRESSES + len(kernel.buffers), len(batch.sizes)), np.int64)
    table[SIZE], table[KEY], table[SCALARS] = batch.sizes, batch.keys, batch.rows
    np.cumsum((table[SIZE] + chunk - 1) // chunk, out=table[END_CHUNK])
    for row, name in enumerate(kernel.buffers, ADDRESSES):
        table[row] = (reuse and batch.addresses.get(name)) or list(map(address, batch.arrays[name]))
    return table


def pack_scalars(kernel: Kernel, batch: Batch, expressions: Sequence[Host]) -> Any:
    """A float array with a row for each of the batch's sets of scalars."""
    with np.errstate(over="ignore"):
        rows = [evaluate(expressions, scalars) for scalars in batch.scalars]
        return np.array(rows, scalar_dtype(kernel))
