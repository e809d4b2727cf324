"""Bit patterns of floats by exact arithmetic, for libraries that cannot reinterpret memory."""

from typing import NamedTuple

from array_api_compat import device

from .arrays import Array, Namespace


class Layout(NamedTuple):
    """The field widths of an IEEE 754 format."""

    exponent: int
    mantissa: int

    @property
    def bias(self) -> int:
        return (1 << (self.exponent - 1)) - 1

    @property
    def sign(self) -> int:
        """The sign bit, as the negative integer that it is in two's complement."""
        return -(1 << (self.exponent + self.mantissa))


LAYOUTS = {"float32": Layout(8, 23), "float16": Layout(5, 10), "bfloat16": Layout(8, 7)}


def _powers(xp: Namespace, exponents: Array) -> Array:
    """2 to each exponent in [-126, 127]. From a table, as `pow` need not be exact."""
    table = [2.0**exponent for exponent in range(-126, 128)]
    values = xp.asarray(table, dtype=xp.float32, device=device(exponents))
    return xp.reshape(xp.take(values, xp.reshape(exponents + 126, (-1,))), exponents.shape)


def to_bits(xp: Namespace, x: Array, layout: Layout) -> Array:
    """The int32 patterns of float32 values that `layout` holds. Non-finite values give zero."""
    size = xp.where(xp.isfinite(x), xp.abs(x), xp.zeros_like(x))
    least = 1 - layout.bias
    normal = xp.clip(size, min=2.0**least)
    guess = xp.clip(xp.astype(xp.floor(xp.log2(normal)), xp.int32), least, layout.bias)
    ratio = normal / _powers(xp, guess)  # log2 may round across a power of two.
    exponent = guess + xp.astype(ratio >= 2.0, xp.int32) - xp.astype(ratio < 1.0, xp.int32)
    significand = xp.astype(size / _powers(xp, exponent) * 2.0**layout.mantissa, xp.int32)
    bits = (exponent - least) * (1 << layout.mantissa) + significand
    return xp.where(xp.signbit(x), bits | layout.sign, bits)


def from_bits(xp: Namespace, bits: Array, layout: Layout) -> Array:
    """The float32 values of the int32 patterns of finite numbers."""
    size = bits & ~layout.sign
    field = xp.clip(size >> layout.mantissa, 1, 2 * layout.bias)
    significand = xp.astype(size - (field - 1) * (1 << layout.mantissa), xp.float32)
    value = significand * 2.0**-layout.mantissa * _powers(xp, field - layout.bias)
    return xp.where(bits < 0, -value, value)
