"""Exports and loads a torch optimizer's state dict, through torch's methods so that its hooks run."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from ...core.errors import CheckpointError
from ...core.options import StateConfig
from ...core.state.param_state import ParamState
from ...core.state.state_dict import VERSION
from ...core.step.engine import Engine
from ...core.step.signals import DeferredSignals
from ..group_rules import GroupRules
from ..hooks.step_gate import StepGate
from ..parameters import Group, list_parameters
from . import dcp, state_dicts
from .deferred import DeferredLoads
from .exported import mark_exported
from .group_encoding import encode_group
from .groups import add_metadata, decode_groups, keep_tensors, load_groups, without_state
from .layouts import export_param_state
from .loading import TensorStateLoad, borrowed_arrays, copy_arrays

StateDict = dict[str, Any]


class _Optimizer(Protocol):
    """What these functions need of an optimizer."""

    param_groups: list[Group]
    state: Any
    backend: str | None
    seed: int
    _deferred: DeferredLoads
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


def export(
    optimizer: _Optimizer,
    torch_export: Callable[[], StateDict],
    export_param: Callable[[ParamState, Any], StateDict],
    finish: Callable[[StateDict], None] = lambda _: None,
) -> StateDict:
    """Return a state dict with each state from `export_param`. `finish` runs before users' hooks."""

    def replace(_: object, state_dict: StateDict) -> None:
        states, groups = optimizer._parameter_states(), state_dict["param_groups"]
        numbers = [number for group in groups for number in group["params"]]
        state_dict["state"] = {
            number: export_param(states[param], param) if param in states else dict(entries)
            for number, param in zip(numbers, list_parameters(optimizer.param_groups).tensors)
            if (entries := optimizer.state.get(param))
        }
        add_metadata(optimizer._rules.of, groups, optimizer._engine.log.step_count)
        finish(state_dict)

    with optimizer._engine.lock:
        optimizer._gate.wait_for_end()
        with optimizer.register_state_dict_post_hook(replace, prepend=True):
            return torch_export()


def export_own(optimizer: _Optimizer, torch_export: Callable[[], StateDict]) -> StateDict:
    """Return slimstep's own state dict, whose arrays stay encoded."""

    def export_param(state: ParamState, param: Any) -> StateDict:
        return mark_exported(state, param, export_param_state(state, param))

    def finish(state_dict: StateDict) -> None:
        state_dict["state"] = states = dcp.States(state_dict["state"])
        states.groups = [(optimizer._rules.of(it), it) for it in state_dict["param_groups"]]
        for rule, group in states.groups:
            encode_group(rule, group)

    return export(optimizer, torch_export, export_param, finish)


def _check_states(
    optimizer: _Optimizer,
    given: Mapping[str, Any],
    loading: TensorStateLoad,
    signals: DeferredSignals,
) -> list[Group]:
    """Check a whole state dict, give its states to `loading`, and return its groups."""
    rule_of, current = optimizer._rules.of, optimizer.param_groups
    stored, states = decode_groups(rule_of, current, given), given["state"]
    dcp.refuse_merged_foreign_state(states, stored)
    groups = load_groups(rule_of, current, stored, states)
    keys = [key for group in groups for key in group["params"]]
    for key, name, param, at in zip(keys, *list_parameters(current)):
        signals.deliver()  # Nothing has changed yet, so Ctrl-C may stop a long load here.
        rule, config = rule_of(groups[at]), optimizer._state_config(groups[at])
        version = stored[at].get("version", VERSION) if "rule" in stored[at] else None
        convert = functools.partial(
            state_dicts.import_param_state,
            name,
            param,
            rule,
            groups[at],
            config,
            optimizer.seed,
            version,
        )
        read = functools.partial(dcp.read_entries, states, key)
        loading.check(param, read, convert, rule, config.placement)
    loading.reserve()
    loading.step_count = max([loading.step_count, *(it.get("step_count", 0) for it in stored)])
    return groups


def load(
    optimizer: _Optimizer, torch_load: Callable[[StateDict], None], state_dict: object
) -> None:
    """Load a state dict of any library. On an error nothing has changed."""
    if not isinstance(state_dict, Mapping):
        raise CheckpointError(
            f"expected an optimizer's state dict, got {type(state_dict).__name__}"
        )
    signals, old_groups = DeferredSignals(), optimizer.param_groups
    loading = TensorStateLoad(optimizer.state, optimizer._deferred, optimizer.backend)

    # torch's loader would cast state to each weight's dtype, so it gets only the groups.
    def check(_: object, given: Mapping[str, Any]) -> StateDict:
        groups = _check_states(optimizer, given, loading, signals)
        return {"state": {}, "param_groups": list(map(without_state, groups))}

    def install(_: object) -> None:
        optimizer._engine.reset(loading.step_count)  # Its plans hold the old state.
        optimizer.state.update(loading.finish())
        keep_tensors(optimizer._rules.of, old_groups, optimizer.param_groups)
        if optimizer._backward_hooks:
            optimizer._backward_hooks.reset()

    with optimizer._engine.lock:
        optimizer._gate.wait_for_end()
        with (
            signals,
            optimizer.register_load_state_dict_pre_hook(check),
            optimizer.register_load_state_dict_post_hook(install, prepend=True),
        ):
            torch_load(dict(state_dict))


def import_plain_states(optimizer: _Optimizer) -> None:
    """Import the plain dicts that others have put in `optimizer.state`, as ZeRO's load does."""
    steps, engine = [], optimizer._engine
    has_own = any(type(it) is ParamState for it in optimizer.state.values())
    for name, param, at in zip(*list_parameters(optimizer.param_groups)):
        entries, group = optimizer.state.get(param), optimizer.param_groups[at]
        if entries and type(entries) is not ParamState and not state_dicts.is_only_extras(entries):
            rule, config = optimizer._rules.of(group), optimizer._state_config(group)
            optimizer.state[param] = state = state_dicts.import_param_state(
                name, param, rule, group, config, optimizer.seed, None, entries
            )
            copy_arrays(borrowed_arrays(state, entries), None, state)
            steps.append(state["step"])
    if steps and not has_own:  # An unpickled optimizer has taken no step, and knows its count.
        engine.reset(max(steps) if engine.report else max(*steps, engine.log.step_count))
