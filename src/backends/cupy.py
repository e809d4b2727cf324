"""The CuPy backend."""

import operator
from collections.abc import Callable
from typing import Any

from array_api_compat import is_cupy_array

from ..core.arrays import Array
from ..core.errors import Unavailable
from ..core.kernels.kernel import Kernel, Launcher
from ..core.runtime.backend import Backend, DeviceId, Layout, Memory
from . import hookimpl, host


def _cupy() -> Any:
    try:
        import cupy
    except ImportError as error:
        raise Unavailable(f"cupy did not import: {error}") from error
    return cupy


def _devices() -> list[DeviceId]:
    runtime = _cupy().cuda.runtime
    try:
        return [DeviceId("cuda", number) for number in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        raise Unavailable(f"CUDA did not start: {error}") from error


def _copy_to(array: Any, device: DeviceId) -> Array:
    """From the host, or from another GPU: directly, where the two have peer access."""
    if device.kind != "cuda":
        raise ValueError(f"cupy has no device {device}")
    cuda = _cupy().cuda
    if not is_cupy_array(array):
        with cuda.Device(device.number):
            return _cupy().array(array, blocking=True)
    # The copy is queued on the target's stream, so each stream is made to wait for the other.
    with array.device:
        array = array if array.flags.c_contiguous else array.copy()
        ready = cuda.get_current_stream().record()
        with cuda.Device(device.number):
            cuda.get_current_stream().wait_event(ready)
            copy, copied = array.copy(), cuda.get_current_stream().record()
        cuda.get_current_stream().wait_event(copied)
    return copy


def _layout(array: Array) -> Layout:
    aligned = array.data.ptr % array.itemsize == 0
    return Layout(array.strides, True, array.flags.c_contiguous and aligned)


def _compile(kernel: Kernel, device: DeviceId) -> Launcher | None:
    from .gpu.cuda import cupy_device

    return cupy_device.launcher(kernel, device)


def _watch(device: DeviceId) -> Callable[[Array], Callable[[], float | None]]:
    from .gpu.cuda import cupy_device

    return cupy_device.watch


def _is_capturing(device: DeviceId) -> bool:
    cuda = _cupy().cuda
    with cuda.Device(device.number):
        return not cuda.runtime.is_hip and bool(cuda.get_current_stream().is_capturing())


def _pin(size: int, device: DeviceId) -> Any:
    from .gpu.cuda import driver

    if _cupy().cuda.runtime.is_hip:
        return None
    return driver.pinned_buffer(size, device.number, lambda: _is_capturing(device))


@hookimpl
def slimstep_backend() -> Backend:
    address = operator.attrgetter("data.ptr")
    return Backend(
        name="cupy",
        accepts=is_cupy_array,
        devices=_devices,
        device_of=lambda array: DeviceId("cuda", array.device.id),
        to_host=lambda array: array.get(),
        from_host=_copy_to,
        transfer=_copy_to,
        compile=_compile,
        compile_factored=_compile,
        memory=Memory(
            address=address,
            layout=_layout,
            fingerprint=host.by_attributes(address, "shape", "dtype", "strides", "data.device_id"),
            overlap=host.exact_overlap(address, _layout),
            moves=False,
        ),
        watch=_watch,
        is_capturing=_is_capturing,
        pin=_pin,
        synchronize=lambda device: _cupy().cuda.Device(device.number).synchronize(),
        bitcast=host.reinterpret,
        put=lambda array, indices, values: array.put(indices, values),
        context=lambda device: _cupy().cuda.Device(device.number),
        priority=10,
    )
