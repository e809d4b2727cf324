"""What a front end hands to the engine for one step."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..arrays import Array
from ..gradients.scaler import LossScaler
from ..kernels.ops import is_number
from ..options import STATE_OPTIONS, StateConfig, StepOptions
from ..rules.hyperparameters import StaticConfig, default_hyperparameters, split_hyperparameters
from ..rules.rule import Rule
from ..runtime.executor import Scalars
from ..runtime.sharding import Shard
from ..state.param_state import ParamState


class GroupConfig(NamedTuple):
    """The settings of a parameter group that a plan is compiled for."""

    rule: Rule
    static: StaticConfig
    state: StateConfig


@dataclass(slots=True)
class StepInputs:
    """One step's inputs. The sequences from `names` to `shards` have an entry per parameter."""

    names: Sequence[str]
    #: A parameter that cannot be written is replaced here by its new value.
    params: list[Array]
    #: Each is an array, a `GradientSum` or None.
    grads: Sequence[Array | None]
    #: None or an empty state for a parameter that has not been stepped.
    states: list[ParamState | None]
    #: Indices into `configs` and `scalars`.
    groups: Sequence[int]
    shards: Sequence[Shard | None] | None
    configs: Sequence[GroupConfig]
    #: Each group's float hyperparameters. "lr" may be an array.
    scalars: Sequence[Scalars]
    options: StepOptions
    #: Called with a parameter's index and its first state, which the front end keeps.
    store: Callable[[int, ParamState], None]
    scaler: LossScaler | None = None
    #: For stored gradients, the number that their sums are divided by, apart from any loss scale.
    divisor: float | None = None


class GroupReader:
    """Reads one parameter group at each step, and validates it again only if it has changed."""

    def __init__(self, rule: Rule) -> None:
        self.rule = rule
        self._defaults = default_hyperparameters(rule)
        self._seen: tuple[Any, ...] = ()
        self._result: tuple[GroupConfig, Scalars]

    def read(
        self,
        group: Mapping[str, Any],
        defaults: Mapping[str, Any],
        state_config: Callable[[Mapping[str, Any]], StateConfig],
    ) -> tuple[GroupConfig, Scalars]:
        """Return a group's config and scalars. `defaults` has the state options that it may lack."""
        state = [group.get(name, defaults[name]) for name in STATE_OPTIONS]
        values = *map(group.get, self._defaults, self._defaults.values()), *state
        if self._seen and all(map(operator.is_, values, self._seen)):
            return self._result
        self._seen, given = (), dict(zip(self._defaults, values))
        lr = given.get("lr")
        lr_stays = isinstance(self.rule.defaults.get("lr"), float) and _is_array(lr)
        if lr_stays:  # Reading it might wait for a GPU, so the plan decides whether to.
            given["lr"] = self.rule.defaults["lr"]
        static, scalars = split_hyperparameters(self.rule, given)
        config = GroupConfig(self.rule, static, state_config(group))
        self._result = config, {**scalars, "lr": lr} if lr_stays else scalars
        # A dict of formats can change without being replaced.
        is_constant = not (lr_stays or isinstance(config.state.state, dict))
        if is_constant and all(map(_is_immutable, given.values())):
            self._seen = values
        return self._result


class GroupReaders(dict[tuple[int, Rule], GroupReader]):
    """An optimizer's `GroupReader`s by group number and rule, each made at its first use."""

    def __missing__(self, key: tuple[int, Rule]) -> GroupReader:
        return self.setdefault(key, GroupReader(key[1]))


def _is_array(value: object) -> bool:
    return not is_number(value) and hasattr(value, "shape")


def _is_immutable(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(is_number, value))
    return value is None or isinstance(value, (float, int, str))
