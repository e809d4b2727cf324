"""The part of an optimizer that both front ends share: groups, estimates and averaged weights."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from .arrays import Array, bytes_of
from .checks import float_dtype
from .groups import ResolvedGroup
from .options import STATE_OPTIONS, StateConfig
from .quantization.formats import EMA, check_state_names, parse_states
from .quantization.rounding import noise_key
from .rules.hyperparameters import export_hyperparameters, split_plain_values
from .rules.rule import Rule
from .rules.schedule_free import lead_to_average
from .runtime.device import chosen_backend, device_of
from .runtime.executor import Scalars
from .runtime.placement import Place
from .runtime.sharding import Shard
from .standstill import StandstillWatch
from .state.averaging import check_movable, shift_weights
from .state.backup import WeightBackup
from .state.estimate import MemoryEstimate, estimate_state
from .state.layout import StateLayout, state_layout
from .state.param_state import ParamState, memory_savings, new_state
from .state.placement import place_arrays, reserve
from .step.engine import Engine
from .step.inputs import GroupConfig, GroupReaders
from .step.report import StepReport, snapshot_report


class Parameter(NamedTuple):
    """One of an optimizer's parameters, as a front end presents it."""

    #: The key of its state in the front end: its name, or the tensor itself.
    key: Any
    name: str
    #: The index of its group.
    group: int
    #: Its weights, or this process's shard of them.
    array: Array
    shard: Shard | None = None
    is_trained: bool = True

    def layout(self, config: GroupConfig) -> StateLayout:
        """Return the layout that its state needs. Only the weights' shape and dtype are read."""
        shape, dtype = tuple(self.array.shape), float_dtype(self.array, f"parameter {self.name!r}")
        rule, static, state = config
        return state_layout(
            rule, static, shape, dtype, state, name=self.name, param=self.array, shard=self.shard
        )


class Driver:
    """The base class of the optimizers for plain arrays and for torch.

    A front end implements `_resolve_groups`, `_parameter_states` and `_state_defaults`, and passes
    its parameters to the other methods.
    """

    rule: ClassVar[Rule]
    #: The default of `state`.
    default_state: ClassVar[str] = "fp32"
    #: The TypedDict of the constructor's options.
    _option_types: ClassVar[type]
    __signature__: ClassVar[inspect.Signature | None]

    #: The hyperparameters that the constructor was given. Groups of other rules take them too.
    _passed: Sequence[str] = ()
    max_grad_norm: float | None
    nonfinite: str
    backend: str | None
    seed: int
    capturable: bool
    #: The model's own weights, while it has their moving average.
    _own_weights: WeightBackup | None

    def _start(self, step_count: int) -> None:
        """Create the attributes that are not pickled, in a new or an unpickled optimizer."""
        self._engine, self._readers = Engine(step_count), GroupReaders()
        self._standstill, self._own_weights = StandstillWatch(), None
        #: The dicts of formats whose keys have been checked.
        self._checked_formats: list[object] = []

    def _resolve_groups(self) -> Sequence[ResolvedGroup]:
        """Each group's rule and settings."""
        raise NotImplementedError

    def _parameter_states(self) -> Mapping[Any, ParamState]:
        """The state of each parameter that has any, by its key."""
        raise NotImplementedError

    @property
    def _state_defaults(self) -> Mapping[str, Any]:
        """The options of the state, for the groups that do not set their own."""
        raise NotImplementedError

    @property
    def _default_format(self) -> str:
        """The format of the states that a dict of formats leaves out."""
        state = self._state_defaults["state"]
        return state if isinstance(state, str) else self.default_state

    @property
    def step_count(self) -> int:
        """The steps taken, not counting any that were skipped."""
        return self._engine.log.step_count

    @property
    def last_step(self) -> StepReport | None:
        """What the last step did; None before the first."""
        return snapshot_report(self._engine.report)

    def memory_usage(self) -> int:
        """The bytes that this process's state holds, scales and indices included."""
        return sum(state.nbytes for state in self._parameter_states().values())

    def memory_savings_vs_fp32(self) -> float:
        """The fraction of float32 state's bytes that is saved; 0.0 before there is any state."""
        return memory_savings(self._parameter_states().values())

    def _state_config(self, group: Mapping[str, Any]) -> StateConfig:
        defaults = self._state_defaults
        values = (group.get(name, defaults[name]) for name in STATE_OPTIONS)
        return StateConfig(*values, default_format=self._default_format)

    def _group_config(self, rule: Rule, group: Mapping[str, Any]) -> GroupConfig:
        """Return a group's config without checking its hyperparameters' ranges, as a step would."""
        static = split_plain_values(rule, export_hyperparameters(rule, group)).static
        return GroupConfig(rule, static, self._state_config(group))

    def _group_configs(self) -> list[GroupConfig]:
        return [self._group_config(*it) for it in self._resolve_groups()]

    def _read_group(
        self, number: int, rule: Rule, group: Mapping[str, Any]
    ) -> tuple[GroupConfig, Scalars]:
        """Return a group's config and scalars for a step. They are validated only when they change."""
        if self._own_weights:
            raise RuntimeError(
                "the weights are at their average; leave ema_weights() before a step"
            )
        read = self._readers[number, rule].read(group, self._state_defaults, self._state_config)
        if type(formats := read[0].state.state) is dict and formats not in self._checked_formats:
            self._check_state_names()
        return read

    def _check_state_names(self) -> None:
        """Raise if a dict of formats names a state that no group has."""
        configs = self._group_configs()
        statics = [
            it for config in configs for it in (config.static, config.static.unfactored) if it
        ]
        states = [it for static in statics for it in parse_states(static.states).items()]
        names = {name for name, it in states if it.is_elementwise}
        for config in configs:
            check_state_names(config.state.state, names)
        self._checked_formats = [config.state.state for config in configs]

    def _estimate(
        self,
        parameters: Iterable[Parameter],
        estimate_gradient: Callable[[Parameter], MemoryEstimate] | None,
    ) -> MemoryEstimate:
        """The memory that training takes. `estimate_gradient` is None for ordinary gradients."""
        configs, total = self._group_configs(), MemoryEstimate()
        for it in parameters:
            config, size = configs[it.group], bytes_of(it.array)
            total += MemoryEstimate(weights=size)
            if it.is_trained:
                total += estimate_state(
                    it.name, it.layout(config), config.state.offload is not None
                )
                total += (
                    estimate_gradient(it) if estimate_gradient else MemoryEstimate(gradients=size)
                )
        return total

    def _new_offloaded_states(self, parameters: Iterable[Parameter]) -> dict[Any, ParamState]:
        """Allocate the missing states of the parameters that offload theirs, all in one arena."""
        configs, present = self._group_configs(), self._parameter_states()
        backend = chosen_backend(self.backend)
        needs = [
            (it, it.layout(configs[it.group]), Place(device_of(it.array, backend), offload))
            for it in parameters
            if it.is_trained and it.key not in present
            if (offload := configs[it.group].state.placement)
        ]
        arenas = reserve((place, layout.arrays.values()) for _, layout, place in needs)
        return {
            it.key: new_state(
                layout,
                place_arrays(None, place, layout, arenas[place]),
                noise_key(self.seed, it.name),
            )
            for it, layout, place in needs
        }

    def _move_weights(self, parameters: Iterable[Parameter], to_average: bool) -> dict[Any, Array]:
        """Move a schedule-free rule's weights to their average or back, and return those that moved.

        Nothing moves unless all can. Call it while holding the engine's lock.
        """
        groups, states = self._resolve_groups(), self._parameter_states()
        moving = {
            it.key: it
            for it in parameters
            if groups[it.group][0].lead_state in states.get(it.key, ())
        }
        for key, it in moving.items():
            check_movable(it.name, it.array, states[key])
        moved, backend = {}, chosen_backend(self.backend)
        for key, it in moving.items():
            rule, group = groups[it.group]
            assert rule.lead_state
            factor = lead_to_average(float(group["betas"][0])) * (1 if to_average else -1)
            device = device_of(it.array, backend)
            moved[key] = shift_weights(device, it.array, states[key], rule.lead_state, factor)
        return moved

    def _swap_in_ema(self, parameters: Iterable[Parameter]) -> dict[Any, Array]:
        """Back up the weights, move them to their moving average, and return those that moved.

        Call it while holding the engine's lock, and call `_swap_out_ema` however it ends.
        """
        configs, states = self._group_configs(), self._parameter_states()
        if not any(it.static.has_ema for it in configs):
            raise RuntimeError("this optimizer keeps no average of the weights; give it ema=0.999")
        moving = [
            it
            for it in parameters
            if configs[it.group].static.has_ema and EMA in states.get(it.key, ())
        ]
        for it in moving:
            check_movable(it.name, it.array, states[it.key])
        devices = {it.key: device_of(it.array, chosen_backend(self.backend)) for it in moving}
        self._own_weights = WeightBackup(
            {
                it.key: (it.array, Place(devices[it.key], configs[it.group].state.placement))
                for it in moving
                if devices[it.key].writable(it.array)
            }
        )
        return {
            it.key: shift_weights(devices[it.key], it.array, states[it.key], EMA, 1.0, True)
            for it in moving
        }

    def _swap_out_ema(self, parameters: Iterable[Parameter]) -> None:
        """Give the parameters their own weights back."""
        backup, self._own_weights = self._own_weights, None
        for it in parameters:
            if backup and it.key in backup.copies:
                backup.restore(it.key, it.array, device_of(it.array, chosen_backend(self.backend)))

    def _refuse_nested_ema(self) -> None:
        if self._own_weights:
            raise RuntimeError(
                "the weights are at their average already: ema_weights() cannot nest"
            )
