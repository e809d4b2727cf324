"""The rule of `slimstep.SGD`, and the momentum that LARS shares."""

from ..arrays import Array, Namespace, Scalar
from ..quantization.formats import State
from .adam import with_decay
from .description import L2_PENALTY, LR, Description
from .foreign import Entries, Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def descend(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    if "m" not in state:
        return param - h.lr * grad, {}
    share = xp.where(h.step == 1, 1.0, 1 - h.dampening)
    m = h.momentum * state["m"] + xp.where(share == 1, grad, share * grad)
    return param - h.lr * (grad + h.momentum * m if h.nesterov else m), {"m": m}


def sgd(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    return descend(xp, param, with_decay(xp, param, grad, h), state, h)


def states(h: Hyper) -> dict[str, State]:
    return {"m": State("average")} if h.momentum else {}


def decays(h: Hyper) -> dict[str, Scalar]:
    return {"m": h.momentum}


def momentum_term(xp: Namespace, param: Array, grad: Array, new: Moments, h: Hyper) -> Array:
    """The term for `linear_in`: the step that m causes."""
    return (h.lr * h.momentum if h.nesterov else h.lr) * new["m"]


def check(h: Hyper) -> None:
    if h.nesterov and (h.momentum == 0 or h.dampening != 0):
        raise ValueError("nesterov needs momentum above 0 and dampening of 0")


def _bitsandbytes_group(group: Entries) -> Entries:
    """bitsandbytes' SGD kernels ignore dampening and nesterov."""
    return {"momentum": float(group["betas"][0]), "dampening": 0.0, "nesterov": False}


DEFAULTS = {"lr": 1e-3, "momentum": 0.0, "dampening": 0.0, "weight_decay": 0.0, "nesterov": False}
SGD = Rule(
    "sgd",
    sgd,
    states=states,
    defaults=DEFAULTS,
    check=check,
    decays=decays,
    linear_in={"m": momentum_term},
    foreign=Foreign(
        "SGD",
        {"m": "momentum_buffer"},
        counts_steps=False,
        in_torch=True,
        bitsandbytes_group=_bitsandbytes_group,
    ),
    doc=Description(
        summary="Gradient descent with optional momentum, as `torch.optim.SGD`.",
        equations="""
            g ← g + weight_decay · p
            m ← momentum · m + (1 − dampening) g     (m = g at the first step)
            p ← p − lr · m                           (Nesterov: g + momentum · m in place of m)
        """,
        arguments={
            "lr": LR,
            "momentum": "The decay rate of m. At 0 there is no state.",
            "dampening": "The share of each gradient that the momentum leaves out.",
            "weight_decay": L2_PENALTY,
            "nesterov": "Whether to use Nesterov momentum.",
        },
        paper="Sutskever, Martens, Dahl and Hinton, 2013. On the Importance of Initialization and "
        "Momentum in Deep Learning.",
    ),
)
