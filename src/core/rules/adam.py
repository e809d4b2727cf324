"""The rules of `slimstep.Adam` and `slimstep.AdamW`, and the parts that other rules share."""

from ..arrays import Array, Namespace, Scalar
from ..quantization.formats import State
from .cautious import CAUTIOUS, cautious_norms, masked
from .description import DECOUPLED_DECAY, L2_PENALTY, LR, Description
from .foreign import Entries, Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule, Term

MOMENTS = {"m": State("average", relative_to="v"), "v": State("magnitude")}
TORCH_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
BETAS = "The decay rates of m and v."
EPS = "Added to the denominator. A value under 2⁻⁶³ / √(1 − β₂) acts as that."
DECOUPLED = "Whether weight decay shrinks the weights, as in AdamW, and is not added to g."


def safe_eps(xp: Namespace, eps: Scalar, weight: Scalar = 1.0) -> Scalar:
    """Return eps, raised if need be to the gradient below which weight · g² underflows in float32.

    Such a gradient adds nothing to v, so eps alone has to bound its step.
    """
    return xp.maximum(eps, 2.0**-63 / xp.sqrt(xp.maximum(weight, 2.0**-24)))


def with_decay(xp: Namespace, param: Array, grad: Array, h: Hyper) -> Array:
    """The gradient plus weight_decay · p. A fused kernel computes only the branch that applies."""
    return xp.where(h.weight_decay == 0, grad, grad + h.weight_decay * param)


def debias(xp: Namespace, beta: Scalar, step: Scalar) -> Scalar:
    """1 − βᵗ, in a form that keeps its digits where the step is a float32, as under jax.jit."""
    return -xp.expm1(step * xp.log(xp.maximum(beta, 1e-30)))


def _root_debias(xp: Namespace, h: Hyper) -> Scalar:
    return xp.sqrt(debias(xp, h.betas[1], h.step))


def offset(xp: Namespace, h: Hyper) -> Scalar:
    """Return eps rescaled for adding to √v, where the equations add it to the debiased √v̂."""
    return safe_eps(xp, h.eps, 1 - h.betas[1]) * _root_debias(xp, h)


def decays(h: Hyper) -> dict[str, Scalar]:
    """The factor by which each moment decays in a step."""
    return {"m": h.betas[0], "v": h.betas[1], "vmax": 1.0}


def least_bits(h: Hyper) -> dict[str, int]:
    """Return the states that need 8 bits.

    A momentum does if it sums the errors of many steps. If it outlives the √v that scales it, both do,
    or it would shrink each time that √v is rounded. And amsgrad's maximum keeps what 4 bits get wrong.
    """
    beta1, beta2 = h.betas[:2]
    bits = {"m": 8} if beta1 > 0.97 else {}
    if beta1 * beta1 > beta2:
        bits |= {"m": 8, "v": 8}
    if getattr(h, "amsgrad", False):
        bits |= {"v": 8, "vmax": 8}
    return bits


def normalised(xp: Namespace, average: Array, new: Moments, h: Hyper, factor: Scalar) -> Array:
    """factor · average / (√v̂ + eps), through the quotient that int8 state stores."""
    root = xp.sqrt(new.get("vmax", new["v"]))
    return factor * _root_debias(xp, h) * (average / (root + h.offset))


def moments(xp: Namespace, grad: Array, state: Moments, h: Hyper) -> dict[str, Array]:
    beta1, beta2 = h.betas[:2]
    new = {
        "m": beta1 * state["m"] + (1 - beta1) * grad,
        "v": beta2 * state["v"] + (1 - beta2) * (grad * grad),
    }
    if "vmax" in state:
        new["vmax"] = xp.maximum(state["vmax"], new["v"])
    return new


def direction(xp: Namespace, new: Moments, h: Hyper, factor: Scalar) -> Array:
    """factor · m̂ / (√v̂ + eps)."""
    return normalised(xp, new["m"], new, h, factor / debias(xp, h.betas[0], h.step))


def later_debias(current: Scalar) -> Scalar:
    """From 1 − β₁ᵗ, about its mean over the later steps in which today's momentum takes part."""
    return 0.4 + 0.6 * current


def momentum_term(xp: Namespace, param: Array, grad: Array, new: Moments, h: Hyper) -> Array:
    """The term for `linear_in`: the step that m causes."""
    return normalised(xp, new["m"], new, h, h.lr / later_debias(debias(xp, h.betas[0], h.step)))


def _linear_unless_cautious(h: Hyper) -> dict[str, Term]:
    return {} if h.cautious else {"m": momentum_term}


def decayed(xp: Namespace, param: Array, grad: Array, h: Hyper) -> tuple[Array, Array]:
    """The weights and the gradient after weight decay, for a rule with `decoupled_weight_decay`."""
    if h.decoupled_weight_decay:
        return param * (1 - h.lr * h.weight_decay), grad
    return param, with_decay(xp, param, grad, h)


def adamw(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    new = moments(xp, grad, state, h)
    update = masked(xp, direction(xp, new, h, h.lr), new["m"], grad, h)
    return param * (1 - h.lr * h.weight_decay) - update, new


def adam(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    new = moments(xp, with_decay(xp, param, grad, h), state, h)
    return param - direction(xp, new, h, h.lr), new


def _momentum(xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper) -> Array:
    return moments(xp, grad, state, h)["m"]


def _states(h: Hyper) -> dict[str, State]:
    amsgrad = {"m": State("average", relative_to="vmax"), "vmax": State("magnitude")}
    return MOMENTS | amsgrad if h.amsgrad else MOMENTS


def _bitsandbytes_adam(group: Entries) -> Entries:
    """bitsandbytes' Adam decouples weight decay as AdamW does, though its groups do not say so."""
    return {"decoupled_weight_decay": True}


_TORCH_STATES = TORCH_MOMENTS | {"vmax": "max_exp_avg_sq"}
_DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
ADAM = Rule(
    "adam",
    adam,
    states=_states,
    defaults=_DEFAULTS,
    linear_in={"m": momentum_term},
    offset=offset,
    decays=decays,
    least_bits=least_bits,
    foreign=Foreign(
        "Adam",
        _TORCH_STATES,
        decoupled_decay=False,
        decoupled_rule="adamw",
        corrects_bias=True,
        in_torch=True,
        bitsandbytes_group=_bitsandbytes_adam,
    ),
    doc=Description(
        summary="Adam with weight decay added to the gradient, as `torch.optim.Adam`.",
        equations="""
            g ← g + weight_decay · p
            m ← β₁ m + (1 − β₁) g
            v ← β₂ v + (1 − β₂) g²
            m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)
            p ← p − lr · m̂ / (√v̂ + eps)
        """,
        arguments={
            "lr": LR,
            "betas": BETAS,
            "eps": EPS,
            "weight_decay": L2_PENALTY,
            "amsgrad": "Whether to divide by the largest v so far.",
        },
        paper="Kingma and Ba, 2015. Adam: A Method for Stochastic Optimization. arXiv:1412.6980.",
    ),
)
ADAMW = Rule(
    "adamw",
    adamw,
    states=_states,
    defaults={**_DEFAULTS, "weight_decay": 1e-2, "cautious": False},
    norms=cautious_norms(_momentum),
    linear_in=_linear_unless_cautious,
    offset=offset,
    decays=decays,
    least_bits=least_bits,
    foreign=Foreign(
        "AdamW",
        _TORCH_STATES,
        decoupled_decay=True,
        corrects_bias=True,
        in_torch=True,
        torch_lacks={"cautious": (False,)},
    ),
    doc=Description(
        summary="Adam with decoupled weight decay, as `torch.optim.AdamW`.",
        equations="""
            m ← β₁ m + (1 − β₁) g
            v ← β₂ v + (1 − β₂) g²
            m̂ = m / (1 − β₁ᵗ),  v̂ = v / (1 − β₂ᵗ)
            p ← p (1 − lr · weight_decay) − lr · m̂ / (√v̂ + eps)
        """,
        arguments={
            "lr": LR,
            "betas": BETAS,
            "eps": EPS,
            "weight_decay": DECOUPLED_DECAY,
            "amsgrad": "Whether to divide by the largest v so far.",
            "cautious": CAUTIOUS,
        },
        paper="Loshchilov and Hutter, 2019. Decoupled Weight Decay Regularization. "
        "arXiv:1711.05101.",
    ),
)
