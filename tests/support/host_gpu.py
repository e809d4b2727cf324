"""Backends that run the generated GPU kernels on the host, through the real launchers.

CUDA's go through NVRTC and the driver to an interpreter of PTX. Metal's are built by g++.
"""

import ctypes
import dataclasses
import functools
import os
import re
import subprocess
import threading
from pathlib import Path

import address_spaces
import numpy as np
import ptx_driver
from builds import built, compiler

from slimstep.backends import Unavailable, hookimpl
from slimstep.backends import numpy as numpy_backend
from slimstep.backends import torch as torch_backend
from slimstep.backends.gpu.cuda import driver
from slimstep.backends.gpu.cuda.arguments import LARGE
from slimstep.backends.gpu.cuda.executor import CudaRuntime, cuda_launcher
from slimstep.backends.gpu.cuda.packing import CudaCalls
from slimstep.backends.gpu.metal.launcher import MetalRuntime, metal_launcher
from slimstep.backends.gpu.templates import NAME, THREADS

INCLUDE = Path(__file__).with_name("include")
#: The kernel's source and the number of thread blocks, for each launch so far.
LAUNCHES = []
#: The direction of each copy between the host and the device that the launchers have made.
COPIES = []
#: The device of each explicit wait.
WAITS = []


@functools.cache
def _build_metal(text):
    """The kernel's `launch` function."""
    text = f"{text}\nLAUNCHER({NAME})\n"
    # A fortified longjmp refuses to change stacks.
    flags = ["-std=c++20", "-shared", "-fPIC", "-w", "-U_FORTIFY_SOURCE"]
    flags += os.environ.get("HOST_GPU_FLAGS", "").split()

    def build(path):
        command = ["g++", *flags, f"-I{INCLUDE}", "-xc++", "-", "-o", path]
        done = subprocess.run(command, input=text, text=True, capture_output=True)
        if done.returncode:
            raise Unavailable(f"g++ could not compile it: {done.stderr[:2000]}")

    headers = [path.read_text() for path in sorted(INCLUDE.iterdir())]
    return ctypes.CDLL(built((text, flags, compiler(), headers), build)).launch


class Graph:
    """Records launches in place of running them, as a CUDA graph does."""

    capturing = None

    def __init__(self):
        self.work = []

    def __enter__(self):
        self._capture = ptx_driver.capturing()
        self._capture.__enter__()
        Graph.capturing, self.thread = self, threading.current_thread()
        return self

    def __exit__(self, *error):
        Graph.capturing = None
        self._capture.__exit__(*error)

    def replay(self):
        for call in self.work:
            call()


def is_capturing():
    """As CUDA does, it answers for the calling thread."""
    return Graph.capturing is not None and Graph.capturing.thread is threading.current_thread()


def pin(size):
    ptx_driver.library()
    return driver.pinned_buffer(size, 0, is_capturing)


def _cuda(base, edit, capacity, architecture):
    cpu = base.devices()[0]

    def compile(text):
        launch = ptx_driver.load(ptx_driver.ptx(edit(text), architecture))
        size = 8 * int(re.search(r"CAPACITY = (\d+)", text)[1])

        def start(groups, address):
            LAUNCHES.append((text, groups))
            if Graph.capturing:
                words = ctypes.create_string_buffer(ctypes.string_at(address, size))
                Graph.capturing.work.append(lambda: launch(groups, ctypes.addressof(words)))
            else:
                launch(groups, address)

        return start

    def upload(values):
        COPIES.append("to the device")
        return base.from_host(values, cpu)

    def download(array):
        COPIES.append("to the host")
        return base.to_host(array)

    runtime = CudaRuntime(
        CudaCalls(
            compile=compile,
            address=base.memory.address,
            upload=upload,
            download=download,
            zeros=lambda count: base.from_host(np.zeros(count), cpu),
            pinned=lambda count: np.frombuffer(pin(8 * count), np.int64),
            capacity=capacity,
        )
    )

    def watch(scalar):
        COPIES.append("to the host")
        value = base.to_host(scalar).item()
        return lambda: value

    return {
        "compile": lambda kernel, device: cuda_launcher(kernel, runtime),
        "watch": lambda device: watch,
        "pin": lambda size, device: pin(size),
        "synchronize": WAITS.append,
        "is_capturing": lambda device: Graph.capturing is not None,
    }


def _metal(base, edit):
    address, cpu = base.memory.address, base.devices()[0]

    def compile(text):
        function = _build_metal(edit(text))

        def start(groups, arguments):
            LAUNCHES.append((text, groups))
            words = [x if isinstance(x, int) else address(x) for x in arguments]
            function(groups * THREADS, (ctypes.c_longlong * len(words))(*words))

        return start

    runtime = MetalRuntime(
        compile=compile,
        offset=address,
        upload=lambda values: base.from_host(values, cpu),
        download=base.to_host,
        empty=lambda shape, dtype: base.from_host(np.full(shape, np.nan, dtype), cpu),
    )

    def from_host(values, device):
        if values.dtype == np.float64:
            raise TypeError("Metal has no float64")
        return base.from_host(values, device)

    return {
        "compile": lambda kernel, device: metal_launcher(kernel, runtime),
        "from_host": from_host,
    }


def backend(name, dialect, base, edit=lambda text: text, capacity=LARGE, architecture="compute_90"):
    """`base` with its kernels replaced. `edit` may plant a fault in their source."""
    fields = _cuda(base, edit, capacity, architecture) if dialect == "cuda" else _metal(base, edit)
    return dataclasses.replace(
        base, name=name, priority=-1, compile_factored=fields["compile"], **fields
    )


class Plugin:
    def __init__(self, make):
        self.make = make

    @hookimpl
    def slimstep_backend(self):
        return self.make()


CUDA = Plugin(lambda: backend("cuda-on-host", "cuda", torch_backend.slimstep_backend()))
CUDA_NUMPY = Plugin(lambda: backend("cuda-on-numpy", "cuda", numpy_backend.slimstep_backend()))
METAL = Plugin(lambda: backend("metal-on-host", "metal", numpy_backend.slimstep_backend()))
METAL_WITH_CLANG = Plugin(
    lambda: backend(
        "metal-on-host", "metal", numpy_backend.slimstep_backend(), address_spaces.checked
    )
)
