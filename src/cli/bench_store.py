"""The steps that `slimstep bench --store` times: clipped ones from the gradient store, on bfloat16."""

import functools
from collections.abc import Iterator, Sequence

import torch

from .. import GradientAccumulator, optim
from .timing import Prepared

PLAIN = "slimstep {}, plain"


def _adding(grads: Sequence[torch.Tensor]) -> Prepared:
    """Adds the second micro-batch to an int8 store."""
    accumulator = GradientAccumulator(format="int8")
    add = functools.partial(accumulator.add, list(grads))

    def start_sum() -> None:
        if accumulator.count:
            accumulator.pop()
        add()

    return Prepared(add, start_sum)


def _from_store(
    params: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], state: str, clips_itself: bool
) -> Prepared:
    limit = {"max_grad_norm": 1.0} if clips_itself else {}
    optimizer = optim.AdamW(params, state=state, gradients="int8", **limit)  # type: ignore[arg-type]

    def backward() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(params, grads)

    def step() -> None:
        if not clips_itself:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    return Prepared(step, backward)


def store_steps(tensors: Sequence[torch.Tensor]) -> Iterator[tuple[str, Prepared]]:
    """Yield each step by name. `tensors` are float32 parameters with gradients, and stay as they are."""
    weights = [it.detach().bfloat16() for it in tensors]
    grads = [it.grad.bfloat16() for it in tensors if it.grad is not None]

    def parameters() -> list[torch.Tensor]:
        """Each optimizer needs tensors of its own for its hooks, but they can share the memory."""
        return [torch.nn.Parameter(it) for it in weights]

    for state in ("int8", "int4"):
        for param, grad in zip(params := parameters(), grads):
            param.grad = grad
        yield PLAIN.format(state), Prepared(optim.AdamW(params, state=state).step)
        name = f"slimstep {state}, from the store"
        yield f"{name}, max_grad_norm", _from_store(parameters(), grads, state, True)
        if state == "int8":
            yield f"{name}, clip_grad_norm_", _from_store(parameters(), grads, state, False)
    yield "adding a micro-batch to the store", _adding(grads)
