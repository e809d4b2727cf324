"""Helpers for arrays of any library: dtypes, sizes, and row-major runs of elements."""

import functools
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

from .elements import ELEMENTS

Array: TypeAlias = Any
Namespace: TypeAlias = Any
#: A Python number, or a 0-d array where the value stays on a device or is traced.
Scalar: TypeAlias = Any

FLOATS = tuple(name for name, element in ELEMENTS.items() if element.is_float)
#: The bytes of an element, for each dtype that an array can have.
ITEM_BYTES = {name: element.bits // 8 for name, element in ELEMENTS.items() if element.bits >= 8}


@functools.cache
def _name(_kind: str, dtype: Any) -> str:
    """Return a dtype's name. `_kind` keeps the cache from comparing two libraries' dtypes."""
    return str(getattr(dtype, "name", dtype)).rpartition(".")[2]


def dtype_name(array: Array) -> str:
    """The dtype as the standard spells it: "float32", "int8"."""
    return _name(type(array.dtype).__module__, array.dtype)


def size_of(array: Array) -> int:
    return int(math.prod(array.shape))


def bytes_of(array: Array) -> int:
    return size_of(array) * ITEM_BYTES[dtype_name(array)]


def mesh_sharding(array: Array) -> Any:
    """Return the sharding of an array that spans a mesh of devices, as JAX's can, or else None."""
    sharding = getattr(array, "sharding", None)
    return sharding if hasattr(sharding, "mesh") else None


def ceil_div(count: int, unit: int) -> int:
    return -(-count // unit)


def pieces(size: int, length: int) -> Iterator[tuple[int, int]]:
    """Split range(size) into (start, stop) runs of at most `length`."""
    return ((start, min(start + length, size)) for start in range(0, size, length))


def _boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[Any, ...]]:
    """Basic indices that cover row-major elements [start, stop), in order."""
    row = math.prod(shape[1:])
    while start < stop:
        index, offset = divmod(start, row)
        if offset == 0 and stop - start >= row:
            yield (slice(index, stop // row), ...)
            start = stop // row * row
        else:
            end = min(stop - index * row, row)
            yield from ((index, *box) for box in _boxes(shape[1:], offset, end))
            start = index * row + end


def read_run(xp: Namespace, array: Array, start: int, stop: int) -> Array:
    """Return row-major elements [start, stop) as a vector, copying no more than those."""
    if stop - start == size_of(array):
        return xp.reshape(array, (stop - start,))
    parts = [xp.reshape(array[box], (-1,)) for box in _boxes(tuple(array.shape), start, stop)]
    return parts[0] if len(parts) == 1 else xp.concat(parts)


def write_run(xp: Namespace, array: Array, start: int, values: Array) -> None:
    """The inverse of `read_run`. It never writes through a reshape, which may be a copy."""
    if values.shape[0] == size_of(array):
        array[...] = xp.reshape(values, array.shape)
        return
    done = 0
    for box in _boxes(tuple(array.shape), start, start + values.shape[0]):
        shape = array[box].shape
        array[box] = xp.reshape(values[done : done + math.prod(shape)], shape)
        done += math.prod(shape)
