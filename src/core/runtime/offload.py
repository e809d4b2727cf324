"""Host memory for arrays that are offloaded: pinned, plain, or mapped from a scratch file.

Arrays are cut from slabs of exactly the size needed. torch's pinned allocator would round each up to
a power of two, and a file for each would run out of descriptors. A slab goes with its last array.
"""

import ctypes
import errno
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..arrays import ITEM_BYTES, Array, ceil_div, size_of
from .device import Device, device_of
from .placement import Offload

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


#: By first address.
_slabs: dict[int, _Slab] = {}


def _padded_bytes(spec: ArraySpec) -> int:
    return ceil_div(spec[0] * ITEM_BYTES[spec[1]], _ALIGNMENT) * _ALIGNMENT


def _map_scratch_file(size: int, directory: str | None) -> mmap.mmap:
    """The file goes with its mapping, or with the process, however that ends."""
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            # A full disk under a mapping is a SIGBUS, so the space is taken first.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            else:
                file.writelines(bytes(min(size - at, 1 << 22)) for at in range(0, size, 1 << 22))
                file.flush()
            return mmap.mmap(file.fileno(), size)
    except OSError as error:
        reason = f'offload="disk" could not reserve {size:,} bytes: {error.strerror}'
        raise OSError(error.errno, reason, directory or tempfile.gettempdir()) from error


def _is_out_of_memory(error: MemoryError | OSError) -> bool:
    return (
        isinstance(error, MemoryError)
        or error.errno == errno.ENOMEM
        or getattr(error, "winerror", None) == _ERROR_COMMITMENT_LIMIT
    )


def _allocate(device: Device, offload: Offload, size: int) -> tuple[Any, bool]:
    """A buffer of zeros, and whether it is pinned."""
    if offload.place == "disk":
        return _map_scratch_file(size, offload.directory), False
    try:
        if device.can_pin:
            assert device.backend.pin
            return device.backend.pin(size, device.id), True
        return mmap.mmap(-1, size, access=_PRIVATE), False
    except (MemoryError, OSError) as error:
        if not _is_out_of_memory(error):
            raise
        raise MemoryError(
            f'offload="cpu" could not get {size:,} bytes of host memory ({error}); '
            'free some, or use offload="disk"'
        ) from error


class Arena:
    """One slab with room for arrays of these specs. Raises if there is not that much memory."""

    def __init__(self, device: Device, offload: Offload, specs: Iterable[ArraySpec]) -> None:
        self._host, size = device.host, sum(map(_padded_bytes, specs))
        self._free = memoryview(b"")
        if size:
            buffer, is_pinned = _allocate(device, offload, size)
            self._free = memoryview(buffer).cast("B")
            start = ctypes.addressof(ctypes.c_char.from_buffer(self._free))
            _slabs[start] = _Slab(start + size, offload, device if is_pinned else None, os.getpid())
            weakref.finalize(buffer, _drop_slab, start, _slabs[start])

    def zeros(self, spec: ArraySpec) -> Array:
        """The next array."""
        (length, dtype), host = spec, self._host
        if length == 0:
            return host.zeros(0, dtype)
        assert host.backend.from_buffer and _padded_bytes(spec) <= len(self._free)
        taken, self._free = self._free, self._free[_padded_bytes(spec) :]
        return host.backend.from_buffer(taken[: length * ITEM_BYTES[dtype]], dtype)


def _drop_slab(start: int, slab: _Slab) -> None:
    if _slabs.get(start) is slab:  # Another may have been given its address already.
        del _slabs[start]


def _slab_of(array: Array) -> _Slab | None:
    if not _slabs or (device := device_of(array)).id.kind != "cpu" or not device.backend.memory:
        return None
    address = device.backend.memory.address(array)
    return next((it for start, it in list(_slabs.items()) if start <= address < it.stop), None)


def is_offloaded(array: Array) -> bool:
    """Whether the array lies in an arena."""
    return _slab_of(array) is not None


def is_placed(array: Array, device: Device, offload: Offload) -> bool:
    """Whether the array's memory is what an arena for this device would have given it."""
    if size_of(array) == 0:
        return device.host.holds(array)
    if (slab := _slab_of(array)) is None:
        return False
    if slab.offload.place == "disk":
        refuse_fork(slab.process)
    pinned_for = device.id if offload.place == "cpu" and device.can_pin else None
    return (slab.offload, slab.pinned_for and slab.pinned_for.id) == (offload, pinned_for)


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
