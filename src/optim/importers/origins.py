"""Tells which optimizer of another library wrote a checkpoint, and translates its groups.

No library names its optimizer in a state dict, so the keys of groups and states are the evidence.
The tables here tell apart optimizers that could be confused, slimstep's or not, by their class
names. A rule that they do not list is recognised by the keys in its `foreign.states`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...core.checks import as_float, as_items
from ...core.errors import CheckpointError
from ...core.rules import RULES
from ...core.rules.rule import Rule
from ..group_keys import is_other_update

BITSANDBYTES_NESTED = "__bnb_optimizer_quant_state__"

_ADAM = ("Adam", "AdamW")
#: The optimizers that write a state with these keys. The first match counts.
_BY_STATE = {
    "mu_product": ("NAdam",),
    "exp_inf": ("Adamax",),
    "acc_delta": ("Adadelta",),
    "square_avg": ("RMSprop",),
    "sum": ("Adagrad",),
    "row_var": ("Adafactor",),
    "variance": ("Adafactor",),
    "RMS": ("Adafactor",),
    "exp_avg_sq_row": ("Adafactor",),
    "z": ("ScheduleFreeAdamW",),
    "ax": ("ASGD",),
    "step_size": ("Rprop",),
    "func_evals": ("LBFGS",),
    "exp_avg_sq": (*_ADAM, "RAdam", "LAMB"),
    "exp_avg": ("Lion",),
    "momentum_buffer": ("SGD", "Muon"),
    "state2 unorm_vec": ("LAMB",),
    "state2": (*_ADAM, "AdEMAMix"),
    "state1 unorm_vec": ("LARS",),
    "state1": ("SGD", "Lion", "RMSprop", "Adagrad"),
}
#: The optimizers that write a group with these keys. Every match counts, as a group keeps the keys
#: of each optimizer that it has been in.
_BY_GROUP = {
    "betas amsgrad": _ADAM,
    "betas correct_bias": _ADAM,
    "betas momentum_decay": ("NAdam",),
    "alpha centered": ("RMSprop",),
    "lr_decay initial_accumulator_value": ("Adagrad",),
    "beta2_decay d": ("Adafactor",),
    "decay_rate clip_threshold": ("Adafactor",),
    "ns_steps momentum": ("Muon",),
    "lambd t0": ("ASGD",),
    "etas step_sizes": ("Rprop",),
    "history_size max_iter": ("LBFGS",),
}
#: Weaker evidence, for groups that match nothing above. The first match counts.
_BY_PLAIN_GROUP = {
    "weight_lr_power silent_sgd_phase": ("RAdamScheduleFree",),
    "weight_lr_power momentum": ("SGDScheduleFree",),
    "weight_lr_power betas": ("ScheduleFreeAdamW",),
    "dampening max_unorm": ("LARS",),
    "dampening trust_coeff": ("LARS",),
    "dampening momentum": ("SGD",),
    "use_muon momentum": ("Muon",),
    "betas eps master_bytewidth": _ADAM,
    "betas eps decoupled_weight_decay": ("RAdam",),
    "betas eps weight_decay maximize": ("Adamax",),
    "betas eps weight_decay foreach": ("RAdam", "Adamax"),
    "betas eps maximize": ("SparseAdam",),
    "rho eps": ("Adadelta",),
}
#: Every key of another library's state that slimstep reads, or knows to be safe to drop.
_STATE_KEYS = {key for keys in _BY_STATE for key in keys.split()} | {
    *(key for rule in RULES.values() for key in rule.foreign.states.values()),
    "step", "exp_avg_sq_col", "error_bits", "gnorm_vec",
    *(f"{key}{number}" for key in ("qmap", "absmax", "max", "new_max") for number in (1, 2)),
    BITSANDBYTES_NESTED,
}  # fmt: skip
_LISTED = {name for names in _BY_STATE.values() for name in names}


def _stem(key: object) -> str:
    """FlashOptim stores "exp_avg" as "exp_avg::quantized" and "exp_avg::scales"."""
    return str(key).partition("::")[0]


def state_keys(state: Mapping[Any, Any]) -> set[str]:
    """Return the keys of one parameter's state, without bitsandbytes' nesting or FlashOptim's suffixes."""
    return set(map(_stem, [*state, *state.get(BITSANDBYTES_NESTED, ())]))


def is_foreign_key(key: object) -> bool:
    """Whether another library's optimizer writes this entry of a state, as opposed to a wrapper."""
    return _stem(key) in _STATE_KEYS


def state_in_group(group: Mapping[str, Any]) -> tuple[str, ...]:
    """Return the keys of a group that are needed only to import its parameters' states."""
    averaging = ("k", "lr_max", "weight_sum", "scheduled_lr") if "weight_sum" in group else ()
    return (*averaging, "master_bytewidth")


def _matches(table: Mapping[str, tuple[str, ...]], keys: Collection[str]) -> list[tuple[str, ...]]:
    return [found for needed, found in table.items() if all(it in keys for it in needed.split())]


def _expect(rule: Rule, optimizers: Sequence[str], subject: str) -> None:
    if optimizers and rule.foreign.name not in optimizers:
        raise CheckpointError(
            f"{subject} is of {' or '.join(optimizers)}; expected the rule {rule.name!r}"
        )


def _state_origin(rule: Rule, keys: Collection[str]) -> tuple[str, ...]:
    """Return the optimizers that write a state with these keys."""
    own = set(rule.foreign.states.values())
    if (
        rule.foreign.name not in _LISTED
        and own
        and own == {*filter(is_foreign_key, keys)} - {"step"}
    ):
        return (rule.foreign.name,)
    return next(iter(_matches(_BY_STATE, keys)), ())


def check_state_origin(rule: Rule, keys: Collection[str], subject: str) -> None:
    """Raise unless an optimizer of this rule writes a state with these keys."""
    if not (found := _state_origin(rule, keys)):
        raise CheckpointError(
            f"{subject} has {sorted(keys)}; expected the state of the rule {rule.name!r}"
        )
    _expect(rule, found, subject)


def _betas(group: Mapping[str, Any]) -> tuple[float, ...]:
    return tuple(as_float(beta, "betas") for beta in as_items(group["betas"]) or ())


def _by_betas(group: Mapping[str, Any], keys: Collection[str]) -> tuple[str, ...]:
    """Identify a group that has only lr, betas, eps and weight_decay, as all of bitsandbytes' do."""
    betas = _betas(group)
    if len(betas) != 2:
        return ("AdEMAMix",) if len(betas) == 3 else ()
    if "eps" not in group:
        return ("Lion",)
    if "t_alpha" in group or "state2" in keys:
        return (*_ADAM, "LAMB")
    if keys and "state1" not in keys:
        return ()
    if betas == (0, 0):
        return ("Adagrad",)
    # They are (momentum, dampening) for SGD and LARS, and (alpha, momentum) for RMSprop.
    if group["eps"] == 0:
        descent = ("SGD", "LARS") if betas[1] < betas[0] else ()
        return (*descent, "Lion") if betas[1] else descent
    return ("RMSprop",) if keys or betas[1] < betas[0] else _ADAM


def _group_origin(group: Mapping[str, Any], keys: Collection[str]) -> tuple[str, ...]:
    if found := _matches(_BY_GROUP, group):
        return tuple(dict.fromkeys(name for names in found for name in names))
    if found := _matches(_BY_PLAIN_GROUP, group):
        return found[0]
    return _by_betas(group, keys) if "betas" in group else ()


def _from_bitsandbytes(rule: Rule, group: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a group of bitsandbytes, which reuses Adam's hyperparameters for every rule."""
    unused = {"betas", "eps", "alpha", "t_alpha", "t_beta3"} - rule.defaults.keys()
    convert = rule.foreign.bitsandbytes_group
    meant = convert({**group, "betas": _betas(group)}) if convert else {}
    return {key: value for key, value in group.items() if key not in unused} | meant


def _is_bitsandbytes(group: Mapping[str, Any], keys: Collection[str], rule: Rule) -> bool:
    if keys or "betas" not in group:
        return "state1" in keys and "betas" in group
    is_own = "betas" not in rule.defaults or "eps" not in rule.defaults
    return "t_alpha" in group or ("eps" in group and is_own and "maximize" not in group)


def translate_group(
    rule: Rule, group: Mapping[str, Any], states: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Return another library's group with this rule's hyperparameters. `states` are its parameters'.

    Raises unless it is the group of an optimizer that has this rule.
    """
    keys = {key for state in states for key in state_keys(state)}
    foreign, by_state = rule.foreign, _state_origin(rule, keys)
    try:
        by_group = _group_origin(group, keys)
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the checkpoint has a bad hyperparameter: {error}") from None
    both = [name for name in by_group if name in by_state]
    if foreign.incompatible and foreign.name in by_group:
        raise CheckpointError(
            f"the checkpoint is of another library's {' or '.join(by_group)}: "
            f"{foreign.incompatible}. Start with new state"
        )
    for optimizers in (both, by_group, by_state):
        _expect(rule, optimizers, "the checkpoint")
    # If the group identifies nothing, unknown state is more likely another rule's than a wrapper's.
    other = [] if by_group else sorted(key for key in keys if not is_foreign_key(key))
    other += [
        key
        for key, value in group.items()
        if key not in rule.defaults and is_other_update(rule, key, value)
    ]
    if other:
        raise CheckpointError(
            f"the checkpoint has {other[0]!r}, which does not describe the rule {rule.name!r}"
        )
    if foreign.import_group:
        return foreign.import_group(dict(group))
    if foreign.name and _is_bitsandbytes(group, keys, rule):
        return _from_bitsandbytes(rule, group)
    return {key: value for key, value in group.items() if key != "quantize"}
