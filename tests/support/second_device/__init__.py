"""A strict second device for torch, named "second", that shows on a CPU what goes wrong on a GPU.

A test with the marker `second_device` has it as torch's accelerator. Its tensors are plain tensors,
and `torch.accelerator`, `torch.Stream`, `torch.Event` and pinned memory work as they do for CUDA.

- It raises for an operator on tensors of two devices.
- It raises where two streams use the same memory, one to write, and neither has waited for the other.
  Fresh memory counts as written by the stream that allocated it, and so does memory that is freed
  with no `record_stream`, at that stream's next allocation.
- A non-blocking copy to the host leaves NaN there until the host has waited for it.
- A non-blocking copy from pinned memory reads its source as late as it may, and the host's next wait
  raises if the source has changed.
- An event or a stream is unfinished when it is first queried, and finished the next time.
- Fresh and freed memory hold NaN, and host code that reads a device's address crashes.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import subprocess
import sys
import types
import weakref
from pathlib import Path

import platformdirs
import torch

DEVICE = "second"
_NO_LIMIT = 2**63 - 1


class Counts(ctypes.Structure):
    """The device's counters. The first four are in bytes, as are `uploaded` and `downloaded`."""

    _fields_ = [
        (name, ctypes.c_int64)
        for name in (
            "live",
            "peak",
            "limit",
            "pinned",
            "uploads",
            "uploaded",
            "downloads",
            "downloaded",
            "blocking_copies",  # Those that no GPU overlaps: blocking, or of memory that is not pinned.
            "waits",  # Of the host for the device.
        )
    ]


def counts():
    """The live counters."""
    return install().counts


def reset_counts():
    """Count copies and waits from zero, and the peak from what is live."""
    it = counts()
    it.peak = it.live
    it.uploads = it.uploaded = it.downloads = it.downloaded = it.blocking_copies = it.waits = 0


@contextlib.contextmanager
def capped(size):
    """An allocation that would take the live bytes past `size` raises `torch.OutOfMemoryError`."""
    before, counts().limit = counts().limit, size
    try:
        yield
    finally:
        counts().limit = before


def pin(buffer):
    """Pin a buffer, such as an `mmap`, in place and for its life, as `cudaHostRegister` does."""
    address = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(buffer)))
    install().pin(address, ctypes.c_size_t(memoryview(buffer).nbytes))
    weakref.finalize(buffer, install().unpin, address)
    return buffer


def lightning_arguments():
    """What makes a `lightning.Trainer` train on this device."""
    from lightning.pytorch import accelerators, strategies

    class Accelerator(accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    return {"strategy": strategies.SingleDeviceStrategy(f"{DEVICE}:0", Accelerator())}


def start_test():
    """Forget all that earlier tests did on the device, and the device that Accelerate chose."""
    install().forget()
    reset_counts()
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()


@functools.cache
def install():
    """Make it torch's accelerator for good. This must come before the process's first backward."""
    library = ctypes.CDLL(str(_build()))
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _device_module())
    library.install.restype = ctypes.POINTER(Counts)
    library.counts = library.install().contents
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"{DEVICE}:0"  # For Accelerate and for Trainer.
    return library


def _build():
    """The compiled backend. It is kept in the user's cache, for these sources and this torch."""
    import fcntl

    here, root = Path(__file__).parent, Path(torch.__file__).parent
    sources = b"".join((here / name).read_bytes() for name in ("backend.cpp", "timeline.h"))
    key = hashlib.sha256(sources + torch.__version__.encode()).hexdigest()[:16]
    library = platformdirs.user_cache_path("slimstep-tests", ensure_exists=True) / f"{key}.so"
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            command = ["g++", "-std=c++20", "-shared", "-fPIC", "-w", here / "backend.cpp"]
            command += [f"-I{root}/include", f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
            subprocess.run([*command, "-o", library.with_suffix(".part")], check=True)
            library.with_suffix(".part").rename(library)
    return library


def _device_module():
    """`torch.second`, with what torch and other libraries look for in `torch.cuda`."""
    module = types.ModuleType(f"torch.{DEVICE}")
    shared = (
        "current_stream set_stream synchronize empty_cache memory_allocated max_memory_allocated"
    )
    vars(module).update(
        {name: getattr(torch.accelerator, name) for name in shared.split()},
        Stream=torch.Stream,
        Event=torch.Event,
        stream=lambda stream: stream or contextlib.nullcontext(),
        device=lambda device: contextlib.nullcontext(),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_, **__: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        manual_seed_all=lambda seed: None,
        _is_in_bad_fork=lambda: False,
        _initialized=True,
    )
    return module
