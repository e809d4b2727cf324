"""How a sum of gradients is compressed, and the kernels that add to it and read it."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..arrays import Array, Scalar
from ..kernels.kernel import Buffer, Kernel
from ..kernels.norms import NORM_TOTALS, compute_dtype, norm_totals, rescaled
from ..kernels.ops import Ops
from ..quantization.codecs import Companded
from ..quantization.rounding import TICKS, Dither, largest, round_to_16_bits

Values = Mapping[str, Array]

BLOCK = 256
_CODEC = Companded(8, 4)
#: The codec leaves this code unused. It marks a sum that is not finite.
_NOT_FINITE = -128
#: Beside its block's largest, an element under this is dropped. Rounding would raise it once in 256
#: times or less, by so much that Adam would take each such accident for a gradient.
_NEGLIGIBLE = 2.0**-17
#: The ticks of noise between two steps, of which each micro-batch takes the next.
_TICKS_PER_STEP = 1021


@dataclass(frozen=True)
class GradientEncoding:
    """How a sum is stored, as a kernel with blocks of `block` elements sees it.

    int8 has a bfloat16 scale for each 256 elements, written twice into one word. So the same memory
    serves a step whose state has blocks of 128.
    """

    format: str
    block: int = BLOCK

    @functools.cached_property
    def buffers(self) -> dict[str, Buffer]:
        if self.format != "int8":
            elements = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16"}
            return {"grad": Buffer(elements[self.format], access="read")}
        word = Buffer("int32", "block", "read", examples=(0x3C803C80, 0x3D213D21))
        scale = word if self.block == BLOCK else Buffer("bfloat16", "block", "read")
        return {"grad": Buffer("int8", access="read"), "grad_scale": scale}

    @property
    def dtype(self) -> str:
        """The dtype of the decoded sum."""
        return "float64" if self.format == "fp64" else "float32"

    def decode_finite(self, ops: Ops, stored: Values) -> Array:
        """The sum, given that it is finite."""
        if self.format != "int8":
            return stored["grad"]
        scale = stored["grad_scale"]
        scale = ops.from_bits(scale & -0x10000) if self.block == BLOCK else scale
        return _CODEC.decode(ops, {"": stored["grad"], "_scale": scale})

    def decode(self, ops: Ops, stored: Values) -> Array:
        """The sum, with infinity for an element that is not finite."""
        value = self.decode_finite(ops, stored)
        if self.format == "int8":
            return ops.where(stored["grad"] > _NOT_FINITE, value, math.inf)
        if self.format == "bf16":
            return ops.where(ops.abs(value) < largest("bfloat16"), value, math.inf)
        return value

    def encode(self, ops: Ops, x: Array, tick: Scalar) -> dict[str, Array]:
        if self.format not in ("int8", "bf16"):
            return {"grad": x}
        (dither,), finite = Dither.streams(ops, tick, BLOCK, 1), ops.all_finite(x)
        if self.format == "bf16":
            limit = largest("bfloat16")
            x = ops.where(finite, ops.clip(x, -limit, limit), limit)
            return {"grad": round_to_16_bits(ops, x, "bfloat16", dither)}
        x = ops.where(ops.valid, ops.where(finite, x, 0.0), 0.0)
        half = (ops.bits(_CODEC.least_scale(ops, x)) + 0xFFFF) >> 16
        scale = ops.from_bits(half << 16)
        x = ops.where(ops.abs(x) < scale * (_CODEC.reach * _NEGLIGIBLE), 0.0, x)
        code = _CODEC.encode_with(ops, x, scale, dither)[""]
        return {"grad": ops.where(finite, code, _NOT_FINITE), "grad_scale": (half << 16) | half}


def round_for_storage(ops: Ops, x: Array, dtype: str) -> Array:
    """Round to nearest for bfloat16, which a kernel's store would truncate."""
    if dtype != "bfloat16":
        return x
    return ops.where(ops.isfinite(x), round_to_16_bits(ops, x, dtype, None), x)


@functools.cache
def reading_store(kernel: Kernel, store: GradientEncoding | None) -> Kernel:
    """The kernel that takes its "grad" from a store, if there is one. The sum must be finite."""
    if store is None:
        return kernel
    dtype = compute_dtype(kernel.buffers["grad"].element)

    def function(ops: Ops, inputs: Values, scalars: Mapping[str, Scalar]) -> Values:
        grad = ops.convert(store.decode_finite(ops, inputs), dtype)
        return kernel.function(ops, {**inputs, "grad": grad}, scalars)

    name, buffers = f"{kernel.name} from {store.format} sums", {**kernel.buffers, **store.buffers}
    return dataclasses.replace(
        kernel, name=name, function=function, buffers=buffers, block=store.block
    )


@functools.cache
def add_kernel(store: GradientEncoding, dtype: str, is_first: bool) -> Kernel:
    """Adds "weight" times the array "addend" to the sum. The first one replaces it."""

    def function(ops: Ops, inputs: Values, scalars: Mapping[str, Scalar]) -> Values:
        total = ops.convert(inputs["addend"], store.dtype) * scalars["weight"]
        if not is_first:
            total = total + rescaled(ops, store.decode(ops, inputs), scalars["factor"])
        total = ops.where(ops.valid, total, 0.0)
        tick = (scalars["steps"] * _TICKS_PER_STEP + scalars["writes"]) % TICKS
        totals = norm_totals(ops, total, store.dtype, ops.all_finite(total))
        return store.encode(ops, total, tick) | totals

    buffers = {
        name: dataclasses.replace(buffer, access="write" if is_first else "update")
        for name, buffer in store.buffers.items()
    }
    buffers["addend"] = Buffer(dtype, access="read", role="gradient")
    name = f"{'starting' if is_first else 'adding to'} {store.format} sums with {dtype}"
    return Kernel(
        name, function, buffers, BLOCK, NORM_TOTALS, flush=store.format in ("int8", "bf16")
    )


@functools.cache
def decode_kernel(store: GradientEncoding, dtype: str) -> Kernel:
    """Writes the sum times "factor" to the array "result"."""

    def function(ops: Ops, inputs: Values, scalars: Mapping[str, Scalar]) -> Values:
        x = ops.convert(store.decode(ops, inputs), compute_dtype(dtype))
        return {"result": round_for_storage(ops, rescaled(ops, x, scalars["factor"]), dtype)}

    buffers = {**store.buffers, "result": Buffer(dtype, access="write", role="gradient")}
    return Kernel(f"decoding {store.format} sums to {dtype}", function, buffers, BLOCK)
