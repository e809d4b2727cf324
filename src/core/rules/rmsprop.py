"""The rule of `slimstep.RMSprop`.

When centered, v is the variance of g. It is updated directly: taking it as the difference of two
rounded averages, as torch does, could make it negative.
"""

from ..arrays import Array, Namespace, Scalar
from ..quantization.formats import State
from .adam import safe_eps, with_decay
from .description import L2_PENALTY, LR, Description
from .foreign import Entries, Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def rmsprop(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    grad = with_decay(xp, param, grad, h)
    new = {}
    if h.centered:
        deviation = grad - state["mean"]
        new["mean"] = state["mean"] + (1 - h.alpha) * deviation
        new["v"] = h.alpha * (state["v"] + (1 - h.alpha) * (deviation * deviation))
    else:
        new["v"] = h.alpha * state["v"] + (1 - h.alpha) * (grad * grad)
    direction = grad / (xp.sqrt(new["v"]) + safe_eps(xp, h.eps, 1 - h.alpha))
    if "m" in state:
        direction = new["m"] = h.momentum * state["m"] + direction
    return param - h.lr * direction, new


def _states(h: Hyper) -> dict[str, State]:
    states = {"v": State("magnitude")}
    if h.centered:
        states["mean"] = State("average", relative_to="v")
    if h.momentum:
        states["m"] = State("average")
    return states


def _decays(h: Hyper) -> dict[str, Scalar]:
    return {"v": h.alpha, "mean": h.alpha, "m": h.momentum}


def _momentum_term(xp: Namespace, param: Array, grad: Array, new: Moments, h: Hyper) -> Array:
    return h.lr * new["m"]


def _check(h: Hyper) -> None:
    if h.alpha > 1:
        raise ValueError(f"alpha must be in [0, 1], got {h.alpha}")


def _import_values(xp: Namespace, values: dict[str, Array], h: Hyper) -> None:
    """Convert torch's mean square to the variance, raised to its least possible value if needed."""
    if "mean" in values:
        square = xp.square(values["mean"])
        least = square * max(min(h.alpha, 1.0) ** h.step, 2.0**-24)
        values["v"] = xp.where(values["v"] > square, values["v"] - square, least)


def _export_values(xp: Namespace, values: dict[str, Array], h: Hyper) -> None:
    if "mean" in values:
        values["v"] += xp.square(values["mean"])


def _bitsandbytes_group(group: Entries) -> Entries:
    """bitsandbytes' RMSprop kernels ignore the momentum."""
    return {"alpha": float(group["betas"][0]), "momentum": 0.0, "centered": False}


RMSPROP = Rule(
    "rmsprop",
    rmsprop,
    states=_states,
    defaults={
        "lr": 1e-2,
        "alpha": 0.99,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "momentum": 0.0,
        "centered": False,
    },
    check=_check,
    decays=_decays,
    linear_in={"m": _momentum_term},
    foreign=Foreign(
        "RMSprop",
        {"v": "square_avg", "mean": "grad_avg", "m": "momentum_buffer"},
        import_values=_import_values,
        export_values=_export_values,
        in_torch=True,
        torch_positional=("capturable", "foreach", "maximize", "differentiable"),
        bitsandbytes_state1=("v",),
        bitsandbytes_group=_bitsandbytes_group,
    ),
    doc=Description(
        summary="Divides each gradient by the root of its running mean square, as "
        "`torch.optim.RMSprop`.",
        equations="""
            g ← g + weight_decay · p
            v ← α v + (1 − α) g²
            m ← momentum · m + g / (√v + eps)
            p ← p − lr · m
        """,
        arguments={
            "lr": LR,
            "alpha": "The decay rate of v.",
            "eps": "Added to the denominator. A value under 2⁻⁶³ / √(1 − α) acts as that.",
            "weight_decay": L2_PENALTY,
            "momentum": "The decay rate of m. At 0, m is not stored.",
            "centered": "Whether v is the variance of g, in place of its mean square.",
        },
        paper="Tieleman and Hinton, 2012. Neural Networks for Machine Learning, lecture 6.",
    ),
)
