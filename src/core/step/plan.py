"""Compiles a step into a plan of stages. Every mode is decided here, once."""

import collections
import functools
import itertools
import operator
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Array, dtype_name, size_of
from ..checks import as_float
from ..gradients.scaler import keep_scale_on
from ..kernels.ops import is_number
from ..rules import RULES
from ..rules.hyperparameters import Hyperparameters
from ..rules.rule import check_elementwise
from ..rules.safety import MAYBE_UNSAFE, unsafe_format_warnings
from ..runtime.device import Device, chosen_backend
from ..runtime.executor import Executor, Scalars, executor_for
from ..runtime.memory import WrittenMemory, check_disjoint
from ..runtime.offload import refuse_fork
from ..runtime.sparse import dense
from . import decision, stages
from .buckets import Bucket
from .capture import CapturedSteps, CaptureGuard, check_capturable, refuse_planning_in_capture
from .context import Stage, StepContext
from .factors import FactorUpdate
from .inputs import StepInputs
from .matrices import matrix_shards, try_matrix_function
from .params import BucketKey, CheckedParam, check_param, check_state
from .prepare import prepare_states
from .report import StepLog
from .tables import by_executor
from .tied import TiedWeight, tied_weights

_LR_DTYPES = ("float32", "float64")


class _Mode(NamedTuple):
    """The options that a plan is compiled for."""

    backend: str | None
    clips: bool
    scales: bool
    nonfinite: str
    capturable: bool
    sharded: bool
    #: Whether the gradients come from a store.
    stored: bool


def _mode(inputs: StepInputs) -> _Mode:
    options = inputs.options
    return _Mode(
        chosen_backend(options.backend),
        options.max_grad_norm is not None,
        inputs.scaler is not None,
        options.nonfinite,
        options.capturable,
        inputs.shards is not None,
        inputs.divisor is not None,
    )


def compile_step(
    inputs: StepInputs, log: StepLog, captured: CapturedSteps, previous: "Plan | None"
) -> "Plan":
    """Check the inputs and plan their step, changing nothing.

    Parameters that `previous` has checked are not checked again. They stay in the plan even if they
    have no gradient now, so that a changing set of gradients needs no new plan.
    """
    backend, clips, scales, *_ = mode = _mode(inputs)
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
            scaled = clips or scales or mode.stored
            members[index] = check_param(inputs, index, grad, backend, scaled)
            check_state(name, members[index], state)
    devices = list(dict.fromkeys(it.key.device for it in members.values()))
    refuse_planning_in_capture(devices, mode.capturable)
    try:
        written = _written_memory(inputs, members)
    except ValueError:  # Only the parameters that are stepped now have to lie apart.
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
        if key.spec.encoding.scalars:  # Before a kernel is compiled, which takes them on trust.
            _check_own_rule(key, scalars)
        buckets.append(bucket := Bucket(inputs, alike))
        if not bucket.fused:
            _check_own_rule(key, scalars)
        if key.spec.rule.as_matrices:
            try_matrix_function(bucket, _read_lr(scalars, key.device))
    # A GPU works meanwhile, so it starts first. On a CPU a long launch empties the caches, which
    # would slow the Python around the next.
    return sorted(buckets, key=lambda it: sum(it.sizes) if it.device.id.kind == "cpu" else 0)


def _check_own_rule(key: BucketKey, scalars: Scalars) -> None:
    if key.spec.rule not in RULES.values():
        hyper = Hyperparameters(key.spec.static, _read_lr(scalars))
        with key.device.guard():
            check_elementwise(key.spec.rule, hyper, key.device.ops(), key.device.native)


def _read_lr(scalars: Scalars, device: Device | None = None, capturable: bool = False) -> Scalars:
    """The scalars with "lr" read into a number, unless kernels on `device` can read it in place."""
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
        self.mode, self._log, self._tied, self._written = _mode(inputs), log, tied, written
        self.names = list(inputs.names)
        self._key = self.names, list(inputs.groups), list(inputs.configs)
        self._members = members
        self.checked = {inputs.names[index]: it for index, it in members.items()}
        self._outsiders = [index for index in range(len(inputs.names)) if index not in members]
        self._densified = [(index, it.key.device) for index, it in members.items() if it.densify]
        self.buckets = buckets = _buckets(inputs, members)
        self._maybe_unsafe = [
            (group, it.spec)
            for it in buckets
            if it.spec.format in MAYBE_UNSAFE
            for group in set(it.groups)
        ]
        #: The sets of processes to agree with, in an order that every process shares.
        groups = (it.key.process_group for it in members.values())
        self._process_groups = [group for group in dict.fromkeys(groups) if group]

        devices = list(dict.fromkeys(it.device for it in buckets))
        self.backend = "+".join(sorted({device.name for device in devices}))
        self.fused = all(it.fused for it in buckets) and not all(it.empty for it in buckets)
        waiting = {it.device for it in buckets if it.sparse or not it.fused}
        able = [device for device in devices if device.read_async and device not in waiting]
        #: The step's only device, if the host need not wait for it.
        self._async_device = able[0] if able == devices and len(able) == 1 else None
        _, clips, scales, nonfinite, *_ = self.mode
        decides = clips or scales or self.mode.stored or nonfinite != "mask"
        #: The skip decision stays on the device only with one device and fused, dense kernels.
        self.sync_free = decides and self._async_device is not None and nonfinite != "raise"
        self._counted_on = {
            device
            for device in able
            if self.sync_free or type(self._executor_on(device)) is not Executor
        }
        self._first_stages: list[Stage] = []
        if any(it.offload and it.offload.place == "disk" for it in buckets):
            process = os.getpid()
            self._first_stages.append(lambda _: refuse_fork(process))
        if self.mode.capturable:
            check_capturable(buckets, nonfinite)
        if recordable := [
            device for device in devices if device.read_async or device.id.kind == "cuda"
        ]:
            retain = functools.partial(captured.retain, weakref.ref(self))
            self._first_stages.append(
                CaptureGuard(recordable, retain if self.mode.capturable else None)
            )
        self._first_stages += self._compile_decision() if decides else []
        #: Compiled at the first step that is not skipped, since they need the state's addresses.
        self._update_stages: list[Stage] = []

    def _executor_on(self, device: Device) -> Executor:
        """The backend's own executor, if any bucket on this device uses it."""
        executors = (it.executor for it in self.buckets if it.device is device)
        return next(
            (it for it in executors if type(it) is not Executor), executor_for(device, Executor)
        )

    def _compile_decision(self) -> list[Stage]:
        _, clips, scales, nonfinite, *_ = self.mode
        # Clipping brings any finite gradient into range. Without it, squares must be finite.
        strict, warns = not clips, nonfinite == "mask" and not scales
        dense_buckets = by_executor([it for it in self.buckets if not it.sparse])
        result: list[Stage] = [decision.GradStats(*it, strict) for it in dense_buckets.items()]
        result += [decision.SparseGradStats(it, strict) for it in self.buckets if it.sparse]
        if not (self.sync_free and self._async_device):
            reductions = [decision.AllReduceStats(it, None) for it in self._process_groups]
            on_host = decision.HostDecision(nonfinite == "raise", warns)
            return [*result, decision.read_stats, *reductions, on_host]
        executor = self._executor_on(self._async_device)
        nonfinite_flag = self._log.nonfinite_flag(executor, decision.SKIPPED) if warns else None
        reductions = [decision.AllReduceStats(it, executor) for it in self._process_groups]
        return [*result, *reductions, decision.DeviceDecision(executor, nonfinite_flag)]

    def _compile_update(self, context: StepContext) -> list[Stage]:
        inputs, buckets = context.inputs, self.buckets
        prepare_states(inputs, self._members)
        for bucket in buckets:
            bucket.bind_state(inputs, bucket.device in self._counted_on)
            bucket.gather_state(inputs, context.operands[bucket])
        factored = [it for it in buckets if it.spec.encoding.factors]
        result: list[Stage] = [FactorUpdate(inputs, factored)] if factored else []
        result += stages.norm_stages(buckets)
        # In the order of the parameters, which every process shares.
        shards = sorted((it for it in buckets if it.process_group), key=lambda it: it.indices[0])
        measured = collections.defaultdict(list)
        for it in shards:
            if it.process_group and it.spec.norms:
                measured[it.process_group, len(it.spec.norms)].append(it)
        for (group, _), alike in measured.items():
            result.append(stages.AllReduceNorms(group, alike, len(inputs.names)))

        counter = None
        if (self.sync_free or self.mode.capturable) and (device := self._async_device):
            counter = self._executor_on(device), self._log.counter_on(device)
        flag_for = functools.partial(self._log.nonfinite_flag, outcome=stages.MASKED)
        is_dense = {it: not it.sparse or it.empty for it in buckets}
        parts = matrix_shards(inputs, shards)
        result += stages.update_stages(
            [it for it in buckets if is_dense[it]], flag_for, counter, parts
        )
        result += [stages.SparseUpdate(it) for it in buckets if not is_dense[it]]

        if buckets and all(it.writes_nothing(context.operands[it]) for it in buckets):
            result.append(stages.deliver_signals)
        if replaced := [it for it in buckets if not (it.direct and it.fused)]:
            result.append(stages.WriteBack(replaced))
        on_host = [it for it in buckets if it.device not in self._counted_on]
        result.append(
            stages.CountSteps(on_host, (lambda: None) if counter else self._log.count_step)
        )
        return [*result, stages.warn_of_masked]

    @property
    def is_complete(self) -> bool:
        """False if its first step was skipped or failed, before any state was prepared."""
        return bool(self._update_stages)

    def unsafe_format_warnings(self, inputs: StepInputs) -> set[str]:
        """A message for each reason why some parameter's format is unsafe at this step."""
        messages = set()
        for group, spec in self._maybe_unsafe:
            hyper = Hyperparameters(spec.static, inputs.scalars[group])
            messages |= unsafe_format_warnings(spec.rule, hyper, {spec.format})
        return messages

    def gather(self, inputs: StepInputs) -> StepContext | None:
        """This step's operands, or None if the inputs are not laid out as the plan's were."""
        if (inputs.names, inputs.groups, inputs.configs) != self._key or _mode(inputs) != self.mode:
            return None
        grads = inputs.grads
        if self._tied or self._densified:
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
        if inputs.scaler is not None:
            keep_scale_on(inputs.scaler, self._async_device if self.sync_free else None)
        scalars = [_read_lr(it, self._async_device, self.mode.capturable) for it in inputs.scalars]
        return StepContext(inputs, operands, scalars)

    def _assemble_gradients(self, inputs: StepInputs) -> list[Array]:
        grads = list(inputs.grads)
        for weight in self._tied:
            weight.merge(inputs, grads)
        for index, device in self._densified:
            if grads[index] is not None and device.holds(grads[index]):
                grads[index] = dense(device, grads[index])
        return grads

    def run(self, context: StepContext) -> None:
        for stage in self._first_stages:
            stage(context)
        if context.should_step is False:
            return
        self._update_stages = self._update_stages or self._compile_update(context)
        for stage in self._update_stages:
            stage(context)
