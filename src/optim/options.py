"""Options of torch's, bitsandbytes' and torchao's optimizers: honoured, or refused by name."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.checks import as_flag
from ..core.options import DEFAULT_OPTIONS, STEP_OPTIONS, Options
from ..core.quantization.formats import FORMATS
from ..core.rules.rule import Rule


class CommonTorchOptions(Options, total=False):
    """The common options, and those of other libraries that are honoured or checked."""

    foreach: bool | None
    fused: bool | None
    differentiable: bool
    bf16_stochastic_round: bool
    is_paged: bool
    min_8bit_size: int
    optim_bits: int
    block_size: int


class TorchOptions(CommonTorchOptions, total=False):
    """Those of a rule that has no hyperparameter of this name."""

    decoupled_weight_decay: bool


class AdafactorOptions(TorchOptions, total=False):
    """With transformers' names for `momentum`, `d` and `beta2_decay`."""

    beta1: float | None
    clip_threshold: float
    decay_rate: float


#: These pick among torch's implementations of the same mathematics.
_HINTS = ("foreach", "fused")
#: The one value of each that describes what slimstep does, and why there is no other.
_FIXED: dict[str, tuple[Any, str]] = {
    "differentiable": (False, "autograd cannot see through a step"),
    "percentile_clipping": (100, "use max_grad_norm"),
    "block_wise": (True, "state is always stored in blocks"),
    "args": (None, "pass options by name"),
    "max_unorm": (0.0, "updates are not clipped by norm"),
    "bias_correction": (True, "moments are always corrected for bias"),
    "adam_w_mode": (True, "weight decay is always part of LAMB's update"),
}
#: Keys of another library's parameter groups that mean nothing once they have been checked.
FOREIGN_KEYS = (*_HINTS, *_FIXED, "decoupled_weight_decay", "is_paged")
#: Options of the whole optimizer that a group may repeat, as ZeroRedundancyOptimizer's groups do.
_REPEATABLE = ("backend", "seed", "capturable")


def by_position(names: Sequence[str], values: Sequence[Any]) -> dict[str, Any]:
    """The options that torch's optimizer takes by position, after its hyperparameters."""
    if len(values) > len(names):
        raise TypeError(f"too many positional arguments; the last that is expected is {names[-1]}")
    return dict(zip(names, values))


def check_step_options(optimizer: object, group: Mapping[str, Any]) -> None:
    """Raise if a group sets an option that only the whole optimizer can have."""
    for name in STEP_OPTIONS:
        allowed = getattr(optimizer, name) if name in _REPEATABLE else DEFAULT_OPTIONS.get(name)
        if group.get(name, allowed) != allowed:
            raise ValueError(
                f"{name} holds for all of a model's parameters, so it cannot be set for a "
                "parameter group, or under ZeroRedundancyOptimizer"
            )


def check_foreign(rule: Rule, options: Mapping[str, Any]) -> None:
    """Raise if another library's option has a value that slimstep cannot honour."""
    for name, (value, reason) in _FIXED.items():
        given = options.get(name, value)
        if (as_flag(given, name) if value is False else given) != value:
            raise ValueError(f"{name}={options[name]!r} is not supported: {reason}")
    if "decoupled_weight_decay" in options.keys() - rule.defaults.keys():
        check_decay(rule, options["decoupled_weight_decay"], options.get("weight_decay", 1))


def check_decay(rule: Rule, decoupled: bool, weight_decay: float) -> None:
    """Raise if there is weight decay, and `rule` does not apply it as `decoupled` says."""
    if weight_decay and rule.foreign.decoupled_decay is not bool(decoupled):
        raise ValueError(
            f"decoupled_weight_decay={decoupled} does not describe {rule.name}; "
            f"use {'AdamW' if decoupled else 'Adam'}"
        )


def translate(rule: Rule, default_state: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The options in slimstep's terms, without those that have been dealt with."""
    options = dict(given)
    foreign = {
        name: options.pop(name)
        for name in FOREIGN_KEYS
        if name in options.keys() - rule.defaults.keys()
    }
    check_foreign(rule, foreign)
    if "capturable" in options:
        options["capturable"] = as_flag(options["capturable"], "capturable")
    if rule.foreign.import_arguments:
        options = rule.foreign.import_arguments(options)
    if foreign.get("is_paged"):
        if options.get("offload") not in (None, "cpu"):
            raise ValueError('is_paged=True means offload="cpu"; pass only one of them')
        options["offload"] = "cpu"
    if "min_8bit_size" in options:
        size = options.pop("min_8bit_size")
        if options.setdefault("min_size", size) != size:
            raise ValueError("min_8bit_size and min_size disagree; pass one of them")
    if (bits := options.pop("optim_bits", None)) is not None:
        # bitsandbytes' 8-bit classes take optim_bits=32, their default, and still store 8 bits.
        state = {8: "int8", 32: "int8" if default_state == "int8" else "fp32"}.get(bits)
        if state is None or options.setdefault("state", state) != state:
            raise ValueError(f"optim_bits={bits!r} is not supported here; choose with state=")
    if (block := options.pop("block_size", None)) is not None:
        state = options.get("state", default_state)
        if not isinstance(state, str) or state not in FORMATS or FORMATS[state].block != block:
            raise ValueError(f"block_size={block!r} is not supported: int8 has 256 and int4 128")
    return options
