"""The kernels that add to a stored sum of gradients, and those that read it."""

import dataclasses
import functools
from collections.abc import Mapping

from ..arrays import Array, Scalar
from ..kernels.kernel import Buffer, Kernel
from ..kernels.norms import NORM_TOTALS, compute_dtype, norm_totals
from ..kernels.ops import Ops
from ..quantization.gradients import BLOCK, GradientEncoding, Values
from ..quantization.rounding import TICKS, round_to_16_bits

#: A step's writes take consecutive ticks of noise, and this many are set aside for each step.
_TICKS_PER_STEP = 1021


def round_for_storage(ops: Ops, x: Array, dtype: str) -> Array:
    """Round to nearest for bfloat16, which a kernel's store would truncate."""
    if dtype != "bfloat16":
        return x
    return ops.where(ops.isfinite(x), round_to_16_bits(ops, x, dtype, None), x)


@functools.cache
def add_kernel(old: GradientEncoding | None, new: GradientEncoding, dtype: str) -> Kernel:
    """Return the kernel that stores "factor" times the sum plus "weight" times the array "addend".

    With no `old` encoding it does not read the sum. Its totals measure the new sum before rounding.
    """

    def function(ops: Ops, inputs: Values, scalars: Mapping[str, Scalar]) -> Values:
        total = ops.convert(inputs["addend"], new.dtype) * scalars["weight"]
        if old:
            total = total + old.decode_any(ops, inputs, scalars["factor"])
        total = ops.where(ops.valid, total, 0.0)
        tick = (scalars["steps"] * _TICKS_PER_STEP + scalars["writes"]) % TICKS
        totals = norm_totals(ops, total, new.dtype, ops.all_finite(ops.abs(total)))
        return new.encode(ops, total, tick) | totals

    buffers = {
        name: dataclasses.replace(it, access="update" if old and name in old.buffers else "write")
        for name, it in new.buffers.items()
    }
    buffers["addend"] = Buffer(dtype, access="read", role="gradient")
    name = f"{'adding to' if old else 'starting'} {new.format} sums with {dtype}"
    return Kernel(name, function, buffers, BLOCK, NORM_TOTALS, flush=new.format in ("int8", "bf16"))


@functools.cache
def decode_kernel(store: GradientEncoding, dtype: str) -> Kernel:
    """Return the kernel that writes the sum times "factor" to the array "result"."""

    def function(ops: Ops, inputs: Values, scalars: Mapping[str, Scalar]) -> Values:
        x = ops.convert(store.decode_any(ops, inputs, scalars["factor"]), compute_dtype(dtype))
        return {"result": round_for_storage(ops, x, dtype)}

    buffers = {**store.buffers, "result": Buffer(dtype, access="write", role="gradient")}
    return Kernel(f"decoding {store.format} sums to {dtype}", function, buffers, BLOCK)
