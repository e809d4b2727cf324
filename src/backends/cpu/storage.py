"""Vector loads and stores of each kind of element."""

from ...core.kernel import Buffer
from .ir import TYPES, Function, Value, constant

BITS = {
    "float64": 64, "float32": 32, "int32": 32, "float16": 16, "bfloat16": 16,
    "int8": 8, "uint8": 8, "int4": 4, "uint4": 4,
}  # fmt: skip


def address(f: Function, base: Value, buffer: Buffer, index: Value) -> Value:
    """The address of an element, whose index is even if two share a byte."""
    if buffer.packed:
        return f.at(base, "i8", f.binary("lshr", index, 1))
    return f.at(base, f"i{BITS[buffer.element]}", index)


def load(f: Function, pointer: Value, element: str, width: int) -> Value:
    if element in TYPES:
        return f.load(pointer, TYPES[element], width)
    if element == "float16":
        return f.cast("fpext", f.load(pointer, "half", width), "float")
    if element == "bfloat16":
        wide = f.cast("zext", f.load(pointer, "i16", width), "i32")
        return f.cast("bitcast", f.binary("shl", wide, 16), "float")
    if BITS[element] == 8:
        codes = f.load(pointer, "i8", width)
    else:
        pairs = f.cast("zext", f.load(pointer, "i8", width // 2), "i16")
        pairs = f.binary("and", f.binary("or", pairs, f.binary("shl", pairs, 4)), 0x0F0F)
        codes = f.cast("bitcast", pairs, "i8", width)
        if element == "int4":
            codes = f.binary("sub", f.binary("xor", codes, 8), 8)
    return f.cast("zext" if element.startswith("u") else "sext", codes, "i32")


def store(f: Function, pointer: Value, element: str, x: Value) -> None:
    if element == "float16":
        x = f.cast("fptrunc", x, "half")
    elif element == "bfloat16":
        x = f.cast("trunc", f.binary("lshr", f.cast("bitcast", x, "i32"), 16), "i16")
    elif element not in TYPES:
        # The codes are in range already. Clamping lets LLVM narrow with saturating packs.
        low, high = (0, 255) if element.startswith("u") else (-128, 127)
        x = f.intrinsic("smax", x, constant(low, "i32", x.width))
        x = f.cast("trunc", f.intrinsic("smin", x, constant(high, "i32", x.width)), "i8")
        if BITS[element] == 4:
            pairs = f.binary("and", f.cast("bitcast", x, "i16", x.width // 2), 0x0F0F)
            x = f.cast("trunc", f.binary("or", pairs, f.binary("lshr", pairs, 4)), "i8")
    f.store(pointer, x)
