"""Stepping during backward, so that the model's gradients never all exist at once."""

import threading
from collections.abc import Callable
from typing import Any

import torch

from ...core.state.estimate import MemoryEstimate
from ...core.step.engine import Engine
from ...core.step.signals import DeferredSignals
from ..distributed.sharding import shard_like, to_local
from .base import HookedParameter, Hooks, weakly
from .placeholder import GradientSource, Placeholder, placeholder_for
from .step_gate import StepGate


class _AppliedGradient(GradientSource):
    """A gradient that has been applied and freed. Only its norm is left, which trainers log."""

    refusal = (
        "this gradient has already been applied and freed: stepping during backward cannot be "
        "combined with clipping, unscaling or reading gradients after backward; the gradient "
        'store, gradients="int8", can'
    )

    def __init__(self, entry: HookedParameter, grad: torch.Tensor) -> None:
        super().__init__(entry.blank(grad.dtype))
        values = grad.coalesce().values() if grad.is_sparse else grad
        self._name, self._norm = entry.name, torch.linalg.vector_norm(values.detach())

    def add(self, addend: torch.Tensor, weight: float) -> None:
        raise _second_gradient(self._name)

    def scale(self, factor: Any) -> None:
        if factor != 1:  # Older Accelerates measure the norm by clipping to infinity.
            super().scale(factor)

    def norm(self, dtype: torch.dtype) -> torch.Tensor:
        norm: torch.Tensor = self._norm.to(dtype, copy=True)
        return norm

    def zero(self) -> None:
        self._norm = torch.zeros_like(self._norm)


def _second_gradient(name: str) -> RuntimeError:
    return RuntimeError(
        f"parameter {name!r} got a second gradient before optimizer.step(). Stepping during backward "
        "cannot be combined with gradient accumulation, or with a layer that runs in several "
        "reentrant checkpoints, each of which has a backward pass of its own. For the first, use "
        'the gradient store, gradients="int8"; for the second, use_reentrant=False'
    )


class BackwardHooks(Hooks[HookedParameter]):
    """The hooks of `Optimizer.step_in_backward`. Also a context manager that removes them.

    Args:
        optimizer: Whose parameters to hook.
        engine: The optimizer's. It records which parameters this step has updated.
        gate: Keeps other threads out from the first gradient to the end of `step()`.
        step_one: The optimizer's method that steps a parameter, given its name, itself and its
            group's index, as the engine's part `id(parameter)`.
        prepare: Its method to call before the first of those.
    """

    action = "stepping during backward"

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        engine: Engine,
        gate: StepGate,
        step_one: Callable[[str, Any, int], None],
        prepare: Callable[[], None],
    ) -> None:
        self._gate, self._step_one, self._prepare = gate, weakly(step_one), weakly(prepare)
        self._is_prepared = False
        #: The thread that presumably calls `backward`: the last to have called `step()`.
        self._training_thread = threading.get_ident()
        self._check_options(optimizer)
        super().__init__(optimizer, engine)

    def _check_options(self, optimizer: Any) -> None:
        if optimizer.max_grad_norm is not None:
            option = "max_grad_norm"
        elif optimizer.nonfinite != "mask":
            option = f"nonfinite={optimizer.nonfinite!r}"
        else:
            return
        raise ValueError(
            f"{self.action} cannot be combined with {option}, which needs all gradients at once"
        )

    def _new_entry(self, param: Any, name: str, group: int) -> HookedParameter:
        return HookedParameter(param, name, group)

    def _detach(self, entry: HookedParameter) -> None:
        if entry.handles:
            self._clear_gradient(entry)
        super()._detach(entry)

    def _is_applied(self, entry: HookedParameter) -> bool:
        return id(entry.param) in self._engine.stepped_parts

    def _clear_gradient(self, entry: HookedParameter) -> None:
        """Drop the placeholder, or an applied gradient that an interrupt has left without one."""
        grad = to_local(entry.param.grad)
        is_freed = isinstance(grad, Placeholder) and isinstance(grad.source, _AppliedGradient)
        if is_freed or self._is_applied(entry):
            entry.param.grad = None

    def _on_gradient(self, entry: HookedParameter) -> None:
        self._check_options(self.optimizer)
        with self._engine.lock:
            try:
                if not self._gate.in_step:
                    self.refresh()
                # For a GPU this is a thread of autograd's, and the training thread waits for it.
                self._gate.enter_step(*(() if entry.param.is_cpu else (self._training_thread,)))
                if entry.handles:  # Unless its group has been removed.
                    self._apply(entry)
            except BaseException:
                self._end_step_if_empty()
                raise

    def _apply(self, entry: HookedParameter) -> None:
        param = entry.param
        freed = _AppliedGradient(entry, shard_like(param.grad, param))
        try:
            # `zero_grad` has dropped the placeholder that would refuse.
            if self._is_applied(entry):
                raise _second_gradient(entry.name)
            if not self._is_prepared:
                self._prepare()
                self._is_prepared = True
            self._step_one(entry.name, param, entry.group)
        finally:
            if self._is_applied(entry):  # Also if a deferred Ctrl-C was raised after the update.
                param.grad = placeholder_for(param, freed)

    def _end_step_if_empty(self) -> None:
        """If no parameter has been updated ahead of `step()`, other threads need not wait."""
        if not self._engine.stepped_parts:
            self._gate.end_step()

    def _abandon_step(self) -> None:
        for entry in self._entries.values():
            self._clear_gradient(entry)
        self._engine.stepped_parts.clear()
        self._gate.end_step()

    def step(self, step_all: Callable[[], None]) -> None:
        self._training_thread = threading.get_ident()
        with DeferredSignals():
            try:
                for entry in self._entries.values():
                    self._clear_gradient(entry)
                self.refresh()
                step_all()
            finally:
                self._end_step_if_empty()

    def reset(self) -> None:
        self._abandon_step()
        self._is_prepared = False
        super().reset()

    def estimate(self, param: Any, micro_batches: int) -> MemoryEstimate:
        return MemoryEstimate()

    def remove(self) -> None:
        """Go back to stepping in `step()`."""
        with self._engine.lock, DeferredSignals():
            if self.is_active:
                self._abandon_step()
                super().remove()
