"""The parameter groups of a state dict."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...core.checks import as_items, is_count, unwrap
from ...core.errors import CheckpointError
from ...core.options import STATE_OPTIONS, STEP_OPTIONS
from ...core.rules.rule import Rule
from ...core.state.state_dict import (
    VERSION,
    check_rule,
    check_version,
    load_hyperparameters,
)
from ..group_rules import KEEPS_RULE
from ..importers.origins import state_in_group, translate_group
from ..options import FOREIGN_KEYS, check_decay

RuleOf = Callable[[Mapping[str, Any]], Rule]
#: A state dict has these in its groups, which every checkpointing tool keeps.
METADATA_KEYS = ("rule", "version", "step_count", KEEPS_RULE)
#: Names choose formats, so the stored ones do not replace the model's. Nor does a choice of rule.
_NOT_LOADED = (
    *FOREIGN_KEYS,
    *STEP_OPTIONS,
    *STATE_OPTIONS,
    *METADATA_KEYS,
    "param_names",
    "use_muon",
)


def metadata(rule: Rule) -> dict[str, Any]:
    """The entries that say whose a group is. ZeroRedundancyOptimizer saves only the groups."""
    return {"rule": rule.name, "version": VERSION}


def _export_value(value: Any, is_tuple: bool = False) -> Any:
    """A group's entry with no NumPy value or configuration's list, which only pickle could load."""
    if torch.is_tensor(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_export_value, value))
    if is_tuple and (items := as_items(value)) is not None:
        return _export_value(items)
    return unwrap(value)


def add_metadata(rule_of: RuleOf, groups: Sequence[dict[str, Any]], step_count: int) -> None:
    """Complete the groups of a state dict that is being exported."""
    for group in groups:
        rule = rule_of(group)
        for key, value in group.items():
            if key not in ("params", "param_names"):
                group[key] = _export_value(value, isinstance(rule.defaults.get(key), tuple))
        group.update(metadata(rule), step_count=step_count)
        if group.get("offload_dir") is not None:
            group["offload_dir"] = os.fsdecode(group["offload_dir"])
        if not isinstance(group.get("state", ""), str):  # Keep it loadable without pickle.
            group["state"] = "custom"


def load_groups(
    rule_of: RuleOf, current: Sequence[dict[str, Any]], state: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """The stored groups, checked, with anything that they lack taken from the current ones."""
    stored, states = state.get("param_groups"), state.get("state")
    if not (
        isinstance(states, Mapping)
        and isinstance(stored, Sequence)
        and all(isinstance(group, Mapping) for group in stored)
    ):
        raise CheckpointError("not an optimizer's state dict: expected 'state' and 'param_groups'")
    sizes = [len(group.get("params", ())) for group in stored]
    if sizes != (expected := [len(group["params"]) for group in current]):
        raise CheckpointError(
            f"the checkpoint is another model's: its groups have {sizes} parameters; "
            f"expected {expected}"
        )
    groups = []
    for old, group in zip(current, stored):
        rule = rule_of(old)
        check_version(group.get("version", VERSION))
        check_rule(rule, group.get("rule", rule.name))
        if "rule" not in group:
            own = [it for it in map(states.get, group.get("params", ())) if isinstance(it, Mapping)]
            if not any("format" in it for it in own):
                group = translate_group(rule, group, own)
        if not is_count(group.get("step_count", 0)):
            raise CheckpointError("the checkpoint has no valid 'step_count'")
        merged = old | {
            k: v for k, v in group.items() if k not in _NOT_LOADED or k in rule.defaults
        }
        plain = load_hyperparameters(rule, merged)
        merged |= {k: v for k, v in plain.items() if not torch.is_tensor(merged.get(k))}
        if "decoupled_weight_decay" in group.keys() - rule.defaults.keys():
            try:
                check_decay(rule, group["decoupled_weight_decay"], merged.get("weight_decay", 0))
            except ValueError as error:
                raise CheckpointError(f"the checkpoint's {error}") from None
        groups.append(merged)
    return groups


def without_state(group: Mapping[str, Any]) -> dict[str, Any]:
    """A loaded group, without the state that another library keeps in it, once that is imported."""
    spent = state_in_group(group)
    return {key: value for key, value in group.items() if key not in spent}
