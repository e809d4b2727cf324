"""Summing gradients in the optimizer's own store during backward, so that each is freed at once."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...core.arrays import Scalar, dtype_name
from ...core.gradients.store import GradientFormat, GradientStore, GradientSum, SumLayout
from ...core.options import STATE_OPTIONS, StateConfig
from ...core.quantization.formats import Sparse
from ...core.quantization.rounding import noise_key
from ...core.runtime.device import chosen_backend, device_of
from ...core.runtime.executor import DeviceCounter
from ...core.state.estimate import MemoryEstimate
from ...core.step.engine import Engine
from ...core.step.signals import DeferredSignals
from ..distributed.sharding import join_shards, shard_like, shard_of, to_local
from ..parameters import gradient_dtype
from .base import HookedParameter, Hooks, hooks_on, weakly
from .placeholder import GradientSource, Placeholder, outside_inference_mode, placeholder_for
from .stored_gradient import DecodedGradients, StoredGradient


@dataclass(eq=False)
class _Entry(HookedParameter):
    #: None while the parameter has no hooks.
    slot: "_Slot | None" = None
    #: A tensor that a script has assigned to `.grad` and still holds, and which therefore stays there.
    held: "weakref.ref[torch.Tensor] | None" = None

    @property
    def gradient(self) -> StoredGradient | None:
        """What is behind `.grad`, if that is in this parameter's slot."""
        grad = to_local(self.param.grad)
        if isinstance(grad, Placeholder) and isinstance(source := grad.source, StoredGradient):
            return source if self.slot and source.owner() is self.slot and grad.is_whole else None
        return None


class _Slot:
    """A parameter's place in the store. Between two gradients it keeps the sum's memory."""

    def __init__(self, hooks: "AccumulationHooks", entry: _Entry) -> None:
        self._hooks: AccumulationHooks = weakref.proxy(hooks)
        self._entry = entry
        self.spare: GradientSum | None = None
        self.has_had_sum = False

    def take_sum(self, blank: torch.Tensor) -> GradientSum:
        self._hooks.reserve_sum(self._entry, blank)
        total, self.spare = self.spare, None
        assert total
        total.clear()
        return total

    def return_sum(self, total: GradientSum) -> None:
        self.spare = total

    def take_assigned(self, beside: Sequence[GradientSource]) -> None:
        self._hooks.take_assigned(self._entry, beside)

    def noise(self, total: GradientSum) -> tuple[int, Scalar]:
        optimizer, param = self._hooks.optimizer, self._entry.param
        steps = (optimizer.state.get(param) or {}).get("step", 0)
        is_on_device = isinstance(steps, DeviceCounter) and total.device.holds(steps.array)
        part = shard.part if (shard := shard_of(param)) else 0
        key = noise_key(optimizer.seed, f"{self._entry.name}/gradient/{part}")
        return key, steps.array if is_on_device else int(steps)


class AccumulationHooks(Hooks[_Entry]):
    """The gradient store's hooks. Also a context manager that removes them.

    Args:
        optimizer: Whose parameters to hook.
        engine: The optimizer's, for its lock.
        format: How the sums are stored.
        state_config: The optimizer's method that reads a group's `min_size` and `offload`.
        placement: An `offload` and an `offload_dir` that replace the groups' own.
        empties_at_step: Whether `step()` does the work of `zero_grad()` too.
    """

    action = "the gradient store"

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        engine: Engine,
        format: GradientFormat,
        state_config: Callable[[Mapping[str, Any]], StateConfig],
        placement: Mapping[str, Any],
        empties_at_step: bool,
    ) -> None:
        self._format, self._empties_at_step = format, empties_at_step
        self._state_config, self._placement = weakly(state_config), placement
        self._decoded = DecodedGradients()
        self._usual_config = state_config(placement)
        self._store(self._usual_config)  # It refuses a bad format.
        #: Each group's settings.
        self._configs: list[StateConfig] = []
        super().__init__(optimizer, engine)

    def refresh(self) -> None:
        groups = self.optimizer.param_groups
        configs = list(map(self._read_config, groups))
        for group, config in zip(groups, configs):
            if isinstance(config.state, Sparse) and any(it.requires_grad for it in group["params"]):
                raise ValueError(f"{self.action} cannot be combined with Sparse state")
        self._configs = configs
        super().refresh()

    def _read_config(self, group: Mapping[str, Any]) -> StateConfig:
        """A group's settings. Most groups set none of their own, and share the result."""
        if group.keys().isdisjoint(STATE_OPTIONS):
            return self._usual_config
        return self._state_config({**group, **self._placement})  # type: ignore[no-any-return]

    def _store(self, config: StateConfig) -> GradientStore:
        return GradientStore(self._format, config.offload, config.offload_dir)

    def _new_entry(self, param: Any, name: str, group: int) -> _Entry:
        return _Entry(param, name, group)

    def _attach(self, entry: _Entry) -> None:
        entry.slot = _Slot(self, entry)
        hook = weakly(self._before_accumulating, id(entry.param))
        entry.handles.append(entry.param.register_hook(hook))
        super()._attach(entry)

    def _detach(self, entry: _Entry) -> None:
        super()._detach(entry)
        entry.slot = None

    def _layout(self, entry: _Entry, like: torch.Tensor) -> SumLayout:
        config = self._configs[entry.group]
        is_small = entry.param.numel() < config.min_size
        return self._store(config).layout(tuple(like.shape), dtype_name(like), is_small)

    def reserve_sum(self, entry: _Entry, blank: torch.Tensor) -> None:
        """See that a parameter's slot has a spare sum for a gradient like `blank`."""
        assert entry.slot
        store, backend = self._store(self._configs[entry.group]), self.optimizer.backend
        backend, spare = chosen_backend(backend), entry.slot.spare
        needed = device_of(blank, backend), self._layout(entry, blank), store.offload
        if spare and (spare.device, spare.layout, spare.offload) == needed:
            return
        likes = {entry: blank}
        if store.offload and not entry.slot.has_had_sum:
            # Offloaded sums are allocated together, so that a lack of memory shows at once.
            likes = {
                it: to_local(it.param)
                for it in self._entries.values()
                if it.slot and not it.slot.has_had_sum and it.param.requires_grad
                if self._configs[it.group].placement == store.offload
            } | likes
        with outside_inference_mode():
            store.allocate(
                (it, it.name, device_of(like, backend), self._layout(it, like))
                for it, like in likes.items()
            )
        for it in likes:
            assert it.slot
            it.slot.spare, it.slot.has_had_sum = store.sums[it], True

    def _new_gradient(self, entry: _Entry, dtype: torch.dtype) -> StoredGradient:
        assert entry.slot
        return StoredGradient(weakref.ref(entry.slot), entry.blank(dtype), self._decoded)

    def take_assigned(self, entry: _Entry, beside: Sequence[GradientSource] = ()) -> None:
        """Make a stored gradient of a tensor that a script has assigned to `.grad`, and let go of."""
        param, grad = entry.param, entry.param.grad
        source = grad.source if isinstance(grad, Placeholder) else None
        if isinstance(source, StoredGradient) and source.owner() is None:
            grad = grad.window(source.share())  # An older optimizer has left it.
        is_ordinary = type(grad) is torch.Tensor and grad.layout is torch.strided
        if not is_ordinary or grad.requires_grad or grad.device != param.device:
            return
        assigned, values = weakref.ref(grad), grad.detach()
        param.grad = grad = None
        param.grad, entry.held = values if (held := assigned()) is None else held, assigned
        if held is None:
            gradient = self._new_gradient(entry, values.dtype).replacement(values, beside)
            param.grad = placeholder_for(param, gradient)

    def _before_accumulating(self, key: int, _: object) -> None:
        self.take_assigned(entry := self._entries[key])
        if gradient := entry.gradient:
            gradient.compress()

    def _on_gradient(self, entry: _Entry) -> None:
        grad = entry.param.grad
        if self._decoded.is_unscaled and self._empties_at_step:
            # A `GradScaler` has skipped `step()`, which would have emptied the store.
            added = self._decoded.late_addend if entry.gradient else None
            self._empty(only_unscaled=True)
            if added is not None:
                self._start_sum(entry, added)
        # With `create_graph=True` a gradient has a history, which the store could not keep.
        is_ordinary = type(to_local(grad)) is torch.Tensor and not grad.requires_grad
        if is_ordinary and not (entry.held and entry.held() is grad):
            self._start_sum(entry, shard_like(grad, entry.param))

    def _start_sum(self, entry: _Entry, grad: torch.Tensor) -> None:
        gradient = self._new_gradient(entry, grad.dtype)
        gradient.add(grad, 1.0)
        entry.param.grad = placeholder_for(entry.param, gradient)

    def _empty(self, only_unscaled: bool) -> None:
        self._decoded.is_unscaled, self._decoded.late_addend = False, None
        for entry in self._entries.values():
            if not only_unscaled or ((gradient := entry.gradient) and gradient.is_unscaled):
                entry.param.grad = None

    def step(self, step_all: Callable[[], None]) -> None:
        for entry in self._entries.values():
            # It is being asked to train them again, and a store is no harm to the other optimizer.
            entry.is_given_up = entry.is_given_up and hooks_on(entry.param) is not None
        self.refresh()
        if not self._empties_at_step:
            return step_all()
        with DeferredSignals():
            step_all()
            return self._empty(only_unscaled=False)

    def estimate(self, param: Any, micro_batches: int) -> MemoryEstimate:
        if id(param) not in self._entries:
            self.refresh()
        entry = self._entries[id(param)]
        like = torch.empty(to_local(param).shape, dtype=gradient_dtype(param), device="meta")
        store = self._store(self._configs[entry.group])
        return store.estimate(self._layout(entry, like), micro_batches)

    def remove(self) -> None:
        """Go back to ordinary gradients. Each sum becomes its parameter's `.grad`."""
        with self._engine.lock, DeferredSignals():
            stored = [(it.param, it.gradient) for it in self._entries.values()]
            super().remove()
            while stored:  # Each sum is freed as soon as it has been decoded.
                param, gradient = stored.pop()
                if gradient:
                    param.grad = join_shards(gradient.share().detach(), param, param.shape)
