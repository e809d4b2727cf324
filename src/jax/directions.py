"""Stages that keep the moments of one of the core's rules, and return optax's direction from them."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import optax

from ..core.arrays import Array, Namespace, Scalar
from ..core.kernels.ops import is_number
from ..core.rules.hyperparameters import Hyper, default_hyperparameters, split_plain_values
from ..core.rules.rule import Moments, Rule
from .conversion import MomentOrigin
from .options import StageConfig
from .portable import Scalars
from .stage import Stage, flat_scalars

#: A stage gives this scalar to replace its rule's `offset`.
ROOT_OFFSET = "root_offset"
#: A stage gives this scalar if m's weight in the direction, "m_weight", differs in later steps.
LATER_WEIGHT = "later_m_weight"


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The moments of one of the core's rules, with the direction that optax takes from them."""

    rule: Rule
    #: `(xp, grad, old, new, h)` gives the direction from the old and the new moments.
    direction: Callable[[Namespace, Array, Moments, Moments, Hyper], Array]
    #: `(xp, grad, old, h)` gives the new moments, if they do not advance as the rule's do.
    advance: Callable[[Namespace, Array, Moments, Hyper], Moments] | None = None


def _root_offset(xp: Namespace, h: Hyper) -> Scalar:
    return h.root_offset


@functools.cache
def _as_rule(scaling: Scaling, scalars: tuple[str, ...]) -> Rule:
    """Return a rule whose new weights are the direction, and whose `h` has all of these scalars."""
    rule, advance = scaling.rule, scaling.advance

    def update(xp: Namespace, _: Array, grad: Array, old: Moments, h: Hyper) -> Any:
        new = advance(xp, grad, old, h) if advance else rule.update(xp, 0.0, grad, old, h)[1]
        return scaling.direction(xp, grad, old, new, h), new

    def momentum_term(xp: Namespace, _: Array, grad: Array, new: Moments, h: Hyper) -> Array:
        """Minus the part of the direction that is due to m, with its weight in later steps."""
        h = copy.copy(h)
        h.m_weight, h.grad_weight = getattr(h, LATER_WEIGHT, h.m_weight), 0.0
        new = {name: x for name, x in new.items() if name != "slow"}
        return -scaling.direction(xp, 0.0, new, new, h)

    return dataclasses.replace(
        rule,
        update=update,
        linear_in={"m": momentum_term} if rule.linear_in else {},
        defaults={**{name: 0.0 for name in scalars if "." not in name}, **rule.defaults},
        offset=_root_offset if ROOT_OFFSET in scalars else rule.offset,
        matrix=None,
    )


def compressed(
    scaling: Scaling,
    config: StageConfig,
    hyper: Mapping[str, Any],
    source: MomentOrigin,
    scalars: Callable[[Array], Scalars] = lambda count: {},
) -> optax.GradientTransformation:
    """Return a stage that turns gradients into directions of at least float32.

    `hyper` has hyperparameters of the scaling's rule, which may be traced. `scalars` gives others,
    or replaces those, from the step's number, counted from 1.
    """
    # Where the layout of the state is decided, the rule's default stands in for a traced value.
    defaults = default_hyperparameters(scaling.rule)
    plain = {
        name: jax.tree.map(lambda x, default: x if is_number(x) else default, x, defaults[name])
        for name, x in hyper.items()
    }
    given = {name: x for name, x in flat_scalars(hyper).items() if not isinstance(x, bool)}
    return Stage(
        scaling.rule,
        split_plain_values(scaling.rule, defaults | plain),
        config,
        lambda count: {**given, **scalars(count)},
        source,
        functools.partial(_as_rule, scaling),
    ).transformation()
