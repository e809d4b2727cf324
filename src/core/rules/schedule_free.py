"""The rule of `slimstep.ScheduleFreeAdamW`.

The weights are the paper's y. Its z is stored as `lead` = z − y, which is small beside the weights,
and so keeps more digits of each step. The sum of the averaging weights is stored as `count`, in units
of the latest one, so that float32 adds it up exactly while they are equal.
"""

from ..arrays import Array, Namespace, Scalar
from ..checks import as_float, is_count
from ..quantization.formats import State
from .adam import EPS, normalised, offset
from .description import DECOUPLED_DECAY, LR, Description
from .foreign import Entries, Foreign
from .hyperparameters import Hyper
from .rule import Moments, Rule


def _power(xp: Namespace, base: Scalar, exponent: Scalar) -> Scalar:
    positive = xp.exp(exponent * xp.log(xp.maximum(base, 2.0**-126)))
    return xp.where(base > 0, positive, xp.where(exponent == 0, 1.0, 0.0))


def schedule_free_adamw(
    xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    beta1, beta2 = h.betas
    lr = h.lr * xp.minimum(h.step / max(h.warmup_steps, 1), 1.0)
    peak = xp.maximum(state["peak"], _power(xp, lr, h.weight_lr_power))
    ageing = _power(xp, (h.step - 1) / h.step, h.r)
    count = state["count"] * ageing * (state["peak"] / xp.maximum(peak, 2.0**-126)) + 1
    share = xp.where(peak > 0, 1 / count, 0.0)

    v = beta2 * state["v"] + (1 - beta2) * (grad * grad)
    update = normalised(xp, grad, {"v": v}, h, lr) + lr * h.weight_decay * param
    change, lead = averaged_step(state["lead"], update, beta1, share)
    return param + change, {"v": v, "lead": lead, "peak": peak, "count": count}


def averaged_step(lead: Array, descent: Array, beta1: Scalar, share: Scalar) -> tuple[Array, Array]:
    """Return the change of y and the new `lead`, when z falls by `descent` and gets `share` of x."""
    lead = lead - beta1 * descent
    return share * lead - (1 - beta1) * descent, lead - share * lead


def lead_to_average(beta1: float) -> float:
    """The multiple of `lead` that takes the weights to their average x."""
    return 1 - 1 / beta1


def _check(h: Hyper) -> None:
    if h.betas[0] == 0:
        raise ValueError("betas[0] must be above 0, or the weights say nothing of their average")
    if getattr(h, "ema", None) is not None:
        raise ValueError("a schedule-free rule takes no ema: eval() gives its own average")
    if not is_count(h.warmup_steps):
        raise ValueError(f"warmup_steps must be an integer >= 0, got {h.warmup_steps!r}")
    as_float(h.weight_lr_power, "weight_lr_power", 0)


def _import_entries(state: Entries, group: Entries) -> Entries:
    """The `schedulefree` package keeps its counts in the group."""
    peak = max(float(group["lr_max"]), 0.0) ** float(group["weight_lr_power"])
    latest = max(group["k"], 1) ** float(group["r"]) * peak
    count = float(group["weight_sum"]) / latest if latest else 0.0
    return {"step": group["k"], "peak": peak, "count": count}


def _import_values(xp: Namespace, values: dict[str, Array], h: Hyper) -> None:
    if not h.train_mode:  # The weights were the average x, and z − y = β₁ (z − x).
        values["lead"] = values["lead"] * h.betas[0]


SCHEDULE_FREE_ADAMW = Rule(
    "schedule_free_adamw",
    schedule_free_adamw,
    states={
        "v": State("magnitude"),
        "lead": State("average", min_bits=16),
        "peak": State("scalar"),
        "count": State("scalar"),
    },
    defaults={
        "lr": 2.5e-3,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "warmup_steps": 0,
        "r": 0.0,
        "weight_lr_power": 2.0,
    },
    check=_check,
    offset=offset,
    lead_state="lead",
    foreign=Foreign(
        "ScheduleFreeAdamW",
        {"v": "exp_avg_sq", "lead": "z", "peak": "peak", "count": "count"},
        includes_weights=("lead",),
        decoupled_decay=True,
        import_entries=_import_entries,
        import_values=_import_values,
        torch_positional=("foreach",),
    ),
    doc=Description(
        summary="AdamW that averages its iterates and needs no schedule, as "
        "`schedulefree.AdamWScheduleFree`.",
        equations="""
            v ← β₂ v + (1 − β₂) g²,  v̂ = v / (1 − β₂ᵗ)
            z ← z − lr (g / (√v̂ + eps) + weight_decay · p)
            x ← the mean of all z, weighted by tʳ · (the largest lr so far)^weight_lr_power
            p ← β₁ x + (1 − β₁) z     (whatever lr is; between eval() and train(), p = x)
        """,
        arguments={
            "lr": LR,
            "betas": "The weight of the average in p, and the decay rate of v.",
            "eps": EPS,
            "weight_decay": DECOUPLED_DECAY,
            "warmup_steps": "The steps over which the learning rate rises linearly.",
            "r": "The power of the step count in the average's weights.",
            "weight_lr_power": "The power of the learning rate in them.",
        },
        paper="Defazio et al., 2024. The Road Less Scheduled. arXiv:2405.15682.",
    ),
)
