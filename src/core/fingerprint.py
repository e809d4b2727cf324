"""Cheap summaries of many arrays, to tell that a step's inputs are laid out as the last one's."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from array_api_compat import device, is_writeable_array

from . import site
from .arrays import Array

Reader = Callable[[Array], Hashable]

_readers: dict[tuple[type, str | None], tuple[Reader, Reader]] = {}


def _nothing(_: Array) -> None:
    return None


def _readers_for(array: Array, backend: str | None) -> tuple[Reader, Reader]:
    """How to read the form, and the place, of arrays of this type."""
    key = (type(array), backend)
    if key in _readers:
        return _readers[key]
    try:
        memory = site.find_backend(array, None if backend == site.PORTABLE else backend).memory
    except TypeError:  # Not an array. Planning says so, with the parameter's name.
        return _nothing, _nothing

    def form(x: Array) -> Hashable:
        return x.shape, str(x.dtype), device(x), memory and memory.layout(x)

    place: Reader = id
    if memory and memory.moves:
        place = memory.address
    elif not memory and not is_writeable_array(array):
        place = _nothing
    _readers[key] = (memory and memory.fingerprint) or form, place
    return _readers[key]


def _read(arrays: Sequence[Array], backend: str | None, which: int) -> list[Any]:
    samples = dict(zip(map(type, arrays), arrays))
    readers = {
        kind: _nothing if sample is None else _readers_for(sample, backend)[which]
        for kind, sample in samples.items()
    }
    if len(readers) == 1:
        return list(map(readers[type(arrays[0])], arrays))
    return [readers[type(array)](array) for array in arrays]


def forms(arrays: Sequence[Array], backend: str | None) -> tuple[list[type], list[Any]]:
    """Changes if an array's type, shape, dtype, device or layout does."""
    return list(map(type, arrays)), _read(arrays, backend, 0)


def places(arrays: Sequence[Array], backend: str | None) -> list[Any]:
    """Changes if a writable array's memory does, provided that the arrays are kept alive."""
    try:
        return _read(arrays, backend, 1)
    except RuntimeError:  # One has no address, such as a frozen sparse tensor.
        return [places([array], backend) for array in arrays] if len(arrays) > 1 else [None]
