"""Keeps the groups of a state dict in step with those of release 0.1.0."""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.rules import RULES
from ..parameters import Group

#: Hyperparameters that rules have gained since.
_NEW_FLAGS = ("cautious", "ns_dtype", "stacked", "as_transformers")


def _new_flags(group: Mapping[str, Any]) -> dict[str, Any]:
    defaults = RULES[group["rule"]].defaults if group.get("rule") in RULES else {}
    return {name: defaults[name] for name in _NEW_FLAGS if name in defaults}


def omit_new_flags(groups: Sequence[Group]) -> None:
    """Drop those at their defaults: DCP reads into a state dict only if the checkpoint has every key."""
    for group in groups:
        for name, default in _new_flags(group).items():
            if group.get(name) is default:
                group.pop(name, None)


def restore_new_flags(groups: Sequence[Group], stored: Sequence[Mapping[str, Any]]) -> None:
    """Give loaded groups the defaults that slimstep's stored ones leave out."""
    for group, saved in zip(groups, stored):
        group.update({name: it for name, it in _new_flags(saved).items() if name not in saved})
