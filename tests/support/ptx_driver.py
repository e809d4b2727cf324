"""A stand-in for CUDA's driver, which interprets the PTX that NVRTC makes. Its source is in ptx/.

Once it is loaded, cuda-bindings calls it as it would call NVIDIA's. The device's memory is the
process's own. The variable PTX_SEED chooses other orders of lanes and warps.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import subprocess
import weakref
from pathlib import Path
from unittest import mock

from builds import built, compiler
from cuda.bindings import driver as bindings

from slimstep.backends.gpu.cuda import driver, nvrtc

SOURCES = Path(__file__).with_name("ptx")
_FLAGS = (
    "-std=c++20 -O1 -march=native -ffp-contract=off -fno-math-errno -shared -fPIC"
    " -Wl,-soname,libcuda.so.1,-Bsymbolic"
)


@functools.cache
def library():
    """Builds and loads it. That has to come before anything loads NVIDIA's driver."""
    command = ["g++", *_FLAGS.split(), SOURCES / "driver.cpp", "-o"]
    path = built(
        (_FLAGS, compiler(), [it.read_text() for it in sorted(SOURCES.iterdir())]),
        lambda path: subprocess.run([*command, path], check=True),
    )
    loaded = ctypes.CDLL(path)
    assert hasattr(ctypes.CDLL("libcuda.so.1"), "set_seed"), "NVIDIA's driver was loaded first"
    loaded.trap_reason.restype, loaded.pinned_bytes.restype = ctypes.c_char_p, ctypes.c_size_t
    loaded.mark_unpinned.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    loaded.unmark_unpinned.argtypes = loaded.mark_unpinned.argtypes
    loaded.set_seed(int(os.environ.get("PTX_SEED", "0")))
    return loaded


def reseed(offset=0):
    """Makes the next launches' orders independent of what ran before."""
    library().set_seed(int(os.environ.get("PTX_SEED", "0")) + offset)


@functools.cache
def ptx(text, architecture="compute_90"):
    """NVRTC's PTX for this source, which is kept on disk."""
    return built(
        (text, architecture, nvrtc.version()),
        lambda path: path.write_bytes(nvrtc.compile_cubin(text, architecture).image),
    ).read_bytes()


@contextlib.contextmanager
def _explained():
    """Adds the interpreter's reason to the driver's error, which no caller may then catch."""
    try:
        yield
    except (RuntimeError, driver.Unavailable) as error:
        raise AssertionError(f"{error}: {library().trap_reason().decode()}") from error


def load(image, device=0):
    """As `driver.load`, on the default stream. A trap raises `AssertionError`."""
    library()
    with _explained():
        return _explained()(driver.load(image, device, lambda: 0))


@contextlib.contextmanager
def capturing():
    """Fails if it contains a call of the driver that would invalidate a graph's capture."""
    library()
    mode = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    driver.check_status(bindings.cuStreamBeginCapture(1, mode))
    try:
        yield
    finally:
        result = bindings.cuStreamEndCapture(1)
    driver.check_status(result)


class HostMemory(mmap.mmap):
    """A mapping that is not pinned: a kernel that touches it traps."""

    def __init__(self, *_, **__):
        extent = ctypes.addressof(ctypes.c_char.from_buffer(self)), len(self)
        library().mark_unpinned(*extent)
        weakref.finalize(self, library().unmark_unpinned, *extent)


def mappings_are_host_memory():
    """A context in which every new mapping, such as offload's, is `HostMemory`."""
    return mock.patch("mmap.mmap", HostMemory)
