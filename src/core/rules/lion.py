"""The rule of `slimstep.Lion`."""

from ..arrays import Array, Namespace
from ..quantization.formats import State
from .cautious import CAUTIOUS, cautious_norms, masked
from .description import DECOUPLED_DECAY, LR, Description
from .foreign import Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def _blend(xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper) -> Array:
    return h.betas[0] * state["m"] + (1 - h.betas[0]) * grad


def lion(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    blend = _blend(xp, param, grad, state, h)
    direction = masked(xp, xp.sign(blend), blend, grad, h)
    m = h.betas[1] * state["m"] + (1 - h.betas[1]) * grad
    return param * (1 - h.lr * h.weight_decay) - h.lr * direction, {"m": m}


def _least_bits(h: Hyper) -> dict[str, int]:
    """In 4 bits, rounding flips the signs of many steps."""
    return {"m": 8}


LION = Rule(
    "lion",
    lion,
    states={"m": State("average")},
    defaults={"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0, "cautious": False},
    norms=cautious_norms(_blend),
    least_bits=_least_bits,
    foreign=Foreign("Lion", {"m": "exp_avg"}, counts_steps=False, decoupled_decay=True),
    doc=Description(
        summary="Steps by the sign of a momentum.",
        equations="""
            p ← p (1 − lr · weight_decay) − lr · sign(β₁ m + (1 − β₁) g)
            m ← β₂ m + (1 − β₂) g
        """,
        arguments={
            "lr": LR,
            "betas": "The weight of m in the direction, and the decay rate of m.",
            "weight_decay": DECOUPLED_DECAY,
            "cautious": CAUTIOUS,
        },
        paper="Chen et al., 2023. Symbolic Discovery of Optimization Algorithms. arXiv:2302.06675.",
    ),
)
