"""The stages that read all gradients before the update: to clip, to unscale, and to skip."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ..arrays import Scalar
from ..errors import NonFiniteError, warn
from ..gradients.norm import clip_factor, combine_norms, format_names, measure, nonfinite_names
from ..gradients.scaler import next_loss_scale, scaler_inputs, store_loss_scale
from ..gradients.store import measure_sums
from ..kernels.kernel import Totals
from ..kernels.norms import NORM_TOTALS, compute_dtype, norm_kernel, squares
from ..kernels.ops import SCALARS, Ops
from ..runtime.batches import batch_totals
from ..runtime.device import to_host
from ..runtime.executor import ColumnSum, Executor, NonFiniteFlag, Operands, Scalars, TensorTable
from ..runtime.sharding import ProcessGroup
from .buckets import Bucket
from .context import NamedTotals, SquareSums, StepContext

SKIPPED = "the step was skipped"
_COLUMNS = range(len(NORM_TOTALS))
#: The least number whose square overflows.
_ROOT_OF_OVERFLOW = {"float32": 2.0**64, "float64": 2.0**512}


def _divisors(context: StepContext) -> dict[str, Scalar]:
    scaler = context.inputs.scaler
    scale = 1.0 if scaler is None else scaler_inputs(scaler)["loss_scale"]
    return {"loss_scale": scale, "divisor": context.inputs.divisor or 1.0}


def _add_sums(
    context: StepContext, bucket: Bucket, names: Sequence[str], totals: Totals, dtype: str
) -> None:
    context.grad_totals.append(NamedTotals(names, totals))
    sums = [ColumnSum(totals.partials, column) for column in _COLUMNS]
    context.square_sums.append(SquareSums(compute_dtype(dtype), sums, bucket.process_group))


class GradStats:
    """Sums the squares of some buckets' gradients, and counts their non-finite elements.

    If `strict`, an element also counts where its square overflows once it is unscaled.
    """

    def __init__(self, executor: Executor, buckets: Sequence[Bucket], strict: bool) -> None:
        self._buckets, tables = buckets, []
        for it in buckets:
            zeros = [0] * len(it.sizes)
            kernel = norm_kernel(it.spec.gradient.dtype, strict)
            tables.append(TensorTable(kernel, it.has_direct_gradients, it.sizes, zeros, zeros))
        self._launch = executor.bind(tables)

    def __call__(self, context: StepContext) -> None:
        given = map(context.operands.__getitem__, self._buckets)
        operands = [Operands(it.active, it.arrays, it.addresses) for it in given]
        results = self._launch(operands, [_divisors(context)], True)
        for bucket, totals in zip(self._buckets, results):
            if totals:
                _add_sums(context, bucket, bucket.names, totals, bucket.spec.gradient.dtype)


class SparseGradStats:
    """`GradStats` for a bucket with sparse state, whose gradients may be sparse arrays."""

    def __init__(self, bucket: Bucket, strict: bool) -> None:
        self._bucket, self._strict = bucket, strict

    def __call__(self, context: StepContext) -> None:
        bucket, given = self._bucket, context.operands[self._bucket]
        grads = zip(given.select(bucket.names), given.arrays["grad"])
        located = {name: (bucket.device, grad) for name, grad in grads}
        for group, totals in measure(located, self._strict, _divisors(context)):
            _add_sums(context, bucket, group.names, totals, bucket.spec.gradient.dtype)


class StoredGradStats:
    """`GradStats` for stored gradients. It uses the store's norms, and reads no element.

    If `strict`, a tensor counts as one non-finite element where its unscaled norm's square
    overflows.
    """

    def __init__(self, bucket: Bucket, strict: bool) -> None:
        self._bucket = bucket
        self._limit = _ROOT_OF_OVERFLOW[bucket.spec.gradient.dtype] if strict else None

    def __call__(self, context: StepContext) -> None:
        bucket, given = self._bucket, context.operands[self._bucket]
        if not given.active:
            return
        device, names = bucket.device, given.select(bucket.names)
        norms, counts = measure_sums(device, given.sums)
        limit = self._limit and self._limit * math.prod(_divisors(context).values())
        if isinstance(norms, list):
            if limit and max(norms) >= float(limit):
                counts = [count or float(x >= limit) for x, count in zip(norms, counts)]
            values = [*squares(math.hypot(*norms), "float64"), sum(counts)]
            context.square_sums.append(SquareSums("float64", values, bucket.process_group))
            context.nonfinite_names += itertools.compress(names, counts)
            return
        with device.guard():
            if limit is not None:
                counts = SCALARS.where(norms >= limit, SCALARS.maximum(counts, 1.0), counts)
            rows = device.xp.stack([*squares(norms, device.widest_float), counts], axis=1)
        totals = Totals(rows, range(1, len(names) + 1))
        _add_sums(context, bucket, names, totals, device.widest_float)


def read_stats(context: StepContext) -> None:
    """Copy the sums to the host. On a GPU this waits for them."""
    for index, sums in enumerate(context.square_sums):
        if isinstance(first := sums.values[0], ColumnSum):
            values = to_host(batch_totals(Totals(first.matrix, ()))).tolist()
            context.square_sums[index] = sums._replace(values=values)


class AllReduceStats:
    """All-reduces the sums of sharded gradients, so that every process decides the same.

    `executor` is that of the device where the sums are, or None if they are on the host.
    """

    def __init__(self, process_group: ProcessGroup, executor: Executor | None) -> None:
        self._process_group, self._device = process_group, executor.device if executor else None
        widest = self._device.widest_float if self._device else "float64"
        self._dtypes = list(dict.fromkeys(["float32", widest]))

    def __call__(self, context: StepContext) -> None:
        device, dtypes = self._device, self._dtypes
        joint: Any = [[0.0] * len(_COLUMNS) for _ in dtypes]
        if device:
            joint = device.zeros((len(dtypes), len(_COLUMNS)), device.widest_float)
        others = []
        for sums in context.square_sums:
            if sums.process_group != self._process_group:
                others.append(sums)
            elif device:
                joint[dtypes.index(sums.dtype), :] += device.column_sums(sums.values[0].matrix)
            else:
                for column, value in enumerate(sums.values):
                    joint[dtypes.index(sums.dtype)][column] += value
        joint = self._process_group.sum(joint)
        others += [SquareSums(dtype, list(row), None) for dtype, row in zip(dtypes, joint)]
        context.square_sums = others


def _decide(
    dtypes: tuple[str, ...], clips: bool, scales: bool, ops: Ops, inputs: Scalars
) -> dict[str, Scalar]:
    """Compute the norm, the clipping factor and whether to step, from a row of sums for each dtype."""
    rows = [[inputs[f"sums.{row}.{column}"] for column in _COLUMNS] for row in range(len(dtypes))]
    norm, nonfinite = combine_norms(ops, zip(dtypes, rows))
    factor = 1 / (inputs["loss_scale"] * inputs["divisor"])
    norm, should_step = norm * factor, 1.0 - ops.minimum(nonfinite, 1.0)
    if clips:
        factor = factor * clip_factor(ops, norm, inputs["max_grad_norm"])
    results = {"norm": norm, "nonfinite": nonfinite, "should_step": should_step, "factor": factor}
    return results | (next_loss_scale(ops, inputs, should_step) if scales else {})


@functools.cache
def decision_function(dtypes: tuple[str, ...], clips: bool, scales: bool) -> Any:
    """Return `_decide` for these options. It is cached, so that a device compiles it once."""
    return functools.partial(_decide, dtypes, clips, scales)


def _decision_inputs(context: StepContext) -> tuple[Any, dict[str, Scalar]]:
    """Return the function that decides this step, and its inputs."""
    limit, scaler = context.inputs.options.max_grad_norm, context.inputs.scaler
    inputs = {
        f"sums.{row}.{column}": value
        for row, sums in enumerate(context.square_sums)
        for column, value in enumerate(sums.values)
    }
    inputs |= _divisors(context) | ({} if limit is None else {"max_grad_norm": limit})
    inputs |= {} if scaler is None else scaler_inputs(scaler)
    dtypes = tuple(sums.dtype for sums in context.square_sums)
    return decision_function(dtypes, limit is not None, scaler is not None), inputs


def _apply(context: StepContext, results: Mapping[str, Scalar]) -> None:
    context.grad_norm, context.should_step = results["norm"], results["should_step"]
    context.nonfinite.append(results["nonfinite"])
    context.scalars = [{**scalars, "factor": results["factor"]} for scalars in context.scalars]
    if context.inputs.scaler is not None:
        store_loss_scale(context.inputs.scaler, results)


class HostDecision:
    """Decides on the host whether to step, and raises or warns of a skip as `nonfinite` asks."""

    def __init__(self, raises: bool, warns: bool) -> None:
        self._raises, self._warns = raises, warns

    def __call__(self, context: StepContext) -> None:
        function, inputs = _decision_inputs(context)
        results = function(SCALARS, inputs)
        fault = None
        if results["nonfinite"] and (self._raises or self._warns):
            names = format_names(context.nonfinite_names + nonfinite_names(context.grad_totals))
            fault = f"the gradient of {names} is not finite, or its square is not"
            if self._raises:
                raise NonFiniteError(f"{fault}; nothing was changed")
        _apply(context, results | {"should_step": bool(results["should_step"])})
        if fault:
            warn(f"{fault}; {SKIPPED}")


class DeviceDecision:
    """Decides on the device whether to step. In a skipped step the later kernels return at once."""

    def __init__(self, executor: Executor, nonfinite_flag: NonFiniteFlag | None) -> None:
        self._bind = functools.cache(
            lambda function: executor.bind_scalars(function, nonfinite_flag)
        )

    def __call__(self, context: StepContext) -> None:
        function, inputs = _decision_inputs(context)
        _apply(context, self._bind(function)(inputs))
