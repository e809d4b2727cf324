"""The types of element that arrays and kernels' buffers can have. Other tables derive from this one."""

from typing import NamedTuple


class ElementType(NamedTuple):
    bits: int
    #: Its name in a safetensors header, if it has one.
    safetensors: str | None
    #: For an IEEE 754 float, the width of the exponent.
    exponent_bits: int = 0
    #: The dtype of a state array with these elements, where some array library lacks their own.
    held_as: str | None = None

    @property
    def is_float(self) -> bool:
        return self.exponent_bits > 0

    @property
    def mantissa_bits(self) -> int:
        return self.bits - 1 - self.exponent_bits

    @property
    def bias(self) -> int:
        """The exponent's bias."""
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def sign_bit(self) -> int:
        """The sign bit, as the negative integer that it is in two's complement."""
        return -(1 << (self.bits - 1))

    @property
    def largest(self) -> float:
        """A float's largest finite value."""
        return (2 - 2.0**-self.mantissa_bits) * 2.0**self.bias


ELEMENTS = {
    "float32": ElementType(32, "F32", exponent_bits=8),
    "float64": ElementType(64, "F64", exponent_bits=11),
    "float16": ElementType(16, "F16", exponent_bits=5, held_as="int16"),
    "bfloat16": ElementType(16, "BF16", exponent_bits=8, held_as="int16"),
    "int64": ElementType(64, "I64"),
    "int32": ElementType(32, "I32"),
    "int16": ElementType(16, "I16"),
    "int8": ElementType(8, "I8"),
    "uint8": ElementType(8, "U8"),
    "int4": ElementType(4, None, held_as="uint8"),
    "uint4": ElementType(4, None, held_as="uint8"),
    "int2": ElementType(2, None, held_as="uint8"),
}
