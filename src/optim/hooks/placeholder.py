"""What `.grad` holds once the gradient itself has been consumed and freed.

With None there, `clip_grad_norm_` would quietly do nothing, and `zero_grad` would leave no trace.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, Protocol, cast, runtime_checkable

import torch

from ..distributed.sharding import is_distributed, is_dtensor, join_shards, to_local

_ATEN = torch.ops.aten
_FORM = operator.attrgetter("shape", "dtype", "device")
_VIEWS = (_ATEN.alias.default, _ATEN.detach.default, _ATEN.view.default)
_NORMS = ("linalg_vector_norm.default", "_foreach_norm.Scalar")


class Consumer(Protocol):
    """Takes the operations on one parameter's placeholder."""

    #: Why any other operation is refused.
    refusal: str

    def add(self, grad: torch.Tensor, weight: float) -> None:
        """Autograd, or FSDP2, has a further gradient for it."""

    def clear(self) -> None:
        """It has been set to zero."""

    def unscale(
        self, consumers: Sequence[Any], found_inf: torch.Tensor, factor: torch.Tensor
    ) -> None:
        """A `GradScaler` asks this of the first of the consumers, on behalf of all."""


@runtime_checkable
class Measurable(Protocol):
    """A consumer that has kept the gradient, and so can give its norm. Trainers log that."""

    def norm(self) -> torch.Tensor:
        """The L2 norm of this process's part of the gradient, in float32 or wider."""


class Placeholder(torch.Tensor):
    """A tensor of its parameter's shape, with no memory to speak of."""

    consumer: Consumer

    @classmethod
    def _like(cls, tensor: torch.Tensor, consumer: Consumer) -> "Placeholder":
        with torch.inference_mode(False):
            value = torch.full((), math.nan, dtype=tensor.dtype, device=tensor.device)
            placeholder = value.expand(tensor.shape).as_subclass(cls)
        placeholder.consumer = consumer
        return placeholder

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        first, *rest = args
        if isinstance(first, Placeholder):
            if func is _ATEN.add_.Tensor and not isinstance(rest[0], Placeholder):
                if torch.is_tensor(rest[0]) and rest[0].shape == first.shape:
                    first.consumer.add(rest[0], (kwargs or {}).get("alpha", 1.0))
                    return first
            elif func is _ATEN.zero_.default:
                first.consumer.clear()
                return first
            elif func in _VIEWS and list(rest[0] if rest else first.shape) == list(first.shape):
                return cls._like(first, first.consumer)
        lists = (it if isinstance(it, (list, tuple)) else [it] for it in args)
        consumers = [x.consumer for items in lists for x in items if isinstance(x, Placeholder)]
        if func.__name__ in _NORMS and all(isinstance(it, Measurable) for it in consumers):
            if norms := _norms(first, *rest, **kwargs or {}):
                return norms[0] if torch.is_tensor(first) else norms
        elif "unscale" in func.__name__:
            if others := [x for x in first if not isinstance(x, Placeholder)]:
                func(others, *rest)
            return consumers[0].unscale(consumers, *rest)
        raise RuntimeError(consumers[0].refusal if consumers else "a freed gradient was written to")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return "<a gradient that slimstep consumed during backward>"


def _norms(
    grads: Any, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> list[torch.Tensor] | None:
    """The L2 norm of a gradient, or of each in a list. None if anything else is asked for."""
    if (order, dim, keepdim) != (2, None, False):
        return None
    norms = (
        cast(Measurable, it.consumer).norm()
        if isinstance(it, Placeholder)
        else torch.linalg.vector_norm(it, dtype=dtype)
        for it in ([grads] if torch.is_tensor(grads) else grads)
    )
    return [it.to(dtype or it.dtype) for it in norms]


class _Shard(Placeholder):
    """The local part of a DTensor's placeholder."""

    def to(self, *_: Any, **__: Any) -> "_Shard":
        """`from_local` would move it off the host, where `CPUOffloadPolicy` keeps gradients."""
        return self


def make_placeholder(param: Any, consumer: Consumer) -> torch.Tensor:
    """A value for `param.grad`, sharded like the parameter."""
    with torch.inference_mode(False), torch.no_grad():
        if not is_dtensor(param):
            # Autograd warns of a gradient whose strides are not its parameter's.
            empty = torch.empty_like(param)
            placeholder = empty.as_subclass(Placeholder)
            placeholder.consumer = consumer
            empty.untyped_storage().resize_(0)
            return placeholder
        part = _Shard._like(to_local(param), consumer)
        whole: torch.Tensor = join_shards(part, param, param.shape)
        return whole


def refresh_placeholder(
    placeholder: torch.Tensor | None, param: Any, consumer: Consumer
) -> torch.Tensor:
    """The placeholder itself, unless the parameter has changed since it was made."""
    if placeholder is not None and _FORM(placeholder) == _FORM(param):
        return placeholder
    return make_placeholder(param, consumer)


def refuse_replicas(name: str, param: Any, action: str) -> None:
    """Raise if other processes may yet average this parameter's gradient."""
    if not is_dtensor(param) and is_distributed() and torch.distributed.get_world_size() > 1:
        raise ValueError(
            f"{action} cannot be combined with several processes unless FSDP2 shards every "
            f"parameter, and {name!r} is not sharded: DDP keeps its own copy of all gradients, and "
            "averages them later. Use torch.distributed.fsdp.fully_shard before making the optimizer"
        )
