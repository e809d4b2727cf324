"""The named tuples of an optimizer's state. Checkpoints store their fields, and pickles their names."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from ..core.arrays import Array


class OptimizerState(NamedTuple):
    """The number of steps taken, and the states of the stages, in the order that optax has them."""

    step: Array
    inner: Any


class _MomentFields(NamedTuple):
    count: Array
    #: What was added to √v before m was divided by it and stored.
    offset: Array
    #: Codes and scales by name, each a tree like the parameters.
    arrays: dict[str, Any]


class CompressedMoments(_MomentFields):
    """The state of one stage. The arrays' dtypes and shapes tell their format and their blocks."""

    #: Converts another optimizer's state to this stage's, for `from_optax_state`, which cannot reach
    #: a stage inside optax's wrappers in any other way. Only the object that `init` returns has it.
    convert: Callable[[Any, Any], "CompressedMoments"] | None = None

    def __getstate__(self) -> None:
        """Keep `convert` out of pickles."""

    def by_parameter(self) -> list[Mapping[str, Array]]:
        """Return the arrays of each parameter, in the order of the tree's leaves."""
        columns = map(jax.tree.leaves, self.arrays.values())
        return [dict(zip(self.arrays, row)) for row in zip(*columns)]


class ScheduleFreeState(NamedTuple):
    """optax's state of the same name, with the compressed z − y in place of z."""

    b1: Array
    weight_sum: Array
    max_lr: Array
    base_optimizer_state: Any
    lead: CompressedMoments


def dotted_name(path: Any) -> str:
    """Return a parameter's name. Flax keeps it in the attribute `value` of a box, which is left out."""
    path = path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path
    return jax.tree_util.keystr(path, simple=True, separator=".") or "param"
