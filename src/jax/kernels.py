"""Adapts the core's kernels to JAX, where a step returns an update and leaves the weights alone."""

import collections
import copy
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from ..core.arrays import Array
from ..core.kernels.kernel import Buffer, Kernel
from ..core.kernels.ops import Ops
from ..core.quantization.rounding import round_to_16_bits
from ..core.quantization.state_encoding import StateEncoding
from ..core.step.kernels import StepSpec, step_kernel
from .portable import Arrays, Scalars

#: Scalars that are compiled in, so that a rule can branch on them: flags and zeros.
Constants = tuple[tuple[str, Any], ...]
#: The formats that store each moment as it is.
EXACT = ("fp32", "fp64")


def has_blocks(encoding: StateEncoding) -> bool:
    return encoding.format not in EXACT or bool(encoding.scalars)


@functools.cache
def with_one_offset(kernel: Kernel, encoding: StateEncoding) -> Kernel:
    """Return the kernel for JAX's state, which has one offset for all blocks: scalar "old_offset"."""
    offsets = encoding.offsets.values()

    def function(ops: Ops, inputs: Arrays, scalars: Scalars) -> Mapping[str, Array]:
        given = {**inputs, **dict.fromkeys(offsets, scalars["old_offset"])}
        return kernel.function(ops, given, scalars)

    buffers = {name: it for name, it in kernel.buffers.items() if name not in offsets}
    return dataclasses.replace(kernel, function=function, buffers=buffers)


@functools.cache
def update_kernel(
    spec: StepSpec, constants: Constants, has_weights: bool, writes_update: bool
) -> Kernel:
    """Return the core's step, changed to write the update over the gradient, or not at all.

    Without weights it steps from zero. Where the gradient is not finite, the update is NaN, as in
    optax, but the state stays finite. A gradient whose square overflows is only left out.
    """
    step = with_one_offset(step_kernel(spec), spec.state)

    def function(ops: Ops, inputs: Arrays, scalars: Scalars) -> Mapping[str, Array]:
        scalars = collections.ChainMap(dict(constants), scalars)  # type: ignore[arg-type]
        grad, old = inputs["grad"], inputs.get("param", 0.0)
        if has_blocks(spec.state):
            outputs = step.function(ops, {**inputs, "param": old}, scalars)
            has_failed = outputs["nonfinite"] > 0.0
        else:
            # No neighbour shares a scale, so only the inputs are checked. If the results were, XLA
            # would need the old state and the new at once, and would copy it.
            has_failed, unchecked = ~ops.all_finite(grad * grad, old), copy.copy(ops)
            unchecked.all_finite = lambda *_: True  # type: ignore[method-assign]
            finite = {n: ops.where(has_failed, 0.0, x) for n, x in (("grad", grad), ("param", old))}
            outputs = step.function(unchecked, {**inputs, **finite}, scalars)
        update = outputs["param"] - old if has_weights else outputs["param"]
        if spec.gradient.dtype != spec.compute_dtype:
            update = round_to_16_bits(ops, update, spec.gradient.dtype, None)
        is_left_out = ops.isfinite(grad) & ~ops.isfinite(grad * grad)
        if has_weights:  # Such as the -inf of a mask, which stays.
            is_left_out = is_left_out | ~ops.isfinite(old)
        failure = ops.where(is_left_out, 0.0, math.nan)
        return {**outputs, "grad": ops.where(has_failed, failure, update)}

    buffers = {name: it for name, it in step.buffers.items() if name != "param"}
    buffers["grad"] = Buffer(
        spec.gradient.dtype, access="update" if writes_update else "read", role="gradient"
    )
    if has_weights:
        buffers["param"] = Buffer(spec.weights.dtype, access="read", role="weight")
    return dataclasses.replace(step, function=function, buffers=buffers, totals=())
