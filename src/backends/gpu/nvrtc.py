"""Compile and launch CUDA through NVIDIA's Python bindings, with no toolkit installed."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ...core.errors import Unavailable
from .source import NAME, THREADS


def _checked(result: tuple[Any, ...]) -> Any:
    """The bindings return a status and then any values."""
    status, *values = result
    if status.value != 0:
        raise RuntimeError(f"CUDA reported {status.name}")
    return values[0] if values else None


class Binary(NamedTuple):
    cubin: bytes
    #: The assembler's report of registers and spills. It is empty if the driver's cache had the code.
    log: str


def compile_cubin(text: str, architecture: str) -> Binary:
    """For an architecture such as "sm_90". Needs no GPU."""
    try:
        from cuda.bindings import nvrtc

        program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"slimstep.cu", 0, [], []))
    except (ImportError, RuntimeError, OSError) as error:
        raise Unavailable(f"NVRTC did not load; install slimstep[cuda] ({error})") from error
    try:
        options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=-v"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if status.value != 0:
            raise Unavailable(f"NVRTC could not compile it: {log.decode().strip(chr(0))}")
        cubin = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return Binary(bytes(cubin), log.decode().strip("\0"))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def load(cubin: bytes, device: int) -> Callable[[int, Sequence[int], int], None]:
    """Returns `start(groups, words, stream)`. It uses the device's primary context, as torch does."""
    from cuda.bindings import driver

    @contextlib.contextmanager
    def current() -> Iterator[None]:
        _checked(driver.cuCtxPushCurrent(context))
        try:
            yield
        finally:
            driver.cuCtxPopCurrent()

    try:
        _checked(driver.cuInit(0))
        context = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device))))
        with current():
            module = _checked(driver.cuModuleLoadData(cubin))
            function = _checked(driver.cuModuleGetFunction(module, NAME.encode()))
    except RuntimeError as error:
        raise Unavailable(f"the driver did not load it: {error}") from error

    def start(groups: int, words: Sequence[int], stream: int) -> None:
        arguments = (tuple(words), (ctypes.c_longlong,) * len(words))
        with current():
            _checked(
                driver.cuLaunchKernel(
                    function, groups, 1, 1, THREADS, 1, 1, 0, driver.CUstream(stream), arguments, 0
                )
            )

    return start
