"""Meta and fake tensors, which have shapes and no values. As in torch they get state and count steps."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ..core.gradients.norm import format_names
from ..core.state.layout import StateLayout
from ..core.state.param_state import ParamState, new_state

_IS_META = operator.attrgetter("is_meta")
_PLAIN = {torch.Tensor, torch.nn.Parameter}


def are_plain(tensors: Sequence[Any]) -> bool:
    """Whether all are ordinary tensors with values. It is quick enough for every step."""
    return set(map(type, tensors)) <= _PLAIN and not any(map(_IS_META, tensors))


def is_meta_or_fake(tensor: torch.Tensor) -> bool:
    """Whether a tensor has no values. A fake one claims another device, but its storage is meta."""
    if type(tensor) in _PLAIN or tensor.layout is not torch.strided:
        return tensor.is_meta
    return tensor.untyped_storage().device.type == "meta"


def refuse_untrainable(
    names: Sequence[str], params: Sequence[torch.Tensor], grads: Sequence[Any]
) -> None:
    """Raise for trainable meta tensors, unless this is a dry run with gradients and no real tensor."""
    absent = [name for name, it in zip(names, params) if it.is_meta and it.requires_grad]
    if not absent:
        return
    is_dry_run = all(it.is_meta for it in params) and any(it is not None for it in grads)
    if not is_dry_run:
        raise ValueError(
            f"{len(absent)} trainable parameters are on the meta device, where they have no values "
            f"and can never be trained: {format_names(absent)}. Load them (a device_map that "
            "offloads leaves them there) before making the optimizer, or freeze them"
        )


def meta_state(like: torch.Tensor, layout: StateLayout, step: int, key: int) -> ParamState:
    """Return state whose arrays are meta or fake tensors, as `like` is."""
    arrays = {
        name: like.new_empty(length, dtype=getattr(torch, dtype))
        for name, (length, dtype) in layout.arrays.items()
    }
    return new_state(layout, arrays, key, step)
