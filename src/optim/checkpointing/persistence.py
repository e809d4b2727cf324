"""Exports and loads a torch optimizer's state dict, through torch's methods so that its hooks run."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ...core.errors import CheckpointError
from ...core.options import StateConfig
from ...core.state.param_state import ParamState
from ...core.step.engine import Engine
from ...core.step.signals import DeferredSignals
from ..group_rules import GroupRules
from ..hooks.step_gate import StepGate
from ..parameters import Group, list_parameters
from . import dcp, state_dicts, versions
from .groups import add_metadata, load_groups, without_state
from .loading import TensorStateLoad

StateDict = dict[str, Any]


class _Optimizer(Protocol):
    """What these functions need of an optimizer."""

    param_groups: list[Group]
    state: Any
    backend: str | None
    _engine: Engine
    _gate: StepGate
    _rules: GroupRules

    @property
    def _backward_hooks(self) -> Any: ...

    def register_state_dict_post_hook(self, hook: Any, prepend: bool = ...) -> Any: ...

    def register_load_state_dict_pre_hook(self, hook: Any, prepend: bool = ...) -> Any: ...

    def register_load_state_dict_post_hook(self, hook: Any, prepend: bool = ...) -> Any: ...

    def _state_config(self, group: Mapping[str, Any]) -> StateConfig: ...

    def _parameter_states(self) -> dict[Any, ParamState]: ...

    def _import(
        self, name: str, entries: Any, param: Any, group: Mapping[str, Any]
    ) -> ParamState: ...


def export(
    optimizer: _Optimizer,
    torch_export: Callable[[], StateDict],
    export_param: Callable[[ParamState, Any], StateDict],
    finish: Callable[[StateDict], None] = lambda _: None,
) -> StateDict:
    """A state dict with each state as `export_param` gives it. `finish` runs before users' hooks."""

    def replace(_: object, state: StateDict) -> None:
        states, params = (
            optimizer._parameter_states(),
            list_parameters(optimizer.param_groups).tensors,
        )
        numbers = [number for group in state["param_groups"] for number in group["params"]]
        state["state"] = {
            number: export_param(states[param], param) if param in states else dict(entries)
            for number, param in zip(numbers, params)
            if (entries := optimizer.state.get(param))
        }
        count = optimizer._engine.log.step_count
        add_metadata(optimizer._rules.of, state["param_groups"], count)
        finish(state)

    with optimizer._engine.lock:
        optimizer._gate.wait_for_end()
        with optimizer.register_state_dict_post_hook(replace, prepend=True):
            return torch_export()


def export_own(optimizer: _Optimizer, torch_export: Callable[[], StateDict]) -> StateDict:
    """slimstep's state dict, in the form that any calling function of DCP needs."""
    call = dcp.current_call()
    if call and call.checkpoint is not None:
        return dcp.empty_pattern(call, optimizer.param_groups)

    def finish(state: StateDict) -> None:
        if call and call.flatten_optimizer_state_dict:
            state["state"] = {n: dcp.flatten_header(it) for n, it in state["state"].items()}
        else:
            versions.omit_new_flags(state["param_groups"])

    export_param = functools.partial(state_dicts.export_param_state, call=call)
    return export(optimizer, torch_export, export_param, finish)


def load(
    optimizer: _Optimizer, torch_load: Callable[[StateDict], None], state_dict: object
) -> None:
    """Load a state dict of any library. On an error nothing has changed."""
    signals, loading = DeferredSignals(), TensorStateLoad(optimizer.state, optimizer.backend)

    def convert(name: str, param: Any, group: Group, is_ours: bool, entries: Any) -> Any:
        if is_ours and state_dicts.is_only_extras(entries):
            return state_dicts.copy_extras(entries, param)
        return optimizer._import(name, entries, param, group)

    # torch's loader would cast state to each weight's dtype, so it gets only the groups.
    def take(_: object, given: Mapping[str, Any]) -> StateDict:
        outline, states = dcp.receive(given)
        groups = load_groups(optimizer._rules.of, optimizer.param_groups, outline)
        versions.restore_new_flags(groups, stored := outline["param_groups"])
        offloads = [optimizer._state_config(group).placement for group in groups]
        numbers = [number for group in groups for number in group["params"]]
        for number, name, param, at in zip(numbers, *list_parameters(optimizer.param_groups)):
            signals.deliver()  # Nothing has changed yet, so Ctrl-C may stop a long load here.
            read = functools.partial(convert, name, param, groups[at], "rule" in stored[at])
            loading.check(param, states, number, read, offloads[at])
        loading.reserve()
        loading.step_count = max([loading.step_count, *(it.get("step_count", 0) for it in stored)])
        return {"state": {}, "param_groups": list(map(without_state, groups))}

    def install(_: object) -> None:
        optimizer.state.update(loading.finish())
        optimizer._engine.reset(loading.step_count)
        if optimizer._backward_hooks:
            optimizer._backward_hooks.reset()

    if not isinstance(state_dict, Mapping):
        raise CheckpointError(
            f"expected an optimizer's state dict, got {type(state_dict).__name__}"
        )
    with optimizer._engine.lock:
        optimizer._gate.wait_for_end()
        with (
            signals,
            optimizer.register_load_state_dict_pre_hook(take),
            optimizer.register_load_state_dict_post_hook(install, prepend=True),
        ):
            torch_load(dict(state_dict))
