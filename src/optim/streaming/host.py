"""The parameters' own memory, in RAM or in a scratch file, and the check that there is enough."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import torch

from ...core.runtime.scratch import scratch_memory

_ALIGNMENT = 64
_CGROUP = Path("/sys/fs/cgroup")


def dense_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a tensor that has no gaps and no overlaps, in the order of its memory."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def pinned_bytes(size: int) -> torch.Tensor:
    """A pinned buffer. Raises `MemoryError` if the host has no room for it."""
    try:
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError as error:
        raise MemoryError(
            f"stream() could not pin {size:,} bytes of host memory: {error}"
        ) from error


def memory_for_this_process() -> tuple[int, int]:
    """The bytes of RAM that this process could still get, and those that it has and no file backs."""
    import psutil

    usage = psutil.Process().memory_info()
    available, own = psutil.virtual_memory().available, usage.rss - getattr(usage, "shared", 0)
    limit = _CGROUP / "memory.max"  # A container's, which psutil does not see.
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        available = min(available, int(text) - own)
    return available, own


def check_room(params: Sequence[torch.Tensor], buffer_bytes: int) -> None:
    """Raise `MemoryError` unless the host can hold these weights while they train, and buffers."""
    available, own = memory_for_this_process()
    arriving = sum(it.nbytes for it in params if not it.is_cpu)
    # A weight that is mapped from a checkpoint takes memory of its own when it is first written.
    mapped = sum(it.nbytes for it in params if it.is_cpu and it.requires_grad) - own
    if (needed := arriving + max(mapped, 0) + buffer_bytes) > available:
        advice = 'load the model in bfloat16, or use offload="disk"' if params else "free some"
        raise MemoryError(
            f"stream() needs {needed / 1e9:.2f} GB more of host memory, for the weights and its "
            f"buffers, and {max(available, 0) / 1e9:.2f} GB is available; {advice}"
        )


def scratch_like(tensors: Sequence[torch.Tensor], directory: str | None) -> list[torch.Tensor]:
    """Tensors like these in a scratch file. Raises `OSError` at once if the disk has no room."""
    sizes = [it.nbytes + -it.nbytes % _ALIGNMENT for it in tensors]
    memory = scratch_memory(sum(sizes), directory) if any(sizes) else memoryview(b"")
    homes = []
    for tensor, start in zip(tensors, itertools.accumulate(sizes, initial=0)):
        like = torch.empty_like(tensor, device="meta")
        if not tensor.nbytes:
            homes.append(torch.empty_like(like, device="cpu"))
            continue
        flat = torch.frombuffer(memory[start : start + tensor.nbytes], dtype=tensor.dtype)
        homes.append(flat.as_strided(like.shape, like.stride()))
    return homes


def move(param: torch.Tensor, home: torch.Tensor) -> None:
    """Make a host tensor the parameter's memory, and bring any gradient to the host too."""
    grad = param.grad if param.is_cpu or param.grad is None else param.grad.cpu()
    home.copy_(param.detach())
    param.grad = None
    param.data, param.grad = home, grad
