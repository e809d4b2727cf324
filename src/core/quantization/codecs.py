"""Codecs: how one array of state is stored. Each works on blocks and knows nothing of rules.

`encode` returns the arrays to store, keyed by the suffix of their name; `decode` takes them back.
"""

import abc
import math
from collections.abc import Mapping
from dataclasses import dataclass

from ..arrays import Array, Scalar
from ..kernels.kernel import Buffer
from ..kernels.ops import Ops
from .rounding import FLOAT32_MAX, Dither, largest, round_to_16_bits, round_to_integer

Parts = Mapping[str, Array]

_INT_MAX = 2**31 - 1
_OCTAVE = 1 << 23  # Adding this to a float32's bits doubles it.
#: The bits of the least and the greatest number whose square is a normal float32.
_LEAST_ROOT, _GREATEST_ROOT = (127 - 63) * _OCTAVE, (127 + 64) * _OCTAVE - 1
#: The top twelve bits of the float32 4096.
_LEAST_STEP = (127 + 12) << 3
#: How far a scale that is meant to last exceeds the least that fits.
_HEADROOM = 1.05
#: The words of a logarithmic code. The examples have steps of 2¹⁵ to 2¹⁶, from a root of about 2⁻⁷.
_STEP = Buffer("int32", "block", examples=tuple(range(1 << 15, 1 << 16, 4099)))
_BASE = Buffer("int32", "block", examples=tuple(120 * _OCTAVE + x for x in _STEP.examples))
_GRID = Buffer(
    "int32", "block", examples=tuple((120 << 11) // (8 + x) << 7 | 24 + x for x in range(8))
)
#: The bits of a ternary code's scale. The examples are just above 2⁻⁶.
_SCALE_BITS = Buffer("int32", "block", examples=tuple(121 * _OCTAVE + x for x in _STEP.examples))
#: A block's peak is taken as at least this, which leaves room to divide by a fraction of it.
_LEAST_PEAK = 2.0**-110
#: The largest float32 with a normal reciprocal. A GPU divides faster by a value known to be within it.
_LARGEST_DIVISOR = 2.0**126


class Codec(abc.ABC):
    @property
    @abc.abstractmethod
    def parts(self) -> Mapping[str, Buffer]: ...

    @abc.abstractmethod
    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> Parts: ...

    @abc.abstractmethod
    def decode(self, ops: Ops, parts: Parts) -> Array: ...

    def spacing(self, ops: Ops, parts: Parts) -> Scalar:
        """The distance between levels relative to their size, or None if that is not constant."""
        return None

    def rescale_ratio(self, ops: Ops, ratio: Array, x: Array) -> Array:
        """Adjust m / x for any clamping of x by `encode`, so that the decoded m is unchanged."""
        return ratio

    def drop_ratio(self, ops: Ops, ratio: Array, x: Array) -> Array:
        """Return m / x, or zero where `encode` clamps x. It is cheaper than `rescale_ratio`."""
        return ratio


def _block_peak(ops: Ops, bits: Array) -> Array:
    """Each block's largest positive value, clamped so that it and its reciprocal survive being scaled."""
    peak = ops.from_bits(ops.maximum(ops.block_max(bits), 0))
    return ops.clip(peak, _LEAST_PEAK, FLOAT32_MAX * (1 - 2**-20))


def _block_size(ops: Ops, x: Array) -> Array:
    """Each block's largest |x|, likewise."""
    return _block_peak(ops, ops.bits(x) & _INT_MAX)


@dataclass(frozen=True)
class Exact(Codec):
    dtype: str

    @property
    def parts(self) -> Mapping[str, Buffer]:
        return {"": Buffer(self.dtype)}

    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> Parts:
        return {"": x}

    def decode(self, ops: Ops, parts: Parts) -> Array:
        return parts[""]


@dataclass(frozen=True)
class PerBlock(Exact):
    """A value that all of a block's elements share."""

    @property
    def parts(self) -> Mapping[str, Buffer]:
        # Such values are counts and products of factors, for which 1 is always plausible.
        return {"": Buffer(self.dtype, "block", examples=(1,))}


@dataclass(frozen=True)
class BFloat16(Exact):
    dtype: str = "bfloat16"

    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> Parts:
        x = ops.clip(x, -largest(self.dtype), largest(self.dtype))
        return {"": round_to_16_bits(ops, x, self.dtype, dither)}

    def spacing(self, ops: Ops, parts: Parts) -> Scalar:
        return math.log(2) * 2**-7


@dataclass(frozen=True)
class Float16(Codec):
    """float16 times a power of two per block, since float16 alone underflows at 6e-8."""

    #: Keeps a positive value from rounding to zero, for magnitudes that a rule divides by.
    positive: bool = False

    @property
    def parts(self) -> Mapping[str, Buffer]:
        return {"": Buffer("float16"), "_scale": Buffer("float32", "block")}

    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> Parts:
        # A peak above float16's largest gets the next scale. Clipped, it could never grow past that.
        peak = ops.minimum(ops.bits(_block_size(ops, x)) + (_OCTAVE >> 10), 254 * _OCTAVE)
        scale = ops.from_bits((peak & 0x7F800000) - 15 * _OCTAVE)
        scaled = ops.clip(x * (1.0 / scale), -largest("float16"), largest("float16"))
        if self.positive:
            scaled = ops.where(x > 0.0, ops.maximum(scaled, 2.0**-24), scaled)
        return {"": round_to_16_bits(ops, scaled, "float16", dither), "_scale": scale}

    def decode(self, ops: Ops, parts: Parts) -> Array:
        return parts[""] * parts["_scale"]

    def spacing(self, ops: Ops, parts: Parts) -> Scalar:
        return math.log(2) * 2**-10


@dataclass(frozen=True)
class Linear(Codec):
    """Evenly spaced signed codes, with one scale per block. Zero is exact."""

    width: int

    @property
    def parts(self) -> Mapping[str, Buffer]:
        return {"": Buffer(f"int{self.width}"), "_scale": Buffer("float32", "block")}

    @property
    def top(self) -> int:
        return (1 << (self.width - 1)) - 1

    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> Parts:
        return self.encode_within(ops, x, x, dither)

    def encode_within(self, ops: Ops, x: Array, bound: Array, dither: Dither | None) -> Parts:
        """With the scale that `bound` would get. Each x lies between zero and its bound."""
        return self._encode_with(ops, x, self._least_scale(ops, bound), dither)

    def encode_again(self, ops: Ops, x: Array, previous: Array, dither: Dither | None) -> Parts:
        """With the `previous` scale while that fits, so that a value at rest is not rounded anew."""
        least = self._least_scale(ops, x)
        fits = (least <= previous) & (previous < least * _HEADROOM**2)
        roomy = ops.minimum(least * _HEADROOM, FLOAT32_MAX / self.top)
        return self._encode_with(ops, x, ops.where(fits, previous, roomy), dither)

    def _least_scale(self, ops: Ops, x: Array) -> Array:
        # The margin keeps the peak, with its noise and rounding errors, from rounding past `top`.
        return _block_size(ops, x) * ((1 + 2**-20) / self.top)

    def _encode_with(self, ops: Ops, x: Array, scale: Array, dither: Dither | None) -> Parts:
        return {"": round_to_integer(ops, x * (1.0 / scale), dither), "_scale": scale}

    def decode(self, ops: Ops, parts: Parts) -> Array:
        return ops.convert(parts[""], "float32") * parts["_scale"]


@dataclass(frozen=True)
class Asymmetric(Linear):
    """Asymmetric quantization with a per-block zero point, stored in the scale's low bits.

    A symmetric range would waste some of the sixteen codes on the sign with the smaller peak.
    """

    @property
    def parts(self) -> Mapping[str, Buffer]:
        return {"": Buffer(f"uint{self.width}"), "_scale": Buffer("float32", "block")}

    @property
    def top(self) -> int:
        return (1 << self.width) - 1

    def encode_within(self, ops: Ops, x: Array, bound: Array, dither: Dither | None) -> Parts:
        top, bits = self.top, ops.bits(bound)
        # Dividing first keeps the sum finite. The margin is `Linear`'s.
        above, below = (
            _block_peak(ops, b) * ((1 + 2**-20) / top) for b in (bits, bits ^ ~_INT_MAX)
        )
        zero = ops.clip(ops.convert(below / (above + below) * top, "int32"), 1, top - 1)
        share = ops.convert(zero, "float32") * (1 / top)
        least = ops.maximum(below / share, above / (1.0 - share))
        scale = ops.from_bits(((ops.bits(ops.minimum(least, FLOAT32_MAX / 16)) | top) + 1) | zero)
        code = round_to_integer(ops, x * (1.0 / scale), dither) + zero
        return {"": ops.clip(code, 0, top), "_scale": scale}

    def encode_again(self, ops: Ops, x: Array, previous: Array, dither: Dither | None) -> Parts:
        """Sixteen codes leave none for headroom."""
        return self.encode(ops, x, dither)

    def decode(self, ops: Ops, parts: Parts) -> Array:
        scale = parts["_scale"]
        return ops.convert(parts[""] - (ops.bits(scale) & self.top), "float32") * scale


@dataclass(frozen=True)
class Ternary(Linear):
    """The levels −scale, 0 and scale, in two bits. It always rounds to nearest, and clamps.

    The scale is Σx² / Σ|x|. That is 1.25 standard deviations for normal values, ignores zeros, and is
    exact for values of one size. It also follows a lone outlier, which SGD may need to stay stable.
    Four symmetric levels would lack zero, which an element with a small gradient or none must have.
    """

    width: int = 2

    @property
    def parts(self) -> Mapping[str, Buffer]:
        # The scale is held as its bits, so that dtypes alone tell these arrays from those of int4.
        return {"": Buffer("int2"), "_scale": _SCALE_BITS}

    def encode_within(self, ops: Ops, x: Array, bound: Array, dither: Dither | None) -> Parts:
        peak = ops.minimum(_block_size(ops, bound), _LARGEST_DIVISOR)
        size = ops.abs(bound) * (512.0 / peak)  # The squares of 4,096 such sizes sum to 2³⁰.
        sizes, squares = (
            ops.convert(ops.maximum(ops.block_sum(ops.convert(it, "int32")), 1), "float32")
            for it in (size, size * size)
        )
        scale = ops.clip(peak * (squares / sizes * (1 / 512)), _LEAST_PEAK, _LARGEST_DIVISOR)
        code = ops.clip(round_to_integer(ops, x * (1.0 / scale), None), -1, 1)
        return {"": code, "_scale": ops.bits(scale)}

    def encode_again(self, ops: Ops, x: Array, previous: Array, dither: Dither | None) -> Parts:
        return self.encode(ops, x, dither)

    def decode(self, ops: Ops, parts: Parts) -> Array:
        return ops.convert(parts[""], "float32") * ops.from_bits(parts["_scale"])


@dataclass(frozen=True)
class Companded(Linear):
    """Signed codes that are finer near zero, for values whose sizes differ within a block.

    A code counts steps along the bit pattern of 1 + |x| / scale, which spans `octaves` octaves.
    """

    octaves: int

    @property
    def _step(self) -> int:
        return self.octaves * _OCTAVE // self.top

    @property
    def reach(self) -> int:
        """The largest value, as a multiple of the scale."""
        return (1 << self.octaves) - 1

    def least_scale(self, ops: Ops, x: Array) -> Array:
        return _block_size(ops, x) * (1 / self.reach)

    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> Parts:
        return self.encode_with(ops, x, self.least_scale(ops, x), dither)

    def encode_with(self, ops: Ops, x: Array, scale: Array, dither: Dither | None) -> Parts:
        top = self.top
        bits = ops.bits(ops.abs(x) * (1.0 / scale) + 1.0) - 127 * _OCTAVE
        steps = ops.convert(ops.signed(bits, ops.bits(x)), "float32") * (1 / self._step)
        return {"": ops.clip(round_to_integer(ops, steps, dither), -top, top), "_scale": scale}

    def decode(self, ops: Ops, parts: Parts) -> Array:
        code = parts[""]
        size = ops.from_bits(ops.abs(code) * self._step + 127 * _OCTAVE) - 1.0
        return ops.from_bits(ops.bits(size) | (code & ~_INT_MAX)) * parts["_scale"]


def _floor_divide(ops: Ops, x: Array, divisor: Array, reciprocal: Array) -> Array:
    """The quotient of int32 values, rounded down. It is exact, however a device divides."""
    near = ops.convert(ops.convert(x, "float32") * reciprocal, "int32")
    return ops.where(near * divisor > x, near - 1, near)


def _per_step(ops: Ops, step: Array) -> Array:
    return 1.0 / ops.convert(ops.maximum(step, 1), "float32")


@dataclass(frozen=True)
class Logarithmic(Codec):
    """Codes for x >= 0, evenly spaced in the bit pattern, which stands in for the logarithm.

    Code 0 is exactly zero. The others run from the block's smallest positive value to its largest,
    so the grid is as fine as the block allows and moves with it instead of jumping. It spans at
    most `octaves` octaves; smaller values are clamped to the bottom of the range.
    """

    width: int
    octaves: int
    #: What is added to x before an average is divided by it. Values too small to matter beside it
    #: are clamped: that quotient has an error of about offset / 127, which a later division by a
    #: far smaller x alone, in another format or with a smaller eps, would blow up.
    offset: Scalar = None
    #: The fewest octaves that a snapped grid spans.
    least_octaves: Scalar = None

    @property
    def parts(self) -> Mapping[str, Buffer]:
        return {"": Buffer(f"uint{self.width}"), "_base": _BASE, "_step": _STEP}

    @property
    def top(self) -> int:
        return (1 << self.width) - 1

    def fit(self, ops: Ops, low: Array, span: Array) -> tuple[Array, Array, Parts]:
        """The bits of code 1, the step, and the parts that store them."""
        # Rounding down keeps the top code within the span, and an unchanged block on its grid.
        step = _floor_divide(ops, span, self.top - 1, 1 / (self.top - 1))
        first = self.lowered(ops, low, step)
        return first, step, {"_base": first - step, "_step": step}

    def lowered(self, ops: Ops, first: Array, step: Array) -> Array:
        """The bits of code 1, low enough that the top code has a finite square."""
        return ops.minimum(first, _GREATEST_ROOT - (self.top - 1) * step)

    def grid(self, ops: Ops, parts: Parts) -> tuple[Array, Array]:
        """The bits that code 0 would have, and the step."""
        return parts["_base"], parts["_step"]

    def curvature(self, ops: Ops, step: Array) -> Array:
        """Dither leaves x**0.6 unbiased, which for the root of an average leaves 1 / x so.

        Left unbiased in its logarithm, a root that wanders by 20% would shorten steps by 2%. The
        power is 0.5 in the limit of fine levels; with those of int4, that leaves steps 1% short.
        """
        return ops.convert(step, "float32") * (0.6 * math.log(2) / _OCTAVE)

    def fitted(self, ops: Ops, x: Array) -> tuple[Array, Array, Array, Parts]:
        """For each block: whether any value is clamped, and then the results of `fit`."""
        bits = ops.bits(x)
        high, least = ops.block_max(bits), ops.block_least_positive(bits)
        low = ops.maximum(ops.maximum(least, high - self.octaves * _OCTAVE), _LEAST_ROOT)
        if self.offset is not None:
            matters = ops.bits(ops.minimum(ops.from_bits(high), self.offset))
            low = ops.maximum(low, matters - 7 * _OCTAVE)
        return least < low, *self.fit(ops, low, ops.maximum(high - low, 0))

    def rescale_ratio(self, ops: Ops, ratio: Array, x: Array) -> Array:
        """Without this, m would grow with a clamped x, at every step and without bound."""
        clamped, first, _, _ = self.fitted(ops, x)
        bottom = ops.from_bits(first)
        old, new = ops.minimum(x, bottom), bottom
        if self.offset is not None:
            old, new = old + self.offset, new + self.offset
        return ops.where(clamped, ratio * (old * (1.0 / new)), ratio)

    def drop_ratio(self, ops: Ops, ratio: Array, x: Array) -> Array:
        clamped, first, _, _ = self.fitted(ops, x)
        return ops.where(clamped, ops.where(ops.bits(x) < first, 0.0, ratio), ratio)

    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> Parts:
        bits, (clamped, first, step, parts) = ops.bits(x), self.fitted(ops, x)
        steps = ops.convert(bits - first, "float32") * _per_step(ops, step)
        code = round_to_integer(ops, steps, dither, 1.0, self.curvature(ops, step))
        code = ops.where(clamped, ops.maximum(code, ops.minimum(bits, 1)), code)
        return {"": ops.clip(code, 0, self.top), **parts}

    def decode(self, ops: Ops, parts: Parts) -> Array:
        code, (base, step) = parts[""], self.grid(ops, parts)
        return ops.from_bits(ops.signed(base + code * step, code))

    def spacing(self, ops: Ops, parts: Parts) -> Scalar:
        return ops.convert(self.grid(ops, parts)[1], "float32") * (math.log(2) / _OCTAVE)


@dataclass(frozen=True)
class SnappedLog(Logarithmic):
    """A logarithmic code whose levels stay put while a block's extremes wander.

    The step has four significant bits and every level is a multiple of it. Values are then not
    rounded anew each time that the grid shifts, which is worth a few levels of 255, but not of 15.
    One word holds the grid: that multiple for code 0, above seven bits of the step as a float.
    """

    @property
    def parts(self) -> Mapping[str, Buffer]:
        return {"": Buffer(f"uint{self.width}"), "_grid": _GRID}

    def fit(self, ops: Ops, low: Array, span: Array) -> tuple[Array, Array, Parts]:
        least = ops.convert(span, "float32") * (1 / (self.top - 3))
        if self.least_octaves is not None:
            least = ops.maximum(least, self.least_octaves * (_OCTAVE / self.top))
        size = ops.maximum(ops.bits(least) >> 20, _LEAST_STEP) + 1
        step = ops.convert(ops.from_bits(size << 20), "int32")
        low = self.lowered(ops, low, step)
        count = _floor_divide(ops, low, step, _per_step(ops, step))
        return count * step, step, {"_grid": ((count - 1) << 7) | (size - _LEAST_STEP)}

    def grid(self, ops: Ops, parts: Parts) -> tuple[Array, Array]:
        word = parts["_grid"]
        step = ops.convert(ops.from_bits(((word & 127) + _LEAST_STEP) << 20), "int32")
        return (word >> 7) * step, step

    def curvature(self, ops: Ops, step: Array) -> Array:
        """The levels are too close for it to matter."""
        return None
