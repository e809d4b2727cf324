"""optax's stateful stages, each with the moments of one of the core's rules.

Scalars such as bias corrections are worked out by optax's own float32 formulas, whose rounding
errors exceed 1e-5 in the first steps.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

from ..core import rules
from ..core.arrays import Array, Namespace, Scalar
from ..core.kernels.ops import SCALARS, is_number
from ..core.rules import adam as core_adam
from ..core.rules.adam import later_debias, safe_eps
from ..core.rules.hyperparameters import Hyper
from ..core.rules.rule import Moments, Rule
from .conversion import MomentOrigin
from .directions import LATER_WEIGHT, ROOT_OFFSET, Scaling, compressed
from .options import StageConfig, decay_rate, number
from .portable import Scalars
from .stage import is_zero
from .step import RATIO_FACTOR

#: A number, or a schedule that maps the count of earlier steps to one.
Rate = Any
#: The least positive normal float32, which keeps a root from being zero.
_TINY = 2.0**-126
_PLAIN_MOMENTUM = {"m_weight": 1.0, "grad_weight": 0.0}
#: Adam, for a direction that a later stage normalises, so that the step is not linear in m.
_NORMALISED_ADAM = dataclasses.replace(rules.ADAM, linear_in={})


def at_step(rate: Rate, count: Array) -> Scalar:
    """Return a number or a schedule's value at step `count`, counted from 1."""
    return rate(count - 1) if callable(rate) else rate


def _debias(beta: Scalar, count: Array) -> Array:
    return 1 - beta ** jnp.asarray(count, float)  # A concrete integer power is rounded otherwise.


def _plus(x: Array, weight: Scalar, y: Scalar = 1.0) -> Array:
    """x + weight · y, with no arithmetic if the weight is known to be zero."""
    return x if is_zero(weight) else x + weight * y


def _momentum_weights(beta: Scalar, count: Array, nesterov: bool) -> dict[str, Scalar]:
    """Return the weights of the new average and of the gradient in the debiased momentum."""
    current = _debias(beta, count)
    if not nesterov:
        later = 1 / later_debias(current)
        return {"m_weight": 1 / current, "grad_weight": 0.0, LATER_WEIGHT: later}
    return {
        "m_weight": beta / _debias(beta, optax.safe_increment(count)),
        "grad_weight": (1 - beta) / current,
        LATER_WEIGHT: beta / later_debias(current),
    }


def _momentum(xp: Namespace, grad: Array, old: Moments, new: Moments, h: Hyper) -> Array:
    return _plus(h.m_weight * new["m"], h.grad_weight, grad)


def _adam_scalars(b2: Scalar, eps: Scalar, eps_root: Scalar, v_debias: Scalar) -> Scalars:
    """Return eps and eps_root rescaled for v, where optax adds them to the debiased v̂."""
    root = SCALARS.sqrt(v_debias)
    return {
        "root_debias": root,
        ROOT_OFFSET: safe_eps(SCALARS, eps, 1 - b2) * root,
        "eps_root": _plus(0.0, eps_root, v_debias),
    }


def _normalised(xp: Namespace, grad: Array, old: Moments, new: Moments, h: Hyper) -> Array:
    """Return the momentum divided by √v̂ + eps, computed from the quotients that int8 stores."""
    divisor = xp.sqrt(_plus(new.get("vmax", new["v"]), h.eps_root)) + h.offset
    direction = (h.m_weight * h.root_debias) * (new["m"] / divisor)
    if "slow" in new:
        direction = direction + (h.alpha * h.root_debias) * (new["slow"] / divisor)
    return _plus(direction, h.grad_weight, h.root_debias * (grad / divisor))


def _rectified(xp: Namespace, grad: Array, old: Moments, new: Moments, h: Hyper) -> Array:
    adaptive = h.rectifier * _normalised(xp, grad, old, new, h)
    return xp.where(h.is_rectified > 0, adaptive, _momentum(xp, grad, old, new, h))


def _debiased_maximum(xp: Namespace, grad: Array, old: Moments, h: Hyper) -> Moments:
    """optax keeps the maximum of v̂, so v is stored debiased too, on the maximum's scale."""
    new = core_adam.moments(xp, grad, {"m": old["m"], "v": old["v"] * h.old_debias}, h)
    v = new["v"] / h.new_debias
    return {"m": new["m"], "v": v, "vmax": xp.maximum(old["vmax"], v)}


_ADAM_SOURCE = MomentOrigin({"m": "mu", "v": "nu"})


def _adam_numbers(b1: Any, b2: Any, eps: Any, eps_root: Any) -> tuple[Scalar, ...]:
    rates = decay_rate(b1, "b1", 0.9), decay_rate(b2, "b2", 0.999)
    return *rates, number(eps, "eps"), number(eps_root, "eps_root")


def scale_by_adam(
    config: StageConfig,
    b1: Any,
    b2: Any,
    eps: Any,
    eps_root: Any,
    nesterov: bool = False,
    is_linear: bool = True,
) -> optax.GradientTransformation:
    """`is_linear` says that the later stages only scale the direction, or add to it."""
    b1, b2, eps, eps_root = _adam_numbers(b1, b2, eps, eps_root)

    def scalars(count: Array) -> Scalars:
        values = _momentum_weights(b1, count, nesterov)
        values |= _adam_scalars(b2, eps, eps_root, _debias(b2, count))
        if not nesterov and is_zero(eps_root):
            values[RATIO_FACTOR] = values["m_weight"] * values["root_debias"]
        return values

    scaling = Scaling(rules.ADAM if is_linear else _NORMALISED_ADAM, _normalised)
    return compressed(scaling, config, {"betas": (b1, b2)}, _ADAM_SOURCE, scalars)


def scale_by_radam(
    config: StageConfig, b1: Any, b2: Any, eps: Any, eps_root: Any, threshold: Any, nesterov: bool
) -> optax.GradientTransformation:
    b1, b2, eps, eps_root = _adam_numbers(b1, b2, eps, eps_root)
    threshold, limit = number(threshold, "threshold"), 2.0 / (1.0 - b2) - 1.0

    def scalars(count: Array) -> Scalars:
        length = limit - 2 * count * b2**count / (1 - b2**count)
        ratio = (length - 4.0) * (length - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * length)
        return {
            **_momentum_weights(b1, count, nesterov),
            **_adam_scalars(b2, eps, eps_root, _debias(b2, count)),
            "is_rectified": jnp.where(length >= threshold, 1.0, 0.0),
            "rectifier": jnp.sqrt(jnp.where(ratio > 0, ratio, 0.0)),
        }

    scaling = Scaling(rules.ADAM, _rectified)
    return compressed(scaling, config, {"betas": (b1, b2)}, _ADAM_SOURCE, scalars)


def scale_by_amsgrad(
    config: StageConfig, b1: Any, b2: Any, eps: Any, eps_root: Any, debias_m: bool, debias_v: bool
) -> optax.GradientTransformation:
    b1, b2, eps, eps_root = _adam_numbers(b1, b2, eps, eps_root)

    def v_debias(count: Array) -> Scalar:
        return _debias(b2, jnp.maximum(count, 1)) if debias_v else 1.0

    def scalars(count: Array) -> Scalars:
        return {
            **(_momentum_weights(b1, count, nesterov=False) if debias_m else _PLAIN_MOMENTUM),
            "old_debias": v_debias(count - 1),
            "new_debias": v_debias(count),
            **_adam_scalars(b2, eps, eps_root, 1.0),
        }

    def debiased(moments: Moments, count: Array, names: tuple[str, ...]) -> Moments:
        return {**moments, **{name: moments[name] / v_debias(count) for name in names}}

    source = MomentOrigin(
        {"m": "mu", "v": "nu", "vmax": "nu_max"},
        functools.partial(debiased, names=("v",)),
        functools.partial(debiased, names=("v", "vmax")),
    )
    scaling = Scaling(rules.ADAM, _normalised, _debiased_maximum)
    return compressed(scaling, config, {"betas": (b1, b2), "amsgrad": True}, source, scalars)


def scale_by_ademamix(
    config: StageConfig, b1: Any, b2: Any, b3: Rate, alpha: Rate, eps: Any, eps_root: Any
) -> optax.GradientTransformation:
    b1, b2, eps, eps_root = _adam_numbers(b1, b2, eps, eps_root)
    b3 = b3 if callable(b3) else decay_rate(b3, "b3", 0.9999)
    alpha = alpha if callable(alpha) else number(alpha, "alpha")

    def scalars(count: Array) -> Scalars:
        return {
            **_momentum_weights(b1, count, nesterov=False),
            **_adam_scalars(b2, eps, eps_root, _debias(b2, count)),
            "betas.2": at_step(b3, count),
            "alpha": at_step(alpha, count),
        }

    scaling = Scaling(rules.ADEMAMIX, _normalised)
    source = MomentOrigin({"m": "m1", "v": "nu", "slow": "m2"})
    return compressed(scaling, config, {"betas": (b1, b2, b3)}, source, scalars)


@functools.cache
def _own_direction(rule: Rule) -> Scaling:
    """For a rule that matches optax: the direction is its step from zero at a learning rate of −1."""
    return Scaling(rule, lambda xp, grad, old, new, h: rule.update(xp, 0.0, grad, old, h)[0])


_UNIT_STEP = {"lr": -1.0, "weight_decay": 0.0}


def scale_by_lion(config: StageConfig, b1: Any, b2: Any) -> optax.GradientTransformation:
    hyper = {"betas": (decay_rate(b1, "b1", 0.9, 1), decay_rate(b2, "b2", 0.99, 1)), **_UNIT_STEP}
    return compressed(_own_direction(rules.LION), config, hyper, MomentOrigin({"m": "mu"}))


def scale_by_adadelta(config: StageConfig, rho: Any, eps: Any) -> optax.GradientTransformation:
    hyper = {"rho": decay_rate(rho, "rho", 0.9, 1), "eps": number(eps, "eps"), **_UNIT_STEP}
    source = MomentOrigin({"v": "e_g", "u": "e_x"})
    return compressed(_own_direction(rules.ADADELTA), config, hyper, source)


def _over_peak(xp: Namespace, grad: Array, old: Moments, new: Moments, h: Hyper) -> Array:
    return h.m_weight * (new["m"] / xp.sqrt(new["v"]))


def scale_by_adamax(
    config: StageConfig, b1: Any, b2: Any, eps: Any
) -> optax.GradientTransformation:
    b1, b2, eps, _ = _adam_numbers(b1, b2, eps, 0.0)
    source = MomentOrigin(_ADAM_SOURCE.fields, lambda it, count: {"m": it["m"], "v": it["v"] ** 2})
    scalars = functools.partial(_momentum_weights, b1, nesterov=False)
    hyper = {"betas": (b1, b2), "eps": eps}
    return compressed(Scaling(rules.ADAMAX, _over_peak), config, hyper, source, scalars)


def trace(
    config: StageConfig, momentum: Any, nesterov: bool, learning_rate: Rate = None
) -> optax.GradientTransformation:
    """`optax.trace`. Give `learning_rate` if the gradients have already been multiplied by it."""
    momentum = decay_rate(momentum, "momentum", 0.9, 1)

    def from_rule(moments: Moments, count: Array) -> Moments:
        rate = -1.0 if learning_rate is None else at_step(learning_rate, jnp.maximum(count, 1))
        return {"m": -rate * moments["m"]}

    def scalars(count: Array) -> Scalars:
        weights = (momentum, 1.0) if nesterov else (1.0, 0.0)
        return {"momentum": momentum, **dict(zip(("m_weight", "grad_weight"), weights))}

    source = MomentOrigin({"m": "trace"}, from_rule=from_rule)
    return compressed(
        Scaling(rules.SGD, _momentum), config, _with_momentum_state(momentum), source, scalars
    )


def _with_momentum_state(momentum: Scalar) -> dict[str, float]:
    """Return hyperparameters with which SGD has a state, even if its momentum is zero or traced."""
    return {"momentum": momentum if is_number(momentum) and momentum else 0.9}


def _average(xp: Namespace, grad: Array, old: Moments, h: Hyper) -> Moments:
    return {"m": h.momentum * old["m"] + (1 - h.momentum) * grad}


def ema(config: StageConfig, momentum: Any) -> optax.GradientTransformation:
    """`optax.ema`, without debiasing."""
    momentum = decay_rate(momentum, "momentum", 0.9)
    scalars = {"momentum": momentum, **_PLAIN_MOMENTUM}
    scaling, source = Scaling(rules.SGD, _momentum, _average), MomentOrigin({"m": "ema"})
    return compressed(
        scaling, config, _with_momentum_state(momentum), source, lambda count: scalars
    )


def muon_momentum(config: StageConfig, beta: Any, nesterov: bool) -> optax.GradientTransformation:
    """The momentum of `optax.contrib.scale_by_muon`, before it is orthogonalised."""
    beta = decay_rate(beta, "beta", 0.95)
    scalars = functools.partial(_momentum_weights, beta, nesterov=nesterov)
    scaling = Scaling(rules.MUON, _momentum, _average)
    return compressed(scaling, config, {"momentum": beta}, MomentOrigin({"m": "mu"}), scalars)


def _from_initial_scale(xp: Namespace, grad: Array, old: Moments, h: Hyper) -> Moments:
    return rules.RMSPROP.update(xp, 0.0, grad, {**old, "v": _plus(old["v"], h.initial)}, h)[1]


def _over_rms(xp: Namespace, grad: Array, old: Moments, new: Moments, h: Hyper) -> Array:
    v = new["v"]
    if h.debiases and "mean" in new:  # optax debiases both averages before it takes the variance.
        v = xp.maximum(v + (1 - h.v_weight) * (new["mean"] * new["mean"]), 0.0)
    v = v * h.v_weight if h.debiases else v
    if h.eps_in_sqrt:
        return grad / xp.sqrt(v + xp.maximum(h.eps, _TINY))
    return grad / (xp.sqrt(v) + safe_eps(xp, h.eps, 1 - h.alpha))


def scale_by_rms(
    config: StageConfig,
    rate: Scalar | Callable[[Array], Scalar],
    eps: Any,
    initial_scale: Any = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    bias_correction: bool = False,
    source: MomentOrigin | None = None,
) -> optax.GradientTransformation:
    """`optax.scale_by_rms` or `scale_by_stddev`. `rate` is a checked decay, or a schedule of one."""
    eps, initial = number(eps, "eps"), number(initial_scale, "initial_scale")

    def scalars(count: Array) -> Scalars:
        alpha = at_step(rate, count)
        return {
            "alpha": alpha,
            "initial": _plus(0.0, initial, jnp.where(count == 1, 1.0, 0.0)),
            "v_weight": 1 / _debias(alpha, count) if bias_correction else 1.0,
            "debiases": bool(bias_correction),
            "eps_in_sqrt": bool(eps_in_sqrt),
        }

    def variance(moments: Moments, count: Array) -> Moments:
        return {**moments, "v": jnp.maximum(moments["v"] - moments["mean"] ** 2, 0.0)}

    if source is None:
        source = (
            MomentOrigin({"v": "nu", "mean": "mu"}, variance)
            if centered
            else MomentOrigin({"v": "nu"})
        )
    scaling = Scaling(rules.RMSPROP, _over_rms, _from_initial_scale)
    hyper = {"alpha": rate, "eps": eps, "centered": bool(centered)}
    return compressed(scaling, config, hyper, source, scalars)


def _over_root_sum(xp: Namespace, grad: Array, old: Moments, new: Moments, h: Hyper) -> Array:
    return grad / xp.sqrt(new["sum"] + h.floor)


def scale_by_rss(config: StageConfig, initial: Any, eps: Any) -> optax.GradientTransformation:
    """The initial value is not stored, as in the core's Adagrad."""
    initial = number(initial, "initial_accumulator_value")
    scalars = {"floor": SCALARS.maximum(initial + number(eps, "eps"), _TINY)}
    source = MomentOrigin(
        {"sum": "sum_of_squares"},
        lambda moments, count: {"sum": jnp.maximum(moments["sum"] - initial, 0.0)},
    )
    scaling = Scaling(rules.ADAGRAD, _over_root_sum)
    return compressed(scaling, config, {}, source, lambda count: scalars)
