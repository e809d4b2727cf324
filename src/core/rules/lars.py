"""The rule of `slimstep.LARS`."""

from ..arrays import Array, Namespace
from ..checks import as_float
from . import sgd
from .adam import with_decay
from .description import L2_PENALTY, LR, Description
from .foreign import Foreign
from .hyperparameters import Hyper
from .lamb import trust_norms, trust_ratio
from .rule import Moments, Rule


def _decayed(xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper) -> Array:
    return with_decay(xp, param, grad, h)


def lars(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    grad = trust_ratio(xp, h, h.trust_coefficient) * _decayed(xp, param, grad, state, h)
    return sgd.descend(xp, param, grad, state, h)


def _check(h: Hyper) -> None:
    sgd.check(h)
    as_float(h.trust_coefficient, "trust_coefficient", 0)


LARS = Rule(
    "lars",
    lars,
    states=sgd.states,
    defaults={**sgd.DEFAULTS, "lr": 1.0, "momentum": 0.9, "trust_coefficient": 1e-3},
    check=_check,
    norms=trust_norms(_decayed),
    decays=sgd.decays,
    linear_in={"m": sgd.momentum_term},
    foreign=Foreign(
        "LARS", incompatible="its momentum lacks the trust ratio that slimstep's LARS keeps in it"
    ),
    doc=Description(
        summary="SGD with each tensor's gradient scaled to the size of its weights.",
        equations="""
            u = g + weight_decay · p
            m ← momentum · m + (1 − dampening) · trust_coefficient · ‖p‖ / ‖u‖ · u
            p ← p − lr · m
        """,
        arguments={
            "lr": LR,
            "momentum": "The decay rate of m. At 0 there is no state.",
            "dampening": "The share of each gradient that the momentum leaves out.",
            "weight_decay": L2_PENALTY,
            "nesterov": "Whether to use Nesterov momentum.",
            "trust_coefficient": "The norm of a tensor's scaled gradient, relative to that of its"
            " weights.",
        },
        paper="You, Gitman and Ginsburg, 2017. Large Batch Training of Convolutional Networks. "
        "arXiv:1708.03888.",
    ),
)
