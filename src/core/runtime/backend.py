"""The contract between the core and an array library."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..arrays import Array, Namespace
from ..kernels.kernel import Kernel, Launcher


class DeviceId(NamedTuple):
    """A device, whichever library reaches it: torch's cuda:0 is CuPy's device 0."""

    kind: str
    number: int = 0

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}"

    @classmethod
    def parse(cls, device: object) -> "DeviceId":
        """Parse "cuda:1", "cpu", or an object that prints that way."""
        kind, _, number = str(device).rpartition(":")
        return cls(kind, int(number)) if kind and number.isdigit() else cls(str(device))


class Layout(NamedTuple):
    """The memory layout of an array."""

    strides: tuple[int, ...]  # in bytes
    writable: bool
    #: Row-major, without gaps, aligned and in the machine's byte order: a kernel can take it.
    direct: bool


class Scan(NamedTuple):
    """The layouts and addresses of some arrays. Each list has an entry per array."""

    #: Values that change if an array's shape, dtype, device or layout does.
    columns: list[list[Any]]
    addresses: list[int]


@dataclass(frozen=True)
class ColumnFingerprint:
    """A `Memory.fingerprint` that can be compared array by array, and that also returns addresses."""

    scan: Callable[[Sequence[Array]], Scan]

    def __call__(self, arrays: Sequence[Array]) -> object:
        return self.scan(arrays).columns


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Access to arrays' memory, for fused kernels and for finding arrays that overlap."""

    #: The address of the first element.
    address: Callable[[Array], int]
    layout: Callable[[Array], Layout]
    #: Optional, for speed: for arrays of one type, a value that changes if the shape, dtype,
    #: device or layout of any does.
    fingerprint: Callable[[Sequence[Array]], object] | None = None
    #: Whether two arrays whose address ranges meet share an element. By default they do.
    overlap: Callable[[Array, Array], bool] | None = None
    #: False promises that an array keeps its address for as long as it lives.
    moves: bool = True


#: Takes pairs of a target and a source, all in one direction, and queues their copies on a side
#: stream, behind the work queued so far. Calling its result makes later work wait for them.
AsyncCopy = Callable[[Sequence[tuple[Array, Array]]], Callable[[], None]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Backend:
    """What slimstep needs to know of an array library. Whatever is left out has a portable form."""

    name: str
    #: Whether this is one of the backend's arrays. The answer may depend on its type alone.
    accepts: Callable[[Array], bool]
    #: The devices present. Raises `Unavailable` if the library or its driver is missing.
    devices: Callable[[], Sequence[DeviceId]]
    device_of: Callable[[Array], DeviceId]
    #: A NumPy array with the same values; it may share memory.
    to_host: Callable[[Array], Any]
    #: A new array on a device from a NumPy array.
    from_host: Callable[[Any, DeviceId], Array]
    #: A new array on another device. By default it goes through the host.
    transfer: Callable[[Array, DeviceId], Array] | None = None

    #: Compiles a kernel for a device. `Unavailable` sends it to the portable path with a warning,
    #: and None without one.
    compile: Callable[[Kernel, DeviceId], Launcher | None] | None = None
    #: The same for kernels with a buffer per row, column or matrix, which `compile` is never given.
    #: Where it gives no launcher, the library's own operations broadcast and sum those buffers.
    compile_factored: Callable[[Kernel, DeviceId], Launcher | None] | None = None
    memory: Memory | None = None
    #: For a device that runs ahead of the host: starts reading a 0-d array, and returns a function
    #: that gives its value, or None while that would mean waiting. Returns None on other devices.
    watch: Callable[[DeviceId], Callable[[Array], Callable[[], float | None]] | None] | None = None

    #: Whether work on the device is being recorded in a graph, and not run.
    is_capturing: Callable[[DeviceId], bool] | None = None
    #: Whether memory that is allocated during a capture stays reserved for the graph's replays.
    #: Without that, a step that needs temporary arrays refuses to be captured.
    has_graph_pool: bool = False
    #: Whether a device computes in float64. One that does not keeps its step counts and sums in
    #: float32.
    has_float64: Callable[[DeviceId], bool] = lambda device: True

    #: For offload. `from_buffer(buffer, dtype)` is a vector on the CPU that shares a buffer's
    #: memory; without it, offloaded arrays are NumPy's.
    from_buffer: Callable[[memoryview, str], Array] | None = None
    #: `pin(size, device)` is a buffer of zeros in host memory, which the device's kernels reach at
    #: its host address, or None if there can be none. It raises `MemoryError` if that runs out. The
    #: buffer must take weak references, as a ctypes array does.
    pin: Callable[[int, DeviceId], Any] | None = None
    #: Waits for all of a device's work. A backend with `pin` needs it.
    synchronize: Callable[[DeviceId], None] | None = None
    #: A way to copy between pinned memory and a device while that computes, or None on devices
    #: that cannot. Offloaded arrays are then copied, if that is faster than using them in place.
    copy_async: Callable[[DeviceId], AsyncCopy | None] | None = None

    #: The array-API namespace. By default it is the one that array-api-compat gives.
    namespace: Namespace = None
    #: Reinterprets an array's memory as another dtype of the same size.
    bitcast: Callable[[Array, Any], Array] | None = None
    #: `put(array, indices, values)` assigns in place at row-major indices.
    put: Callable[[Array, Array, Array], None] | None = None
    #: A sparse array's sorted, distinct row-major indices and its values; None for a dense one.
    entries: Callable[[Array], tuple[Array, Array] | None] | None = None
    #: Called with the user's arrays that a fused kernel has written, so that autograd can learn of
    #: it.
    mark_written: Callable[[Sequence[Array]], None] | None = None
    #: Entered around all work on a device: to make it current, or to silence autograd or warnings.
    context: Callable[[DeviceId], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    #: Of the backends that accept an array, the highest is chosen. The built-in ones have 10.
    priority: int = 0

    def launcher(self, kernel: Kernel, device: DeviceId) -> Launcher | None:
        """Compile a kernel with `compile_factored` if it has factored buffers, or else with `compile`."""
        hook = self.compile_factored if kernel.factored else self.compile
        return hook(kernel, device) if hook else None
