"""The memory that belongs to a model being trained, but to none of its optimizer's parameters."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..core.state.estimate import MemoryEstimate
from .distributed.sharding import to_local
from .parameters import gradient_dtype
from .wrappers import ddp_wrappers


def beside_parameters(params: Sequence[torch.Tensor], model: nn.Module | None) -> MemoryEstimate:
    """The model's frozen weights that are not among `params`, and DDP's copy of their gradients."""
    ids, modules = set(map(id, params)), list(model.modules()) if model is not None else []
    frozen = {
        id(it): to_local(it).nbytes
        for module in modules
        for it in module.parameters(recurse=False)
        if not (it.requires_grad or id(it) in ids or nn.parameter.is_lazy(it))
    }
    bucketed = {
        id(it): it.numel() * gradient_dtype(it).itemsize
        for ddp in (*ddp_wrappers, *modules)
        if isinstance(ddp, DistributedDataParallel) and not ddp.gradient_as_bucket_view
        for name, it in ddp.module.named_parameters()
        if it.requires_grad and id(it) in ids and name not in ddp.parameters_to_ignore
    }
    return MemoryEstimate(weights=sum(frozen.values()), gradients=sum(bucketed.values()))
