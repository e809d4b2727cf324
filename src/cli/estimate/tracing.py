"""Follows a forward and a backward pass on meta tensors, and records the memory that is in use."""

import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode  # As "Extending PyTorch" imports it.

from .meta_device import GpuKernels, Operators, tensors_in
from .usage import Moment

#: About a minute's worth. Only a model that loops over its tokens in Python takes more.
_MAX_OPERATORS = 500_000


@dataclass
class _Allocation:
    size: int
    #: The field of a `Moment` that it counts toward.
    kind: str


class _Recorder(TorchDispatchMode):
    """Notes each allocation that an operator makes, and when it is freed."""

    def __init__(self, model: torch.nn.Module, vocabulary: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._vocabulary, self._operators, self._count = vocabulary, Operators(), 0
        #: Each allocation with 1 when it is made, and with -1 when it is freed.
        self._events: list[tuple[_Allocation, int]] = []
        self._allocations = weakref.WeakKeyDictionary(
            {
                it.untyped_storage(): _Allocation(0, "activations")
                for it in (*model.parameters(), *model.buffers())
            }
        )

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._count += 1
        if self._count > _MAX_OPERATORS:
            raise RuntimeError(f"it takes more than {_MAX_OPERATORS:,} operators")
        result = self._operators.run(func, args, kwargs or {})
        for it in tensors_in(result):
            if it.is_meta and (storage := it.untyped_storage()) not in self._allocations:
                is_logits = it.ndim > 1 and it.shape[-1] == self._vocabulary
                allocation = _Allocation(storage.nbytes(), "logits" if is_logits else "activations")
                self._allocations[storage] = allocation
                self._events.append((allocation, 1))
                weakref.finalize(storage, self._events.append, (allocation, -1))
        return result

    def mark_gradients(self, positions: list[int], gradients: Any, _: Any) -> None:
        """A hook for a node of the graph, whose results at `positions` go to parameters."""
        for it in tensors_in([gradients[n] for n in positions]):
            self._allocations[it.untyped_storage()].kind = "gradients"

    def take_gradient(self, parameter: torch.Tensor) -> None:
        """A hook that frees a parameter's finished gradient, as adding it to a sum does."""
        assert parameter.grad is not None
        self._allocations[parameter.grad.untyped_storage()].kind = "gradients"
        parameter.grad = None
        self._events.append((_Allocation(parameter.nbytes, "finished_gradients"), 1))

    def moments(self) -> list[Moment]:
        """The memory in use after each allocation."""
        moments, sizes = [], dict.fromkeys(Moment._fields, 0)
        for allocation, sign in self._events:
            sizes[allocation.kind] += sign * allocation.size
            if sign > 0:
                moments.append(Moment(**sizes))
        return moments


def _nodes(loss: torch.Tensor) -> Iterator[Any]:
    """The nodes of the graph that leads to the loss."""
    waiting, seen = [loss.grad_fn], {loss.grad_fn}
    while waiting:
        yield (node := waiting.pop())
        assert node is not None
        new = {it for it, _ in node.next_functions if it is not None} - seen
        waiting += new
        seen |= new


def trace(
    model: torch.nn.Module, compute_loss: Callable[[], torch.Tensor], vocabulary: int | None
) -> list[Moment]:
    """The memory beside the weights, through one micro-batch of a model on the meta device.

    A tensor whose last dimension is `vocabulary` counts as logits.
    """
    recorder = _Recorder(model, vocabulary)
    trained = [it for it in model.parameters() if it.requires_grad]
    hooks = [it.register_post_accumulate_grad_hook(recorder.take_gradient) for it in trained]
    try:
        with torch.enable_grad(), recorder, GpuKernels():
            loss = compute_loss()
            for node in _nodes(loss):
                edges = enumerate(node.next_functions)
                if positions := [n for n, (it, _) in edges if _feeds_parameter(it)]:
                    node.register_hook(functools.partial(recorder.mark_gradients, positions))
            # Given a tensor, backward would run outside `GpuKernels`, and so would recomputation.
            torch.autograd.backward(get_gradient_edge(loss), torch.ones_like(loss))
    finally:
        for hook in hooks:
            hook.remove()
    return recorder.moments()


def _feeds_parameter(node: Any) -> bool:
    return hasattr(node, "variable")
