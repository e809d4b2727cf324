"""The rule of `slimstep.NAdam`."""

import math

from ..arrays import Array, Namespace, Scalar
from ..checks import as_float
from ..quantization.formats import State
from .adam import (
    BETAS,
    DECOUPLED,
    EPS,
    MOMENTS,
    TORCH_MOMENTS,
    decayed,
    decays,
    least_bits,
    moments,
    normalised,
    offset,
)
from .description import LR, Description
from .foreign import Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def _mu(xp: Namespace, h: Hyper, step: Scalar) -> Scalar:
    return h.betas[0] * (1 - 0.5 * xp.exp(math.log(0.96) * h.momentum_decay * step))


def nadam(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    param, grad = decayed(xp, param, grad, h)
    new = moments(xp, grad, state, h)
    mu, next_mu = _mu(xp, h, h.step), _mu(xp, h, h.step + 1)
    product = new["product"] = state["product"] * mu
    ahead = (1 - mu) / (1 - product) * grad + next_mu / (1 - product * next_mu) * new["m"]
    return param - normalised(xp, ahead, new, h, h.lr), new


def _momentum_term(xp: Namespace, param: Array, grad: Array, new: Moments, h: Hyper) -> Array:
    """The product of the μ vanishes within a few steps, and is left out."""
    return normalised(xp, new["m"], new, h, h.lr * _mu(xp, h, h.step + 1))


def _least_bits(h: Hyper) -> dict[str, int]:
    """With a momentum of 2 bits, its held-out loss is worse than float32's."""
    return {"m": 4} | least_bits(h)


def _check(h: Hyper) -> None:
    as_float(h.momentum_decay, "momentum_decay", 0)


NADAM = Rule(
    "nadam",
    nadam,
    states=MOMENTS | {"product": State("scalar", initial=1.0)},
    defaults={
        "lr": 2e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "momentum_decay": 4e-3,
        "decoupled_weight_decay": False,
    },
    check=_check,
    offset=offset,
    decays=decays,
    linear_in={"m": _momentum_term},
    least_bits=_least_bits,
    foreign=Foreign(
        "NAdam", TORCH_MOMENTS | {"product": "mu_product"}, corrects_bias=True, in_torch=True
    ),
    doc=Description(
        summary="Adam with Nesterov momentum, as `torch.optim.NAdam`.",
        equations="""
            μₜ = β₁ (1 − 0.5 · 0.96^(t · momentum_decay)),  Πₜ = μ₁ μ₂ … μₜ
            m ← β₁ m + (1 − β₁) g
            v ← β₂ v + (1 − β₂) g²,  v̂ = v / (1 − β₂ᵗ)
            p ← p − lr (g (1 − μₜ) / (1 − Πₜ) + m μₜ₊₁ / (1 − Πₜ₊₁)) / (√v̂ + eps)
        """,
        arguments={
            "lr": LR,
            "betas": BETAS,
            "eps": EPS,
            "weight_decay": "The weight decay.",
            "momentum_decay": "How fast μ rises from β₁ / 2 to β₁.",
            "decoupled_weight_decay": DECOUPLED,
        },
        paper="Dozat, 2016. Incorporating Nesterov Momentum into Adam.",
    ),
)
