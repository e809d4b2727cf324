"""Each built-in rule as a function. None stands for the default of slimstep's optimizer.

`optax.inject_hyperparams` reads these signatures, and would trace any number that it found there.
"""

from collections.abc import Callable
from typing import Any, TypedDict, TypeVar, Unpack

import optax

from ..core import rules
from ..core.arrays import Array
from ..core.quantization.formats import StateOption
from ..core.rules.rule import Rule
from ..docstrings import document_transformation
from ..jax.options import spell_out_keywords
from .transformation import from_rule

#: A number, or a schedule that maps the step count to one.
Rate = float | Callable[[Array], Array]
Function = TypeVar("Function", bound=Callable[..., Any])


def _transformation(rule: Rule, arguments: dict[str, Any]) -> optax.GradientTransformation:
    given = {**arguments.pop("options"), **arguments}
    rate = given.pop("learning_rate")
    return from_rule(
        rule, rate, **{name: value for name, value in given.items() if value is not None}
    )


class _Options(TypedDict, total=False):
    maximize: bool | None
    state: StateOption | None
    min_size: int | None
    backend: str | None
    seed: int | None


def _for_rule(rule: Rule) -> Callable[[Function], Function]:
    """Show each option in a function's signature, and give it the rule's docstring."""

    def decorate(function: Function) -> Function:
        spell_out_keywords(function, _Options)
        document_transformation(function, rule)
        return function

    return decorate


@_for_rule(rules.ADAMW)
def adamw(
    learning_rate: Rate,
    *,
    betas: tuple[float, float] | None = None,
    eps: Rate | None = None,
    weight_decay: Rate | None = None,
    amsgrad: bool | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.AdamW` as a gradient transformation."""
    return _transformation(rules.ADAMW, locals())


@_for_rule(rules.ADAM)
def adam(
    learning_rate: Rate,
    *,
    betas: tuple[float, float] | None = None,
    eps: Rate | None = None,
    weight_decay: Rate | None = None,
    amsgrad: bool | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.Adam` as a gradient transformation."""
    return _transformation(rules.ADAM, locals())


@_for_rule(rules.SGD)
def sgd(
    learning_rate: Rate,
    *,
    momentum: Rate | None = None,
    dampening: Rate | None = None,
    weight_decay: Rate | None = None,
    nesterov: bool | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.SGD` as a gradient transformation."""
    return _transformation(rules.SGD, locals())


@_for_rule(rules.RMSPROP)
def rmsprop(
    learning_rate: Rate,
    *,
    alpha: Rate | None = None,
    eps: Rate | None = None,
    weight_decay: Rate | None = None,
    momentum: Rate | None = None,
    centered: bool | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.RMSprop` as a gradient transformation."""
    return _transformation(rules.RMSPROP, locals())


@_for_rule(rules.ADAGRAD)
def adagrad(
    learning_rate: Rate,
    *,
    lr_decay: Rate | None = None,
    weight_decay: Rate | None = None,
    initial_accumulator_value: Rate | None = None,
    eps: Rate | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.Adagrad` as a gradient transformation."""
    return _transformation(rules.ADAGRAD, locals())


@_for_rule(rules.LION)
def lion(
    learning_rate: Rate,
    *,
    betas: tuple[float, float] | None = None,
    weight_decay: Rate | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.Lion` as a gradient transformation."""
    return _transformation(rules.LION, locals())


@_for_rule(rules.ADEMAMIX)
def ademamix(
    learning_rate: Rate,
    *,
    betas: tuple[float, float, float] | None = None,
    alpha: Rate | None = None,
    t_alpha: int | None = None,
    t_beta3: int | None = None,
    eps: Rate | None = None,
    weight_decay: Rate | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.AdEMAMix` as a gradient transformation."""
    return _transformation(rules.ADEMAMIX, locals())


@_for_rule(rules.LAMB)
def lamb(
    learning_rate: Rate,
    *,
    betas: tuple[float, float] | None = None,
    eps: Rate | None = None,
    weight_decay: Rate | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.LAMB` as a gradient transformation."""
    return _transformation(rules.LAMB, locals())


@_for_rule(rules.LARS)
def lars(
    learning_rate: Rate,
    *,
    momentum: Rate | None = None,
    dampening: Rate | None = None,
    weight_decay: Rate | None = None,
    nesterov: bool | None = None,
    trust_coefficient: Rate | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.LARS` as a gradient transformation."""
    return _transformation(rules.LARS, locals())


@_for_rule(rules.MUON)
def muon(
    learning_rate: Rate,
    *,
    weight_decay: Rate | None = None,
    momentum: Rate | None = None,
    nesterov: bool | None = None,
    ns_coefficients: tuple[float, float, float] | None = None,
    eps: Rate | None = None,
    ns_steps: int | None = None,
    adjust_lr_fn: str | None = None,
    **options: Unpack[_Options],
) -> optax.GradientTransformation:
    """`slimstep.Muon` as a gradient transformation."""
    return _transformation(rules.MUON, locals())
