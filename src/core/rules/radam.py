"""The rule of `slimstep.RAdam`."""

from ..arrays import Array, Namespace, Scalar
from .adam import (
    BETAS,
    DECOUPLED,
    EPS,
    MOMENTS,
    TORCH_MOMENTS,
    debias,
    decayed,
    decays,
    direction,
    least_bits,
    moments,
    momentum_term,
    safe_eps,
)
from .description import LR, Description
from .foreign import Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def radam(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    param, grad = decayed(xp, param, grad, h)
    new = moments(xp, grad, state, h)
    length, rectifier = _rectification(xp, h)
    plain = h.lr / debias(xp, h.betas[0], h.step) * new["m"]
    return param - xp.where(length > 5, direction(xp, new, h, h.lr * rectifier), plain), new


def _momentum_term(xp: Namespace, param: Array, grad: Array, new: Moments, h: Hyper) -> Array:
    """Most of a momentum's effect comes after the five steps that are not rectified."""
    return _rectification(xp, h)[1] * momentum_term(xp, param, grad, new, h)


def _rectification(xp: Namespace, h: Hyper) -> tuple[Scalar, Scalar]:
    """The length of the simple moving average that has the variance of v, and the factor r."""
    beta2_debias, limit = debias(xp, h.betas[1], h.step), 2 / (1 - h.betas[1]) - 1
    length = limit - 2 * h.step * (1 - beta2_debias) / beta2_debias
    return length, xp.sqrt(_precision(xp, length) / _precision(xp, limit))


def _precision(xp: Namespace, length: Scalar) -> Scalar:
    """Proportional to 1 / Var(1 / √v). It is only used above a length of 5."""
    length = xp.maximum(length, 5.0)
    return (length - 4) * (length - 2) / length


def _offset(xp: Namespace, h: Hyper) -> Scalar:
    return safe_eps(xp, h.eps, 1 - h.betas[1])


RADAM = Rule(
    "radam",
    radam,
    states=MOMENTS,
    defaults={
        "lr": 1e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "decoupled_weight_decay": False,
    },
    offset=_offset,
    decays=decays,
    linear_in={"m": _momentum_term},
    least_bits=least_bits,
    foreign=Foreign("RAdam", TORCH_MOMENTS, corrects_bias=True, in_torch=True),
    doc=Description(
        summary="Adam that trusts v only as far as its variance allows, as `torch.optim.RAdam`.",
        equations="""
            m ← β₁ m + (1 − β₁) g,  m̂ = m / (1 − β₁ᵗ)
            v ← β₂ v + (1 − β₂) g²
            ρ∞ = 2 / (1 − β₂) − 1,  ρ = ρ∞ − 2 t β₂ᵗ / (1 − β₂ᵗ)
            r = √((ρ − 4) (ρ − 2) ρ∞ / ((ρ∞ − 4) (ρ∞ − 2) ρ))
            p ← p − lr · m̂ · r √(1 − β₂ᵗ) / (√v + eps)     (while ρ ≤ 5: p − lr · m̂)
        """,
        arguments={
            "lr": LR,
            "betas": BETAS,
            "eps": EPS,
            "weight_decay": "The weight decay.",
            "decoupled_weight_decay": DECOUPLED,
        },
        paper="Liu et al., 2020. On the Variance of the Adaptive Learning Rate and Beyond. "
        "arXiv:1908.03265.",
    ),
)
