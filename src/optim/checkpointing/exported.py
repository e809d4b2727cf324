"""Tells a state dict's tensors apart by who else holds them, and keeps offloaded ones on the host."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch

from ...core.runtime.offload import is_offloaded
from ...core.state.param_state import ParamState
from ..streaming import is_streamed

#: The storages that optimizers have shared with a state dict, and may go on writing to.
_live_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class OffloadedTensor(torch.Tensor):
    """A state dict's array that is offloaded, or a streamed weight's. It stays on the host.

    Accelerate's `prepare` moves a whole state dict to the device, and then loads it again.
    Its copies and pickles are plain tensors.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__

    def to(self, *args: Any, **options: Any) -> torch.Tensor:
        """Return the tensor itself if only its device would change."""
        converted = torch.empty(0, dtype=self.dtype).to(*args, **options)
        only_moves = converted.dtype == self.dtype and not options.get("copy")
        return self if only_moves and not converted.is_meta else super().to(*args, **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, _: object) -> torch.Tensor:
        return self.clone()


def mark_exported(state: ParamState, param: Any, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Record that a state's arrays are shared with its exported entries, and return those."""
    arrays = [x for x in state.arrays.values() if type(x) is torch.Tensor and x.is_cpu]
    _live_storages.update(x.untyped_storage() for x in arrays)
    if not (is_streamed(param) or any(map(is_offloaded, arrays))):
        return dict(entries)
    return {
        name: x.as_subclass(OffloadedTensor) if type(x) is torch.Tensor and x.is_cpu else x
        for name, x in entries.items()
    }


def is_from_file(tensor: object) -> bool:
    """Whether it is a host tensor that no optimizer writes to, in `torch.load`'s fixed storage."""
    if type(tensor) is not torch.Tensor or not tensor.is_cpu or tensor.is_shared():
        return False
    return not (storage := tensor.untyped_storage()).resizable() and storage not in _live_storages
