"""optax's optimizers, each as the chain that optax makes, with its stateful stages compressed."""

from typing import Any, TypeAlias, Unpack

import optax

from . import scalings
from .options import Options, StageConfig, decay_rate, refuse_dtypes, with_options
from .scalings import Rate
from .transformation import optimizer

Transformation: TypeAlias = optax.GradientTransformationExtraArgs
#: A tree of booleans that is a prefix of the parameters', or a function that gives one.
Mask = Any


def decay_and_descent(
    learning_rate: Rate, weight_decay: Rate, mask: Mask
) -> tuple[optax.GradientTransformation, ...]:
    """Return the stage that adds the weight decay, and the one that multiplies by −lr."""
    return optax.add_decayed_weights(weight_decay, mask), optax.scale_by_learning_rate(
        learning_rate
    )


@with_options
def adam(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.adam` with compressed state. The update is −lr · m̂ / (√(v̂ + eps_root) + eps)."""
    refuse_dtypes(mu_dtype=mu_dtype)
    config = StageConfig.of(options)
    scaling = scalings.scale_by_adam(config, b1, b2, eps, eps_root, nesterov)
    return optimizer(config, scaling, optax.scale_by_learning_rate(learning_rate))


@with_options
def adamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.adamw` with compressed state: `adam`'s update, less lr · weight_decay · p.

    Example:
        >>> import jax.numpy as jnp, optax, slimstep.jax
        >>> params = {"w": jnp.ones((8, 8))}
        >>> tx = slimstep.jax.adamw(1e-3, state="int8")
        >>> updates, state = tx.update({"w": 2 * params["w"]}, tx.init(params), params)
        >>> bool((optax.apply_updates(params, updates)["w"] < 1).all())
        True
    """
    refuse_dtypes(mu_dtype=mu_dtype)
    config = StageConfig.of(options)
    scaling = scalings.scale_by_adam(config, b1, b2, eps, eps_root, nesterov)
    return optimizer(config, scaling, *decay_and_descent(learning_rate, weight_decay, mask))


@with_options
def nadam(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    *,
    nesterov: bool = True,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.nadam` with compressed state: `adam` with Nesterov's momentum."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov, **options)


@with_options
def nadamw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    *,
    nesterov: bool = True,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.nadamw` with compressed state: `adamw` with Nesterov's momentum."""
    arguments = b1, b2, eps, eps_root, mu_dtype, weight_decay, mask
    return adamw(learning_rate, *arguments, nesterov=nesterov, **options)


@with_options
def amsgrad(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    bias_correction_mu: bool = True,
    bias_correction_nu: bool = True,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.amsgrad` with compressed state: `adam` with the running maximum of v̂."""
    refuse_dtypes(mu_dtype=mu_dtype)
    config, debias = StageConfig.of(options), (bias_correction_mu, bias_correction_nu)
    scaling = scalings.scale_by_amsgrad(config, b1, b2, eps, eps_root, *debias)
    return optimizer(config, scaling, optax.scale_by_learning_rate(learning_rate))


@with_options
def radam(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    threshold: float = 5.0,
    *,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.radam` with compressed state: momentum alone, until v̂ can be trusted."""
    config = StageConfig.of(options)
    scaling = scalings.scale_by_radam(config, b1, b2, eps, eps_root, threshold, nesterov)
    return optimizer(config, scaling, optax.scale_by_learning_rate(learning_rate))


@with_options
def adamax(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.adamax` with compressed state: u = max(b2 · u, abs(g) + eps), and −lr · m̂ / u."""
    config = StageConfig.of(options)
    scaling = scalings.scale_by_adamax(config, b1, b2, eps)
    return optimizer(config, scaling, optax.scale_by_learning_rate(learning_rate))


@with_options
def adamaxw(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: Rate = 1e-4,
    mask: Mask = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.adamaxw` with compressed state: `adamax`'s update, less lr · weight_decay · p."""
    config = StageConfig.of(options)
    scaling = scalings.scale_by_adamax(config, b1, b2, eps)
    return optimizer(config, scaling, *decay_and_descent(learning_rate, weight_decay, mask))


@with_options
def ademamix(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    b3: Rate = 0.9999,
    alpha: Rate = 5.0,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.contrib.ademamix` with compressed state: `adamw` with alpha times a slow average."""
    refuse_dtypes(mu_dtype=mu_dtype)
    config = StageConfig.of(options)
    scaling = scalings.scale_by_ademamix(config, b1, b2, b3, alpha, eps, eps_root)
    return optimizer(config, scaling, *decay_and_descent(learning_rate, weight_decay, mask))


@with_options
def lamb(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-6,
    eps_root: float = 0.0,
    weight_decay: Rate = 0.0,
    mask: Mask = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.lamb` with compressed state: `adamw`'s update, scaled to a norm of lr · ‖p‖."""
    config = StageConfig.of(options)
    scaling = scalings.scale_by_adam(config, b1, b2, eps, eps_root, is_linear=False)
    decayed, descent = decay_and_descent(learning_rate, weight_decay, mask)
    return optimizer(config, scaling, decayed, optax.scale_by_trust_ratio(), descent)


@with_options
def lion(
    learning_rate: Rate,
    b1: float = 0.9,
    b2: float = 0.99,
    mu_dtype: Any = None,
    weight_decay: Rate = 1e-3,
    mask: Mask = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.lion` with compressed state. The direction is sign(b1 · m + (1 − b1) · g)."""
    refuse_dtypes(mu_dtype=mu_dtype)
    config = StageConfig.of(options)
    scaling = scalings.scale_by_lion(config, b1, b2)
    return optimizer(config, scaling, *decay_and_descent(learning_rate, weight_decay, mask))


def _momentum(
    config: StageConfig, momentum: Any, nesterov: bool, learning_rate: Rate = None
) -> optax.GradientTransformation:
    if momentum is None:
        return optax.identity()
    return scalings.trace(config, momentum, nesterov, learning_rate)


@with_options
def sgd(
    learning_rate: Rate,
    momentum: float | None = None,
    nesterov: bool = False,
    accumulator_dtype: Any = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.sgd` with compressed state: m = momentum · m + g, and the update is −lr · m."""
    refuse_dtypes(accumulator_dtype=accumulator_dtype)
    config = StageConfig.of(options)
    stages = _momentum(config, momentum, nesterov), optax.scale_by_learning_rate(learning_rate)
    return optimizer(config, *stages, widen_gradients=momentum is None)


@with_options
def lars(
    learning_rate: Rate,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: float = 0.001,
    eps: float = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: float = 0.9,
    nesterov: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.lars` with compressed state. Momentum applies after the learning rate."""
    config = StageConfig.of(options)
    decayed, descent = decay_and_descent(learning_rate, weight_decay, weight_decay_mask)
    trust = optax.scale_by_trust_ratio(trust_coefficient=trust_coefficient, eps=eps)
    trace = scalings.trace(config, momentum, nesterov, learning_rate)
    stages = decayed, optax.masked(trust, trust_ratio_mask), descent, trace
    return optimizer(config, *stages, widen_gradients=True)


@with_options
def rmsprop(
    learning_rate: Rate,
    decay: float = 0.9,
    eps: float = 1e-8,
    initial_scale: float = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: float | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.rmsprop` with compressed state: −lr · g / √(v + eps), and then any momentum."""
    config, flags = StageConfig.of(options), (eps_in_sqrt, centered, bias_correction)
    rate = decay_rate(decay, "decay", 0.9)
    return optimizer(
        config,
        scalings.scale_by_rms(config, rate, eps, initial_scale, *flags),
        optax.scale_by_learning_rate(learning_rate),
        _momentum(config, momentum, nesterov, learning_rate),
    )


@with_options
def adagrad(
    learning_rate: Rate,
    initial_accumulator_value: float = 0.1,
    eps: float = 1e-7,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.adagrad` with compressed state. The update is −lr · g / √(initial + Σ g² + eps)."""
    config = StageConfig.of(options)
    scaling = scalings.scale_by_rss(config, initial_accumulator_value, eps)
    return optimizer(config, scaling, optax.scale_by_learning_rate(learning_rate))


@with_options
def adadelta(
    learning_rate: Rate = None,
    rho: float = 0.9,
    eps: float = 1e-6,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = None,
    **options: Unpack[Options],
) -> Transformation:
    """`optax.adadelta` with compressed state: −lr · g · RMS(earlier directions) / RMS(g)."""
    config = StageConfig.of(options)
    decayed, descent = decay_and_descent(learning_rate, weight_decay, weight_decay_mask)
    scaling = scalings.scale_by_adadelta(config, rho, eps)
    return optimizer(config, decayed, scaling, descent, widen_gradients=True)
