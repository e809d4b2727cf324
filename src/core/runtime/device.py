"""A `Device` is one array library on one piece of hardware, with the kernels compiled for it."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from array_api_compat import array_namespace, is_writeable_array, to_device
from array_api_compat import device as native_device

from ..arrays import Array, mesh_sharding
from ..errors import Unavailable, warn
from ..kernels.kernel import Kernel, Launcher
from ..kernels.ops import Ops
from ..locks import FIRST_USE_LOCK
from .backend import Backend, DeviceId

PORTABLE = "portable"


def _unwired(array: Array, name: str | None) -> Backend:
    raise RuntimeError("the core has not been handed its backends")


_finder: Callable[[Array, str | None], Backend] = _unwired


def set_backend_finder(finder: Callable[[Array, str | None], Backend]) -> None:
    """Set the function that finds an array's backend. The core cannot import the backends itself."""
    global _finder
    _finder = finder


def find_backend(array: Array, name: str | None = None) -> Backend:
    """Return the backend of this name, or for None the one that accepts the array's type."""
    return _finder(array, None if name == PORTABLE else name)


_devices: dict[tuple[Backend, bool, DeviceId], "Device"] = {}


def chosen_backend(name: str | None) -> str | None:
    return name or os.environ.get("SLIMSTEP_BACKEND") or None


def device_of(array: Array, backend: str | None = None, what: str = "the array") -> "Device":
    """Return an array's device. `backend` is a name, "portable", or None to infer it from the array."""
    portable = backend == PORTABLE
    try:
        owner = find_backend(array, backend)
        key = (owner, portable, owner.device_of(array))
    except TypeError as error:
        raise TypeError(f"{what}: {error}") from None
    if key not in _devices:
        _devices[key] = Device(*key, array)
    return _devices[key]


@contextlib.contextmanager
def guard_all(devices: Iterable["Device"]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for device in dict.fromkeys(devices):
            stack.enter_context(device.guard())
        yield


@functools.cache
def _user_written(kernel: Kernel) -> list[str]:
    return [name for name in kernel.written if kernel.buffers[name].role in ("weight", "gradient")]


class Device:
    def __init__(self, backend: Backend, portable: bool, id: DeviceId, sample: Array) -> None:
        self.backend = backend
        self.id = id
        self.xp = backend.namespace or array_namespace(sample)
        self.native = native_device(self.gather(sample))
        self.name = PORTABLE if portable else backend.name
        self._compile = None if portable else backend.launcher
        self._launchers: dict[Kernel, Launcher | None] = {}
        self._reasons: set[str] = set()
        self._watch = backend.watch(id) if backend.watch and not portable else None
        #: Whether the device queues its work, and the host can `watch` a result without waiting.
        self.runs_ahead = self._watch is not None
        self.copy_async = backend.copy_async(id) if backend.copy_async else None
        #: The dtype of the step counts and the sums that are kept on the device.
        self.widest_float = "float64" if backend.has_float64(id) else "float32"
        #: Elements per piece on the portable path: within a CPU's cache, or worth a GPU launch.
        self.piece = 1 << 16 if id.kind == "cpu" else 1 << 19

    def __str__(self) -> str:
        return f"{self.backend.name} {self.id}"

    @functools.cached_property
    def host(self) -> "Device":
        """The device of the arrays that are offloaded from this one."""
        if self.backend.from_buffer:
            return device_of(self.backend.from_buffer(memoryview(bytearray(1)), "uint8"))
        return device_of(self.backend.to_host(self.zeros(1, "uint8")))

    @functools.cached_property
    def can_pin(self) -> bool:
        """Whether its kernels can use pinned host memory in place."""
        return self.backend.pin is not None and self.backend.pin(1, self.id) is not None

    def guard(self) -> contextlib.AbstractContextManager[Any]:
        return self.backend.context(self.id)

    def watch(self, scalar: Array) -> Callable[[], float | None]:
        """Start reading a 0-d array. Returns a function that gives its value, or None until it arrives."""
        assert self._watch
        return self._watch(scalar)

    def is_capturing(self) -> bool:
        return self.backend.is_capturing is not None and self.backend.is_capturing(self.id)

    def ops(self) -> Ops:
        return Ops(self.xp, self.backend.bitcast)

    def launcher(self, kernel: Kernel) -> Launcher | None:
        """Return the fused form of a kernel, or None if it takes the portable path."""
        if kernel not in self._launchers:
            try:
                with FIRST_USE_LOCK:
                    launcher = self._compile(kernel, self.id) if self._compile else None
            except Unavailable as reason:
                launcher = None
                if str(reason) not in self._reasons:
                    warn(f"{kernel.name} takes the slower portable path on {self}: {reason}")
                    self._reasons.add(str(reason))
            self._launchers[kernel] = launcher
        return self._launchers[kernel]

    def mark_written(self, kernel: Kernel, arrays: Mapping[str, Sequence[Array]]) -> None:
        """Tell the array library which of the user's arrays a fused kernel has written."""
        if self.backend.mark_written:
            for name in _user_written(kernel):
                self.backend.mark_written(arrays[name])

    def writable(self, array: Array) -> bool:
        memory = self.backend.memory
        return memory.layout(array).writable if memory else bool(is_writeable_array(array))

    def direct(self, array: Array, written: bool = False) -> bool:
        """Whether the array is contiguous and aligned, and writable if the kernel writes it."""
        if self.backend.memory is None:
            return not written or self.writable(array)
        layout = self.backend.memory.layout(array)
        return layout.direct and (layout.writable or not written)

    def entries(self, array: Array) -> tuple[Array, Array] | None:
        return self.backend.entries(array) if self.backend.entries else None

    def zeros(self, shape: int | tuple[int, ...], dtype: str) -> Array:
        shape = (shape,) if isinstance(shape, int) else shape
        with self.guard():  # CuPy allocates on the current device, whatever `device` says.
            return self.xp.zeros(shape, dtype=getattr(self.xp, dtype), device=self.native)

    def from_numbers(self, values: Sequence[Any]) -> Array:
        """Copy a list of numbers, or of lists of them, to the device in its widest float."""
        dtype = getattr(self.xp, self.widest_float)
        with self.guard():
            return self.xp.asarray(values, dtype=dtype, device=self.native)

    def column_sums(self, matrix: Array) -> Array:
        """Sum an array on the device along its first axis, in the widest float."""
        with self.guard():
            return self.xp.sum(matrix, axis=0, dtype=getattr(self.xp, self.widest_float))

    def copy(self, array: Array) -> Array:
        with self.guard():
            return self.xp.astype(array, array.dtype, copy=True)

    def holds(self, array: Array) -> bool:
        return self.backend.accepts(array) and self.backend.device_of(array) == self.id

    def gather(self, array: Array) -> Array:
        """Return the array, or a whole copy on this device if it is sharded over a mesh."""
        transfer = self.backend.transfer
        return transfer(array, self.id) if transfer and mesh_sharding(array) else array

    def scatter(self, array: Array, like: Array) -> Array:
        """The inverse of `gather`: return the array sharded as `like` is."""
        return to_device(array, sharding) if (sharding := mesh_sharding(like)) else array

    def to_device(self, array: Array) -> Array:
        """Return the array if it is on this device, or else a copy on it. It may be of any library."""
        if self.holds(array):
            return array
        if self.backend.transfer and self.backend.accepts(array):
            return self.backend.transfer(array, self.id)
        return self.backend.from_host(to_host(array), self.id)


def to_host(array: Array) -> Any:
    return find_backend(array, None).to_host(array)
