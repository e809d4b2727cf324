"""Encodings of weights: how a kernel reads the user's array, and rounds a new value for it."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..arrays import Array
from ..elements import ELEMENTS
from ..kernels.kernel import Buffer
from ..kernels.norms import compute_dtype
from ..kernels.ops import Ops
from .formats import RESIDUAL
from .rounding import FLOAT32_MAX, Dither, largest, round_to_16_bits

_FLOAT32 = ELEMENTS["float32"]
#: Adding this to a float32's bits doubles it.
_OCTAVE = 1 << _FLOAT32.mantissa_bits
#: float16's least normal value and its float32 bits. Below it, the spacing of values is constant.
_NORMAL, _NORMAL_BITS = 2.0**-14, (_FLOAT32.bias - 14) * _OCTAVE


@dataclass(frozen=True)
class WeightEncoding:
    """Weights that are one array of floats. 16-bit ones are rounded stochastically."""

    dtype: str

    @property
    def buffers(self) -> dict[str, Buffer]:
        return {"param": Buffer(self.dtype, role="weight")}

    @property
    def compute_dtype(self) -> str:
        """The dtype of the decoded weights."""
        return compute_dtype(self.dtype)

    def decode(self, ops: Ops, stored: Mapping[str, Array]) -> Array:
        return stored["param"]

    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> dict[str, Array]:
        """Return the arrays that store finite weights. With no dither they round to nearest."""
        is_exact = self.dtype == self.compute_dtype
        return {"param": x if is_exact else round_to_16_bits(ops, x, self.dtype, dither)}

    def overflow_check(self, x: Array) -> Array:
        """Return a multiple of `x` that is infinite wherever encoding `x` could overflow."""
        if self.dtype == self.compute_dtype:
            return x
        return x * (FLOAT32_MAX / largest(self.dtype) * (1 + 2**-20))


@dataclass(frozen=True)
class MasterWeightEncoding(WeightEncoding):
    """24-bit master weights: a 16-bit weight, and a signed byte that continues its mantissa.

    The weight is the nearest to the master, and the byte counts 256ths of its last place. So if the
    user overwrites the weight, the old byte moves it by half a place at most, and it rounds to itself.
    """

    @property
    def buffers(self) -> dict[str, Buffer]:
        return super().buffers | {RESIDUAL: Buffer("int8")}

    @property
    def _missing_bits(self) -> int:
        """The bits of a float32's mantissa that the 16-bit weight lacks."""
        return _FLOAT32.mantissa_bits - ELEMENTS[self.dtype].mantissa_bits

    def decode(self, ops: Ops, stored: Mapping[str, Array]) -> Array:
        weight, unit = stored["param"], 1 << (self._missing_bits - 8)
        return self._from_ordinal(ops, self._ordinal(ops, weight) + stored[RESIDUAL] * unit, weight)

    def encode(self, ops: Ops, x: Array, dither: Dither | None) -> dict[str, Array]:
        missing, dropped = self._missing_bits, self._missing_bits - 8
        carry = 1 << 15 if dither is None else dither.low_bits()
        ordinal = self._ordinal(ops, x) + (carry >> (16 - dropped))
        nearest = (ordinal + (1 << (missing - 1))) & -(1 << missing)
        return {
            "param": self._from_ordinal(ops, nearest, x),
            RESIDUAL: (ordinal - nearest) >> dropped,
        }

    def _ordinal(self, ops: Ops, x: Array) -> Array:
        """Return an integer that grows with |x|, by the same amount for each of the dtype's places."""
        size = ops.abs(x)
        if self.dtype == "bfloat16":
            return ops.bits(size)
        return ops.where(size < _NORMAL, ops.bits(size + _NORMAL) - _OCTAVE, ops.bits(size))

    def _from_ordinal(self, ops: Ops, ordinal: Array, sign: Array) -> Array:
        if self.dtype == "float16":
            subnormal = ops.bits(ops.from_bits(ordinal + _OCTAVE) - _NORMAL)
            ordinal = ops.where(ordinal < _NORMAL_BITS, subnormal, ordinal)
        return ops.from_bits(ops.maximum(ordinal, 0) | (ops.bits(sign) & _FLOAT32.sign_bit))


def weight_encoding(dtype: str, has_residual: bool) -> WeightEncoding:
    return MasterWeightEncoding(dtype) if has_residual else WeightEncoding(dtype)
