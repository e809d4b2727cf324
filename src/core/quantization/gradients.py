"""Encodings of gradients: a plain array, or a stored sum of micro-batches' gradients."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..arrays import Array, Scalar
from ..kernels.kernel import Buffer
from ..kernels.norms import compute_dtype, rescaled
from ..kernels.ops import Ops
from .rounding import Dither, largest, round_to_16_bits

Values = Mapping[str, Array]

#: The elements that share an int8 grid.
BLOCK = 256

_INT_MAX, _SIGN, _EXPONENT = 2**31 - 1, -(2**31), 0x7F800000
#: Adding `_OCTAVE` to a float32's bits doubles it. `_ONE` is the bits of 1.
_OCTAVE = 1 << 23
_ONE = 127 * _OCTAVE
#: The greatest code of a finite element. The next is infinity's.
_TOP, _NAN_CODE = 126, -128
#: The most octaves between a block's knee and its peak.
_MAX_OCTAVES = 24
#: Within these, the first level is a normal float32, and the last does not overflow.
_KNEE_RANGE = 2.0**-118, 2.0 ** (128 - _MAX_OCTAVES)
#: A residual's units in one level.
_RESIDUAL_UNITS = 127
#: bfloat16 sums hold infinity and NaN as these, since the portable path stores only finite ones.
_BF16_INFINITY, _BF16_NAN, _BF16_LIMIT = (largest("bfloat16") - n * 2.0**120 for n in range(3))


@dataclass(frozen=True)
class ArrayGradient:
    """A gradient that is the user's own array of floats."""

    dtype: str

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {"grad": Buffer(self.dtype, access="read", role="gradient")}

    def decode(self, ops: Ops, stored: Values) -> Array:
        return stored["grad"]


@dataclass(frozen=True)
class GradientEncoding:
    """How a sum of gradients is stored, as a kernel with blocks of `block` elements sees it.

    An int8 code counts levels along the bit pattern of 1 + |x| / knee. So the levels are evenly
    spaced up to the block's knee, and logarithmically from there to its peak. Each octave has a whole
    number of them, which keeps stochastic rounding unbiased.

    A block's grid is a bfloat16. Its exponent is the knee, its mantissa is the levels per octave, and
    its sign marks a block that has a non-finite element. It is written twice into one word, so the
    same memory serves a step whose state has blocks of 128.
    """

    format: str
    block: int = BLOCK
    #: Whether an int8 sum has a second byte, for what rounding to the first has lost.
    has_residual: bool = False

    @functools.cached_property
    def buffers(self) -> dict[str, Buffer]:
        if self.format != "int8":
            elements = {"fp64": "float64", "fp32": "float32", "bf16": "bfloat16"}
            return {"grad": Buffer(elements[self.format], access="read")}
        halves, codes = (0x3EAF, 0x3DA0), Buffer("int8", access="read")
        grid = Buffer("bfloat16", "block", "read", examples=halves)
        if self.block == BLOCK:
            words = tuple(half << 16 | half for half in halves)
            grid = dataclasses.replace(grid, element="int32", examples=words)
        return {"grad": codes, "grad_grid": grid} | (
            {"grad_residual": codes} if self.has_residual else {}
        )

    @property
    def dtype(self) -> str:
        """The dtype of the decoded sum."""
        return compute_dtype(self.buffers["grad"].element)

    def _grid(self, ops: Ops, stored: Values) -> Array:
        """Return an int32 for each block, with the grid in its upper half."""
        return stored["grad_grid"] if self.block == BLOCK else ops.bits(stored["grad_grid"])

    def decode(self, ops: Ops, stored: Values) -> Array:
        """Return the sum. An element that is not finite comes back as some finite value."""
        code = stored["grad"]
        if self.format != "int8":
            return code
        grid = self._grid(ops, stored)
        step = _step(ops, (grid >> 16) & 127)
        if self.has_residual:
            residual = ops.convert(stored["grad_residual"], "float32") * (1 / _RESIDUAL_UNITS)
            level = ops.convert(code, "float32") + residual
            code = ops.convert(level * ops.convert(step, "float32"), "int32")
            size = ops.from_bits(ops.abs(code) + _ONE) - 1.0
        else:
            size = ops.from_bits(ops.abs(code) * step + _ONE) - 1.0
        return ops.from_bits(ops.bits(size) | (code & _SIGN)) * ops.from_bits(grid & _EXPONENT)

    def decode_any(self, ops: Ops, stored: Values, factor: Scalar) -> Array:
        """Return the sum times `factor`, with its NaNs and infinities."""
        code, x = stored["grad"], self.decode(ops, stored)
        scaled = rescaled(ops, x, factor)
        if self.format == "bf16":
            special = ops.where(x == _BF16_NAN, math.nan, x * math.inf * factor)
            return ops.where(ops.abs(x) > _BF16_LIMIT, special, scaled)
        if self.format != "int8":
            return scaled
        special = ops.where(code == _NAN_CODE, math.nan, x * math.inf * factor)
        special = ops.where(ops.abs(code) > _TOP, special, scaled)
        return ops.where(self._grid(ops, stored) < 0, special, scaled)

    def encode(self, ops: Ops, x: Array, tick: Scalar) -> dict[str, Array]:
        """Return the arrays that store `x`, rounded stochastically with this tick's noise."""
        if self.format not in ("int8", "bf16"):
            return {"grad": x}
        dither, for_residual = Dither.streams(ops, tick, BLOCK, 2)
        finite = ops.all_finite(ops.abs(x))

        def special(infinity: float, nan: float) -> Array:
            return ops.where(x > 0.0, infinity, ops.where(x < 0.0, -infinity, nan))

        if self.format == "bf16":
            x = ops.where(
                finite, ops.clip(x, -_BF16_LIMIT, _BF16_LIMIT), special(_BF16_INFINITY, _BF16_NAN)
            )
            return {"grad": round_to_16_bits(ops, x, "bfloat16", dither)}
        size = ops.where(finite, ops.abs(x), 0.0)
        knee, levels = _fit_grid(ops, ops.bits(size))
        bits = ops.signed(ops.bits(size * (1.0 / knee) + 1.0) - _ONE, ops.bits(x))
        level = ops.convert(bits, "float32") * (1.0 / ops.convert(_step(ops, levels), "float32"))
        code = _round(ops, level, dither)
        is_marked = ops.block_max(ops.where(finite, ops.bits(size), _INT_MAX)) == _INT_MAX
        half = ops.bits(knee) | (levels << 16)
        half = ops.where(is_marked, half | _SIGN, half)
        arrays = {
            "grad": ops.where(finite, code, ops.convert(special(_TOP + 1, _NAN_CODE), "int32")),
            "grad_grid": half | ((half >> 16) & 0xFFFF),
        }
        if self.has_residual:
            lost = (level - ops.convert(code, "float32")) * _RESIDUAL_UNITS
            arrays["grad_residual"] = _round(ops, lost, for_residual)
        return arrays


def _round(ops: Ops, x: Array, dither: Dither) -> Array:
    """Round stochastically. The noise is narrowed, so that float32's errors move no value at rest."""
    return ops.convert(x + dither.centred(ops) * (1 - 2**-11), "int32")


def _floor(ops: Ops, x: Array) -> Array:
    """Round down to an int32. A whole number may come out one less."""
    return ops.convert(x - 0.5, "int32")


def _step(ops: Ops, levels: Array) -> Array:
    """Return the distance between the bit patterns of neighbouring levels."""
    return _floor(ops, _OCTAVE / ops.convert(levels, "float32"))


def _fit_grid(ops: Ops, bits: Array) -> tuple[Array, Array]:
    """Return each block's knee and its levels per octave, from the bits of its magnitudes.

    The knee is the power of two at 2 to 4 times the harmonic mean of the nonzero magnitudes. That
    mean follows the small elements even where half of the block is far larger, so they keep levels
    of their own. Adam takes as long a step for them as for the rest, if they are not rounded to zero.
    """
    peak = ops.block_max(bits)
    # Smaller elements would be rounded to zero whatever the knee.
    least = ops.maximum(ops.block_least_positive(bits), peak - (_MAX_OCTAVES + 10) * _OCTAVE)
    # Subtracting bit patterns divides, to within an eighth. One sum counts and adds up 2¹³ · least / x.
    ratio = ops.from_bits((least - ops.maximum(bits, least)) + (_ONE + 13 * _OCTAVE))
    both = ops.block_sum(ops.signed(ops.convert(ratio, "int32") + (1 << 22), bits))
    count, total = both >> 22, ops.maximum(both & ((1 << 22) - 1), 1)
    ratio = ops.convert(count << 15, "float32") / ops.convert(total, "float32")
    knee = ops.bits(ops.minimum(ops.from_bits(least) * ratio, ops.from_bits(peak)))
    knee = ops.maximum(knee, peak - (_MAX_OCTAVES - 1) * _OCTAVE) & _EXPONENT
    knee = ops.clip(ops.from_bits(knee), *_KNEE_RANGE)
    span = ops.maximum(ops.bits(ops.from_bits(peak) * (1.0 / knee) + 1.0) - _ONE, _OCTAVE)
    return knee, _floor(ops, (_TOP - 0.01) * _OCTAVE / ops.convert(span, "float32"))
