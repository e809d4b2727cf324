"""The parameter groups of a state dict."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...core.checks import as_items, is_count, unwrap
from ...core.errors import CheckpointError
from ...core.options import STATE_OPTIONS, STEP_OPTIONS
from ...core.rules.hyperparameters import default_hyperparameters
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
from ..parameters import Group
from .group_encoding import decode_group

RuleOf = Callable[[Mapping[str, Any]], Rule]
#: A state dict has these in its groups, which every checkpointing tool keeps.
METADATA_KEYS = ("rule", "version", "step_count", KEEPS_RULE)
#: A load keeps the optimizer's own options, its choice of rule, and the names that choose formats.
_NOT_LOADED = (
    *FOREIGN_KEYS,
    *STEP_OPTIONS,
    *STATE_OPTIONS,
    *METADATA_KEYS,
    "param_names",
    "use_muon",
)


def metadata(rule: Rule) -> dict[str, Any]:
    """Return the entries that mark a group as ours. ZeroRedundancyOptimizer saves live groups."""
    return {"rule": rule.name, "version": VERSION}


def _export_value(value: Any, is_tuple: bool = False) -> Any:
    """Make a group's entry plain: only pickle could load NumPy values and configurations' lists."""
    if torch.is_tensor(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_export_value, value))
    if is_tuple and (items := as_items(value)) is not None:
        return _export_value(items)
    return unwrap(value)


def add_metadata(rule_of: RuleOf, groups: Sequence[Group], step_count: int) -> None:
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


def decode_groups(
    rule_of: RuleOf, current: Sequence[Group], state_dict: Mapping[str, Any]
) -> list[Group]:
    """Return a state dict's groups in plain form. Raises unless they have the current ones' sizes."""
    stored = state_dict.get("param_groups")
    if not (
        isinstance(state_dict.get("state"), Mapping)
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
    return [{"params": []} | decode_group(rule_of(old), it) for old, it in zip(current, stored)]


def load_groups(
    rule_of: RuleOf, current: Sequence[Group], stored: Sequence[Group], states: Mapping[Any, Any]
) -> list[Group]:
    """Check decoded groups, and return them with what they lack taken from the current ones."""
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


def keep_tensors(rule_of: RuleOf, old: Sequence[Group], loaded: Sequence[Group]) -> None:
    """Fill hyperparameters that were tensors in place: captured steps and schedulers hold them."""
    written: dict[int, float] = {}

    def keep(live: Any, value: Any) -> Any:
        if isinstance(live, tuple | list) and isinstance(value, tuple | list):
            return type(value)(map(keep, live, value))
        if not torch.is_tensor(live) or value is None:
            return value
        number = float(value)
        if written.setdefault(id(live), number) != number:  # Groups that shared it now differ.
            return torch.full_like(live, number)
        live.detach().fill_(number)
        return live

    for before, group in zip(old, loaded):
        for name in default_hyperparameters(rule_of(before)).keys() & before.keys() & group.keys():
            group[name] = keep(before[name], group[name])


def without_state(group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a loaded group without the state that another library keeps in it."""
    spent = state_in_group(group)
    return {key: value for key, value in group.items() if key not in spent}
