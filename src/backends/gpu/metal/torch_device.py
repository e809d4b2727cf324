"""The calls into torch that only a Metal device can run."""

import torch

from ....core.errors import Unavailable
from ....core.kernels.kernel import Kernel, Launcher
from ..templates import NAME, THREADS
from .launcher import MetalRuntime, StartKernel, metal_launcher


def _compile(text: str) -> StartKernel:
    if not hasattr(torch.mps, "compile_shader"):
        raise Unavailable(f"torch {torch.__version__} has no torch.mps.compile_shader; upgrade it")
    try:
        function = getattr(torch.mps.compile_shader(text), NAME)
    except (RuntimeError, SyntaxError) as error:
        raise Unavailable(f"Metal could not compile it: {error}") from error
    return lambda groups, arguments: function(
        *arguments, threads=groups * THREADS, group_size=THREADS
    )


_RUNTIME = MetalRuntime(
    compile=_compile,
    offset=lambda tensor: tensor.storage_offset() * tensor.element_size(),
    upload=lambda values: torch.from_numpy(values).to("mps"),
    download=lambda tensor: tensor.numpy(force=True),
    empty=lambda shape, dtype: torch.empty(shape, dtype=getattr(torch, dtype), device="mps"),
)


def launcher(kernel: Kernel) -> Launcher | None:
    return metal_launcher(kernel, _RUNTIME)
