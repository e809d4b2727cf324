"""The rule of `slimstep.AdEMAMix`."""

from ..arrays import Array, Namespace, Scalar
from ..checks import as_float
from ..quantization.formats import State
from .adam import (
    EPS,
    MOMENTS,
    debias,
    decays,
    least_bits,
    moments,
    momentum_term,
    normalised,
    offset,
)
from .description import DECOUPLED_DECAY, LR, Description
from .foreign import Entries, Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def _warmed_up(xp: Namespace, h: Hyper) -> tuple[Scalar, Scalar]:
    alpha, (beta1, _, beta3) = h.alpha, h.betas
    if h.t_alpha is not None:
        alpha = alpha * xp.minimum(h.step / h.t_alpha, 1.0)
    if h.t_beta3 is not None:
        done = xp.minimum(h.step / h.t_beta3, 1.0)
        beta3 = xp.exp(1 / ((1 - done) / xp.log(beta1) + done / xp.log(beta3)))
    return alpha, beta3


def ademamix(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    alpha, beta3 = _warmed_up(xp, h)
    new = moments(xp, grad, state, h)
    new["slow"] = state["slow"] + (1 - beta3) * (grad - state["slow"])
    fast = normalised(xp, new["m"], new, h, h.lr / debias(xp, h.betas[0], h.step))
    slow = normalised(xp, new["slow"], new, h, h.lr * alpha)
    return param * (1 - h.lr * h.weight_decay) - (fast + slow), new


def _decays(h: Hyper) -> dict[str, Scalar]:
    return {**decays(h), "slow": h.betas[2]}


def _check(h: Hyper) -> None:
    for name in ("t_alpha", "t_beta3"):
        if getattr(h, name) is not None:
            as_float(getattr(h, name), name, 1)
    if h.t_beta3 is not None and 0 in (h.betas[0], h.betas[2]):
        raise ValueError(f"t_beta3 needs the first and third of betas above 0, got {h.betas}")


def _least_bits(h: Hyper) -> dict[str, int]:
    """In 4 bits, rounding errors swamp the slow momentum, and those of the √v that it outlives halve it."""
    return {"slow": 8, "v": 8} | least_bits(h)


def _bitsandbytes_group(group: Entries) -> Entries:
    """bitsandbytes writes 0 for no warm-up."""
    return {name: group.get(name) or None for name in ("t_alpha", "t_beta3")}


ADEMAMIX = Rule(
    "ademamix",
    ademamix,
    states={**MOMENTS, "slow": State("average", relative_to="v")},
    defaults={
        "lr": 1e-3,
        "betas": (0.9, 0.999, 0.9999),
        "alpha": 5.0,
        "t_alpha": None,
        "t_beta3": None,
        "eps": 1e-8,
        "weight_decay": 1e-2,
    },
    check=_check,
    offset=offset,
    decays=_decays,
    linear_in={"m": momentum_term},
    least_bits=_least_bits,
    foreign=Foreign(
        "AdEMAMix",
        decoupled_decay=True,
        corrects_bias=True,
        bitsandbytes_state1=("m", "slow"),
        bitsandbytes_group=_bitsandbytes_group,
    ),
    doc=Description(
        summary="AdamW with a second, slow momentum.",
        equations="""
            m ← β₁ m + (1 − β₁) g
            v ← β₂ v + (1 − β₂) g²
            m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)
            slow ← β₃ slow + (1 − β₃) g
            p ← p (1 − lr · weight_decay) − lr (m̂ + α slow) / (√v̂ + eps)
        """,
        arguments={
            "lr": LR,
            "betas": "The decay rates of m, v and the slow momentum.",
            "alpha": "The weight of the slow momentum.",
            "t_alpha": "The steps over which α warms up linearly from 0.",
            "t_beta3": "The steps over which β₃'s half-life warms up linearly from β₁'s.",
            "eps": EPS,
            "weight_decay": DECOUPLED_DECAY,
        },
        types={"t_alpha": int | None, "t_beta3": int | None},
        paper="Pagliardini, Ablin and Grangier, 2024. The AdEMAMix Optimizer: Better, Faster, "
        "Older. arXiv:2409.03137.",
    ),
)
