"""Backends that run the generated CUDA and Metal source on the host, through the real launcher."""

import ctypes
import dataclasses
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from slimstep.backends import Unavailable, hookimpl
from slimstep.backends import numpy as numpy_backend
from slimstep.backends import torch as torch_backend
from slimstep.backends.gpu.cuda.arguments import LARGE
from slimstep.backends.gpu.cuda.executor import CudaRuntime, cuda_launcher
from slimstep.backends.gpu.cuda.packing import CudaCalls
from slimstep.backends.gpu.metal.launcher import MetalRuntime, metal_launcher
from slimstep.backends.gpu.templates import NAME, THREADS

INCLUDE = Path(__file__).with_name("include")
BUILDS = Path(__file__).parents[2] / "build" / "host_gpu"
#: The kernel's source and the number of thread blocks, for each launch so far.
LAUNCHES = []
#: The direction of each copy between the host and the device that the launchers have made.
COPIES = []
#: The device of each explicit wait.
WAITS = []


@functools.cache
def toolchain():
    """What a build depends on besides its source and flags."""
    version = subprocess.check_output(["g++", "-v"], stderr=subprocess.STDOUT, text=True)
    return version, [(path.name, path.read_text()) for path in sorted(INCLUDE.iterdir())]


@functools.cache
def build(text, dialect):
    """The kernel's `launch` function, from a library that is compiled once and kept on disk."""
    text = f"{text}\nLAUNCHER({NAME})\n"
    # A fortified longjmp refuses to change stacks.
    flags = ["-std=c++20", "-shared", "-fPIC", "-w", "-U_FORTIFY_SOURCE"]
    flags += [f"-DTHREADS={THREADS}", *os.environ.get("HOST_GPU_FLAGS", "").split()]
    flags += ["-include", "cuda_on_host.h"] * (dialect == "cuda")
    library = BUILDS / f"{hashlib.sha256(repr((text, flags, toolchain())).encode()).hexdigest()}.so"
    if not library.exists():
        BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILDS) as folder:
            built = Path(folder, "kernel.so")
            command = ["g++", *flags, f"-I{INCLUDE}", "-xc++", "-", "-o", built]
            done = subprocess.run(command, input=text, text=True, capture_output=True)
            if done.returncode:
                raise Unavailable(f"g++ could not compile it: {done.stderr[:2000]}")
            built.replace(library)  # Atomic, so another process never loads half a file.
    return ctypes.CDLL(library).launch


class Graph:
    """Records launches in place of running them, as a CUDA graph does."""

    capturing = None

    def __init__(self):
        self.work = []

    def __enter__(self):
        Graph.capturing = self
        return self

    def __exit__(self, *_):
        Graph.capturing = None

    def replay(self):
        for call in self.work:
            call()


def _cuda(base, edit, capacity):
    cpu = base.devices()[0]

    def compile(text):
        function = build(edit(text), "cuda")
        count = int(re.search(r"CAPACITY = (\d+)", text)[1])

        def start(groups, address):
            LAUNCHES.append((text, groups))
            words = (ctypes.c_longlong * count).from_buffer_copy(
                ctypes.string_at(address, 8 * count)
            )
            if Graph.capturing:
                Graph.capturing.work.append(functools.partial(function, groups * THREADS, words))
            else:
                function(groups * THREADS, words)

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
            pinned=lambda count: np.zeros(count, np.int64),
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
        "pin": lambda size, device: (ctypes.c_ubyte * size)(),
        "synchronize": WAITS.append,
        "is_capturing": lambda device: Graph.capturing is not None,
    }


def _metal(base, edit):
    address, cpu = base.memory.address, base.devices()[0]

    def compile(text):
        function = build(edit(text), "metal")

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


def backend(name, dialect, base, edit=lambda text: text, capacity=LARGE):
    """`base` with its kernels replaced. `edit` may plant a fault in their source."""
    fields = _cuda(base, edit, capacity) if dialect == "cuda" else _metal(base, edit)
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
