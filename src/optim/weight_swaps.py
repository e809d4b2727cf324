"""Tells torch that weights have been replaced between steps, so that no stale copy of them is used."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .distributed.sharding import any_dtensor


class WeightSwaps:
    """Drops the copies of an optimizer's weights that autocast and FSDP2 keep between forwards."""

    def __init__(self) -> None:
        self._remove_hook: weakref.finalize[[], WeightSwaps] | None = None

    def announce(self, params: Sequence[torch.Tensor]) -> None:
        """Record that these parameters have been written to."""
        torch.autograd.graph.increment_version(params)
        torch.clear_autocast_cache()
        if any_dtensor(params):
            self.settle()
            self._remove_hook = weakref.finalize(self, _reshard_at_next_forward().remove)

    def settle(self) -> None:
        """Remove the FSDP2 hook at a step, as the backward pass has resharded every module by then."""
        if self._remove_hook:
            self._remove_hook()
            self._remove_hook = None


def _reshard_at_next_forward() -> RemovableHandle:
    """Make each FSDP2 module gather its weights anew, the next time that it is called.

    A module keeps its gathered weights after a forward pass with no backward, as in evaluation. A
    parameter does not lead to its module, so only a hook on all modules can find that one.
    """
    from torch.distributed.fsdp import FSDPModule

    resharded: weakref.WeakSet[Any] = weakref.WeakSet()

    def reshard(module: Any, args: object) -> None:
        if isinstance(module, FSDPModule) and module not in resharded:
            for part in torch.nn.Module.modules(module):  # type: ignore[arg-type]
                if isinstance(part, FSDPModule):
                    part.reshard()
                    resharded.add(part)

    return torch.nn.modules.module.register_module_forward_pre_hook(reshard)
