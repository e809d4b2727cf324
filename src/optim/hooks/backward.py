"""Stepping during backward, so that the model's gradients never all exist at once."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ...core.state.estimate import MemoryEstimate
from ...core.step.engine import Engine
from ...core.step.report import merge_reports
from ...core.step.signals import DeferredSignals
from ..parameters import Group, list_parameters
from .placeholder import refresh_placeholder, refuse_replicas
from .step_gate import StepGate

_ACTION = "stepping during backward"


class _Optimizer(Protocol):
    """What the hooks need of their optimizer."""

    param_groups: list[Group]
    max_grad_norm: float | None
    nonfinite: str
    _engine: Engine
    _gate: StepGate
    _backward_hooks: Any

    def _allocate_offloaded(self) -> None: ...

    def _apply(
        self,
        engine: Engine,
        names: list[str],
        params: list[Any],
        groups: list[int],
        group_numbers: Sequence[int],
    ) -> None: ...


class _Applied:
    """The consumer behind the placeholder of a gradient that has been applied."""

    refusal = (
        "this gradient has already been applied and freed: stepping during backward cannot be "
        "combined with clipping, unscaling or reading gradients after backward; "
        "accumulate_in_backward can clip and unscale"
    )

    def __init__(self, name: str) -> None:
        self._name = name

    def add(self, *_: object) -> None:
        raise RuntimeError(
            f"parameter {self._name!r} got a second gradient before optimizer.step(): stepping "
            "during backward cannot be combined with gradient accumulation; use "
            "accumulate_in_backward"
        )

    def clear(self) -> None:
        pass

    def unscale(self, *_: object) -> None:
        raise RuntimeError(self.refusal)


class BackwardHooks:
    """The hooks of `Optimizer.step_in_backward`. Also a context manager that removes them.

    Parameters that are added or unfrozen later are stepped by `step()`, as usual.
    """

    def __init__(self, optimizer: _Optimizer) -> None:
        self._optimizer = optimizer
        self._check_supported()
        #: The thread that presumably calls `backward`: the last to have called `step()`.
        self._training_thread = threading.get_ident()
        self._params, self._handles = [], []
        #: One for each parameter, so that each keeps its plan. An engine has a report exactly if
        #: its parameter has been updated in the current step: Ctrl-C cannot come between the two.
        self._engines: list[Engine] = []
        #: Each parameter's name and group in this step, by its id.
        self._places: dict[int, tuple[str, int]] = {}
        self._has_allocated = False
        self._placeholders: dict[int, Any] = {}
        names, params, _ = list_parameters(optimizer.param_groups)
        for name, param in zip(names, params):
            if param.requires_grad:
                refuse_replicas(name, param, _ACTION)
                self._placeholder(name, param)
        for param in {id(param): param for param in params}.values():
            if param.requires_grad:
                self._engines.append(engine := Engine(lock=optimizer._engine.lock))
                step = functools.partial(self._on_gradient, engine)
                self._params.append(param)
                engine.warned = optimizer._engine.warned
                self._handles.append(param.register_post_accumulate_grad_hook(step))

    def _check_supported(self) -> None:
        optimizer = self._optimizer
        whole = "which needs all gradients at once"
        conflicts = {
            f"max_grad_norm, {whole}": optimizer.max_grad_norm is not None,
            f"nonfinite={optimizer.nonfinite!r}, {whole}": optimizer.nonfinite != "mask",
        }
        for conflict, present in conflicts.items():
            if present:
                raise ValueError(f"{_ACTION} cannot be combined with {conflict}")

    def _on_gradient(self, engine: Engine, param: Any) -> None:
        self._check_supported()
        with engine.lock:
            try:
                self._enter_step(on_calling_thread=param.is_cpu)
                self._step(engine, param)
            except BaseException:
                self._end_step_if_empty()
                raise

    def _enter_step(self, on_calling_thread: bool) -> None:
        """`on_calling_thread` is False on autograd's threads, for which the training one waits."""
        gate = self._optimizer._gate
        if not gate.in_step:
            parameters = list_parameters(self._optimizer.param_groups)
            self._places = {id(p): (name, group) for name, p, group in zip(*parameters)}
        gate.enter_step(*(() if on_calling_thread else (self._training_thread,)))

    def _step(self, engine: Engine, param: Any) -> None:
        if id(param) not in self._places:  # Its group has been removed.
            return
        name, group = self._places[id(param)]
        refuse_replicas(name, param, _ACTION)
        if engine.report:  # `zero_grad` has dropped the placeholder, which would have refused it.
            param.grad = self._placeholder(name, param)
            _Applied(name).add()
        if not self._has_allocated:
            self._optimizer._allocate_offloaded()
            self._has_allocated = True
        try:
            self._optimizer._apply(engine, [name], [param], [0], [group])
        finally:
            if engine.report:  # Also if a deferred Ctrl-C was raised after the update.
                param.grad = self._placeholder(name, param)

    def _placeholder(self, name: str, param: Any) -> Any:
        old = self._placeholders.get(id(param))
        self._placeholders[id(param)] = new = refresh_placeholder(old, param, _Applied(name))
        return new

    def _clear_gradients(self) -> None:
        """Drop the placeholders, or an applied gradient that an interrupt left without one."""
        for param, engine in zip(self._params, self._engines):
            if engine.report:
                param.grad = None

    def _end_step(self) -> None:
        for engine in self._engines:
            engine.report = None
        self._optimizer._gate.end_step()

    def _end_step_if_empty(self) -> None:
        """After an error. If nothing has been updated, other threads have nothing to wait for."""
        if not any(engine.report for engine in self._engines):
            self._end_step()

    def _finish_step(self, step_others: Callable[[], None]) -> None:
        """The body of `step()`, under the lock. It gives one report for all of the parameters."""
        engine = self._optimizer._engine
        self._training_thread = threading.get_ident()
        with DeferredSignals():
            try:
                self._clear_gradients()
                step_others()
            except BaseException:
                self._end_step_if_empty()
                raise
            engine.report = merge_reports(
                [it.report for it in (*self._engines, engine) if it.report]
            )
            self._end_step()

    def _reset(self) -> None:
        """After a load: abandon any unfinished step, and the plans."""
        self._clear_gradients()
        self._end_step()
        self._has_allocated = False
        for engine in self._engines:
            engine.reset(0)

    def _estimate(self, param: Any) -> MemoryEstimate:
        return MemoryEstimate()

    def remove(self) -> None:
        """Go back to stepping in `step()`."""
        with self._optimizer._engine.lock, DeferredSignals():
            if self._optimizer._backward_hooks is self:
                self._clear_gradients()
                self._end_step()
                for handle in self._handles:
                    handle.remove()
                self._optimizer._backward_hooks = None

    def __enter__(self) -> "BackwardHooks":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
