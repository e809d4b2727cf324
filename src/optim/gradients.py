"""Unwraps gradients of tensor subclasses, and notices gradients that never reach a step."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from ..core.errors import warn
from ..core.gradients.norm import format_names
from .distributed.sharding import to_local
from .parameters import Group, list_parameters

_PLAIN = {torch.Tensor, type(None)}
_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def unwrap_gradients(names: Sequence[str], grads: list[Any]) -> list[Any]:
    """Copy each gradient that is a wrapper subclass, with no memory of its own, to a plain tensor."""
    return grads if set(map(type, grads)) <= _PLAIN else list(map(_unwrap, names, grads))


def _unwrap(name: str, grad: Any) -> Any:
    if not torch.is_tensor(grad) or type(grad).__torch_dispatch__ is _NO_DISPATCH:
        return grad
    plain = torch.full(grad.shape, math.nan, dtype=grad.dtype, device=grad.device)
    try:
        with torch.no_grad():
            plain.copy_(grad)
    except (TypeError, RuntimeError, AssertionError) as error:
        raise TypeError(
            f"the gradient of {name!r} is a {type(grad).__name__}, which cannot be copied to a "
            f"plain tensor: {error}"
        ) from error
    return plain


class DroppedSteps:
    """Warns of gradients that keep being cleared with no step, if they are not finite.

    `torch.amp.GradScaler` does not call `step()` after an overflow, and never says so.
    """

    def __init__(self) -> None:
        self.note_step()

    def note_step(self) -> None:
        # A loss scale takes some steps to come down.
        self._count, self._next_check = 0, 20

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def note_zero_grad(self, groups: Sequence[Group]) -> None:
        """Count a call, and read the gradients each time that the count doubles."""
        self._count += 1
        if self._count < self._next_check:
            return
        names, params, _ = list_parameters(groups)
        grads = {name: to_local(it.grad) for name, it in zip(names, params) if it.grad is not None}
        if grads:
            self._next_check *= 2
        with torch.no_grad():
            faulty = [name for name, it in grads.items() if not it.is_meta and (it * 0).sum() != 0]
        if faulty:
            warn(
                f"training may be standing still: zero_grad() has been called {self._count} times "
                f"with no step(), and the gradient of {format_names(faulty)} is not finite"
            )
