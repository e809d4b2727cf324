"""The memory that belongs to a model being trained, but to none of its optimizer's parameters."""

import contextlib
import gc
import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ..core.state.estimate import MemoryEstimate
from .distributed.sharding import to_local
from .parameters import gradient_dtype


def _with_subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_with_subclasses, type.__subclasses__(kind)))


def _modules_holding(ids: set[int]) -> Iterator[nn.Module]:
    """The live modules that have any of these parameters, at any depth.

    Nothing in torch leads from a parameter to its module, so this asks the garbage collector.
    """
    objects, kinds = gc.get_objects(), _with_subclasses(nn.Module)
    for module in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        with contextlib.suppress(AttributeError):  # Its constructor has not run.
            if not ids.isdisjoint(map(id, nn.Module.parameters(module))):
                yield module


def beside_parameters(params: Sequence[torch.Tensor]) -> MemoryEstimate:
    """The frozen weights that the optimizer was not given, and DDP's copy of its gradients."""
    ids = set(map(id, params))
    frozen, bucketed = {}, {}
    for module in _modules_holding(ids):
        for it in nn.Module.parameters(module):
            if not (it.requires_grad or id(it) in ids or nn.parameter.is_lazy(it)):
                frozen[id(it)] = to_local(it).nbytes
        is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
        if is_ddp and not module.gradient_as_bucket_view:
            bucketed |= {
                id(it): it.numel() * gradient_dtype(it).itemsize
                for name, it in module.module.named_parameters()
                if it.requires_grad and id(it) in ids and name not in module.parameters_to_ignore
            }
    return MemoryEstimate(weights=sum(frozen.values()), gradients=sum(bucketed.values()))
