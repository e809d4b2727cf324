"""An optimizer's hooks on its parameters, and the rule that the newest optimizer has them.

The optimizer keeps its hooks alive. They refer to it weakly, and the parameters to them, so that
dropping the optimizer removes them.
"""

import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Self, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ...core.state.estimate import MemoryEstimate
from ...core.step.engine import Engine
from ...core.step.signals import DeferredSignals
from ..distributed.sharding import is_distributed, is_dtensor, to_local
from ..meta_tensors import is_meta_or_fake
from ..parameters import gradient_dtype, list_parameters
from ..wrappers import before_ddp_wraps
from .obstacles import CompiledGraphWatch, ddp_error, has_other_ranks, is_under_ddp
from .placeholder import blank_like

_all_hooks: "weakref.WeakSet[Hooks[Any]]" = weakref.WeakSet()


@dataclass(eq=False)
class HookedParameter:
    """One of the optimizer's parameters."""

    param: Any
    name: str
    #: The index of its group.
    group: int
    #: Empty while it has no hooks.
    handles: list[RemovableHandle] = field(default_factory=list)
    #: Whether a newer optimizer has taken it over.
    is_given_up: bool = False
    _blank: torch.Tensor | None = None

    def blank(self, dtype: torch.dtype) -> torch.Tensor:
        """A tensor with no memory, laid out as autograd wants this process's part of the gradient."""
        part, blank = to_local(self.param), self._blank
        form = part.shape, part.stride(), dtype, part.device
        if blank is None or (blank.shape, blank.stride(), blank.dtype, blank.device) != form:
            blank = self._blank = blank_like(part, dtype)
        return blank


Entry = TypeVar("Entry", bound=HookedParameter)


class Hooks(Generic[Entry]):
    """The base of both kinds of hooks. It is also a context manager that removes them.

    An optimizer calls `refresh`, `step`, `reset` and `estimate`. The hooks read its groups, its state
    and its options, and are given anything else that they need when they are made.
    """

    #: What the hooks do, for messages.
    action: str
    #: By the parameter's id.
    _entries: Mapping[int, Entry] = {}
    _forward_hook: RemovableHandle | None = None

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        self.optimizer: Any = weakref.proxy(optimizer, _while_alive(self._deactivate))
        self._engine = engine
        #: False once they have been removed.
        self.is_active = True
        params = list_parameters(optimizer.param_groups).tensors
        if is_under_ddp({id(it) for it in params if it.requires_grad}):
            raise ddp_error(self.action)
        self._compiled = CompiledGraphWatch()
        self.refresh()
        _watch_for_new_optimizers()
        _take_over(optimizer, params)
        _all_hooks.add(self)
        may_be_wrapped = has_other_ranks() or (is_distributed() and "accelerate" in sys.modules)
        if may_be_wrapped and not any(map(is_dtensor, params)):
            self._watch_first_forward()

    def __del__(self) -> None:
        self._deactivate()

    def _new_entry(self, param: Any, name: str, group: int) -> Entry:
        raise NotImplementedError

    def _on_gradient(self, entry: Entry) -> None:
        """Backward has set a parameter's `.grad`, or added to it."""
        raise NotImplementedError

    def step(self, step_all: Callable[[], None]) -> None:
        """The body of `optimizer.step()`, under its lock. `step_all` steps from each `.grad`."""
        raise NotImplementedError

    def estimate(self, param: Any, micro_batches: int) -> MemoryEstimate:
        """The memory that a parameter's gradient takes."""
        raise NotImplementedError

    def reset(self) -> None:
        """The optimizer has loaded a checkpoint."""
        self.refresh()

    def refresh(self) -> None:
        """Follow the optimizer's groups: hook new parameters, and release those that have left."""
        present: dict[int, Entry] = {}
        for name, param, group in zip(*list_parameters(self.optimizer.param_groups)):
            if id(param) not in present:
                entry = self._entries.get(id(param)) or self._new_entry(param, name, group)
                entry.name, entry.group = name, group
                present[id(param)] = entry
        for key in self._entries.keys() - present.keys():
            self._detach(self._entries[key])
        self._entries, self._is_first_gradient = present, True
        for entry in present.values():
            if not (entry.handles or entry.is_given_up) and _can_have_hooks(entry.param):
                is_trained = entry.param.requires_grad
                # torch hooks only a tensor that requires a gradient; a frozen one may do so later.
                entry.param.requires_grad_(True)
                self._attach(entry)
                entry.param.requires_grad_(is_trained)
                if is_trained and not is_meta_or_fake(to_local(entry.param)):
                    # Making it takes a gradient's memory for a moment, which backward cannot spare.
                    entry.blank(gradient_dtype(entry.param))

    def _attach(self, entry: Entry) -> None:
        hook = weakly(self._after_accumulating, id(entry.param))
        entry.handles.append(entry.param.register_post_accumulate_grad_hook(hook))

    def _detach(self, entry: Entry) -> None:
        while entry.handles:
            entry.handles.pop().remove()

    def _deactivate(self, *_: object) -> None:
        self._remove_forward_hook()
        for entry in self._entries.values():
            self._detach(entry)
        self._entries, self.is_active = {}, False

    def _after_accumulating(self, key: int, param: Any) -> None:
        if param.grad is None or is_meta_or_fake(part := to_local(param)):
            return
        if is_dtensor(param) and part.device.type != param.device_mesh.device_type:
            # `CPUOffloadPolicy` of torch up to 2.12 calls hooks while its copy to the host is in flight.
            torch.accelerator.current_stream().synchronize()
        if self._is_first_gradient:
            self._is_first_gradient = False
            self._remove_forward_hook()
            self._note_compiled_graphs()
        self._on_gradient(self._entries[key])

    def _note_compiled_graphs(self) -> None:
        if modules := self._compiled.new_modules():
            params = [it.param for it in self._entries.values() if it.param.requires_grad]
            sizes = {id(it): it.numel() for it in filter(self.owns, params)}
            self._compiled.check(self.action, modules, sizes)

    def _watch_first_forward(self) -> None:
        """Look at each module that is called until the first gradient, for what was not seen before.

        Accelerate shards a model after its optimizer is made, and swaps the groups' parameters. And
        DDP may have wrapped the model before slimstep was imported.
        """
        refresh, calls = weakly(self.refresh), itertools.count()

        def before_forward(module: torch.nn.Module, _: object) -> None:
            if not torch.compiler.is_compiling():
                if not next(calls):
                    refresh()
                for ddp in (module, *module.children()):  # The latter under `torch.compile`.
                    if isinstance(ddp, DistributedDataParallel):
                        _refuse_ddp(ddp)

        self._forward_hook = register_module_forward_pre_hook(before_forward)

    def _remove_forward_hook(self) -> None:
        if self._forward_hook:
            self._forward_hook.remove()

    def owns(self, param: Any) -> bool:
        """Whether these hooks take this parameter's gradients."""
        return id(param) in self._entries and bool(self._entries[id(param)].handles)

    def give_up(self, params: Iterable[Any], newer: torch.optim.Optimizer) -> None:
        """Leave these parameters' gradients to another optimizer."""
        if self.is_active and self.optimizer != newer:
            for entry in filter(None, map(self._entries.get, map(id, params))):
                self._detach(entry)
                entry.is_given_up = True

    def remove(self) -> None:
        """Go back to ordinary gradients, and to stepping in `step()`."""
        with self._engine.lock, DeferredSignals():
            self._deactivate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def hooks_on(param: Any) -> Hooks[Any] | None:
    """The hooks that take a parameter's gradients, whichever optimizer's they are."""
    return next((it for it in list(_all_hooks) if it.owns(param)), None)


def _while_alive(method: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    reference = weakref.WeakMethod(method)

    def call(*rest: Any) -> Any:
        return alive(*first, *rest) if (alive := reference()) else None

    return call


def weakly(method: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """A function that calls a bound method for as long as its object lives, and is never compiled."""
    eager = torch.compiler.disable(_while_alive(method, *first))
    hook: Callable[..., Any] = unserializable_hook(eager)
    return hook


def _can_have_hooks(param: Any) -> bool:
    if torch.nn.parameter.is_lazy(param):
        return False
    return bool(param.is_leaf and param.is_floating_point() and not param.is_inference())


def _take_over(optimizer: torch.optim.Optimizer, params: list[Any]) -> None:
    for hooks in list(_all_hooks):
        hooks.give_up(params, optimizer)


def _refuse_ddp(module: torch.nn.Module) -> None:
    """Raise if any optimizer's hooks are on a module that DDP wraps."""
    for param in module.parameters() if has_other_ranks() else ():
        if param.requires_grad and (hooks := hooks_on(param)):
            raise ddp_error(hooks.action)


before_ddp_wraps.append(_refuse_ddp)


@functools.cache
def _watch_for_new_optimizers() -> None:
    """Have every optimizer, torch's too, take its parameters over from older optimizers' hooks.

    torch has no hook for an optimizer's construction, and its first `step()` would be too late: by
    then `step_in_backward` has stepped the weights with the older optimizer.
    """
    original = torch.optim.Optimizer.add_param_group

    @functools.wraps(original)
    def add_param_group(self: torch.optim.Optimizer, param_group: dict[str, Any]) -> None:
        original(self, param_group)
        _take_over(self, self.param_groups[-1]["params"])

    torch.optim.Optimizer.add_param_group = add_param_group  # type: ignore[method-assign]
