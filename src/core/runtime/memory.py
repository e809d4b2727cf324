"""Finds arrays that share memory, and arrays whose layout or address has changed."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from ..arrays import ITEM_BYTES, Array, dtype_name, size_of
from .backend import ColumnFingerprint, DeviceId, Scan
from .device import Device, find_backend

#: The errors from reading the address of a non-array, or of a lazy, sparse or meta tensor.
_UNREADABLE = (AttributeError, BufferError, TypeError, ValueError, RuntimeError)


class Extent(NamedTuple):
    """The addresses from an array's lowest byte to just past its highest."""

    device_id: DeviceId
    start: int
    stop: int


def identity(device: Device, array: Array) -> Hashable | None:
    """Return a key that is equal for views of the very same elements. None for a read-only array."""
    memory = device.backend.memory
    if size_of(array) == 0 or not device.writable(array):
        return None
    if memory is None:
        return id(array)
    form = (tuple(array.shape), dtype_name(array), memory.layout(array).strides)
    return device.id, memory.address(array), form


def extent(device: Device, array: Array) -> Extent | None:
    memory = device.backend.memory
    if memory is None or size_of(array) == 0:
        return None
    reaches = [(n - 1) * stride for n, stride in zip(array.shape, memory.layout(array).strides)]
    start = memory.address(array) + sum(reach for reach in reaches if reach < 0)
    return Extent(device.id, start, start + sum(map(abs, reaches)) + ITEM_BYTES[dtype_name(array)])


def _overlaps_itself(device: Device, array: Array) -> bool:
    assert device.backend.memory
    layout = device.backend.memory.layout(array)
    if layout.direct:
        return False
    reach = ITEM_BYTES[dtype_name(array)]
    for stride, count in sorted(zip(map(abs, layout.strides), array.shape)):
        if count > 1 and stride < reach:
            return True
        reach += (count - 1) * stride
    return False


def written_extent(device: Device, array: Array, what: str) -> Extent | None:
    """Return the extent of an array that will be written. Raises if its elements overlap."""
    span = extent(device, array) if device.writable(array) else None
    if span and _overlaps_itself(device, array):
        raise ValueError(f"{what} is a view whose elements overlap each other; copy it")
    return span


def check_disjoint(arrays: Iterable[tuple[Extent, str, Device, Array]], noun: str) -> None:
    """Refuse arrays that share an element. Each comes with its extent, its name and its device."""
    reaching: list[tuple[Extent, str, Device, Array]] = []
    for item in sorted(arrays, key=operator.itemgetter(0, 1)):
        span, name, device, array = item
        reaching = [
            it for it in reaching if it[0].device_id == span.device_id and it[0].stop > span.start
        ]
        exact = device.backend.memory and device.backend.memory.overlap
        for _, other_name, other_device, other in reaching:
            if not exact or other_device.backend is not device.backend or exact(array, other):
                raise ValueError(
                    f"{noun}s {other_name!r} and {name!r} overlap in memory; expected separate "
                    "arrays, or one array under both names"
                )
        reaching.append(item)


class WrittenMemory:
    """The memory that a step writes, to find gradients that it would change before reading."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        #: For each device, the starts and the stops of disjoint ranges, in order.
        self._ranges: dict[DeviceId, tuple[list[int], list[int]]] = {}
        for device_id, start, stop in sorted(extents):
            starts, stops = self._ranges.setdefault(device_id, ([], []))
            if stops and start <= stops[-1]:
                stops[-1] = max(stops[-1], stop)
            else:
                starts.append(start)
                stops.append(stop)
        for starts, _ in self._ranges.values():
            starts.append(1 << 128)  # Beyond any address.

    def touching(
        self, device_id: DeviceId, starts: Sequence[int], lengths: Sequence[int]
    ) -> list[int]:
        """Return the positions of those address ranges that overlap written memory."""
        if device_id not in self._ranges:
            return []
        written_starts, written_stops = self._ranges[device_id]
        following = map(bisect.bisect_right, itertools.repeat(written_stops), starts)
        room = map(operator.sub, map(written_starts.__getitem__, following), starts)
        return list(itertools.compress(itertools.count(), map(operator.lt, room, lengths)))


def location(array: Array, backend: str | None) -> int | None:
    """Return a cheap hash of `identity`, or None if the value is not an array that has one."""
    try:
        memory = find_backend(array, backend).memory
        return memory.address(array) if memory else id(array)
    except _UNREADABLE:
        return None


@functools.cache
def _scanner(device: Device, direct: bool, located: bool) -> Callable[[Sequence[Array]], Scan]:
    backend, memory = device.backend, device.backend.memory
    fingerprint = memory.fingerprint if direct and memory else None
    if isinstance(fingerprint, ColumnFingerprint):
        return fingerprint.scan
    readers: list[Callable[[Array], Any]] = [
        operator.attrgetter("shape"),
        dtype_name,
        backend.device_of,
        memory.layout if memory else device.writable,
    ]
    if fingerprint:
        readers = [lambda array: fingerprint([array])]

    def locate(array: Array) -> int:
        if memory:
            return memory.address(array) if direct or located else 0  # A sparse array has none.
        return id(array) if device.writable(array) else 0

    return lambda arrays: Scan([list(map(it, arrays)) for it in readers], list(map(locate, arrays)))


class Fingerprint(NamedTuple):
    """An array's type, shape, dtype, device and layout, without a reference to the array."""

    scan: Callable[[Sequence[Array]], Scan]
    kind: type
    columns: list[list[Any]]
    #: None if it may change from step to step.
    address: int | None

    @classmethod
    def of(cls, device: Device, array: Array, direct: bool, located: bool) -> "Fingerprint":
        """Fingerprint an array. A `direct` one is quicker to check; a `located` one keeps its address."""
        scan = _scanner(device, direct, located)
        columns, (address,) = scan([array])
        return cls(scan, type(array), columns, address if located else None)

    def matches(self, array: Array) -> bool:
        if type(array) is not self.kind:
            return False
        try:
            columns, (address,) = self.scan([array])
        except _UNREADABLE:
            return False
        return columns == self.columns and self.address in (None, address)


class Fingerprints:
    """Fingerprints of one kind. They are checked by column, which keeps the loops in C."""

    def __init__(self, fingerprints: Sequence[Fingerprint]) -> None:
        self._scan, self._kind = fingerprints[0].scan, fingerprints[0].kind
        columns = zip(*(it.columns for it in fingerprints))
        self._columns = [list(itertools.chain.from_iterable(column)) for column in columns]
        self.addresses = [it.address for it in fingerprints if it.address is not None]

    def match(
        self, arrays: Sequence[Array], select: Callable[[list[Any]], Sequence[Any]]
    ) -> list[int] | None:
        """Return the arrays' addresses, or None unless they match the fingerprints that `select` picks."""
        if operator.countOf(map(type, arrays), self._kind) < len(arrays):
            return None
        try:
            columns, addresses = self._scan(arrays)
        except _UNREADABLE:
            return None
        if self.addresses and addresses != select(self.addresses):
            return None
        return addresses if columns == list(map(select, self._columns)) else None
