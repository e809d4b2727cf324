"""Joins stages into an optimizer that computes in float32 and rounds 16-bit weights without bias."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import optax

from ..core.arrays import Array, Scalar, dtype_name
from ..core.kernels.ops import Ops
from ..core.quantization.rounding import MAX_STREAMS, TICKS, Dither, round_to_16_bits
from .conversion import Conversion, Pending, is_converting
from .options import StageConfig
from .portable import flat_index

_NARROW = ("float16", "bfloat16")


class OptimizerState(NamedTuple):
    """The number of steps taken, and the stages' states, in the order that optax has them."""

    step: Array
    inner: Any


def widened(x: Array) -> Array:
    """A 16-bit float as a float32, and anything else as it is."""
    return x.astype(jnp.float32) if str(jnp.result_type(x)) in _NARROW else x


def _finite(grad: Array) -> Array:
    grad = widened(grad)
    return jnp.where(jnp.isfinite(grad * grad), grad, 0)


class _RowOps(Ops):
    """Gives noise to a tensor in its own shape, with each row taken as a block."""

    def __init__(self, shape: tuple[int, ...], key: Scalar) -> None:
        super().__init__(jnp, jax.lax.bitcast_convert_type)
        self._columns = flat_index(shape[-1:])
        self.block_key = flat_index((*shape[:-1], 1) if shape else ()) + key

    def position(self, window: Array, length: int) -> Array:
        return window + self._columns


def _rounded_update(update: Array, param: Array, key: Scalar, step: Array) -> Array:
    """The update that takes a 16-bit weight to the stochastic rounding of its new value.

    It is exact in the weight's own dtype too, unless the weight is at least halved or doubled.
    """
    ops, old = _RowOps(param.shape, key), widened(param)
    dither = Dither.streams(ops, step % TICKS, 0, MAX_STREAMS)[-1]
    new = round_to_16_bits(ops, old + update.astype(old.dtype), dtype_name(param), dither)
    return jnp.where(jnp.isfinite(update), new - old, update)


def optimizer(
    config: StageConfig, *stages: optax.GradientTransformation, masks_first: bool = True
) -> optax.GradientTransformationExtraArgs:
    """The stages in a chain, or a lone one as it is.

    `masks_first` says that the first stage is a compressed one, which takes 16-bit gradients and
    masks non-finite elements. Otherwise they are widened, and such elements made zero, beforehand.
    """
    chain = optax.chain(*stages) if stages[1:] else optax.with_extra_args_support(stages[0])

    def init(params: Any) -> Any:
        inner = chain.init(params)

        def convert(old: Conversion) -> OptimizerState:
            states = old.fill_optimizer(inner)
            counts = optax.tree.get_all_with_path(states, "count")
            return OptimizerState(jnp.array(counts[0][1] if counts else 0, jnp.int32), states)

        return (
            Pending(convert) if is_converting() else OptimizerState(jnp.zeros((), "int32"), inner)
        )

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
        given = updates if masks_first else jax.tree.map(_finite, updates)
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
