"""Converts between a torch optimizer and the contents of a checkpoint file."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.errors import CheckpointError
from ...core.options import STATE_OPTIONS
from ...core.state.param_state import ParamState
from ...core.state.state_dict import (
    SavedGroup,
    check_rule,
    export_state_dict,
    group_numbers,
    stored_group,
)
from ..distributed.sharding import is_dtensor
from ..group_rules import GroupRules
from ..parameters import Group, list_parameters, names_by_group
from .groups import METADATA_KEYS

_NOT_SAVED = ("params", "param_names", *STATE_OPTIONS, *METADATA_KEYS)


def export_file(
    rules: GroupRules,
    param_groups: Sequence[Group],
    states: Mapping[Any, ParamState],
    step_count: int,
) -> dict[str, Any]:
    """Return a file's contents, for `checkpoint.write`. They share the state's arrays."""
    groups = list(map(dict, param_groups))  # A scheduler writes to them without any lock.
    names, params, _ = list_parameters(groups)
    if any(map(is_dtensor, params)):
        raise ValueError("a sharded optimizer is saved with torch.distributed.checkpoint")
    by_name = {name: states[param] for name, param in zip(names, params) if param in states}
    # Schedulers keep entries of their own in a group, such as "initial_lr".
    saved = [
        SavedGroup(
            members, rules.of(group), {k: v for k, v in group.items() if k not in _NOT_SAVED}
        )
        for group, members in zip(groups, names_by_group(groups))
    ]
    first = next((it.options for it in saved if it.rule is rules.own), {})
    return export_state_dict(rules.own, first, step_count, by_name, saved)


def import_file(
    rules: GroupRules, param_groups: Sequence[Group], contents: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a torch state dict for these groups, from the contents that `checkpoint.read` gives."""
    names = list_parameters(param_groups).names
    if unknown := contents["parameters"].keys() - set(names):
        raise CheckpointError(
            f"the checkpoint is another model's: it has state for {min(unknown)!r}, and the "
            f"parameters here are {names[:3]} and so on"
        )
    origins = group_numbers(contents)
    if origins and (unmatched := origins.keys() ^ set(names)):
        raise CheckpointError(
            f"the checkpoint is another model's: only one of them has {min(unmatched)!r}"
        )
    groups = []
    for number, (group, members) in enumerate(zip(param_groups, names_by_group(param_groups))):
        rule, own = rules.of(group), {origins[it] for it in members if it in origins}
        if not origins:
            check_rule(rule, contents["rule"])
            stored = contents["hyperparameters"]
        else:
            stored = stored_group(contents, own, rule, f"group {number}")
        options = {k: v for k, v in stored.items() if k not in _NOT_SAVED}
        saved_metadata = {
            "params": members,
            "step_count": contents["step_count"],
            "rule": rule.name,
        }
        groups.append(options | saved_metadata | {"version": contents["version"]})
    return {"state": contents["parameters"], "param_groups": groups}
