"""The rule of `slimstep.Adadelta`."""

from ..arrays import Array, Namespace
from ..quantization.formats import State
from .adam import with_decay
from .description import L2_PENALTY, LR, Description
from .foreign import Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def adadelta(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    grad, eps = with_decay(xp, param, grad, h), xp.maximum(h.eps, 2.0**-126)
    v = h.rho * state["v"] + (1 - h.rho) * (grad * grad)
    delta = xp.sqrt(state["u"] + eps) * (grad / xp.sqrt(v + eps))
    u = h.rho * state["u"] + (1 - h.rho) * (delta * delta)
    return param - h.lr * delta, {"v": v, "u": u}


def _check(h: Hyper) -> None:
    if not 0 <= h.rho <= 1:
        raise ValueError(f"rho must be in [0, 1], got {h.rho}")


def _least_bits(h: Hyper) -> dict[str, int]:
    """Rounding errors feed back into the length of the steps, which in 4 bits can diverge."""
    return {"u": 8}


ADADELTA = Rule(
    "adadelta",
    adadelta,
    # `u` averages grad² / v, which rounding errors in `v` raise on average, and feeds back into
    # itself. With 8 bits of `v`, steps under a steady gradient grow without bound.
    states={"v": State("magnitude", min_bits=16), "u": State("magnitude")},
    defaults={"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
    check=_check,
    least_bits=_least_bits,
    foreign=Foreign(
        "Adadelta",
        {"v": "square_avg", "u": "acc_delta"},
        in_torch=True,
        torch_positional=("foreach",),
    ),
    doc=Description(
        summary="Scales each gradient to the size of its recent updates, as `torch.optim.Adadelta`.",
        equations="""
            g ← g + weight_decay · p
            v ← ρ v + (1 − ρ) g²     (stored in 16 bits at least)
            Δ = g √(u + eps) / √(v + eps)
            u ← ρ u + (1 − ρ) Δ²
            p ← p − lr · Δ
        """,
        arguments={
            "lr": LR,
            "rho": "The decay rate of v and u.",
            "eps": "Added under both roots. A value under 2⁻¹²⁶ acts as that.",
            "weight_decay": L2_PENALTY,
        },
        paper="Zeiler, 2012. ADADELTA: An Adaptive Learning Rate Method. arXiv:1212.5701.",
    ),
)
