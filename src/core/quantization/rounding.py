"""Dither, and rounding to the 16-bit floats.

At β₂ = 0.999 one step moves a moment by less than half a level, so rounding to nearest would
freeze it. Every rounding in a step therefore adds noise first. An element's noise covers its range
evenly over any run of steps, so that a slow decay is followed closely, and does so in a shuffled
order, so that no periodic gradient can resonate with it. It depends on the seed, the parameter, the
element and the step alone. Integer arithmetic here wraps at 32 bits.
"""

import zlib
from dataclasses import dataclass

from ..arrays import Array, Scalar
from ..elements import ELEMENTS
from ..kernels.ops import Ops

#: Blocks read their phases from one sequence, each at a multiple of 8 below this. That lets a CPU
#: kernel work out a step's noise once, as an aligned table that fits the first-level cache.
WINDOWS = 1024
#: Steps are counted modulo this for noise, so that a float32 holds the count exactly.
TICKS = 1 << 23

FLOAT32_MAX = ELEMENTS["float32"].largest
#: The most quantities that one step may round.
MAX_STREAMS = 8


def int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


def noise_key(seed: int, name: str) -> int:
    """A parameter's identity for noise: the same in every process."""
    return zlib.crc32(f"{seed}/{name}".encode()) >> 2


def _scramble(x: Array) -> Array:
    """A hash whose high bits are well mixed once it is multiplied by a large odd number."""
    x = x * int32(0x9E3779B1)
    return x ^ ((x >> 15) & 0x1FFFF)


def _wrapped(x: Scalar) -> Scalar:
    return int32(x) if isinstance(x, int) else x


def _reverse_bits(x: Scalar) -> Scalar:
    for width, mask in (1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F), (8, 0x00FF00FF):
        x = ((x >> width) & mask) | ((x & mask) << width)
    return _wrapped(((x >> 16) & 0xFFFF) | (x << 16))


def _shuffled(reversed_tick: Scalar, stream: int) -> Scalar:
    """The term of a shuffled van der Corput sequence, as an odd fraction of 2³².

    Each bit is flipped by a hash of the bits below it, which are the higher bits of the step. So
    every aligned run of 2ᵏ steps takes 2ᵏ evenly spaced values, in an order of its own. Multiplying
    by an odd number preserves that, and shuffles them again.
    """
    x = _wrapped(reversed_tick + int32(0x9E3779B1 * (stream + 1)))
    for even in 0x85EBCA6A, 0xC2B2AE36, 0x27D4EB2E:
        x = _wrapped(x ^ (x * int32(even)))
    return x | 1


@dataclass(frozen=True)
class Dither:
    """One stream of noise. Each quantity that a step rounds has its own."""

    phase: Array

    @staticmethod
    def streams(ops: Ops, tick: Scalar, block: int, count: int) -> list["Dither"]:
        # Each block starts one place after the last, so most of what it reads is still in cache.
        # Each lap starts afresh, or rows of some lengths would all have the same noise.
        place = ops.block_key << 3
        lap = _scramble(place & -WINDOWS) * int32(0x85EBCA6B)
        window = (place + (lap >> 20)) & (WINDOWS - 8)
        multiplier = _scramble(ops.position(window, block) + 1) | 1
        order = _reverse_bits(ops.convert(tick, "int32"))
        return [Dither(multiplier * _shuffled(order, stream)) for stream in range(count)]

    def centred(self, ops: Ops) -> Array:
        """Uniform on (-1/2, 1/2)."""
        return (ops.convert(self.phase >> 9, "float32") + 0.5) * 2.0**-23

    def low_bits(self) -> Array:
        """Uniform on the integers of 16 bits."""
        return (self.phase >> 16) & 0xFFFF


def round_to_integer(
    ops: Ops, x: Array, dither: Dither | None, plus: float = 0.0, curvature: Array = None
) -> Array:
    """Round x + `plus`, without bias if there is dither, otherwise to nearest.

    With a small `curvature`, it is exp(curvature · x) that has no bias.
    """
    if dither is None:
        return ops.convert(x + plus, "int32")
    centred = dither.centred(ops)
    noise = centred + plus
    if curvature is not None:
        noise = noise - curvature * (0.125 - 0.5 * (centred * centred))
    return ops.convert(x + noise, "int32")


def round_to_16_bits(ops: Ops, x: Array, dtype: str, dither: Dither | None) -> Array:
    """The float32 values that `dtype` holds, next above or below the finite values `x`."""
    bits = ops.bits(x)
    if dtype == "bfloat16":
        carry = 0x7FFF + ((bits >> 16) & 1) if dither is None else dither.low_bits()
        return ops.from_bits((bits + carry) & -0x10000)
    spacing = ops.maximum(bits & 0x7F800000, (127 - 14) << 23) - (10 << 23)
    units = x * ops.from_bits((254 << 23) - spacing)
    if dither is not None:  # Narrowed, or the sum could round to a tie and move an exact value.
        units = units + dither.centred(ops) * (1 - 2**-12)
    return ops.convert(ops.convert(units, "int32"), "float32") * ops.from_bits(spacing)


def largest(dtype: str) -> float:
    """The largest finite value of a 16-bit float."""
    return ELEMENTS[dtype].largest
