"""Lists a plan's stages in order: first those that decide on the step, then those that take it."""

import collections
import functools
from collections.abc import Sequence

from ..runtime.sharding import ProcessGroup
from . import decision, stages
from .buckets import Bucket
from .context import Stage, StepContext
from .factors import FactorUpdate
from .inputs import StepInputs
from .matrices import matrix_shards
from .mode import Control, Mode
from .report import StepLog
from .tables import by_executor


def _sharded(buckets: Sequence[Bucket]) -> list[Bucket]:
    """Return the sharded buckets in parameter order, which is the same on every process."""
    return sorted((it for it in buckets if it.process_group), key=lambda it: it.indices[0])


def decision_stages(
    mode: Mode, control: Control, buckets: Sequence[Bucket], log: StepLog
) -> list[Stage]:
    """Return the stages that read all gradients, and decide whether to step and how much to clip."""
    if not mode.decides:
        return []
    # Clipping brings any finite gradient into range. Without it, squares must be finite.
    strict, warns = not mode.clips, mode.nonfinite == "mask" and not mode.scales
    dense_buckets = by_executor([it for it in buckets if not (it.sparse or it.store)])
    result: list[Stage] = [decision.GradStats(*it, strict) for it in dense_buckets.items()]
    result += [decision.SparseGradStats(it, strict) for it in buckets if it.sparse]
    result += [decision.StoredGradStats(it, strict) for it in buckets if it.store]
    groups = dict.fromkeys(it.process_group for it in _sharded(buckets))
    reductions = [decision.AllReduceStats(it, control.decider) for it in groups if it]
    if control.decider is None:
        on_host = decision.HostDecision(mode.nonfinite == "raise", warns)
        return [*result, decision.read_stats, *reductions, on_host]
    nonfinite_flag = log.nonfinite_flag(control.decider, decision.SKIPPED if warns else None)
    return [*result, *reductions, decision.DeviceDecision(control.decider, nonfinite_flag)]


def _first_passes(inputs: StepInputs, buckets: Sequence[Bucket]) -> list[Stage]:
    """Return the stages that sum over rows, columns or whole tensors, for the rules that need it."""
    factored = [it for it in buckets if it.spec.state.factors]
    result: list[Stage] = [FactorUpdate(inputs, factored)] if factored else []
    result += stages.norm_stages(buckets)
    measured: dict[tuple[ProcessGroup, int], list[Bucket]] = collections.defaultdict(list)
    for it in _sharded(buckets):
        if it.process_group and it.spec.norms:
            measured[it.process_group, len(it.spec.norms)].append(it)
    count = len(inputs.names)
    return result + [stages.AllReduceNorms(key[0], it, count) for key, it in measured.items()]


def update_stages(
    context: StepContext, control: Control, buckets: Sequence[Bucket], log: StepLog
) -> list[Stage]:
    """Return the stages that change weights and state. `Bucket.bind_state` must have run."""
    result = _first_passes(context.inputs, buckets)
    if stored := [it for it in buckets if it.store]:
        factors = stages.TensorFactors(stored)
        result = [factors, *result, factors] if result else [factors]
    counter = (control.counter, log.counter_on(control.counter.device)) if control.counter else None
    flag_for = functools.partial(log.nonfinite_flag, outcome=stages.MASKED)
    dense_buckets = [it for it in buckets if not it.sparse or it.empty]
    shards = matrix_shards(context.inputs, _sharded(buckets))
    result += stages.update_stages(dense_buckets, flag_for, counter, shards)
    result += [stages.SparseUpdate(it) for it in buckets if it.sparse and not it.empty]
    if buckets and all(it.writes_nothing(context.operands[it]) for it in buckets):
        result.append(stages.deliver_signals)
    if replaced := [it for it in buckets if not (it.direct and it.fused)]:
        result.append(stages.WriteBack(replaced))
    on_host = [it for it in buckets if it.device not in control.counting_devices]
    result.append(stages.CountSteps(on_host, (lambda: None) if counter else log.count_step))
    return [*result, stages.warn_of_masked]
