"""Checks a step's inputs and compiles them into a plan, which later steps reuse."""

import collections
import functools
import itertools
import operator
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays import Array, dtype_name, size_of
from ..checks import as_float
from ..gradients.scaler import keep_scale_on
from ..kernels.ops import is_number
from ..rules import RULES
from ..rules.hyperparameters import Hyperparameters
from ..rules.rule import check_elementwise
from ..runtime.device import Device
from ..runtime.executor import Scalars
from ..runtime.memory import WrittenMemory, check_disjoint
from ..runtime.offload import refuse_fork
from . import pipeline
from .buckets import Bucket
from .capture import (
    CapturedSteps,
    CaptureGuard,
    check_capturable,
    refuse_capture,
    refuse_planning_in_capture,
)
from .context import Stage, StepContext
from .inputs import StepInputs
from .matrices import try_matrix_function
from .mode import Mode, choose_control
from .params import BucketKey, CheckedParam, check_param, check_state, convert_gradient
from .prepare import prepare_states
from .report import StepLog
from .tied import TiedWeight, tied_weights

_LR_DTYPES = ("float32", "float64")


def compile_step(
    inputs: StepInputs, log: StepLog, captured: CapturedSteps, previous: "Plan | None"
) -> "Plan":
    """Check the inputs and plan their step, changing nothing.

    Parameters that `previous` has checked are not checked again. They stay in the plan even if they
    have no gradient now, so that a changing set of gradients needs no new plan.
    """
    mode = Mode.of(inputs)
    backend = mode.backend
    known = previous.checked if previous and previous.mode == mode else {}
    tied = [TiedWeight(inputs, *it, backend) for it in tied_weights(inputs, backend).items()]
    grads = list(inputs.grads)
    for weight in tied:
        weight.merge(inputs, grads)
    members: dict[int, CheckedParam] = {}
    for index, (name, grad, state) in enumerate(zip(inputs.names, grads, inputs.states)):
        checked = known.get(name)
        if checked and checked.describes(inputs, index, grad) and checked.is_prepared(state):
            members[index] = checked
        elif grad is not None:  # A frozen parameter may be anything: quantized, offloaded, absent.
            members[index] = check_param(inputs, index, grad, backend, mode.scales_gradients)
            check_state(name, members[index], state)
    devices = list(dict.fromkeys(it.key.device for it in members.values()))
    refuse_planning_in_capture(devices, mode.capturable)
    try:
        written = _written_memory(inputs, members)
    # A parameter with no gradient may overlap another. Check only those that are stepped now.
    except ValueError:
        members = {index: it for index, it in members.items() if grads[index] is not None}
        written = _written_memory(inputs, members)
    return Plan(inputs, log, captured, members, tied, written)


def _written_memory(inputs: StepInputs, members: Mapping[int, CheckedParam]) -> WrittenMemory:
    weights = [
        (it.extent, inputs.names[index], it.key.device, inputs.params[index])
        for index, it in members.items()
        if it.extent
    ]
    check_disjoint(weights, "parameter")
    return WrittenMemory([extent for extent, *_ in weights])


def _buckets(inputs: StepInputs, members: Mapping[int, CheckedParam]) -> list[Bucket]:
    by_key: dict[Any, dict[int, CheckedParam]] = collections.defaultdict(dict)
    for index, checked in members.items():
        by_key[checked.key][index] = checked
    buckets = []
    for key, alike in by_key.items():
        scalars = inputs.scalars[inputs.groups[min(alike)]]
        # The code generators assume that a scalar state does not depend on the elements, so check
        # that first.
        if key.spec.state.scalars:
            _check_own_rule(key, scalars)
        buckets.append(bucket := Bucket(inputs, alike))
        if not bucket.fused:
            _check_own_rule(key, scalars)
        if key.spec.rule.as_matrices:
            try_matrix_function(bucket, _read_lr(scalars, key.device))
    # GPU buckets go first, so that the GPU works while the host goes on. CPU buckets go from small
    # to large, as a long launch evicts the caches and slows the Python that follows it.
    return sorted(buckets, key=lambda it: sum(it.sizes) if it.device.id.kind == "cpu" else 0)


def _check_own_rule(key: BucketKey, scalars: Scalars) -> None:
    if key.spec.rule not in RULES.values():
        hyper = Hyperparameters(key.spec.static, _read_lr(scalars))
        with key.device.guard():
            check_elementwise(key.spec.rule, hyper, key.device.ops(), key.device.native)


def _read_lr(scalars: Scalars, device: Device | None = None, capturable: bool = False) -> Scalars:
    """Return the scalars with "lr" as a number, unless kernels on `device` can read its array."""
    lr = scalars.get("lr", 0.0)
    if is_number(lr):
        return scalars
    if device and device.holds(lr) and size_of(lr) == 1 and dtype_name(lr) in _LR_DTYPES:
        return scalars
    if capturable and device:
        raise ValueError(
            f"capturable=True needs lr to be a number, or one float32 or float64 value on {device.id}"
        )
    return {**scalars, "lr": as_float(lr, "lr", 0)}


class Plan:
    """The buckets and stages of a step. It holds no weight, gradient or state array."""

    def __init__(
        self,
        inputs: StepInputs,
        log: StepLog,
        captured: CapturedSteps,
        members: Mapping[int, CheckedParam],
        tied: Sequence[TiedWeight],
        written: WrittenMemory,
    ) -> None:
        self.mode, self._log, self._tied, self._written = Mode.of(inputs), log, tied, written
        self.names = list(inputs.names)
        self._key = self.names, list(inputs.groups), list(inputs.configs)
        self._members = members
        self.checked = {inputs.names[index]: it for index, it in members.items()}
        self._outsiders = [index for index in range(len(inputs.names)) if index not in members]
        self._converted = {index: it for index, it in members.items() if it.converts}
        self.buckets = buckets = _buckets(inputs, members)
        self._control = control = choose_control(inputs, self.mode, buckets)
        self.backend = "+".join(sorted({it.device.name for it in buckets}))
        self.fused = all(it.fused for it in buckets) and not all(it.empty for it in buckets)
        self._first_stages = self._guards(captured)
        self._first_stages += pipeline.decision_stages(self.mode, control, buckets, log)
        #: Compiled at the first step that is not skipped, since they need the state's addresses.
        self._update_stages: list[Stage] = []

    def _guards(self, captured: CapturedSteps) -> list[Stage]:
        """Return the stages that refuse a step in a forked child, or in a graph that could not replay it."""
        guards: list[Stage] = []
        if any(it.offload and it.offload.place == "disk" for it in self.buckets):
            process = os.getpid()
            guards.append(lambda _: refuse_fork(process))
        devices = [it for it in self._control.devices if it.backend.is_capturing]
        if not self.mode.capturable:
            return [*guards, refuse_capture(devices)] if devices else guards
        check_capturable(self.buckets, self.mode.nonfinite)
        retain = functools.partial(captured.retain, weakref.ref(self))
        return [*guards, CaptureGuard(devices, retain, bool(self._tied or self._converted))]

    def _compile_update(self, context: StepContext) -> list[Stage]:
        inputs = context.inputs
        prepare_states(inputs, self._members)
        for bucket in self.buckets:
            given = context.operands[bucket]
            # A graph's replays use pinned memory in place.
            copied = () if self.mode.capturable else bucket.buffers_to_copy(given)
            bucket.bind_state(inputs, bucket.device in self._control.counting_devices, copied)
            bucket.gather_state(inputs, given)
        return pipeline.update_stages(context, self._control, self.buckets, self._log)

    @property
    def is_complete(self) -> bool:
        """False if its first step was skipped or failed, before any state was prepared."""
        return bool(self._update_stages)

    def gather(self, inputs: StepInputs) -> StepContext | None:
        """Return this step's operands, or None if the inputs no longer match the plan."""
        if (inputs.names, inputs.groups, inputs.configs) != self._key or Mode.of(
            inputs
        ) != self.mode:
            return None
        grads = inputs.grads
        if self._tied or self._converted:
            if not all(weight.is_unchanged(inputs) for weight in self._tied):
                return None
            grads = self._assemble_gradients(inputs)
        unplanned = map(grads.__getitem__, self._outsiders)
        if any(map(operator.is_not, unplanned, itertools.repeat(None))):
            return None
        operands = {}
        for bucket in self.buckets:
            operands[bucket] = given = bucket.gather(inputs, grads, self._written)
            if given is None:
                return None
        control = self._control
        if inputs.scaler is not None:
            keep_scale_on(inputs.scaler, control.decider.device if control.decider else None)
        scalars = [
            _read_lr(it, control.async_device, self.mode.capturable) for it in inputs.scalars
        ]
        return StepContext(inputs, operands, scalars)

    def _assemble_gradients(self, inputs: StepInputs) -> list[Array]:
        grads = list(inputs.grads)
        for weight in self._tied:
            weight.merge(inputs, grads)
        for index, checked in self._converted.items():
            grads[index] = convert_gradient(checked.place, grads[index], bool(checked.key.sparse))
        return grads

    def run(self, context: StepContext) -> None:
        for stage in self._first_stages:
            stage(context)
        if context.should_step is not False:
            self._update_stages = self._update_stages or self._compile_update(context)
            for stage in self._update_stages:
                stage(context)
