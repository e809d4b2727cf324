"""Any `slimstep.Rule` as an optax transformation."""

from typing import Any

import jax
import numpy as np
from array_api_compat import array_namespace

from ..core.arrays import Array
from ..core.kernels.ops import Ops
from ..core.quantization.formats import StateOption
from ..core.rules.hyperparameters import default_hyperparameters, split_hyperparameters
from ..core.rules.rule import Rule, check_elementwise
from .aliases import Transformation
from .conversion import MomentOrigin
from .options import DEFAULTS, Options, StageConfig, document_options
from .portable import Scalars
from .scalings import Rate, at_step
from .stage import Stage, flat_scalars
from .transformation import optimizer


def _varies(value: object) -> bool:
    return callable(value) or isinstance(value, jax.Array)


def _stand_in(value: Any, default: Any) -> Any:
    """Return a number for a scheduled or traced value. It is not 0, so a momentum has its state."""
    is_sequence = isinstance(default, tuple) and isinstance(value, (tuple, list))
    if is_sequence and len(value) == len(default):
        return tuple(_stand_in(x, usual or 0.0) for x, usual in zip(value, default))
    return (default or 0.5) if isinstance(default, float) and _varies(value) else value


@document_options
def from_rule(
    rule: Rule,
    learning_rate: Rate,
    *,
    state: StateOption = DEFAULTS["state"],
    min_size: int | None = None,
    shards: int | None = None,
    backend: str | None = None,
    seed: int | None = None,
    **hyperparameters: Any,
) -> Transformation:
    """Return a transformation that steps as the rule does. Its `update` needs the parameters.

    `learning_rate` is the rule's `lr`, or None for its default. The rule's other hyperparameters go
    by their names. A float among them may be a schedule or a traced array.

    Example:
        >>> import jax.numpy as jnp, slimstep, slimstep.jax
        >>> params = {"w": jnp.ones((8, 8))}
        >>> tx = slimstep.jax.from_rule(slimstep.AdamW.rule, 1e-3, betas=(0.9, 0.95))
        >>> updates, state = tx.update(params, tx.init(params), params)
    """
    if not isinstance(rule, Rule):
        raise TypeError(f"rule must be a slimstep.Rule, such as slimstep.AdamW.rule; got {rule!r}")
    # `optax.inject_hyperparams` passes `**hyperparameters` on as one dict of that name.
    given = {**hyperparameters.pop("hyperparameters", {}), **hyperparameters}
    if "lr" in given:
        raise TypeError("the rule's lr is the argument learning_rate")
    given |= {} if learning_rate is None else {"lr": learning_rate}
    defaults = default_hyperparameters(rule)
    if unknown := given.keys() - {*rule.defaults, "maximize"}:
        raise TypeError(
            f"{rule.name} has no option {min(unknown)!r}; it has {', '.join(rule.defaults)}"
        )
    plain = {name: _stand_in(x, defaults[name]) for name, x in given.items()}
    hyper = split_hyperparameters(rule, defaults | plain)
    with jax.ensure_compile_time_eval(), np.errstate(all="ignore"):
        check_elementwise(rule, hyper, Ops(array_namespace(np.zeros(0))))
    varying = {n: x for n, x in flat_scalars(given).items() if n in hyper.scalars and _varies(x)}

    def scalars(count: Array) -> Scalars:
        return {name: at_step(x, count) for name, x in varying.items()}

    options = Options(state=state, min_size=min_size, shards=shards, backend=backend, seed=seed)
    config = StageConfig.of(options)
    return optimizer(config, Stage(rule, hyper, config, scalars, MomentOrigin({})).transformation())
