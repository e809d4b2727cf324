"""The namespace that rules, codecs and kernels compute with.

It is the array library's own namespace with two additions. Common functions also take plain
Python numbers, so one expression serves for hyperparameters and for arrays. And a few primitives
(bit patterns, block reductions, positions) cover what the array API lacks. The tracer in
`slimstep.backends.fusion` subclasses it to record the calls instead.
"""

import math
from collections.abc import Callable
from typing import Any

from array_api_compat import array_namespace, device

from ..arrays import Array, Namespace, Scalar
from ..elements import ELEMENTS, ElementType

_FROM_MATH = "ceil cos exp expm1 floor hypot isfinite log log1p log2 log10 pow sin sqrt tanh"
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **{name: getattr(math, name) for name in _FROM_MATH.split()},
    "abs": abs,
    "maximum": max,
    "minimum": min,
    "sign": lambda x: (x > 0) - (x < 0),
    "square": lambda x: x * x,
}


def is_number(value: object) -> bool:
    return isinstance(value, (int, float))


# Bit patterns by exact arithmetic, for libraries that cannot reinterpret memory.


def _powers(xp: Namespace, exponents: Array) -> Array:
    """2 to each exponent in [-126, 127]. From a table, as `pow` need not be exact."""
    table = [2.0**exponent for exponent in range(-126, 128)]
    values = xp.asarray(table, dtype=xp.float32, device=device(exponents))
    return xp.reshape(xp.take(values, xp.reshape(exponents + 126, (-1,))), exponents.shape)


def float_to_bits(xp: Namespace, x: Array, element: ElementType) -> Array:
    """The int32 patterns of float32 values that `element` can hold. Non-finite values give zero."""
    size = xp.where(xp.isfinite(x), xp.abs(x), xp.zeros_like(x))
    least = 1 - element.bias
    normal = xp.clip(size, min=2.0**least)
    guess = xp.clip(xp.astype(xp.floor(xp.log2(normal)), xp.int32), least, element.bias)
    ratio = normal / _powers(xp, guess)  # log2 may round across a power of two.
    exponent = guess + xp.astype(ratio >= 2.0, xp.int32) - xp.astype(ratio < 1.0, xp.int32)
    significand = xp.astype(size / _powers(xp, exponent) * 2.0**element.mantissa_bits, xp.int32)
    bits = (exponent - least) * (1 << element.mantissa_bits) + significand
    return xp.where(xp.signbit(x), bits | element.sign_bit, bits)


def float_from_bits(xp: Namespace, bits: Array, element: ElementType) -> Array:
    """The float32 values of the int32 patterns of finite numbers."""
    size = bits & ~element.sign_bit
    field = xp.clip(size >> element.mantissa_bits, 1, 2 * element.bias)
    significand = xp.astype(size - (field - 1) * (1 << element.mantissa_bits), xp.float32)
    value = significand * 2.0**-element.mantissa_bits * _powers(xp, field - element.bias)
    return xp.where(bits < 0, -value, value)


class Ops:
    """Operations on real arrays of shape (blocks, block length).

    With no namespace it takes that of its operands, which suits arithmetic on scalars.
    """

    #: False for the padding of a last, partial block.
    valid: Any = True
    #: The seed of each block's rounding noise: its parameter's key plus its index.
    block_key: Array = None

    def __init__(
        self, xp: Namespace = None, bitcast: Callable[[Array, Any], Array] | None = None
    ) -> None:
        self._xp = xp
        self._bitcast = bitcast

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in ON_NUMBERS:
            return getattr(self._xp, name)
        return lambda *args: (
            ON_NUMBERS[name](*args) if all(map(is_number, args)) else self._call(name, *args)
        )

    def _call(self, name: str, *args: Any) -> Array:
        """Call a function of the library, passing numbers as arrays, which some libraries require."""
        values = args[1:] if name == "where" else args
        like = next((value for value in values if not is_number(value)), args[0])
        xp = self._xp or array_namespace(like)
        dtype = xp.float32 if like.dtype == xp.bool else like.dtype
        return getattr(xp, name)(
            *(xp.full((), a, dtype=dtype, device=device(like)) if is_number(a) else a for a in args)
        )

    def where(self, condition: Any, yes: Scalar, no: Scalar) -> Scalar:
        if is_number(condition):
            return yes if condition else no
        return self._call("where", condition, yes, no)

    def clip(self, x: Scalar, min: Scalar = None, max: Scalar = None) -> Scalar:
        x = x if min is None else self.maximum(x, min)
        return x if max is None else self.minimum(x, max)

    def convert(self, x: Scalar, dtype: str) -> Array:
        """The same value in another dtype. A float that becomes an integer is rounded to even."""
        if is_number(x):
            return round(x) if dtype == "int32" else float(x)
        if dtype == "int32":
            x = self._xp.round(x)
        return self._xp.astype(x, getattr(self._xp, dtype), copy=False)

    def bits(self, x: Array) -> Array:
        """The int32 bit patterns of float32 values."""
        if self._bitcast:
            return self._bitcast(x, self._xp.int32)
        return float_to_bits(self._xp, x, ELEMENTS["float32"])

    def from_bits(self, patterns: Array) -> Array:
        if self._bitcast:
            return self._bitcast(patterns, self._xp.float32)
        return float_from_bits(self._xp, patterns, ELEMENTS["float32"])

    def signed(self, x: Array, like: Array) -> Array:
        """int32 values times the signs of others: -1, 0 or 1."""
        return x * self._xp.sign(like)

    def block_max(self, x: Array) -> Array:
        """The largest int32 of each block."""
        return self._xp.max(x, axis=1, keepdims=True)

    def block_min(self, x: Array) -> Array:
        return self._xp.min(x, axis=1, keepdims=True)

    def block_sum(self, x: Array) -> Array:
        """The sum of each block's int32 values, which must not overflow."""
        return self._xp.sum(x, axis=1, keepdims=True, dtype=self._xp.int32)

    def block_least_positive(self, x: Array) -> Array:
        """The least positive value in each block of non-negative int32s; zero for a block of zeros."""
        # Adding this wraps every value around but zero, which therefore becomes the largest.
        top = 2**31 - 1
        return self.block_min(x + top) - top

    def position(self, window: Array, length: int) -> Array:
        """Each element's index within its block, plus the block's `window`."""
        return window + self._xp.arange(length, dtype=self._xp.int32, device=device(window))

    def all_finite(self, *values: Array) -> Any:
        """True where every value is finite. A fused kernel may assume so, and redo a block that is not."""
        finite = self.isfinite(values[0])
        for value in values[1:]:
            finite = finite & self.isfinite(value)
        return finite


#: For arithmetic on numbers that may also be 0-d arrays of any library.
SCALARS = Ops()
