"""The parameters' own memory, in RAM or in a scratch file, and the check that there is enough."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import nn

from ...core.runtime.placement import Offload
from ...core.runtime.scratch import scratch_memory

Convert = Callable[[torch.Tensor], torch.Tensor]

_ALIGNMENT = 64
_CGROUP = Path("/sys/fs/cgroup")


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor's elements fill their memory, with no gaps and no overlaps."""
    return tensor.stride() == torch.empty_like(tensor, device="meta").stride()


def dense_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a dense tensor, in the order of its memory."""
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


def _scratch_like(tensors: Sequence[torch.Tensor], directory: str | None) -> list[torch.Tensor]:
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


def rehouse(params: Sequence[torch.Tensor], disk: Offload | None) -> None:
    """Give parameters new memory on the host, or in a scratch file, a tensor at a time."""
    with torch.inference_mode(False):
        if disk:
            homes = iter(_scratch_like(params, disk.directory))
        else:
            homes = (torch.empty_like(it, device="cpu") for it in params)
        for param, home in zip(params, homes):
            grad = param.grad if param.is_cpu or param.grad is None else param.grad.cpu()
            home.copy_(param.detach())
            param.grad = None
            param.data, param.grad = home, grad


class ConvertAtHome:
    """The function that `Module.to` applies to each tensor, changed so that only buffers move."""

    def __init__(
        self, convert: Convert, buffers: Iterable[torch.Tensor], disk: Offload | None
    ) -> None:
        self._convert, self._disk = convert, disk
        self._buffers = {id(it): it for it in buffers}

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) in self._buffers:
            return self._convert(tensor)
        result = self._converted(tensor)
        if (
            self._disk
            and isinstance(tensor, nn.Parameter)
            and result is not tensor
            and result.is_cpu
        ):
            return _scratch_like([result], self._disk.directory)[0].copy_(result)
        return result

    def _converted(self, tensor: torch.Tensor) -> torch.Tensor:
        """A sample shows what the function does. Its strides are those of no memory format."""
        axes = range(tensor.ndim)
        sample = torch.empty([2 for _ in axes], dtype=tensor.dtype, device="cpu").permute(
            list(axes[::-1])
        )
        if (wanted := self._convert(sample)).is_cpu or wanted.is_meta:
            return self._convert(tensor)
        if wanted.stride() == sample.stride():
            return tensor.to(wanted.dtype)
        layout = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
        layout = torch.contiguous_format if wanted.is_contiguous() else layout
        return tensor.to(wanted.dtype, memory_format=layout)
