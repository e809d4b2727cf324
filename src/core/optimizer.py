"""The optimizer over trees of arrays."""

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from . import groups as grouping
from . import tree
from .arrays import Array
from .constructors import declare_signature, hyperparameters_of, name_arguments, with_defaults
from .driver import Driver, Parameter
from .errors import CheckpointError
from .gradients.accumulator import GradientAccumulator
from .gradients.replicas import MultiGradients, ReplicaStep
from .gradients.scaler import LossScaler
from .options import DEFAULT_OPTIONS, PlainOptions, StepOptions
from .pickling import upgrade_fields
from .quantization.formats import StateOption
from .rules import is_builtin
from .rules.hyperparameters import (
    default_hyperparameters,
    export_hyperparameters,
    validate_hyperparameters,
)
from .runtime.backend import DeviceId
from .runtime.device import Device
from .runtime.memory import location
from .runtime.placement import Place
from .state.convert import decode_state
from .state.estimate import MemoryEstimate
from .state.expansion import ExpansionBudget, check_plausible_size
from .state.layout import SPARSE, StateLayout, format_name, state_layout
from .state.param_state import ParamState
from .state.placement import StateLoad
from .state.state_dict import (
    SavedGroup,
    check_header,
    check_outline,
    check_state,
    copy_state,
    export_state_dict,
    restore_state,
)
from .step.inputs import GroupConfig, StepInputs
from .step.report import StepReport, export_report, may_have_stepped
from .step.signals import DeferredSignals
from .tree import Tree

#: The key under which every release pickles the states.
_PICKLED_STATES = "_records"


def _read_again(
    parameters: Mapping[str, Any], name: str, header: Mapping[str, Any], device: Device | None
) -> ParamState:
    """Read a checked state from a checkpoint again, and convert it as `header` says."""
    layout = StateLayout(header["format"], header["states"], tuple(header["shape"]))
    return restore_state(ParamState(parameters[name]), device, layout, shared=False)


class Optimizer(Driver):
    """An optimizer for `rule`. Hyperparameters, options and groups are attributes, read at each step."""

    state: StateOption
    min_size: int
    offload: str | None
    offload_dir: str | os.PathLike[str] | None
    master_bits: int | None
    ema: float | None
    lr: float

    _option_types = PlainOptions

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "rule"):
            declare_signature(cls, Optimizer, hyperparameters_of(cls.rule))

    def __init__(self, *args: Any, **options: Any) -> None:
        options = name_arguments(self, args, options)
        self._passed = [name for name in options if name in self.rule.defaults]
        given = with_defaults(self, options)
        groups = () if "groups" in self.rule.defaults else given.pop("groups")
        vars(self).update(given)
        vars(self).update(validate_hyperparameters(self.rule, vars(self)))
        self._groups = grouping.copy_groups(groups)
        for rule, group in self._resolve_groups():
            validate_hyperparameters(rule, group)
        StepOptions.of(self)
        self._states: dict[str, ParamState] = {}
        self._start(0)
        self._check_state_names()
        #: The names in a loaded checkpoint that no step has yet checked against the parameters.
        self._unconfirmed: set[str] = set()

    def _start(self, step_count: int) -> None:
        super()._start(step_count)
        self._assign = grouping.Assignment()

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """The dicts that were passed as `groups`. A change to one holds from the next step."""
        return self._groups

    def _resolve_groups(self) -> list[grouping.ResolvedGroup]:
        return grouping.resolve(self._groups, self.rule, vars(self), self._passed)

    def _parameter_states(self) -> dict[str, ParamState]:
        return self._states.copy()  # Another thread's step may add to it.

    @property
    def _state_defaults(self) -> Mapping[str, Any]:
        return vars(self)

    def _parameters(self, leaves: Mapping[str, Array], complete: bool) -> list[Parameter]:
        """Describe a tree's leaves. If they are `complete`, each group's patterns must match some."""
        numbers = grouping.assign(self._groups, leaves, complete)
        return [Parameter(name, name, at, leaves[name]) for name, at in zip(leaves, numbers)]

    def step(self, params: Tree, grads: Tree, *, scaler: LossScaler | None = None) -> Tree:
        """Update the parameters, in place where they are writable, and return them.

        `grads` has the structure of `params`; None skips a parameter. With a `scaler` the
        gradients are those of its scaled loss, and the step updates it. `grads` may also be a
        `GradientAccumulator`: the step then reads its sums as they are stored, and empties it.
        """
        leaves = tree.flatten(params)
        if isinstance(grads, GradientAccumulator):
            sums = tree.match(leaves, tree.flatten(grads._sums(leaves)))
            with self._engine.lock:
                before = self._engine.report
                try:
                    stepped = self._step(leaves, sums, scaler, grads.weight)
                finally:
                    if self._engine.report is not before:  # Also after a deferred Ctrl-C.
                        grads._empty()
            return tree.updated(params, list(leaves.values()), stepped)
        given = (
            tree.match(leaves, tree.flatten(grads)) if grads is not None else [None] * len(leaves)
        )
        with self._engine.lock:
            stepped = self._step(leaves, given, scaler)
        return tree.updated(params, list(leaves.values()), stepped)

    def step_multi(
        self, replicas: Sequence[Tree], multi: MultiGradients, *, scaler: LossScaler | None = None
    ) -> Sequence[Tree]:
        """Step a model that has a copy on each device with the sum of `multi`, which it empties.

        Each parameter is stepped on its home device, where alone its state lives, and the result
        is copied to the other replicas.
        """
        with self._engine.lock:
            homes = {name: state.get("home") for name, state in self._states.items()}
            known = {name: DeviceId.parse(home) for name, home in homes.items() if home}
            step = ReplicaStep(replicas, multi, known)
            # An interrupt would lose newly made replicas, so in that case the engine abandons the
            # step instead.
            with DeferredSignals() if step.writes_in_place else contextlib.nullcontext():
                stepped = self._step(step.params, list(step.grads.values()), scaler)
                for name in step.homes.keys() & self._states.keys():
                    self._states[name]["home"] = str(step.homes[name])
                assert self._engine.report
                return step.finish(
                    dict(zip(step.params, stepped)), may_have_stepped(self._engine.report)
                )

    def _step(
        self,
        params: Mapping[str, Array],
        grads: list[Array],
        scaler: LossScaler | None,
        divisor: float | None = None,
    ) -> list[Array]:
        """Step the leaves. Hold the engine's lock, or a load could replace the states meanwhile."""
        names, options = list(params), StepOptions.of(self)
        if self._unconfirmed:
            self._confirm(params, grads)
        groups = self._resolve_groups()
        read = [self._read_group(number, *group) for number, group in enumerate(groups)]
        configs, scalars = map(list, zip(*read))
        inputs = StepInputs(
            names=names,
            params=list(params.values()),
            grads=grads,
            states=list(map(self._states.get, names)),
            groups=self._assign(self._groups, names),
            shards=None,
            configs=configs,
            scalars=scalars,
            options=options,
            store=lambda index, state: self._states.__setitem__(names[index], state),
            scaler=scaler,
            divisor=divisor,
        )
        self._engine.step(inputs)
        self._unconfirmed = set()
        self._standstill.count(groups)
        return inputs.params

    def _confirm(self, params: Mapping[str, Array], grads: Sequence[Array]) -> None:
        """Check a loaded checkpoint against the parameters of the first step after it.

        Parameters may have been added or dropped since it was saved, but both at once means another
        model.
        """
        unused = self._unconfirmed.difference(params)
        new = [n for n, g in zip(params, grads) if g is not None and n not in self._unconfirmed]
        if unused and new:
            raise CheckpointError(
                f"the loaded checkpoint is another model's: it has state for {min(unused)!r}, "
                f"which is not a parameter, and none for {new[0]!r}"
            )
        for (name, param), grad in zip(params.items(), grads):
            if grad is not None and name in self._unconfirmed and hasattr(param, "shape"):
                shape, expected = tuple(param.shape), self._states[name].shape
                if shape != expected:
                    raise CheckpointError(
                        f"the loaded checkpoint is another model's: parameter {name!r} has shape "
                        f"{shape}; expected {expected}, the shape that its state is for"
                    )

    @contextlib.contextmanager
    def ema_weights(self, params: Tree) -> Iterator[Tree]:
        """Give the parameters their moving average for a `with` block, and their own values after.

        The block gets the averaged tree. Writable arrays change in place, as in `step`, and their
        own values wait in host memory, or in a scratch file with `offload="disk"`.
        """
        self._refuse_nested_ema()
        leaves = tree.flatten(params)
        parameters = self._parameters(leaves, complete=False)
        try:
            with self._engine.lock:
                self._refuse_missing(leaves)
                moved = self._swap_in_ema(parameters)
            yield tree.updated(params, list(leaves.values()), list((leaves | moved).values()))
        finally:
            with self._engine.lock, DeferredSignals():
                self._swap_out_ema(parameters)

    def _refuse_missing(self, leaves: Mapping[str, Array]) -> None:
        """Raise unless a tree has every parameter that has been stepped."""
        if missing := self._states.keys() - leaves.keys():
            raise ValueError(
                f"parameter {min(missing)!r} has been stepped; expected it in the tree"
            )

    def moments(self, name: str = tree.ROOT) -> dict[str, Array]:
        """One parameter's state by name ("m", "v"), decoded into new arrays of its shape."""
        with self._engine.lock:
            if name not in self._states:
                raise KeyError(f"no state for {name!r}; there is for {list(self._states)[:10]}")
            return decode_state(self._states[name])

    def estimate_memory(
        self,
        params: Tree,
        accumulator: GradientAccumulator | None = None,
        *,
        micro_batches: int = 1,
    ) -> MemoryEstimate:
        """The bytes that training these parameters takes: weights, gradients, state and offloaded.

        Only each leaf's `shape` and `dtype` are read. With an `accumulator`, its sums are the
        gradients. int8 sums of more than 32 `micro_batches` take a second byte.
        """
        # One array under two names is one weight. A shape-only stand-in that is used twice is two.
        distinct: dict[object, Parameter] = {}
        for it in self._parameters(tree.flatten(params), complete=True):
            distinct.setdefault(it.name if location(it.array, None) is None else id(it.array), it)
        if accumulator is None:
            return self._estimate(distinct.values(), None)
        store, layout_of = accumulator._store, accumulator._layout
        return self._estimate(
            distinct.values(), lambda it: store.estimate(layout_of(it.array), micro_batches)
        )

    def _export(self) -> dict[str, Any]:
        """Return a state dict that shares the arrays. Hold the engine's lock while using it."""
        values, saved = vars(self).copy(), []
        if self._groups:
            names = sorted(self._seen_names())
            numbers = grouping.assign(self._groups, names, complete=False)
            for number, (rule, own) in enumerate(
                grouping.resolve(self._groups, self.rule, values, self._passed)
            ):
                members = [name for name, it in zip(names, numbers) if it == number]
                saved.append(SavedGroup(members, rule, export_hyperparameters(rule, own)))
        return export_state_dict(self.rule, values, self.step_count, self._states, saved)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, still compressed, with the hyperparameters."""
        with self._engine.lock:
            return self._export() | {"parameters": self._copy_states()}

    def _copy_states(self) -> dict[str, dict[str, Any]]:
        """Return copies of the states as plain dicts. Hold the engine's lock."""
        return {name: copy_state(state) for name, state in self._states.items() if state}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take state and hyperparameters from `state_dict`, converting to this optimizer's format."""
        self._load(state, shared=True)

    def _load(self, stored: Mapping[str, Any], shared: bool) -> None:
        check_outline(stored)
        with self._engine.lock:
            values, groups = grouping.load_groups(
                self._groups, self.rule, vars(self), self._passed, stored
            )
            resolved = grouping.resolve(groups, self.rule, vars(self) | values, self._passed)
            parameters, configs = stored["parameters"], [self._group_config(*it) for it in resolved]
            numbers = grouping.assign(groups, parameters.keys(), complete=False)
            load, budget = StateLoad(), ExpansionBudget()
            for (name, entries), number in zip(parameters.items(), numbers):
                state = self._import(name, entries, configs[number], shared, budget)
                device, offload = state.device(), configs[number].state.placement
                read = functools.partial(_read_again, parameters, name, state.header, device)
                place = Place(device, offload) if device and entries["format"] != SPARSE else None
                load.add(name, state, read, place, {})
            missing = self._states.keys() - parameters.keys()
            if missing and (unknown := parameters.keys() - self._seen_names()):
                raise CheckpointError(
                    f"the checkpoint is another model's: it has state for {min(unknown)!r}, "
                    f"and none for {min(missing)!r}"
                )
            load.reserve()
            with DeferredSignals():
                for old, new in zip([vars(self), *self._groups], [values, *groups]):
                    old.update(new)
                self._states, self._unconfirmed = {}, set(parameters)
                self._engine.reset(stored["step_count"])
                self._states.update(load.finish())

    def _seen_names(self) -> set[str]:
        """Return the names that steps have been given, with or without gradients."""
        return self._states.keys() | self._engine.names

    def _import(
        self, name: str, entries: Any, group: GroupConfig, shared: bool, budget: ExpansionBudget
    ) -> ParamState:
        """Check one parameter's stored state, and convert it now or leave that to its first step."""
        check_header(name, entries)
        check_state(name, state := ParamState(entries))
        old, config, layout = self._states.get(name), group.state, None
        if old and old.format == SPARSE and name in self._unconfirmed:
            # Its shape came from an earlier checkpoint, and has not been checked against a
            # parameter.
            old = None
        if old and state.shape != old.shape:
            raise CheckpointError(
                f"the checkpoint is another model's: {name!r} has shape {state.shape} there, "
                f"and {old.shape} here"
            )
        # A function that chooses the format needs the parameter, and so does a large expansion.
        if not callable(config.state):
            dtype = state.encoding.dtype
            layout = state_layout(group.rule, group.static, state.shape, dtype, config, name=name)
            if state.format == SPARSE != format_name(layout.format):
                if not old:
                    check_plausible_size(name, state)
                if not (old and old.format != SPARSE) and not budget.take(state):
                    layout = None
        return restore_state(state, old.device() if old else None, layout, shared)

    def __getstate__(self) -> dict[str, Any]:
        with self._engine.lock:
            state = vars(self).copy()
            del state["_readers"], state["_checked_formats"], state["_assign"], state["_states"]
            del state["_standstill"], state["_own_weights"]
            # A built-in rule goes by its name, as pickles name only what is public.
            state["_groups"] = [
                group | {"rule": rule.name} if is_builtin(rule) else group
                for group, (rule, _) in zip(self._groups, self._resolve_groups())
            ]
            state[_PICKLED_STATES] = self._copy_states()  # Pickle reads them without the lock.
            return state | {"_engine": self.step_count, "last_step": export_report(self.last_step)}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        state = upgrade_fields(self, dict(state))
        states = {name: ParamState(it) for name, it in state.pop(_PICKLED_STATES).items() if it}
        report, step_count = state.pop("last_step"), state.pop("_engine")
        vars(self).update(state, _states=states)
        self._start(step_count)
        self._engine.report = StepReport(*report) if isinstance(report, tuple) else report

    def __repr__(self) -> str:
        names = {**default_hyperparameters(self.rule), **DEFAULT_OPTIONS}
        shown = [f"{name}={getattr(self, name)!r}" for name in names]
        shown += [f"groups={self._groups!r}"] if self._groups else []
        return f"{type(self).__name__}({', '.join(shown)})"
