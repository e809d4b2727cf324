"""Kernels in Triton, for torch's GPUs. It uses only what slimstep offers to any plugin.

source.py prints a kernel, launcher.py binds it to a table of tensors, and passes.py launches it.
"""

import functools

from ... import DeviceId, Kernel, Launcher, Unavailable
from .source import can_print


@functools.cache
def is_interpreted() -> bool:
    """Whether Triton's interpreter is on. Raises `Unavailable` if there is no Triton."""
    try:
        from triton import knobs
    except ImportError as error:
        raise Unavailable(f"Triton 3.4 or later did not import: {error}") from error
    return bool(knobs.runtime.interpret)


def triton_launcher(kernel: Kernel, device: DeviceId, has_float64: bool) -> Launcher | None:
    """Return the kernel's launcher, once it has matched the portable path on made-up data."""
    if not can_print(kernel):
        return None
    if is_interpreted() != (device.kind == "cpu"):
        raise Unavailable("Triton runs on the CPU with TRITON_INTERPRET=1, and on a GPU without it")
    from .launcher import probed_launcher

    return probed_launcher(kernel, device, has_float64)
