"""What a streamed model's modules call: it puts copies in the parameters' place while they run.

A copy goes into the module's `__dict__`, where `module.weight` finds it first. So `parameters()`
and `state_dict()` give the host's tensors at all times.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Collection

import torch
from torch import nn

from ...core.runtime.placement import Offload
from . import checks, host, modules
from .blocks import Block, has_parameters
from .cache import Cache, in_backward
from .plan import MemoryPlan
from .saved import SavedTensors, WatchCasts, are_hooks_in_use

_runners: "weakref.WeakSet[Runner]" = weakref.WeakSet()


def is_streamed(param: torch.Tensor) -> bool:
    """Whether a parameter is part of a streamed model, and so stays on the host."""
    return any(it.modules and id(param) in it.cache.homes for it in list(_runners))


class _ThreadState(threading.local):
    #: Whether this thread is inside the model, and whether inside its `generate`.
    is_running = is_generating = False
    #: The hooks that the outermost call has set, if any.
    saved: SavedTensors | None = None


class Runner:
    """Streams one model. Its modules keep this alive, and it refers to them weakly."""

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        layers: Collection[nn.Module] | None,
        budget: float,
        offload: Offload | None,
    ) -> None:
        self.device, self.offload, self._budget = device, offload, budget
        self._model = weakref.ref(model)
        self._layers = None if layers is None else weakref.WeakSet(layers)
        self.modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._thread = _ThreadState()
        #: Forward passes take turns, as they share the modules' `__dict__`.
        self._forward_lock = threading.RLock()
        self._passes, self._process = 0, os.getpid()
        self._structure: list[object] = []
        self._plan(model)
        _runners.add(self)

    def _plan(self, model: nn.Module) -> None:
        plan = MemoryPlan(model, self._layers, self._budget)
        if self.device.type != "cpu":
            plan.check_budget()
        self.cache = Cache(plan, self.device)
        self._blocks = {it.module: it for it in plan.blocks}
        #: The values of `training` in which a pass has been watched for writes to its weights.
        self._watched_modes: set[bool] = set()

    def adopt(self, model: nn.Module) -> None:
        """Give the model's modules their subclasses, and those that have left it their own."""
        present = set(filter(has_parameters, model.modules()))
        for module in set(self.modules) - present:
            modules.release(module)
        self.modules = weakref.WeakSet(present)
        for module in present:
            modules.adopt(module, self, id(module) in self._blocks, module is model)
        self._structure = _structure_of(model)

    def _follow_changes(self) -> None:
        """Plan again if the model has other modules or parameters, as it has after PEFT."""
        if (model := self._model()) is None or _structure_of(model) == self._structure:
            return
        if self.offload:
            new = [it for it in model.parameters() if id(it) not in self.cache.homes]
            new = [it for it in new if type(it) is nn.Parameter and it.is_cpu]
            host.rehouse(new, self.offload)
        self.cache.clear()
        self._plan(model)
        self.adopt(model)

    def _needs_copy(self, param: torch.Tensor) -> bool:
        """On a CPU only autocast calls for one: it would keep its cast of each parameter."""
        if self.device.type == "cpu" and not torch.is_autocast_enabled("cpu"):
            return False
        return id(param) in self.cache.homes and param.is_cpu

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def read(self, param: torch.Tensor) -> torch.Tensor:
        """What `module.weight` gives: a copy while the model computes, and else the parameter."""
        is_computing = self._thread.is_running or in_backward()
        return self.cache.read(param) if is_computing and self._needs_copy(param) else param

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter_generate(self, _: nn.Module) -> contextlib.ExitStack:
        """Begin many passes with the same weights, so resident ones are checked only once."""
        scope = contextlib.ExitStack()
        if not (self._thread.is_running or self._thread.is_generating):
            with self._forward_lock:
                self._follow_changes()
                self.cache.end_pass(recheck=True)
            scope.callback(setattr, self._thread, "is_generating", False)
            self._thread.is_generating = True
        return scope

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter_forward(self, module: nn.Module) -> contextlib.ExitStack:
        """Begin a scope in which reading a module's parameter gives its copy."""
        with contextlib.ExitStack() as scope:
            if self._thread.is_running:
                return scope
            if is_new_pass := not in_backward():
                scope.enter_context(self._forward_lock)
                self._begin_pass(module.training)
            # When the graph is freed, or at once if there is none, the pass is over.
            saved = SavedTensors(self.cache)
            if is_new_pass:
                weakref.finalize(saved, _end_pass, weakref.ref(self), self._passes).atexit = False
            scope.callback(vars(self._thread).update, is_running=False, saved=None)
            scope.push(functools.partial(self._end_forward, module.training))
            self._thread.is_running, self._thread.saved = True, saved
            if torch.is_grad_enabled() and not are_hooks_in_use():
                scope.enter_context(saved.hooks())
            return scope.pop_all()

    def _begin_pass(self, is_training: bool) -> None:
        if self.offload and os.getpid() != self._process:
            raise RuntimeError(
                'a forked process shares the weights of offload="disk" with its parent, and cannot '
                "use them; give it a model of its own"
            )
        self._passes += 1
        if not self._thread.is_generating:
            self._follow_changes()
        if is_training and torch.is_grad_enabled():
            params = (it for block in self.cache.plan.blocks for it in block.params)
            checks.check_autocast(self.device, params)
        self.cache.end_pass(recheck=not self._thread.is_generating)
        self.cache.is_watching = is_training not in self._watched_modes

    def _end_forward(self, is_training: bool, error: object, *_: object) -> None:
        """The outermost call has ended. Its last block stays, as backward begins there."""
        if error is None:
            self.cache.take_back()
            self._watched_modes.add(is_training)
        elif not in_backward():  # A checkpoint ends its recomputation early by raising.
            self.cache.end_pass(recheck=True)
        self.cache.is_watching = False

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter_call(self, module: nn.Module) -> contextlib.ExitStack:
        """Begin a module's call."""
        is_outermost = not self._thread.is_running
        scope: contextlib.ExitStack = self.enter_forward(module)
        with scope:
            own = dict(module.named_parameters(recurse=False, remove_duplicate=False))
            is_leaf = not any(map(has_parameters, module.children()))
            if block := self._blocks.get(id(module)):
                self._open(block, module, scope)
            elif is_leaf:  # It is not compiled, so `read` can attach a weight just before its use.
                _take_out(module, own)
            elif is_outermost and (block := self._block_around(module)):
                self._open(block, module, scope)  # A checkpoint inside the block recomputes it.
            if is_leaf and self._thread.saved and self._may_be_cast(own.values()):
                scope.enter_context(WatchCasts(self._thread.saved))
            return scope.pop_all()

    def _block_around(self, module: nn.Module) -> Block | None:
        """The block that has all of a module's parameters, if one has."""
        params = list(module.parameters())
        if not (params and id(params[0]) in self.cache.homes and in_backward()):
            return None
        block = self.cache.block_of(params[0])
        return block if block.ids.issuperset(map(id, params)) else None

    def _may_be_cast(self, params: Collection[nn.Parameter]) -> bool:
        kind = self.device.type
        if not (params and torch.is_grad_enabled() and torch.is_autocast_enabled(kind)):
            return False
        return any(it.dtype != torch.get_autocast_dtype(kind) for it in params)

    def _open(self, block: Block, module: nn.Module, scope: contextlib.ExitStack) -> None:
        """Put a module's copies in place at once, as compiled code cannot ask for them."""
        cache = self.cache
        cache.open.append(block)
        scope.callback(cache.open.remove, block)
        params = filter(self._needs_copy, module.parameters())
        attached = {id(it): cache.lend(it, block) for it in params}
        for owner in module.modules():
            own = owner.named_parameters(recurse=False, remove_duplicate=False)
            copies = {name: attached[id(it)] for name, it in own if id(it) in attached}
            scope.callback(_take_out, owner, list(copies))
            vars(owner).update(copies)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(self, scope: contextlib.ExitStack, error: BaseException | None) -> None:
        """End a scope."""
        scope.__exit__(error and type(error), error, None)  # type: ignore[arg-type]

    def __deepcopy__(self, _: object) -> None:
        """A copy of a module is not streamed, even where its class copies all of its attributes."""

    def keeping_parameters_home(self, module: nn.Module, convert: host.Convert) -> host.Convert:
        """`convert`, a function of `Module.to`, changed so that it moves only buffers."""
        if isinstance(convert, host.ConvertAtHome):  # The module's parent has done it.
            return convert
        self._follow_changes()
        if modules.runner_of(module) is not self:
            return convert
        return host.ConvertAtHome(convert, module.buffers(), self.offload)


def _take_out(module: nn.Module, names: Collection[str]) -> None:
    for name in names:
        vars(module).pop(name, None)


def _structure_of(model: nn.Module) -> list[object]:
    """All that a plan and its copies depend on, beside the parameters' values."""
    params = [(id(it), it.shape, it.stride(), it.dtype, it.is_cpu) for it in model.parameters()]
    return [params, [(id(it), type(it)) for it in model.modules()]]


def _end_pass(reference: "weakref.ref[Runner]", number: int) -> None:
    if (runner := reference()) and (runner._passes == number or in_backward()):
        runner.cache.end_pass(recheck=False)
