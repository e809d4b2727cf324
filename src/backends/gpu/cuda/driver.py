"""Load and launch a compiled kernel through the CUDA driver, for torch and CuPy alike."""

import contextlib
import ctypes
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from ....core.errors import Unavailable
from ..templates import NAME, THREADS
from .arguments import LARGE, SMALL

#: The context and the address of each pinned buffer that is no longer used, and not yet freed.
_dropped: queue.SimpleQueue[tuple[Any, int]] = queue.SimpleQueue()


def check_status(result: tuple[Any, ...]) -> Any:
    """Raise for a failed call of NVIDIA's bindings, or return the first value after its status."""
    status, *values = result
    if status.value != 0:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if values else None


def _primary_context(device: int) -> Any:
    from cuda.bindings import driver

    check_status(driver.cuInit(0))
    return check_status(driver.cuDevicePrimaryCtxRetain(check_status(driver.cuDeviceGet(device))))


@contextlib.contextmanager
def _current(context: Any) -> Iterator[None]:
    from cuda.bindings import driver

    check_status(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def load(image: bytes, device: int, stream: Callable[[], int]) -> Callable[[int, int], None]:
    """Load a kernel into the device's primary context, which torch and CuPy use.

    The result takes the number of thread blocks and the host address of the one argument, and
    launches on the stream whose handle `stream` then gives. The driver copies the argument before
    it returns, also when the stream is being captured.
    """
    from cuda.bindings import driver

    try:
        with _current(context := _primary_context(device)):
            module = check_status(driver.cuModuleLoadData(image))
            function = check_status(driver.cuModuleGetFunction(module, NAME.encode()))
    except RuntimeError as error:
        raise Unavailable(f"the driver did not load it: {error}") from error

    def launch(groups: int, address: int) -> None:
        pointer = ctypes.c_void_p(address)
        handle, arguments = driver.CUstream(stream()), ctypes.addressof(pointer)
        check_status(driver.cuCtxPushCurrent(context))
        try:
            check_status(
                driver.cuLaunchKernel(
                    function, groups, 1, 1, THREADS, 1, 1, 0, handle, arguments, 0
                )
            )
        finally:
            driver.cuCtxPopCurrent()

    return launch


def argument_capacity(compiler: tuple[int, int], capability: int) -> int:
    """The words of arguments that a launch can carry, given NVRTC's version and the card's."""
    from cuda.bindings import driver

    recent = compiler >= (12, 1) and check_status(driver.cuDriverGetVersion()) >= 12010
    return LARGE if recent and capability >= 70 else SMALL


def pinned_buffer(size: int, device: int, is_capturing: Callable[[], bool]) -> Any:
    """Zeros in pinned memory of exactly this size, or None without NVIDIA's bindings.

    Under unified addressing, which every 64-bit platform has, kernels reach it at its host address.
    `is_capturing` says whether the calling thread's stream is being captured in a graph.
    """
    try:
        from cuda.bindings import driver
    except ImportError:
        return None

    _free_dropped_buffers(is_capturing)
    with _current(context := _primary_context(device)):
        flags = driver.CU_MEMHOSTALLOC_PORTABLE | driver.CU_MEMHOSTALLOC_DEVICEMAP
        result = driver.cuMemHostAlloc(size, flags)
    if result[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError("CUDA cannot pin that much")
    address, process = int(check_status(result)), os.getpid()
    ctypes.memset(address, 0, size)

    def drop() -> None:
        if os.getpid() == process:  # A forked child has no CUDA.
            _dropped.put((context, address))
            # The collector can run on any thread, which would not see the main thread's capture.
            if threading.current_thread() is threading.main_thread():
                _free_dropped_buffers(is_capturing)

    buffer = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(buffer, drop).atexit = False
    return buffer


def _free_dropped_buffers(is_capturing: Callable[[], bool]) -> None:
    """Free them, unless a graph is being captured: the wait for the device would invalidate it."""
    from cuda.bindings import driver

    with contextlib.suppress(queue.Empty):
        while not is_capturing():
            context, address = _dropped.get_nowait()
            with _current(context):
                driver.cuCtxSynchronize()  # A queued kernel may still use it.
                driver.cuMemFreeHost(address)
