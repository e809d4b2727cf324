"""The rule of `slimstep.Adamax`. Its v is u², so that formats store u as they store Adam's √v."""

from ..arrays import Array, Namespace, Scalar
from .adam import MOMENTS, debias, later_debias, least_bits, safe_eps, with_decay
from .description import L2_PENALTY, LR, Description
from .foreign import Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def adamax(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    grad, (beta1, beta2) = with_decay(xp, param, grad, h), h.betas
    m = beta1 * state["m"] + (1 - beta1) * grad
    v = xp.maximum(beta2 * beta2 * state["v"], xp.square(xp.abs(grad) + safe_eps(xp, h.eps)))
    return param - h.lr / debias(xp, beta1, h.step) * (m / xp.sqrt(v)), {"m": m, "v": v}


def _decays(h: Hyper) -> dict[str, Scalar]:
    return {"m": h.betas[0], "v": h.betas[1] * h.betas[1]}


def _momentum_term(xp: Namespace, param: Array, grad: Array, new: Moments, h: Hyper) -> Array:
    return h.lr / later_debias(debias(xp, h.betas[0], h.step)) * (new["m"] / xp.sqrt(new["v"]))


def _least_bits(h: Hyper) -> dict[str, int]:
    """In 4 bits, the maximum keeps upward roundings, which shortens steps by up to a quarter."""
    return {"v": 8} | least_bits(h)


def _import_values(xp: Namespace, values: dict[str, Array], h: Hyper) -> None:
    values["v"] = xp.square(xp.where(values["v"] == 0, values["m"], values["v"]))


def _export_values(xp: Namespace, values: dict[str, Array], h: Hyper) -> None:
    values["v"] = xp.sqrt(values["v"])


ADAMAX = Rule(
    "adamax",
    adamax,
    states=MOMENTS,
    defaults={"lr": 2e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0},
    decays=_decays,
    linear_in={"m": _momentum_term},
    least_bits=_least_bits,
    foreign=Foreign(
        "Adamax",
        {"m": "exp_avg", "v": "exp_inf"},
        corrects_bias=True,
        import_values=_import_values,
        export_values=_export_values,
        in_torch=True,
        torch_positional=("foreach",),
    ),
    doc=Description(
        summary="Adam that divides by the largest recent gradient, as `torch.optim.Adamax`.",
        equations="""
            g ← g + weight_decay · p
            m ← β₁ m + (1 − β₁) g,  m̂ = m / (1 − β₁ᵗ)
            u ← max(β₂ u, abs(g) + eps)     (the state v is u²)
            p ← p − lr · m̂ / u
        """,
        arguments={
            "lr": LR,
            "betas": "The decay rates of m and u.",
            "eps": "Added to abs(g). A value under 2⁻⁶³ acts as that.",
            "weight_decay": L2_PENALTY,
        },
        paper="Kingma and Ba, 2015. Adam: A Method for Stochastic Optimization. arXiv:1412.6980.",
    ),
)
