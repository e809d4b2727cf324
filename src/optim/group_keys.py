"""Tells the keys of a group that ask for another kind of update from those that are only labels.

torch lets a group have any key, and trainers and schedulers keep their own there, so only keys that
are known as some optimizer's option are refused.
"""

import difflib
from collections.abc import Mapping
from typing import Any

from ..core.checks import unwrap
from ..core.options import DEFAULT_OPTIONS
from ..core.rules import RULES
from ..core.rules.choice import other_rules_options
from ..core.rules.rule import Rule

#: Keys by which other optimizers with several rules choose one for a group. Trainers also use them
#: as labels, so only the name of a known rule counts.
_SELECTORS = ("algorithm", "optimizer", "optim", "kind")
#: Options of other libraries' optimizers that change the update, unless they are off.
UNSUPPORTED = frozenset({
    "adam_debias", "adanorm", "adopt", "always_adapt", "ams_bound", "amsbound", "caution",
    "cautious_decay", "cautious_wd", "cautious_weight_decay", "clip_value", "clipnorm", "clipvalue",
    "corrected_weight_decay", "decouple_lr", "eps_root", "fixed_decay", "gradient_centralization",
    "mars", "orthograd", "rectify", "trust_clip", "update_clipping", "update_proj_gap", "use_adopt",
    "use_atan2", "use_cautious", "use_gc", "use_grams", "use_orthograd",
})  # fmt: skip
#: Flags of some built-in rules, which other libraries have on other rules too.
_VARIANTS = ("amsgrad", "nesterov", "centered", "cautious")
#: Other libraries' names for whether weight decay is decoupled.
_DECOUPLING = ("weight_decouple", "decoupled_decay", "decouple")
#: Other libraries' names for hyperparameters, and ours.
_SYNONYMS = {
    "learning_rate": "lr", "wd": "weight_decay", "weight_decay_rate": "weight_decay",
    "epsilon": "eps", "b1": "betas", "b2": "betas", "beta1": "betas", "beta2": "betas",
}  # fmt: skip
#: Hyperparameters of built-in rules whose names schedulers use too.
_SCHEDULERS_KEYS = ("lr_decay", "warmup_steps")


def is_on(value: Any) -> bool:
    """The value's truth. An array of several elements counts as true."""
    return hasattr(value := unwrap(value), "shape") or bool(value)


def is_other_update(rule: Rule, key: str, value: Any) -> bool:
    """Whether a group's entry, which is no option of this rule, asks for a different update."""
    if key in _SELECTORS:
        return isinstance(value, str) and value.lower() in RULES.keys() - {rule.name.lower()}
    if key in ("correct_bias", "bias_correction"):
        return unwrap(value) is False and rule.foreign.corrects_bias
    if key in _DECOUPLING:
        return rule.foreign.decoupled_decay not in (None, is_on(value))
    return (key in UNSUPPORTED or key in _VARIANTS) and is_on(value)


def _meant_option(rule: Rule, key: object) -> str | None:
    """The option that an unknown key is another library's name for, or a misspelling of."""
    known = [*rule.defaults, *DEFAULT_OPTIONS]
    name = _SYNONYMS.get(lower := str(key).lower(), lower)
    return next(iter(difflib.get_close_matches(name, known, cutoff=0.92)), None)


def check_keys(rule: Rule, group: Mapping[str, Any], is_inherited: bool) -> None:
    """Raise if a new group has a key that the rule would have to ignore.

    An inherited group has been in another optimizer, which left its own defaults in it.
    """
    read = {"params", "decoupled_weight_decay", *DEFAULT_OPTIONS, *_SCHEDULERS_KEYS}
    read |= {*rule.defaults, *rule.foreign.argument_types}
    if is_inherited:
        read.update(*(it.defaults for it in RULES.values()))
    for key, value in group.items():
        if key in read:
            continue
        if is_other_update(rule, key, value):
            raise unsupported_key(rule, key, value)
        if is_on(value) and (messages := other_rules_options(rule, [key])):
            raise ValueError(messages[0])
        meant = _meant_option(rule, key) if value is not None else None
        # If the group has the real option too, this key is a scheduler's record of it.
        if meant and meant not in group:
            raise ValueError(f"a parameter group has {key!r}, which is no option; use {meant!r}")


def unsupported_key(rule: Rule, key: str, value: Any) -> ValueError:
    return ValueError(
        f"a parameter group has {key}={value!r}, which does not describe its rule, {rule.name}; "
        'remove the key, or choose another with "rule"'
    )
