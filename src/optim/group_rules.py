"""Each parameter group's rule. A group names it in its entry "rule"."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.checks import is_count
from ..core.rules import ADAMW, MUON, RULES, is_builtin
from ..core.rules.choice import find_rule
from ..core.rules.hyperparameters import export_hyperparameters
from ..core.rules.rule import Rule
from .group_keys import UNSUPPORTED, check_keys, is_on, unsupported_key
from .parameters import Group

#: The key that marks a group which chose its rule. In other groups "rule" only records the last
#: optimizer's.
KEEPS_RULE = "keeps_rule"


def _is_inherited(group: Mapping[str, Any]) -> bool:
    """Whether the group has been in a slimstep optimizer, which filled in its defaults."""
    name = group.get("rule")
    if not (isinstance(name, str) and is_count(group.get("version"))):
        return False
    return name not in RULES or _has_hyperparameters(group, RULES[name])


def _has_hyperparameters(group: Mapping[str, Any], rule: Rule) -> bool:
    """Whether a group has the rule's hyperparameters, apart from flags that release 0.1.0 lacked."""
    return all(name in group or not default for name, default in rule.defaults.items())


def chooses_rule(group: object) -> bool:
    """Whether an argument of `add_param_group` says which rule it wants."""
    if not isinstance(group, Mapping):
        return False
    if _is_inherited(group):
        return bool(group.get(KEEPS_RULE))
    return group.get("rule") is not None or group.get("use_muon") is not None


class GroupRules:
    """The rules of one optimizer: its own, and any `Rule` objects that its groups have brought."""

    def __init__(self, own: Rule, brought: Mapping[str, Rule] | None = None) -> None:
        self.own = own
        self.brought = dict(brought or {})

    def of(self, group: Mapping[str, Any]) -> Rule:
        """The rule of a group that has been added, and perhaps edited since."""
        name = group.get("rule")
        is_own = name is None or name == self.own.name
        rule = self.own if is_own else self._find(name)
        if not (is_own or _has_hyperparameters(group, rule)):
            raise ValueError(
                f"a parameter group has been changed to rule={name!r}, whose hyperparameters it "
                "lacks; choose a group's rule when you add it"
            )
        if "use_muon" in group:
            _check_use_muon(rule, group["use_muon"])
        for key in UNSUPPORTED.intersection(group):
            if key not in rule.defaults and is_on(group[key]):
                raise unsupported_key(rule, key, group[key])
        return rule

    def _find(self, choice: object) -> Rule:
        return find_rule(choice, [self.own, *self.brought.values()])

    def choose(self, group: Mapping[str, Any]) -> Rule:
        """The rule of a new group. Raises if the group has keys that do not describe that rule."""
        rule = self.own
        if chooses_rule(group) and group.get("rule") is not None:
            rule = self._find(group["rule"])
        elif chooses_rule(group) and bool(group["use_muon"]) != (rule.matrix is not None):
            rule = MUON if group["use_muon"] else ADAMW
        if "use_muon" in group:
            _check_use_muon(rule, group["use_muon"])
        check_keys(rule, group, _is_inherited(group))
        return rule

    def remember(self, rule: Rule) -> None:
        if rule is not self.own and not is_builtin(rule):
            self.brought[rule.name] = rule


def _check_use_muon(rule: Rule, use_muon: object) -> None:
    if use_muon is not None and bool(use_muon) != (rule.matrix is not None):
        raise ValueError(
            f"a parameter group has use_muon={use_muon!r}, which does not describe its rule, "
            f"{rule.name}"
        )


def refuse_unused_arguments(own: Rule, values: Mapping[str, Any], rules: Sequence[Rule]) -> None:
    """Raise if a hyperparameter was changed from its default, but no group's rule uses it."""
    unused = set(own.defaults).difference(*(rule.defaults for rule in rules))
    for name, value in export_hyperparameters(own, values).items() if unused else ():
        if name in unused and value != own.defaults[name]:
            names = ", ".join(dict.fromkeys(rule.name for rule in rules))
            raise ValueError(
                f"{name}={value!r} would have no effect: the groups' rules are {names}"
            )


def cycled_key(defaults: Mapping[str, Any]) -> str:
    """Return the key of each group to which torch's schedulers write a cycled momentum."""
    return "betas" if "betas" in defaults else "momentum"


def follow_cycled_momentum(group: Group, rule: Rule, defaults: Mapping[str, Any]) -> None:
    """Copy a scheduler's cycled momentum to the key under which this group's rule reads it."""
    key = cycled_key(defaults)
    if "max_momentum" not in group or key in rule.defaults:
        return
    if key == "betas" and "momentum" in rule.defaults:
        group["momentum"] = group["betas"][0]
    elif "betas" in rule.defaults:
        group["betas"] = (group["momentum"], *group["betas"][1:])
