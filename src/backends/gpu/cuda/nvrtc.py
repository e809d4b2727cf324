"""Compile CUDA with NVRTC, through NVIDIA's Python bindings. It needs no toolkit, driver or GPU."""

import ctypes
import functools
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ....core.errors import Unavailable
from . import cache
from .driver import check_status


class Binary(NamedTuple):
    #: A cubin, or PTX for an architecture such as "compute_90".
    image: bytes
    #: The assembler's report of registers and spills.
    log: str


@functools.cache
def _bindings() -> Any:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = load_nvidia_dynamic_lib("nvrtc").abs_path
        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise Unavailable(
            "NVRTC did not load; install slimstep[cuda] for torch, or slimstep[cupy-cuda12] or "
            f"slimstep[cupy-cuda13] for CuPy ({error})"
        ) from error
    # NVRTC opens its builtins by name, which fails if their folder is not on the search path, as
    # torch's is not on Windows. A library that is loaded already needs no search.
    for name in (f"nvrtc-builtins64_{major}{minor}.dll", f"libnvrtc-builtins.so.{major}.{minor}"):
        if (builtins := Path(library).with_name(name)).exists():
            ctypes.CDLL(str(builtins))
    return nvrtc


def version() -> tuple[int, int]:
    _, major, minor = _bindings().nvrtcVersion()
    return major, minor


def _options(architecture: str) -> list[bytes]:
    options = [f"--gpu-architecture={architecture}".encode(), b"--ptxas-options=-v"]
    # Code from NVRTC's own cache, which it has from 12.9 on, comes without the report of spills.
    return options + [b"--no-cache"] * (version() >= (12, 9))


def choose_architecture(capability: int, supported: Collection[int]) -> str:
    """What to compile for, given a compute capability such as 103 and those that NVRTC knows.

    A card runs the machine code of its family's first member, and the driver translates the PTX of
    any earlier family. Other members are passed over: 101, for one, is an embedded chip.
    """
    family = capability // 10 * 10
    for candidate in (capability, family):
        if candidate in supported:
            return f"sm_{candidate}"
    if earlier := [known for known in supported if known < family and known % 10 == 0]:
        return f"compute_{max(earlier)}"
    raise Unavailable(f"this NVRTC is for sm_{min(supported)} and later, not sm_{capability}")


def _compile(text: str, architecture: str, *definitions: bytes) -> Binary:
    nvrtc, options = _bindings(), [*_options(architecture), *definitions]
    program = check_status(nvrtc.nvrtcCreateProgram(text.encode(), b"slimstep.cu", 0, [], []))

    def read(size_of: Any, copy: Any) -> bytes:
        contents = bytearray(check_status(size_of(program)))
        check_status(copy(program, contents))
        return bytes(contents)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().strip("\0")
        if status.value != 0:
            raise Unavailable(f"NVRTC could not compile it: {log}")
        if architecture.startswith("compute_"):
            return Binary(read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX), log)
        return Binary(read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_cubin(text: str, architecture: str) -> Binary:
    """Compile for an architecture such as "sm_90", without the cache.

    A kernel that spills is compiled again for one resident thread block fewer, and so with more
    registers. Which ones do depends on the rule, the architecture and NVRTC's version.
    """
    binary = _compile(text, architecture)
    if re.search(r"\b[1-9]\d* bytes spill", binary.log):
        return _compile(text, architecture, b"-DFEWER_RESIDENT=1")
    return binary


def compile_for_device(text: str, capability: int) -> bytes:
    """An image that a card of this compute capability can load, from the cache if it is there."""
    nvrtc = _bindings()
    architecture = choose_architecture(capability, check_status(nvrtc.nvrtcGetSupportedArchs()))
    key = repr((version(), _options(architecture), text))
    return cache.load_or_build(key, lambda: compile_cubin(text, architecture).image)
