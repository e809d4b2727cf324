"""The device that kernels run on: the calls into torch, and the sizes that suit it."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

#: Triton's options: one warp for each program, and only the multiply-adds that the tracer formed.
OPTIONS = {"num_warps": 1, "enable_fp_fusion": False}


class Tiles(NamedTuple):
    """How much a program takes at a time."""

    #: In `prepare`.
    tensors: int
    #: In `run_blocks`.
    elements: int
    #: In a `sum_N`.
    items: int
    terms: int
    #: In `add_parts`.
    parts: int


#: A GPU is limited by its registers. The interpreter pays for each operation, whatever its size.
GPU_TILES = Tiles(tensors=64, elements=256, items=16, terms=32, parts=1024)
INTERPRETER_TILES = Tiles(tensors=64, elements=4096, items=512, terms=32, parts=16384)


@dataclass(frozen=True)
class Target:
    device: torch.device
    #: The dtype of step counts, scalars and totals: "float64", or "float32" where there is none.
    widest: str
    tiles: Tiles

    def upload(self, values: Any) -> torch.Tensor:
        """Copy a NumPy array to the device, without waiting."""
        tensor = torch.from_numpy(values)
        if self.device.type == "cpu":
            return tensor
        # From pinned memory the copy is queued, and torch keeps the source until it has run.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def empty(self, shape: tuple[int, ...], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    @contextlib.contextmanager
    def launching(self) -> Iterator[None]:
        """Make the device current, as Triton launches there. Raises if a graph is being captured."""
        if self.device.type == "cpu":
            with np.errstate(all="ignore"):  # The interpreter computes with NumPy.
                yield
            return
        module: Any = torch.get_device_module(self.device)
        with module.device(self.device):
            # A replay would upload its table from memory that has since been reused.
            if getattr(module, "is_current_stream_capturing", lambda: False)():
                raise RuntimeError("slimstep's Triton kernels cannot be captured in a graph")
            yield
