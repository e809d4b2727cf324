"""The calls into CuPy that only a GPU can run. The arrays' device is current when they are made."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import cupy
import cupyx

from ....core.arrays import Array
from ....core.errors import Unavailable
from ....core.kernels.kernel import Kernel, Launcher
from ....core.runtime.backend import DeviceId
from . import driver, nvrtc
from .executor import CudaRuntime, cuda_launcher
from .packing import CudaCalls

#: Pinned buffers that a copy may yet write to, with its event. CuPy would reuse one that is dropped.
_in_flight: collections.deque[tuple[Any, Any]] = collections.deque()


@functools.cache
def _runtime(number: int) -> CudaRuntime:
    if cupy.cuda.runtime.is_hip:
        raise Unavailable("there are no fused kernels for ROCm")
    compiler, capability = nvrtc.version(), int(cupy.cuda.Device(number).compute_capability)

    def stream() -> int:
        return int(cupy.cuda.get_current_stream().ptr)

    calls = CudaCalls(
        # Not cupy.RawKernel, which flushes subnormal numbers in every kernel.
        compile=lambda text: driver.load(
            nvrtc.compile_for_device(text, capability), number, stream
        ),
        address=lambda array: array.data.ptr,
        upload=cupy.asarray,  # Staged through pinned memory, without waiting.
        download=cupy.asnumpy,
        zeros=lambda count: cupy.zeros(count, "float64"),
        pinned=lambda count: cupyx.zeros_pinned(count, "int64"),
        capacity=driver.argument_capacity(compiler, capability),
    )
    return CudaRuntime(calls)


def launcher(kernel: Kernel, device: DeviceId) -> Launcher | None:
    with cupy.cuda.Device(device.number):
        return cuda_launcher(kernel, _runtime(device.number))


def watch(scalar: Array) -> Callable[[], float | None]:
    with scalar.device:
        copy = scalar.get(out=cupyx.empty_pinned((), scalar.dtype), blocking=False)
        copied = cupy.cuda.get_current_stream().record()
    while _in_flight and _in_flight[0][1].done:
        _in_flight.popleft()
    _in_flight.append((copy, copied))
    return lambda: float(copy) if copied.done else None
