"""Summing gradients in the optimizer's own store during backward, so that each is freed at once."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from ...core.arrays import dtype_name
from ...core.gradients.store import GradientStore, GradientSum, SumLayout, count_nonfinite
from ...core.locks import fork_safe_lock
from ...core.options import StateConfig
from ...core.quantization.formats import Sparse
from ...core.quantization.rounding import noise_key
from ...core.runtime.device import chosen_backend, device_of
from ...core.runtime.executor import DeviceCounter
from ...core.state.estimate import MemoryEstimate
from ...core.step.engine import Engine
from ...core.step.signals import DeferredSignals
from ..distributed.sharding import join_shards, shard_like, shard_of, to_local
from ..parameters import Group, list_parameters
from .placeholder import make_placeholder, refresh_placeholder, refuse_replicas

_ACTION = "accumulating during backward"
#: The hooks that are on each parameter, by its id. They keep it alive, so the id stays its own.
_hooks_by_param: "weakref.WeakValueDictionary[int, AccumulationHooks]" = (
    weakref.WeakValueDictionary()
)


def accumulation_hooks_on(param: torch.Tensor) -> "AccumulationHooks | None":
    """The hooks that take this parameter's gradients, whichever optimizer's they are."""
    return _hooks_by_param.get(id(param))


class _Optimizer(Protocol):
    """What the hooks need of their optimizer."""

    param_groups: list[Group]
    state: Any
    backend: str | None
    seed: int
    _engine: Engine
    _backward_hooks: Any

    def _state_config(self, group: Group) -> StateConfig: ...


class _Slot:
    """One parameter's place in the store. Its sum counts only while `.grad` is its placeholder."""

    refusal = (
        "this gradient has been added to the optimizer's store, and freed: under "
        "accumulate_in_backward, clip with max_grad_norm=, read the norm from "
        "optimizer.last_step.grad_norm, and use FSDP2 in place of DDP"
    )

    def __init__(self, hooks: "AccumulationHooks", name: str, param: Any, min_size: int) -> None:
        self._hooks, self.name, self.param, self.min_size = hooks, name, param, min_size
        self.placeholder = make_placeholder(param, self) if param.requires_grad else None

    @property
    def sum(self) -> GradientSum | None:
        """None unless it has a gradient."""
        total, grad = self._hooks._store.sums.get(self), self.param.grad
        return total if total and total.count and grad is self.placeholder is not None else None

    def take_gradient(self, weight: float = 1.0) -> None:
        """If `.grad` is a real gradient, it starts the sum afresh."""
        param = self.param
        if param.grad is not None and param.grad is not self.placeholder:
            self.clear()
            self._hooks._add(self, shard_like(param.grad, param), weight)
            param.grad = self.placeholder = refresh_placeholder(self.placeholder, param, self)

    def add(self, grad: torch.Tensor, weight: float) -> None:
        self._hooks._start_micro_batch()
        self._hooks._add(self, grad, weight)

    def clear(self) -> None:
        if total := self._hooks._store.sums.get(self):
            total.clear()

    def norm(self) -> torch.Tensor:
        if self.param.grad is not self.placeholder:  # A step has used the sum since.
            raise RuntimeError(self.refusal)
        part = to_local(self.param)
        dtype = torch.promote_types(part.dtype, torch.float32)
        if not self.sum:
            return torch.zeros((), dtype=dtype, device=part.device)
        return torch.as_tensor(self.sum.norm()) / (self._hooks._loss_scale or 1.0)

    def unscale(
        self, consumers: Sequence["_Slot"], found_inf: torch.Tensor, factor: torch.Tensor
    ) -> None:
        if count_nonfinite(filter(None, (slot.sum for slot in consumers))):
            found_inf.fill_(1.0)
        self._hooks._loss_scale = 1 / float(factor)


class AccumulationHooks:
    """The hooks of `Optimizer.accumulate_in_backward`. Also a context manager that removes them.

    The gradients of parameters that are added or unfrozen later join the store in `step()`.
    """

    def __init__(self, optimizer: _Optimizer, store: GradientStore) -> None:
        self._optimizer, self._store, self._lock = optimizer, store, fork_safe_lock()
        #: By the parameter's id.
        self._slots: dict[int, _Slot] = {}
        #: The scale that a `GradScaler` has asked to be taken off the present sums.
        self._loss_scale: float | None = None
        slots = [it for it in dict.fromkeys(self._list_slots()) if it.param.requires_grad]
        for slot in slots:
            if accumulation_hooks_on(slot.param):
                raise RuntimeError(
                    f"another optimizer already accumulates the gradient of {slot.name!r} during "
                    "backward; remove() its hooks first"
                )
        self._handles = {
            id(slot.param): slot.param.register_post_accumulate_grad_hook(
                functools.partial(self._on_gradient, slot)
            )
            for slot in slots
        }
        _hooks_by_param.update(dict.fromkeys(self._handles, self))

    def _list_slots(self) -> list[_Slot]:
        """One for each of the optimizer's parameters, in order."""
        groups, slots = self._optimizer.param_groups, []
        for name, param, group in zip(*list_parameters(groups)):
            if id(param) not in self._slots:
                config = self._optimizer._state_config(groups[group])
                if param.requires_grad:
                    refuse_replicas(name, param, _ACTION)
                    if isinstance(config.state, Sparse):
                        raise ValueError(f"{_ACTION} cannot be combined with Sparse state")
                self._slots[id(param)] = _Slot(self, name, param, config.min_size)
            slots.append(self._slots[id(param)])
        return slots

    def _layout(self, slot: _Slot) -> SumLayout:
        part, is_small = to_local(slot.param), slot.param.numel() < slot.min_size
        return self._store.layout(tuple(part.shape), dtype_name(part), is_small)

    def _on_gradient(self, slot: _Slot, _: object) -> None:
        self._start_micro_batch()
        slot.take_gradient()

    def _start_micro_batch(self) -> None:
        if self._loss_scale is not None:  # The scaler has found an overflow, and skipped `step()`.
            self._empty()

    @torch.inference_mode(False)
    def _add(self, slot: _Slot, grad: torch.Tensor, weight: float) -> None:
        optimizer, store = self._optimizer, self._store
        refuse_replicas(slot.name, slot.param, _ACTION)
        backend = chosen_backend(optimizer.backend)
        with self._lock:  # Autograd has a thread for each GPU.
            # Offloaded sums are allocated together, so that a lack of memory shows at once.
            is_first = store.offload is not None and not store.sums
            slots = (
                [it for it in self._slots.values() if it.param.requires_grad] if is_first else []
            )
            store.allocate(
                (it, it.name, device_of(to_local(it.param), backend), self._layout(it))
                for it in dict.fromkeys([slot, *slots])
            )
        total, shard = store.sums[slot], shard_of(slot.param)
        steps = (optimizer.state.get(slot.param) or {}).get("step", 0)
        is_on_device = isinstance(steps, DeviceCounter) and total.device.holds(steps.array)
        key = noise_key(optimizer.seed, f"{slot.name}/gradient/{shard.part if shard else 0}")
        total.add(grad.detach(), weight, key, steps.array if is_on_device else int(steps))

    def _empty(self) -> None:
        self._loss_scale = None
        self._store.clear()

    def _drop_placeholders(self) -> None:
        for slot in self._slots.values():
            if slot.param.grad is slot.placeholder:
                slot.param.grad = None

    def _finish_step(self, step: Callable[[list[GradientSum | None], float], None]) -> None:
        """The body of `step()`, under the lock."""
        slots, scale = self._list_slots(), self._loss_scale or 1.0
        for slot in slots:
            slot.take_gradient(scale)  # A scaler has already unscaled a real gradient.
        with DeferredSignals():
            step([slot.sum for slot in slots], scale)
            self._empty()
            self._drop_placeholders()

    def _reset(self) -> None:
        """After a load, which leaves gradients as they are."""

    def _estimate(self, param: Any) -> MemoryEstimate:
        if id(param) not in self._slots:
            self._list_slots()
        return self._store.estimate(self._layout(self._slots[id(param)]))

    def remove(self) -> None:
        """Go back to ordinary gradients. A sum that no step has used becomes its `.grad`."""
        with self._optimizer._engine.lock, DeferredSignals():
            if self._optimizer._backward_hooks is not self:
                return
            for key, handle in self._handles.items():
                handle.remove()
                del _hooks_by_param[key]
            self._optimizer._backward_hooks = None
            sums = {slot: total for slot in self._slots.values() if (total := slot.sum)}
            self._drop_placeholders()
            self._store.sums.clear()
            while sums:
                slot, total = sums.popitem()
                grad = total.decode(1 / (self._loss_scale or 1.0)).to(slot.param.dtype)
                slot.param.grad = join_shards(grad, slot.param, slot.param.shape)

    def __enter__(self) -> "AccumulationHooks":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
