"""The rule of `slimstep.Adadelta`."""

from ..arrays import Array, Namespace
from ..quantization.formats import State
from .adam import with_decay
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


ADADELTA = Rule(
    "adadelta",
    adadelta,
    # `u` averages grad² / v, which rounding errors in `v` raise on average, and feeds back into
    # itself. With 8 bits of `v`, steps under a steady gradient grow without bound.
    states={"v": State("magnitude", min_bits=16), "u": State("magnitude")},
    defaults={"lr": 1.0, "rho": 0.9, "eps": 1e-6, "weight_decay": 0.0},
    check=_check,
)
