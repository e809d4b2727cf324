"""The rule of `slimstep.LAMB`, and the trust ratio that LARS shares."""

from ..arrays import Array, Namespace, Scalar
from ..errors import warn
from .adam import (
    BETAS,
    EPS,
    MOMENTS,
    TORCH_MOMENTS,
    decays,
    direction,
    least_bits,
    moments,
    offset,
)
from .description import LR, Description
from .foreign import Entries, Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule, Term


def trust_ratio(xp: Namespace, h: Hyper, coefficient: Scalar = 1.0) -> Scalar:
    """coefficient · ‖p‖ / ‖u‖, or 1 if either norm is zero."""
    weights, update = h.norms["weights"], h.norms["update"]
    ratio = coefficient * weights / xp.where(update > 0, update, 1.0)
    return xp.where(xp.minimum(weights, update) > 0, ratio, 1.0)


def trust_norms(update: Term) -> dict[str, Term]:
    return {"weights": lambda xp, param, grad, state, h: param, "update": update}


def _direction(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    new = moments(xp, grad, state, h)
    return direction(xp, new, h, 1.0) + h.weight_decay * param, new


def lamb(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    update, new = _direction(xp, param, grad, state, h)
    return param - h.lr * trust_ratio(xp, h) * update, new


def _bitsandbytes_group(group: Entries) -> Entries:
    warn("bitsandbytes' LAMB has no trust ratio, so steps will be of another size than its own")
    return {}


LAMB = Rule(
    "lamb",
    lamb,
    states=MOMENTS,
    defaults={"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0},
    norms=trust_norms(lambda *operands: _direction(*operands)[0]),
    offset=offset,
    decays=decays,
    least_bits=least_bits,
    foreign=Foreign(
        "LAMB", TORCH_MOMENTS, corrects_bias=True, bitsandbytes_group=_bitsandbytes_group
    ),
    doc=Description(
        summary="Adam with each tensor's update scaled to the size of its weights.",
        equations="""
            m ← β₁ m + (1 − β₁) g
            v ← β₂ v + (1 − β₂) g²
            m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)
            u = m̂ / (√v̂ + eps) + weight_decay · p
            p ← p − lr · ‖p‖ / ‖u‖ · u
        """,
        arguments={
            "lr": LR,
            "betas": BETAS,
            "eps": EPS,
            "weight_decay": "The weight decay, which is part of the update u.",
        },
        paper="You et al., 2020. Large Batch Optimization for Deep Learning: Training BERT in 76 "
        "Minutes. arXiv:1904.00962.",
    ),
)
