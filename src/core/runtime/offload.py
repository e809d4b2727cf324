"""Host memory for arrays that are offloaded: pinned, plain, or mapped from a scratch file.

Arrays are slices of slabs of exactly the size needed, as torch's pinned allocator would round each
array up to a power of two. A slab is freed with its last array.
"""

import ctypes
import errno
import mmap
import os
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..arrays import ITEM_BYTES, Array, ceil_div, size_of
from .device import Device, device_of
from .placement import Offload
from .scratch import scratch_memory

#: An array's length and dtype.
ArraySpec = tuple[int, str]
#: Each array starts on a cache line of a CPU and of a GPU.
_ALIGNMENT = 128
#: A forked child gets a copy of plain memory. Windows has no fork, and would commit a copy's memory too.
_PRIVATE = mmap.ACCESS_WRITE if os.name == "nt" else mmap.ACCESS_COPY
#: Windows's "the paging file is too small", which Python reports as EINVAL.
_ERROR_COMMITMENT_LIMIT = 1455


class _Slab(NamedTuple):
    stop: int
    offload: Offload
    #: The device that reads and writes it in place, if it is pinned.
    pinned_for: Device | None
    process: int


#: The live slabs, by their first address.
_slabs: dict[int, _Slab] = {}


def _padded_bytes(spec: ArraySpec) -> int:
    return ceil_div(spec[0] * ITEM_BYTES[spec[1]], _ALIGNMENT) * _ALIGNMENT


def _is_out_of_memory(error: MemoryError | OSError) -> bool:
    return (
        isinstance(error, MemoryError)
        or error.errno == errno.ENOMEM
        or getattr(error, "winerror", None) == _ERROR_COMMITMENT_LIMIT
    )


def _host_memory(device: Device, size: int) -> Any:
    """Return a buffer of zeros, which is pinned if the device can use pinned memory."""
    try:
        if device.can_pin:
            assert device.backend.pin
            return device.backend.pin(size, device.id)
        return mmap.mmap(-1, size, access=_PRIVATE)
    except (MemoryError, OSError) as error:
        if not _is_out_of_memory(error):
            raise
        raise MemoryError(
            f'offload="cpu" could not get {size:,} bytes of host memory ({error}); '
            'free some, or use offload="disk". Windows and WSL2 pin only a part of the memory'
        ) from error


class Arena:
    """One slab with room for arrays of these specs. Raises if there is not that much memory."""

    def __init__(self, device: Device, offload: Offload, specs: Iterable[ArraySpec]) -> None:
        self._host, size = device.host, sum(map(_padded_bytes, specs))
        self._free = memoryview(b"")
        if size and offload.place == "disk":
            self._free = scratch_memory(size, offload.directory)
            _add_slab(self._free.obj, offload, None)
        elif size:
            buffer = _host_memory(device, size)
            self._free = memoryview(buffer).cast("B")
            _add_slab(buffer, offload, device if device.can_pin else None)

    def zeros(self, spec: ArraySpec) -> Array:
        """Return the slab's next array."""
        (length, dtype), host = spec, self._host
        if length == 0:
            return host.zeros(0, dtype)
        assert host.backend.from_buffer and _padded_bytes(spec) <= len(self._free)
        taken, self._free = self._free, self._free[_padded_bytes(spec) :]
        return host.backend.from_buffer(taken[: length * ITEM_BYTES[dtype]], dtype)


def _add_slab(buffer: Any, offload: Offload, pinned_for: Device | None) -> None:
    """Register a buffer for as long as it lives. Several arenas may share a scratch file."""
    start = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    _slabs[start] = slab = _Slab(
        start + memoryview(buffer).nbytes, offload, pinned_for, os.getpid()
    )
    weakref.finalize(buffer, _drop_slab, start, slab)


def _drop_slab(start: int, slab: _Slab) -> None:
    if _slabs.get(start) is slab:  # A newer slab may have been given the same address.
        del _slabs[start]


def _slab_of(array: Array) -> _Slab | None:
    if not _slabs or (device := device_of(array)).id.kind != "cpu" or not device.backend.memory:
        return None
    address = device.backend.memory.address(array)
    return next((it for start, it in list(_slabs.items()) if start <= address < it.stop), None)


def is_offloaded(array: Array) -> bool:
    """Whether the array is part of an arena."""
    return _slab_of(array) is not None


def is_placed(array: Array, device: Device, offload: Offload) -> bool:
    """Whether the array is already offloaded as this device and this option need.

    For a device that cannot pin, memory pinned for another device will do. So state stays in place
    while its weight moves between a GPU and the host.
    """
    if size_of(array) == 0:
        return device.host.holds(array)
    if (slab := _slab_of(array)) is None:
        return False
    if slab.offload.place == "disk":
        refuse_fork(slab.process)
    if offload.place == "cpu" and device.can_pin:
        return slab.pinned_for is not None and slab.pinned_for.id == device.id
    return slab.offload == offload


def is_reachable(device: Device, offload: Offload | None) -> bool:
    """Whether the device's kernels can use such arrays in place. Otherwise pieces are staged."""
    if offload is None or (offload.place == "cpu" and device.can_pin):
        return True
    return (device.backend, device.id) == (device.host.backend, device.host.id)


def wait_for_writers(arrays: Iterable[Array]) -> None:
    """Wait until no device is still writing these arrays, so that the host may use them."""
    if any(slab.pinned_for for slab in list(_slabs.values())):
        for device in {slab.pinned_for for slab in map(_slab_of, arrays) if slab} - {None}:
            assert device and device.backend.synchronize
            device.backend.synchronize(device.id)


def refuse_fork(process: int) -> None:
    """Raise in a child of the process that mapped a scratch file, as the two would share it."""
    if os.getpid() != process:
        raise RuntimeError(
            'a forked process shares the scratch files of offload="disk" with its parent, and '
            "cannot use them; give it an optimizer of its own"
        )
