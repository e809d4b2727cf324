"""Parameter groups for trees of arrays: leaves chosen by name, with their own settings."""

import fnmatch
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from .options import STATE_OPTIONS
from .rules.choice import find_rule, group_defaults, other_rules_options
from .rules.hyperparameters import default_hyperparameters
from .rules.rule import Rule
from .state.state_dict import check_rule, group_numbers, load_hyperparameters, stored_group

Group = dict[str, Any]
#: A group's rule, and its settings: all of its hyperparameters, and any options of the state.
ResolvedGroup = tuple[Rule, Mapping[str, Any]]


def copy_groups(groups: object) -> list[Group]:
    """Check and copy the argument `groups`, with each "params" as a tuple."""
    if not (isinstance(groups, Sequence) and all(isinstance(it, Mapping) for it in groups)):
        raise TypeError(f"groups must be a list of dicts, got {groups!r}")
    return [{**group, "params": _patterns(group)} for group in groups]


def _patterns(group: Mapping[str, Any]) -> tuple[str, ...]:
    given = group.get("params")
    patterns = (given,) if isinstance(given, str) else given
    if not (isinstance(patterns, Collection) and all(isinstance(it, str) for it in patterns)):
        raise TypeError(
            'a group\'s "params" must be names of parameters, or patterns such as "blocks.*.weight"; '
            f"got {type(given).__name__}"
        )
    return tuple(patterns)


def resolve(
    groups: Sequence[Group], own_rule: Rule, values: Mapping[str, Any], passed: Collection[str]
) -> list[ResolvedGroup]:
    """Return each group's rule and settings, and last those of the parameters in no group."""
    resolved: list[ResolvedGroup] = []
    for group in groups:
        rule = find_rule(group.get("rule", own_rule), [own_rule, *(it for it, _ in resolved)])
        known = {"params", "rule", *STATE_OPTIONS, *default_hyperparameters(rule)}
        if unknown := [key for key in group if key not in known]:
            fallback = f"a parameter group has {unknown[0]!r}; expected some of {sorted(known)}"
            raise ValueError(next(iter(other_rules_options(rule, unknown)), fallback))
        resolved.append((rule, group_defaults(rule, own_rule, values, passed) | group))
    return [*resolved, (own_rule, values)]


def assign(groups: Sequence[Group], names: Collection[str], complete: bool) -> list[int]:
    """Return, for each name, the index of the first group that matches it, or `len(groups)`.

    If the names are `complete`, a pattern that matches none of them raises.
    """
    numbers = dict.fromkeys(names, len(groups))
    for number, group in reversed(list(enumerate(groups))):
        for pattern in _patterns(group):
            matches = [pattern] if pattern in numbers else _matching(names, pattern)
            if complete and not matches:
                raise ValueError(
                    f"a group has {pattern!r}, which matches no parameter; they are "
                    f"{list(names)[:3]} and so on"
                )
            numbers.update(dict.fromkeys(matches, number))
    return list(numbers.values())


def _matching(names: Collection[str], pattern: str) -> list[str]:
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


class Assignment:
    """Remembers the last result of `assign`, as a step needs it every time."""

    def __init__(self) -> None:
        self._key: object = None
        self._numbers: list[int] = []

    def __call__(self, groups: Sequence[Group], names: list[str]) -> list[int]:
        if not groups:
            return [0] * len(names)
        key = names, list(map(_patterns, groups))
        if key != self._key:  # Later steps may be given only some of the parameters.
            self._numbers, self._key = assign(groups, names, complete=self._key is None), key
        return self._numbers


def load_groups(
    groups: Sequence[Group],
    own_rule: Rule,
    values: Mapping[str, Any],
    passed: Collection[str],
    stored: Mapping[str, Any],
) -> tuple[dict[str, Any], list[Group]]:
    """Return the hyperparameters and groups that the optimizer has after loading a checkpoint."""
    rules = [rule for rule, _ in resolve(groups, own_rule, values, passed)]
    saved_in = group_numbers(stored)
    origins: list[set[int]] = [set() for _ in rules]
    for name, number in zip(saved_in, assign(groups, saved_in, complete=False)):
        origins[number].add(saved_in[name])
    if not saved_in and len(stored.get("groups", ())) == len(rules):  # Saved before any step.
        origins = [{number} for number in range(len(rules))]
    elif not saved_in:
        for number in {len(groups), *assign(groups, stored["parameters"], complete=False)}:
            check_rule(rules[number], stored["rule"])

    own = stored["hyperparameters"] if stored["rule"] == own_rule.name else values
    if groups:
        own = stored_group(stored, origins[-1], own_rule, "no group") or own
    for origin in origins[-1]:  # An optimizer with no groups takes the first one's hyperparameters.
        stored_group(stored, [origin], own_rule, "no group")
    own, loaded = load_hyperparameters(own_rule, own), []
    for number, (group, rule) in enumerate(zip(groups, rules)):
        options = stored_group(stored, origins[number], rule, f"group {number}")
        new = load_hyperparameters(rule, options) if options else {}
        # A setting that the group inherits stays inherited, so it follows later changes to the
        # optimizer's.
        inherited = group_defaults(rule, own_rule, own, passed)
        loaded.append(group | {k: v for k, v in new.items() if k in group or v != inherited[k]})
    return own, loaded
