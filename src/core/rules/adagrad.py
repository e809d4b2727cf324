"""The rule of `slimstep.Adagrad`."""

from ..arrays import Array, Namespace
from ..checks import as_float
from ..quantization.formats import State
from .adam import safe_eps, with_decay
from .description import L2_PENALTY, LR, Description
from .foreign import Entries, Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def adagrad(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    grad = with_decay(xp, param, grad, h)
    total = state["sum"] + grad * grad
    # The initial value is not stored, so that untouched elements stay at zero and cost nothing.
    initial = h.initial_accumulator_value
    # The second branch shares the square root that the codec takes anyway.
    root = xp.where(initial > 0, xp.sqrt(total + initial), xp.sqrt(total))
    denominator = root + safe_eps(xp, h.eps)
    return param - h.lr / (1 + (h.step - 1) * h.lr_decay) * (grad / denominator), {"sum": total}


def _check(h: Hyper) -> None:
    as_float(h.initial_accumulator_value, "initial_accumulator_value", 0)


def _import_values(xp: Namespace, values: dict[str, Array], h: Hyper) -> None:
    initial = h.initial_accumulator_value
    if xp.any(values["sum"] < initial * (1 - 2.0**-7)):  # Beyond bfloat16's rounding.
        raise ValueError(f"its sum is below its group's initial_accumulator_value, {initial}")
    values["sum"] = xp.clip(values["sum"] - initial, min=0)


def _export_values(xp: Namespace, values: dict[str, Array], h: Hyper) -> None:
    values["sum"] += h.initial_accumulator_value


def _bitsandbytes_group(group: Entries) -> Entries:
    return {"lr_decay": 0.0, "initial_accumulator_value": 0.0}


ADAGRAD = Rule(
    "adagrad",
    adagrad,
    states={"sum": State("sum")},
    defaults={
        "lr": 1e-2,
        "lr_decay": 0.0,
        "weight_decay": 0.0,
        "initial_accumulator_value": 0.0,
        "eps": 1e-10,
    },
    check=_check,
    foreign=Foreign(
        "Adagrad",
        {"sum": "sum"},
        import_values=_import_values,
        export_values=_export_values,
        in_torch=True,
        torch_positional=("foreach",),
        torch_starts_with_state=True,
        bitsandbytes_state1=("sum",),
        bitsandbytes_group=_bitsandbytes_group,
    ),
    doc=Description(
        summary="Divides each gradient by the root of the sum of its squares, as "
        "`torch.optim.Adagrad`.",
        equations="""
            g ← g + weight_decay · p
            s ← s + g²
            p ← p − lr / (1 + (t − 1) lr_decay) · g / (√s + eps)
        """,
        arguments={
            "lr": LR,
            "lr_decay": "How fast the learning rate falls with the step count t.",
            "weight_decay": L2_PENALTY,
            "initial_accumulator_value": "The value that s starts from.",
            "eps": "Added to the denominator. A value under 2⁻⁶³ acts as that.",
        },
        paper="Duchi, Hazan and Singer, 2011. Adaptive Subgradient Methods for Online Learning and "
        "Stochastic Optimization.",
    ),
)
