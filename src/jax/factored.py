"""optax's Adafactor. Factored averages are small and stay float32; all else is compressed."""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import optax

from ..core.arrays import Array, Scalar
from . import scalings
from .aliases import Mask, Transformation
from .conversion import MomentOrigin
from .options import Options, StageConfig, number, refuse_dtypes, with_options
from .scalings import Rate
from .transformation import optimizer, widened


def _scale_by_factored_rms(
    config: StageConfig, factored: bool, exponent: Any, offset: Any, least_length: int, eps: Any
) -> optax.GradientTransformation:
    exponent, eps = number(exponent, "decay_rate"), number(eps, "eps")

    def label(x: Array) -> str:
        lengths = sorted(jnp.shape(x))
        return "factored" if factored and lengths[1:] and lengths[-2] >= least_length else "whole"

    def rate(count: Array) -> Scalar:
        return 1 - jnp.float32(count + 1 - offset) ** -exponent

    # optax averages the squares plus eps.
    source = MomentOrigin(
        {"v": "nu"}, lambda moments, _: {"v": jnp.maximum(moments["v"] - eps, 0.0)}
    )
    factors = optax.scale_by_factored_rms(factored, exponent, offset, least_length, eps)
    parts = {
        "factored": optax.GradientTransformation(
            lambda params: jax.tree.map(widened, factors.init(params)), factors.update
        ),
        "whole": scalings.scale_by_rms(config, rate, eps, source=source),
    }
    return optax.partition(parts, lambda params: jax.tree.map(label, params))


@with_options
def adafactor(
    learning_rate: Rate = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: float = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: float | None = 1.0,
    momentum: float | None = None,
    dtype_momentum: Any = jnp.float32,
    weight_decay_rate: Rate = None,
    eps: float = 1e-30,
    factored: bool = True,
    weight_decay_mask: Mask = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.adafactor`, with its momentum and its unfactored averages compressed."""
    # `optax.inject_hyperparams` takes the default for a schedule, and passes its value, an array.
    if not isinstance(dtype_momentum, jax.Array) and dtype_momentum != jnp.float32:
        refuse_dtypes(dtype_momentum=dtype_momentum)
    config, arguments = StageConfig.of(options), (decay_rate, decay_offset, min_dim_size_to_factor)
    stages = [_scale_by_factored_rms(config, factored, *arguments, eps)]
    if clipping_threshold is not None:
        stages.append(optax.clip_by_block_rms(clipping_threshold))
    if learning_rate is not None:
        stages.append(optax.scale_by_learning_rate(learning_rate, flip_sign=False))
    if multiply_by_parameter_scale:
        stages.append(optax.scale_by_param_block_rms())
    if momentum is not None:
        stages.append(scalings.ema(config, momentum))
    if weight_decay_rate is not None:
        stages.append(optax.add_decayed_weights(weight_decay_rate, weight_decay_mask))
    return optimizer(config, *stages, optax.scale(-1), widen_gradients=True)
