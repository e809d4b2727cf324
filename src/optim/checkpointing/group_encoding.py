"""How a state dict's groups are written, so that no loader drops an option or misreads the state.

`dcp.load` reads exactly the keys that it is given, and skips an empty dict. So a hyperparameter that
earlier releases lack has no key at its default, and is otherwise repeated as JSON in "rule".
"""

import json
from collections.abc import Mapping
from typing import Any

from ...core.errors import CheckpointError
from ...core.rules.rule import Rule
from ...migrations.groups import later_defaults
from ..parameters import Group


def is_named(group: Mapping[str, Any]) -> bool:
    """Whether a stored group lists its parameters by name, as DCP's do."""
    return any(isinstance(it, str) for it in group.get("params", ()))


def _torch_would_misread(rule: Rule) -> bool:
    """Whether torch's optimizer of this rule would step from our state without an error.

    It starts afresh if it has no step count to go by, and takes an array of its own name for floats.
    """
    foreign = rule.foreign
    shares_a_name = any(ours == theirs for ours, theirs in foreign.states.items())
    return foreign.in_torch and (shares_a_name or not foreign.counts_steps)


def _bar_other_libraries(group: Group) -> None:
    """Write the weight decay as text, on which another library's step fails."""
    if group.get("weight_decay") is not None:
        group["weight_decay"] = str(float(group["weight_decay"]))


def _write_rule(rule: Rule, group: Group, later: Mapping[str, Any]) -> None:
    listed = {name: group.get(name, default) for name, default in later.items()}
    group["rule"] = f"{rule.name} {json.dumps(listed, default=float)}" if listed else rule.name


def encode_group(rule: Rule, group: Group) -> None:
    """Finish an exported group, in place."""
    later = later_defaults(rule)
    for name in [name for name, default in later.items() if group.get(name, ...) is default]:
        del group[name]
    _write_rule(rule, group, {name: it for name, it in later.items() if name in group})
    if _torch_would_misread(rule):
        _bar_other_libraries(group)


def prepare_for_dcp(rule: Rule, group: Group) -> None:
    """Give an encoded group every key, as unflattening needs, and every option in "rule"."""
    later = later_defaults(rule)
    _write_rule(rule, group, later)
    group.update({name: {} for name in later if name not in group})
    _bar_other_libraries(group)  # A broadcast into any of torch's would leave its state at zero.


def decode_group(rule: Rule, group: Mapping[str, Any]) -> Group:
    """Undo `encode_group` and `prepare_for_dcp`. Another library's group is only copied."""
    if not isinstance(group.get("rule"), str):
        return dict(group)
    later, (name, brace, rest) = later_defaults(rule), group["rule"].partition(" {")
    keyed = {key: it for key, it in group.items() if not (key in later and isinstance(it, dict))}
    try:
        listed = json.loads(brace + rest) if brace else {}
        if isinstance(keyed.get("weight_decay"), str):
            keyed["weight_decay"] = float(keyed["weight_decay"])
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"the checkpoint has a bad hyperparameter: {error}") from None
    listed = {key: it for key, it in listed.items() if key in later}
    # Where DCP merges, a key that the checkpoint lacks keeps the value of the loading optimizer.
    return later | (keyed | listed if is_named(group) else listed | keyed) | {"rule": name}
