"""Hyperparameters that the parameter groups of earlier releases lack."""

from typing import Any

from ..core.rules import RULES
from ..core.rules.rule import Rule

_ADDED_SINCE_0_1_0 = ("cautious", "ns_dtype", "stacked", "as_transformers")


def later_defaults(rule: Rule) -> dict[str, Any]:
    """Return the hyperparameters that a stored group of this rule may lack, with their defaults."""
    defaults = RULES[rule.name].defaults if rule.name in RULES else {}
    return {name: defaults[name] for name in _ADDED_SINCE_0_1_0 if name in defaults}
