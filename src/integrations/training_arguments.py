"""Translates Hugging Face's `TrainingArguments` into an optimizer's arguments."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from ..optim import Adafactor, Optimizer

#: The training arguments behind each argument of an optimizer.
_SOURCES = {
    "lr": ("learning_rate",),
    "betas": ("adam_beta1", "adam_beta2"),
    "eps": ("adam_epsilon",),
    "weight_decay": ("weight_decay",),
    "max_grad_norm": ("max_grad_norm",),
}
#: These configure the optimizer that `optim` names, which is not built. The last four are axolotl's.
_OF_OTHER_OPTIMIZERS = (
    "optim_args", "optim_target_modules",
    "embedding_lr", "embedding_lr_scale", "loraplus_lr_ratio", "lr_groups",
)  # fmt: skip
#: How `optim="adafactor"` differs from torch's defaults, which are ours.
_TRAINERS_ADAFACTOR = {"scale_parameter": False, "relative_step": False, "eps": (1e-30, 1e-3)}


def optimizer_arguments(
    cls: type[Optimizer], args: Any, options: Mapping[str, Any]
) -> dict[str, Any]:
    """`options`, completed from `args` as Trainer does for its own optimizer of that name.

    A training argument that is not at its default is followed or refused, and never ignored.
    """
    for field in _OF_OTHER_OPTIMIZERS:
        if value := getattr(args, field, None):
            raise ValueError(
                f"{field}={value!r} is for the optimizer that `optim` names, which {cls.__name__} "
                "replaces; remove it, and give any options to slimstep"
            )
    unchanged = {it.name for it in dataclasses.fields(args) if getattr(args, it.name) == it.default}
    defaults, arguments = _defaults(cls), dict(options)
    if issubclass(cls, Adafactor):
        arguments = _TRAINERS_ADAFACTOR | arguments
    if "warmup_steps" in defaults:  # Schedule-free gets them as well as the scheduler.
        arguments.setdefault("warmup_steps", int(args.warmup_steps))
    for name, fields in _SOURCES.items():
        values = [getattr(args, field) for field in fields]
        changed = {field: getattr(args, field) for field in fields if field not in unchanged}
        for field, value in changed.items():
            if name not in defaults:
                raise ValueError(
                    f"{cls.__name__} has no use for {field}={value!r}; remove it, and give the "
                    "optimizer's own options to slimstep"
                )
            if name in options and value != _as_training_argument(name, options[name], field):
                raise ValueError(
                    f"{name}={options[name]!r} disagrees with the training argument "
                    f"{field}={value!r}; set only one of them"
                )
        if name in defaults:
            value = (*values, *defaults[name][len(values) :]) if name == "betas" else values[0]
            arguments.setdefault(name, value)
    if arguments["max_grad_norm"] is not None and arguments["max_grad_norm"] <= 0:
        arguments["max_grad_norm"] = None
    return arguments


def _defaults(cls: type[Optimizer]) -> dict[str, Any]:
    """The class's arguments that mean what Adam's of the same names do, with their defaults."""
    named = inspect.signature(cls).parameters.values()
    defaults = {"max_grad_norm": None, **cls.rule.defaults}
    defaults |= {it.name: it.default for it in named if it.default is not it.empty}
    if "betas" not in defaults:  # Trainer gives `adam_epsilon` only to rules with Adam's moments.
        defaults.pop("eps", None)
    return defaults


def _as_training_argument(name: str, option: Any, field: str) -> Any:
    """The value that an option implies for one training argument."""
    if name == "betas":
        return option[_SOURCES[name].index(field)]
    return 0 if option is None else option
