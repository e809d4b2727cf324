"""The rule that a parameter group chooses, and the hyperparameters that it then has."""

from collections.abc import Collection, Mapping
from typing import Any

from . import RULES
from .hyperparameters import default_hyperparameters, takes_ema
from .rule import Rule

#: These mean the same in every rule, so a group takes them from an optimizer of another rule.
_SHARED = ("lr", "weight_decay", "maximize", "ema")


def find_rule(choice: object, own: Collection[Rule]) -> Rule:
    """Return the rule that `choice` is or names: one of `own`, or a built-in one."""
    known = RULES | {rule.name.lower(): rule for rule in own}
    if isinstance(choice, Rule):
        if known.get(choice.name.lower(), choice) is not choice:
            raise ValueError(f"two different rules are both named {choice.name!r}")
        known[choice.name.lower()] = choice
        choice = choice.name
    if not (isinstance(choice, str) and choice.lower() in known):
        raise ValueError(
            f"a parameter group has the unknown rule {choice!r}; expected a Rule or one of "
            f"{', '.join(known)}"
        )
    rule = known[choice.lower()]
    if rule.lead_state and rule not in own:
        raise ValueError(f"{rule.name} needs the train() and eval() of ScheduleFreeAdamW")
    return rule


def group_defaults(
    rule: Rule, own_rule: Rule, values: Mapping[str, Any], passed: Collection[str] = ()
) -> dict[str, Any]:
    """The hyperparameters of a group that sets none, in an optimizer of `own_rule` with `values`.

    A group of another rule takes those that all rules share, and those `passed` to the constructor.
    """
    defaults, own = default_hyperparameters(rule), default_hyperparameters(own_rule)
    shared = own.keys() if rule is own_rule else own.keys() & {*_SHARED, *passed}
    group = {name: values.get(name, it) if name in shared else it for name, it in defaults.items()}
    if takes_ema(rule) and group["ema"] is None:
        del group["ema"]  # So that a checkpoint of this group turns no optimizer's average off.
    return group


def other_rules_options(rule: Rule, keys: Collection[str]) -> list[str]:
    """Return an error message for each key that belongs to another built-in rule."""
    messages = []
    for key in keys:
        owners = [it.name for it in RULES.values() if key in it.defaults]
        if owners and key not in rule.defaults:
            messages.append(
                f"a parameter group of {rule.name} has {key!r}, which is an option of "
                f"{', '.join(owners)}; {rule.name} has {', '.join(rule.defaults)}"
            )
    return messages
