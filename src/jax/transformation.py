"""Joins stages into an optimizer that computes in float32 and rounds 16-bit weights without bias."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..core.arrays import Array, Scalar, dtype_name
from ..core.kernels.ops import Ops
from ..core.quantization.formats import check_state_names
from ..core.quantization.rounding import MAX_STREAMS, TICKS, Dither, round_to_16_bits
from .options import StageConfig
from .portable import flat_index
from .states import OptimizerState

_NARROW = ("float16", "bfloat16")


def widened(x: Array) -> Array:
    """Return a 16-bit float as a float32, and anything else as it is."""
    return x.astype(jnp.float32) if str(jnp.result_type(x)) in _NARROW else x


class _RowOps(Ops):
    """Gives noise to a tensor in its own shape, with each row taken as a block."""

    def __init__(self, shape: tuple[int, ...], key: Scalar) -> None:
        super().__init__(jnp, jax.lax.bitcast_convert_type)
        self._columns = flat_index(shape[-1:])
        self.block_key = flat_index((*shape[:-1], 1) if shape else ()) + key

    def position(self, window: Array, length: int) -> Array:
        return window + self._columns


def _rounded_update(update: Array, param: Array, key: Scalar, step: Array) -> Array:
    """Return an update with which `optax.apply_updates` gives a 16-bit weight's stochastic rounding.

    An update of exactly one ulp would be rounded away if a later stage halved it. So it is stretched
    by a random factor in [1/2, e/2], which rounds to the same weight. That factor has a mean of 1,
    and exceeds 1 / 2s with probability s. If a later stage scales it by any s in [1/e, 1], the
    weight therefore moves s times as far, on average.
    """
    ops, old = _RowOps(param.shape, key), widened(param)
    *_, for_stretch, for_rounding = Dither.streams(ops, step % TICKS, 0, MAX_STREAMS)
    new = round_to_16_bits(ops, old + update.astype(old.dtype), dtype_name(param), for_rounding)
    uniform = 0.5 + for_stretch.centred(ops)
    stretched = (new - old) * jnp.clip(0.5 / uniform, 0.505, math.e / 2)
    stretched = round_to_16_bits(ops, stretched, dtype_name(param), None)
    is_same = round_to_16_bits(ops, old + stretched, dtype_name(param), None) == new
    return jnp.where(jnp.isfinite(update), jnp.where(is_same, stretched, new - old), update)


def optimizer(
    config: StageConfig, *stages: optax.GradientTransformation, widen_gradients: bool = False
) -> optax.GradientTransformationExtraArgs:
    """Return the stages as one transformation: a chain, unless there is only one.

    A compressed stage takes 16-bit gradients. If another comes first, pass `widen_gradients`.
    """
    check_state_names(config.state, config.state_names)
    chain = optax.chain(*stages) if stages[1:] else optax.with_extra_args_support(stages[0])

    def init(params: Any) -> OptimizerState:
        return OptimizerState(jnp.zeros((), jnp.int32), chain.init(params))

    def update(
        updates: Any, state: OptimizerState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, OptimizerState]:
        if not isinstance(state, OptimizerState):
            raise TypeError(
                f"the state is a {type(state).__name__}; expected that of this optimizer's init. "
                "from_optax_state converts another's"
            )
        structure: Any
        grads, structure = jax.tree.flatten(updates, is_leaf=lambda x: x is None)
        weights = [None] * len(grads) if params is None else structure.flatten_up_to(params)
        given = jax.tree.map(widened, updates) if widen_gradients else updates
        results, inner = chain.update(
            given, state.inner, jax.tree.map(widened, params), **extra_args
        )
        step, changes = optax.safe_increment(state.step), structure.flatten_up_to(results)
        for at, (change, grad, weight) in enumerate(zip(changes, grads, weights)):
            if grad is not None:
                if weight is not None and str(jnp.result_type(weight)) in _NARROW:
                    change = _rounded_update(change, weight, config.noise_key("weights", at), step)
                # `optax.apply_if_finite` needs the gradient's dtype.
                changes[at] = change.astype(
                    jnp.result_type(grad, grad if weight is None else weight)
                )
        return structure.unflatten(changes), OptimizerState(step, inner)

    return optax.GradientTransformationExtraArgs(init, update)
