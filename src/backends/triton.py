"""The backend "triton": torch's tensors, with Triton's kernels on every device."""

import dataclasses
from collections.abc import Callable
from typing import SupportsFloat

from . import Backend, DeviceId, Unavailable, hookimpl, torch


def _devices() -> list[DeviceId]:
    from .gpu.triton import is_interpreted

    kinds = ("cpu",) if is_interpreted() else ("cuda", "xpu")
    if devices := [it for it in torch.slimstep_backend().devices() if it.kind in kinds]:
        return devices
    raise Unavailable("torch found no GPU for Triton; TRITON_INTERPRET=1 runs it on the CPU")


def _read_at_once(scalar: SupportsFloat) -> Callable[[], float]:
    value = float(scalar)
    return lambda: value


@hookimpl
def slimstep_backend() -> Backend:
    base = torch.slimstep_backend()
    return dataclasses.replace(
        base,
        name="triton",
        devices=_devices,
        compile=torch.compile_with_triton,
        compile_factored=torch.compile_with_triton,
        # The interpreter stands in for a GPU, so it too counts steps and decides them by itself.
        watch=lambda device: (base.watch and base.watch(device)) or _read_at_once,
        priority=0,
    )
