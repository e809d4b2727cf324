"""optax's schedule-free AdamW.

The weights are the paper's y. As in the core's rule, its z is stored as `lead` = z − y, in at least
16 bits.
"""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from ..core.arrays import Array, Namespace, Scalar
from ..core.quantization.formats import describe_states
from ..core.rules import SCHEDULE_FREE_ADAMW
from ..core.rules.hyperparameters import Hyper
from ..core.rules.rule import Moments, Rule
from ..core.rules.schedule_free import averaged_step, lead_to_average
from . import scalings
from .aliases import Transformation, decay_and_descent
from .conversion import MomentOrigin
from .directions import Scaling, compressed
from .options import Options, StageConfig, decay_rate, number, refuse_dtypes, with_options
from .scalings import Rate
from .states import ScheduleFreeState
from .storage import decode
from .transformation import optimizer


def _average(
    xp: Namespace, param: Array, z_step: Array, state: Moments, h: Hyper
) -> tuple[Array, Moments]:
    change, lead = averaged_step(state["lead"], -z_step, h.b1, h.share)
    return param + change, {"lead": lead}


_STATES = {"lead": SCHEDULE_FREE_ADAMW.states["lead"]}  # type: ignore[index]
_AVERAGING = Scaling(
    Rule("schedule_free", _average, states=_STATES, defaults={"b1": 0.9, "share": 1.0}),
    lambda xp, z_step, old, new, h: _average(xp, 0.0, z_step, old, h)[0],
)


def _schedule_free(
    config: StageConfig, base: Transformation, learning_rate: Rate, b1: Scalar, power: Scalar
) -> Transformation:
    def averaging(share: Scalar) -> optax.GradientTransformation:
        return compressed(
            _AVERAGING, config, {"b1": b1, "share": share}, MomentOrigin({"lead": "lead"})
        )

    first = averaging(1.0)

    def init(params: Any) -> ScheduleFreeState:
        scalars = jnp.array(b1, float), jnp.zeros(()), jnp.zeros(())
        return ScheduleFreeState(*scalars, base.init(params), first.init(params))

    def update(grads: Any, state: ScheduleFreeState, params: Any = None, **extra_args: Any) -> Any:
        # optax weighs a step by the learning rate of the next.
        count = optax.safe_increment(state.lead.count)
        max_lr = jnp.maximum(state.max_lr, scalings.at_step(learning_rate, count + 1))
        weight_sum = state.weight_sum + max_lr**power
        share = max_lr**power / jnp.where(weight_sum > 0, weight_sum, 1.0)
        z_steps, inner = base.update(grads, state.base_optimizer_state, params, **extra_args)
        updates, lead = averaging(share).update(z_steps, state.lead)
        return updates, ScheduleFreeState(jnp.array(b1, float), weight_sum, max_lr, inner, lead)

    return optax.GradientTransformationExtraArgs(init, update)


@with_options
def schedule_free_adamw(
    learning_rate: Rate = 0.0025,
    warmup_steps: int | None = None,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: Rate = 0.0,
    weight_lr_power: float = 2.0,
    state_dtype: Any = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.contrib.schedule_free_adamw` with compressed state.

    Evaluate the model with `schedule_free_eval_params`.
    """
    refuse_dtypes(state_dtype=state_dtype)
    config, b1 = StageConfig.of(options), decay_rate(b1, "b1", 0.9, 1)
    if isinstance(b1, float) and b1 == 0:
        raise ValueError("b1 must be above 0, or the weights say nothing of their average")
    if warmup_steps is not None:
        learning_rate = optax.warmup_constant_schedule(0, learning_rate, warmup_steps)
    rate = decay_rate(b2, "b2", 0.999)
    base = optax.chain(
        scalings.scale_by_rms(config, rate, eps, eps_in_sqrt=False, bias_correction=True),
        *decay_and_descent(learning_rate, weight_decay, None),
    )
    power = number(weight_lr_power, "weight_lr_power")
    return optimizer(config, _schedule_free(config, base, learning_rate, b1, power))


def _is_state(node: object) -> bool:
    return isinstance(node, ScheduleFreeState)


def _averages(state: ScheduleFreeState, params: Any) -> Any:
    def average(param: Array, *parts: Any) -> Array:
        if isinstance(parts[0], optax.MaskedNode) or not jnp.issubdtype(param.dtype, jnp.floating):
            return param
        arrays = dict(zip(state.lead.arrays, parts))
        lead = decode(describe_states(_STATES), arrays, 0.0, param)["lead"]
        return (param + lead_to_average(state.b1) * lead).astype(param.dtype)

    return jax.tree.map(average, jax.tree.map(jnp.asarray, params), *state.lead.arrays.values())


def schedule_free_eval_params(state: Any, params: Any) -> Any:
    """Return the average of the weights, for evaluating a model trained by `schedule_free_adamw`.

    Args:
        state: The state of that optimizer, or of a transformation that contains it.
        params: The weights that are being trained.
    """
    states = list(filter(_is_state, jax.tree.leaves(state, is_leaf=_is_state)))
    if not states:
        raise ValueError("expected the state of slimstep.jax.schedule_free_adamw")
    for it in states:
        params = _averages(it, params)
    return params
