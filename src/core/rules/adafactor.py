"""The rule of `slimstep.Adafactor`.

The mean of the row factors is a state of its own, "total": it is the same running average, of the
mean square of the whole matrix.
"""

from collections.abc import Mapping
from typing import Any

from ..arrays import Array, Namespace, Scalar
from ..checks import is_count
from ..quantization.formats import State
from .description import DECOUPLED_DECAY, LR, Description
from .foreign import Entries, Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule, Term, ones
from .sgd import decays

_DEFAULTS: dict[str, Any] = {
    "lr": 1e-2, "beta2_decay": -0.8, "eps": (None, 1e-3), "d": 1.0, "weight_decay": 0.0,
    "momentum": 0.0, "scale_parameter": True, "relative_step": True, "warmup_init": False,
    "min_dim_size_to_factor": 0, "as_transformers": False,
}  # fmt: skip
#: The options that torch's Adafactor lacks. It acts as they do at their defaults.
_NOT_IN_TORCH = (
    "momentum", "scale_parameter", "relative_step", "warmup_init", "min_dim_size_to_factor",
    "as_transformers",
)  # fmt: skip
_TRANSFORMERS_NAMES = {"beta1": "momentum", "clip_threshold": "d", "decay_rate": "beta2_decay"}
_FACTORS = {
    "row": State("magnitude", per="row"),
    "column": State("magnitude", per="column"),
    "total": State("magnitude", per="matrix"),
}


def square(xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper) -> Array:
    return grad * grad


def average(xp: Namespace, old: Array, new: Array, h: Hyper) -> Array:
    """A running average whose memory grows with the step count."""
    weight = xp.exp(h.beta2_decay * xp.log(h.step))
    return (1 - weight) * old + weight * new


def _as_transformers(h: Hyper) -> bool:
    # A user's rule may reuse this update without having the flag.
    return getattr(h, "as_transformers", False)


def _default_eps(xp: Namespace, param: Array, h: Hyper) -> float:
    if _as_transformers(h):
        return 1e-30
    return 2.0**-52 if param.dtype == getattr(xp, "float64", None) else 2.0**-23


def _direction(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, dict[str, Array]]:
    eps = _default_eps(xp, param, h) if h.eps[0] is None else h.eps[0]
    if "v" in state:
        new = {"v": average(xp, state["v"], grad * grad, h)}
        variance = new["v"]
    else:
        new, total = {}, xp.maximum(state["total"], xp.maximum(eps, 2.0**-126))
        variance = state["row"] / total * state["column"]
    return grad / xp.sqrt(xp.maximum(variance, xp.maximum(eps * eps, 2.0**-126))), new


def _update_term(xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper) -> Array:
    return _direction(xp, param, grad, state, h)[0]


def _weights(xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper) -> Array:
    return param


def _rms(xp: Namespace, name: str, h: Hyper) -> Scalar:
    return h.norms[name] / xp.maximum(h.norms["ones"], 1.0)


def _step_size(xp: Namespace, h: Hyper) -> Scalar:
    lr = h.lr
    if h.relative_step:
        lr = xp.minimum(1 / xp.sqrt(h.step), 1e-2 if _as_transformers(h) else lr)
    lr = xp.minimum(lr, 1e-6 * h.step) if h.warmup_init else lr
    return lr * xp.maximum(h.eps[1], _rms(xp, "weights", h)) if h.scale_parameter else lr


def adafactor(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    direction, new = _direction(xp, param, grad, state, h)
    step_size = _step_size(xp, h)
    update = step_size / xp.maximum(1.0, _rms(xp, "update", h) / h.d) * direction
    if "m" in state:
        update = new["m"] = h.momentum * state["m"] + (1 - h.momentum) * update
    decay = (step_size if _as_transformers(h) else h.lr) * h.weight_decay
    return param * (1 - decay) - update, new


def _states(h: Hyper) -> dict[str, State]:
    momentum = {"m": State("average")} if h.momentum else {}
    return momentum | (_FACTORS if h.factored else {"v": State("magnitude")})


def _momentum_term(xp: Namespace, param: Array, grad: Array, new: Moments, h: Hyper) -> Array:
    return new["m"]


def _norms(h: Hyper) -> dict[str, Term]:
    return {"update": _update_term, "ones": ones} | (
        {"weights": _weights} if h.scale_parameter else {}
    )


def _should_factor(shape: tuple[int, ...], h: Hyper) -> bool:
    return len(shape) > 1 and min(shape[-2:]) >= h.min_dim_size_to_factor


def _check(h: Hyper) -> None:
    if h.beta2_decay > 0:
        raise ValueError(f"beta2_decay must be at most 0, got {h.beta2_decay}")
    if min(h.eps[0] or 0, h.eps[1]) < 0:
        raise ValueError(f"eps must not be negative, got {h.eps}")
    if h.d <= 0:
        raise ValueError(f"d must be above 0, got {h.d}")
    if h.momentum >= 1:
        raise ValueError(f"momentum must be in [0, 1), got {h.momentum}")
    if h.warmup_init and not h.relative_step:
        raise ValueError("warmup_init=True needs relative_step=True")
    if not is_count(size := h.min_dim_size_to_factor):
        raise ValueError(f"min_dim_size_to_factor must be an integer >= 0, got {size!r}")


def _import_arguments(options: Entries) -> Entries:
    """Translate transformers' Adafactor arguments. A call that only it accepts gets its behaviour."""
    is_relative = options.get("relative_step", True)
    for theirs, ours in _TRANSFORMERS_NAMES.items():
        if (value := options.pop(theirs, None)) is not None:
            if options.get(ours, _DEFAULTS[ours]) not in (value, _DEFAULTS[ours]):
                raise ValueError(f"{theirs} and {ours} disagree; pass one of them")
            options |= {ours: value} | ({} if is_relative else {"as_transformers": True})
    if options.get("lr", 0) is None and is_relative:
        options |= {"lr": _DEFAULTS["lr"], "as_transformers": True}
    return options


def _import_group(group: Entries) -> Entries:
    as_torch = {name: _DEFAULTS[name] for name in _NOT_IN_TORCH}
    if "decay_rate" not in group:
        return group | as_torch
    return as_torch | _import_arguments(group) | {"as_transformers": True}


def _ignores_lr(group: Mapping[str, Any]) -> bool:
    return bool(group.get("as_transformers") and group["relative_step"])


def _import_entries(state: Entries, group: Entries) -> Entries:
    """Return transformers' states under torch's names and with torch's shapes."""
    if "exp_avg_sq_row" in state:
        rows, columns = state["exp_avg_sq_row"], state["exp_avg_sq_col"]
        return {"row_var": rows.unsqueeze(-1), "col_var": columns.unsqueeze(-2)}
    return {"variance": state["exp_avg_sq"]} if "exp_avg_sq" in state else {}


ADAFACTOR = Rule(
    "adafactor",
    adafactor,
    states=_states,
    defaults=_DEFAULTS,
    check=_check,
    norms=_norms,
    factors=dict.fromkeys(_FACTORS, (square, average)),
    should_factor=_should_factor,
    decays=decays,
    linear_in={"m": _momentum_term},
    foreign=Foreign(
        "Adafactor",
        {"m": "exp_avg", "v": "variance", "row": "row_var", "column": "col_var"},
        argument_types=dict.fromkeys(["lr", *_TRANSFORMERS_NAMES], float | None),
        ignores_lr=_ignores_lr,
        import_arguments=_import_arguments,
        import_group=_import_group,
        import_entries=_import_entries,
        in_torch=True,
        torch_lacks={name: (_DEFAULTS[name],) for name in _NOT_IN_TORCH},
    ),
    doc=Description(
        summary="Keeps a mean square for each row and column, as `torch.optim.Adafactor`.",
        equations="""
            row, column, total ← running means of g², which give the newest a weight of t^beta2_decay
            u = g / √(row · column / total)     (a vector has a v for each element)
            u ← u / max(1, RMS(u) / d)
            m ← momentum · m + (1 − momentum) · min(lr, 1 / √t) · max(eps[1], RMS(p)) · u
            p ← p (1 − lr · weight_decay) − m
        """,
        arguments={
            "lr": LR,
            "beta2_decay": "The exponent of the newest square's weight.",
            "eps": "The least total and the least root of a variance, and the least RMS(p). None "
            "is the machine epsilon of float32, or of float64 for such weights.",
            "d": "The largest RMS of u.",
            "weight_decay": DECOUPLED_DECAY,
            "momentum": "The decay rate of m. At 0, m is not stored.",
            "scale_parameter": "Whether steps are relative to RMS(p).",
            "relative_step": "Whether the learning rate is at most 1 / √t.",
            "warmup_init": "Whether it is also at most 10⁻⁶ t.",
            "min_dim_size_to_factor": "A matrix with fewer rows or columns has a v for each "
            "element.",
            "as_transformers": "Whether to act as transformers' Adafactor: a relative step ignores "
            "lr, weight decay is multiplied by the relative and scaled step size, and None in eps "
            "is 1e-30.",
        },
        types={"eps": tuple[float | None, float]},
        paper="Shazeer and Stern, 2018. Adafactor: Adaptive Learning Rates with Sublinear Memory "
        "Cost. arXiv:1804.04235.",
    ),
)
