"""Sparse arrays as values at sorted row-major indices, with only the array API's operations."""

from typing import NamedTuple

from ..arrays import Array, Namespace, pieces, read_run, size_of, write_run
from .device import Device


class Entries(NamedTuple):
    """The stored part of a sparse array: sorted, distinct indices, and their values."""

    indices: Array
    values: Array


def index_dtype(size: int) -> str:
    return "int32" if size < 2**31 else "int64"


def true_indices(device: Device, mask: Array, start: int, size: int) -> Array:
    """Return the indices where `mask` is true. It covers elements from `start` of `size` in all."""
    xp, dtype = device.xp, getattr(device.xp, index_dtype(size))
    try:
        return xp.astype(xp.nonzero(mask)[0], dtype) + start
    except ValueError:  # The library returns int64, which this device lacks.
        return xp.arange(start, start + mask.shape[0], dtype=dtype, device=device.native)[mask]


def _search(xp: Namespace, ordered: Array, expected: Array) -> Array:
    """Return the position of each of `expected` in `ordered`, or any valid position if it is absent."""
    last = ordered.shape[0] - 1
    try:
        return xp.clip(xp.searchsorted(ordered, expected), max=last)
    except ValueError:  # The library returns int64, which this device lacks.
        places = xp.zeros_like(expected)
        for bit in reversed(range(last.bit_length())):
            further = xp.clip(places + (1 << bit), max=last)
            places = xp.where(xp.take(ordered, further) <= expected, further, places)
        return places


def nonzero(device: Device, array: Array) -> Entries:
    xp, size = device.xp, size_of(array)
    indices, values = [], []
    for start, stop in pieces(size, 1 << 21):
        run = read_run(xp, array, start, stop)
        indices.append(true_indices(device, run != 0, start, size))
        values.append(xp.take(run, indices[-1] - start))
    return Entries(xp.concat(indices), xp.concat(values))


def union(xp: Namespace, a: Array, b: Array) -> Array:
    both = xp.sort(xp.concat([a, xp.astype(b, a.dtype)]))
    if both.shape[0] < 2:
        return both
    return xp.concat([both[:1], both[1:][both[1:] != both[:-1]]])


def look_up(xp: Namespace, entries: Entries, expected: Array, otherwise: Array) -> Array:
    """Return the values at the indices `expected`, and those of `otherwise` where none is stored."""
    if entries.indices.shape[0] == 0:
        return otherwise
    expected = xp.astype(expected, entries.indices.dtype, copy=False)
    places = _search(xp, entries.indices, expected)
    is_present = xp.take(entries.indices, places) == expected
    return xp.where(is_present, xp.take(entries.values, places), otherwise)


def overlay(device: Device, entries: Entries, start: int, run: Array) -> Array:
    """Return `run`, the elements from `start` on, with the entries that fall inside it assigned."""
    dtype = entries.indices.dtype
    expected = device.xp.arange(start, start + run.shape[0], dtype=dtype, device=device.native)
    return look_up(device.xp, entries, expected, run)


def put(device: Device, array: Array, entries: Entries) -> Array:
    """Assign these entries, in place if the array is writable, and return the result."""
    xp, size = device.xp, size_of(array)
    if not device.writable(array):
        return xp.reshape(overlay(device, entries, 0, read_run(xp, array, 0, size)), array.shape)
    if device.backend.put and device.direct(array):
        device.backend.put(array, *entries)
        return array
    for start, stop in pieces(size, device.piece):
        write_run(
            xp, array, start, overlay(device, entries, start, read_run(xp, array, start, stop))
        )
    return array


def dense(device: Device, array: Array) -> Array:
    """Return a dense array as it is, and a dense copy of a sparse one."""
    entries = device.entries(array)
    if entries is None:
        return array
    zeros = device.xp.zeros(tuple(array.shape), dtype=array.dtype, device=device.native)
    return put(device, zeros, Entries(*entries))
