"""Options of torch's, bitsandbytes' and torchao's optimizers: honoured, or refused by name."""

from collections.abc import Mapping
from inspect import Parameter
from typing import Annotated, Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..core.checks import as_flag
from ..core.constructors import hyperparameters_of
from ..core.gradients.store import GradientFormat
from ..core.options import DEFAULT_OPTIONS, STEP_OPTIONS, Option, Options
from ..core.quantization.formats import FORMATS
from ..core.rules import RULES, is_builtin
from ..core.rules.rule import Rule


class TorchOptions(Options, total=False):
    """The common options, the gradient store, and other libraries' that are honoured or checked."""

    gradients: Annotated[
        GradientFormat | None,
        Option(
            None,
            'Keeps gradients in a store of this format, "int8", "bf16" or "fp32": each is added to '
            "it and freed as soon as backward has made it. `offload` moves the store too.",
        ),
    ]
    foreach: bool | None
    fused: bool | None
    differentiable: bool
    bf16_stochastic_round: bool
    is_paged: bool
    min_8bit_size: int
    optim_bits: int
    block_size: int


def constructor_arguments(rule: Rule) -> list[Parameter]:
    """The arguments of a torch optimizer with this rule, before its options."""
    foreign, keyword = rule.foreign, Parameter.KEYWORD_ONLY
    arguments = [Parameter("params", Parameter.POSITIONAL_OR_KEYWORD, annotation=ParamsT)]
    types = dict(foreign.argument_types)
    if foreign.decoupled_decay is not None:
        types["decoupled_weight_decay"] = bool | None
    for it in hyperparameters_of(rule):
        wider = types.pop(it.name, it.annotation)
        arguments.append(
            it.replace(annotation=float | Tensor | wider if it.name == "lr" else wider)
        )
    if foreign.torch_positional:
        arguments.append(Parameter("flags", Parameter.VAR_POSITIONAL, annotation=bool | None))
    return arguments + [
        Parameter(name, keyword, default=None, annotation=it) for name, it in types.items()
    ]


def decoupled_rule(rule: Rule) -> Rule | None:
    """The rule that `decoupled_weight_decay=True` selects in place of this one, if any."""
    name = rule.foreign.decoupled_rule
    return RULES[name] if name and is_builtin(rule) else None


#: These pick among torch's implementations of the same mathematics.
_HINTS = ("foreach", "fused")
#: Options that slimstep supports with one value only: that value, and the reason.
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
_REPEATABLE = ("backend", "seed", "capturable", "gradients")


def check_step_options(optimizer: object, group: Mapping[str, Any]) -> None:
    """Raise if a group sets an option that only the whole optimizer can have."""
    for name in (*STEP_OPTIONS, "gradients"):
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
    decoupled = options.get("decoupled_weight_decay")
    if decoupled is not None and "decoupled_weight_decay" not in rule.defaults:
        check_decay(rule, decoupled, options.get("weight_decay", 1))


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
