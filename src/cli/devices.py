"""List backends and devices, what is fused on each, and why anything is unavailable."""

import argparse
import importlib.util
from collections.abc import Iterator

from ..backends import Backend, DeviceId, Unavailable, registry, torch
from ..backends.gpu import triton
from ..core.gradients.accumulator import accumulate_kernel
from ..core.gradients.transforms import clip_kernel, scale_kernel
from ..core.kernels.norms import norm_kernel
from ..core.rules import ADAMW
from .kernel import default_step_kernel
from .table import table


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options."""


def device_label(backend: str, device: DeviceId) -> str:
    """Return the device's name, with "(ROCm)" after that of an AMD GPU."""
    is_amd = backend in ("torch", "triton") and torch.platform(device) == "ROCm"
    return f"{device} (ROCm)" if is_amd else str(device)


def _fused(backend: Backend, device: DeviceId) -> tuple[str, str]:
    """Which kernels are fused on a device, and notes on how or why not."""
    kernels = {
        "step": default_step_kernel(ADAMW, "int8", "float32"),
        "norm": norm_kernel("float32", False),
        "scale": scale_kernel("float32"),
        "clip": clip_kernel("float32"),
        "accumulate": accumulate_kernel("float32"),
    }
    fused, reasons = [], []
    for name, kernel in kernels.items():
        try:
            if launcher := backend.launcher(kernel, device):
                fused.append(name)
                if type(launcher).__module__.startswith(triton.__name__):
                    reasons.append("through Triton")
            else:
                reasons.append("the rest takes the portable path" if fused else "portable path")
        except Unavailable as reason:
            reasons.append(str(reason))
    return ", ".join(fused) or "nothing", "; ".join(dict.fromkeys(reasons))


def _rows() -> Iterator[tuple[str, ...]]:
    backends, failures = registry.installed()
    libraries = [name for name in ("jax", "array_api_strict") if importlib.util.find_spec(name)]
    for name in dict.fromkeys([*backends, *libraries]):
        try:
            backend = registry.by_name(name)
            devices = backend.devices()
        except Unavailable as reason:
            yield name, "none", "", str(reason)
            continue
        yield from ((name, device_label(name, it), *_fused(backend, it)) for it in devices)
        if not devices:
            yield name, "none", "", "it found no device"
        elif name == "torch" and len(devices) == 1:
            yield name, "cuda, ROCm, xpu, mps", "", "torch found no GPU"
    yield from ((name, "none", "", f"did not load: {why}") for name, why in failures.items())


def run(options: argparse.Namespace) -> int:
    print(table(("backend", "device", "fused", "note"), _rows()))
    return 0
