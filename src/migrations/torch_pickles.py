"""Reads the torch optimizers that earlier releases pickled."""

from typing import Any

from ..core.options import DEFAULT_OPTIONS, STATE_OPTIONS, STEP_OPTIONS
from ..core.rules.rule import Rule


def upgrade_torch_fields(rule: Rule, fields: dict[str, Any]) -> dict[str, Any]:
    """Return a pickled optimizer's fields as this release would pickle them."""
    if "_storage" in fields:
        fields = _from_0_1_0(rule, fields)
    if "_muon" in fields and "_passed_here" not in fields:  # A MuonAdamW of 0.2.0.
        usual = {"lr": 1e-3, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
        changed = [name for name, it in usual.items() if repr(fields["defaults"][name]) != repr(it)]
        fields = fields | {"_passed_here": changed}
    state_options = {name: DEFAULT_OPTIONS.get(name) for name in STATE_OPTIONS}
    step_options = {name: DEFAULT_OPTIONS.get(name) for name in STEP_OPTIONS}
    fields = {"_gradients": None} | fields
    return step_options | fields | {"_state_options": state_options | fields["_state_options"]}


def _from_0_1_0(rule: Rule, fields: dict[str, Any]) -> dict[str, Any]:
    """That release had one rule for all groups, whatever their "rule" and "use_muon" said."""
    defaults = {**rule.defaults, **fields["defaults"]}
    for group in fields["param_groups"]:
        group.update(defaults | group | {"rule": rule.name})
        group.pop("use_muon", None)
    return {name: value for name, value in fields.items() if name != "_storage"} | {
        "defaults": defaults,
        "_state_options": dict(vars(fields["_storage"])),
        "_brought_rules": {},
        "_had_parameters": False,
    }
