"""Vector loads and stores of each kind of element."""

import functools
from collections.abc import Sequence

from ...core.kernel import Buffer
from .ir import TYPES, Function, Value, constant, i64, integers

BITS = {
    "float64": 64, "float32": 32, "int32": 32, "float16": 16, "bfloat16": 16,
    "int8": 8, "uint8": 8, "int4": 4, "uint4": 4,
}  # fmt: skip


def is_code(element: str) -> bool:
    return BITS[element] <= 8


def address(f: Function, base: Value, buffer: Buffer, index: Value) -> Value:
    """The address of an element, whose index is even if two share a byte."""
    if buffer.packed:
        return f.at(base, "i8", f.binary("lshr", index, 1))
    return f.at(base, f"i{BITS[buffer.element]}", index)


def raw(f: Function, pointer: Value, element: str, width: int) -> Value:
    """Elements as they are stored."""
    if BITS[element] == 4:
        return f.load(pointer, "i8", width // 2)
    return f.load(pointer, TYPES.get(element, f"i{BITS[element]}"), width)


def load(f: Function, pointer: Value, element: str, width: int) -> Value:
    if element in TYPES:
        return f.load(pointer, TYPES[element], width)
    if element == "float16":
        return f.cast("fpext", f.load(pointer, "half", width), "float")
    if element == "bfloat16":
        wide = f.cast("zext", f.load(pointer, "i16", width), "i32")
        return f.cast("bitcast", f.binary("shl", wide, 16), "float")
    signed = not element.startswith("u")
    if BITS[element] == 8:
        return f.cast("sext" if signed else "zext", f.load(pointer, "i8", width), "i32")
    # Every lane takes the word that holds its code, and shifts the code to the top and back.
    words = f.shuffle(f.load(pointer, "i32", width // 8), [lane // 8 for lane in range(width)])
    tops = f.binary("shl", words, integers([28 - lane % 8 * 4 for lane in range(width)]))
    return f.binary("ashr" if signed else "lshr", tops, 28)


def none_is_zero(f: Function, pointer: Value, element: str, count: int) -> Value:
    """Whether all of `count` unsigned codes are above zero. They are tested as they lie."""
    size = count * BITS[element] // 8
    parts = [f.load(f.at(pointer, "i8", i64(at)), "i8", 32) for at in range(0, size, 32)]
    if BITS[element] == 4:
        parts = [f.binary("and", x, half) for x in parts for half in (0x0F, -0x10)]
    test = f.binary("icmp ne", functools.reduce(functools.partial(f.intrinsic, "umin"), parts), 0)
    return f.call(f"llvm.vector.reduce.and.{test.suffix}", [test], "i1")


def _bytes(f: Function, parts: Sequence[Value], signed: bool) -> Value:
    """Registers of int32 as one of bytes, saturated."""
    if f.avx2 and len(parts) == 4:  # Packing works in halves; one shuffle puts all back in order.
        words = [f.call("llvm.x86.avx2.packssdw", parts[at : at + 2], "i16", 16) for at in (0, 2)]
        mixed = f.call(f"llvm.x86.avx2.pack{'s' if signed else 'u'}swb", words, "i8", 32)
        ordered = f.shuffle(f.cast("bitcast", mixed, "i32", 8), [0, 4, 1, 5, 2, 6, 3, 7])
        return f.cast("bitcast", ordered, "i8", 32)
    x, (low, high) = f.join(parts), (-128, 127) if signed else (0, 255)
    x = f.intrinsic("smax", x, constant(low, "i32", x.width))
    return f.cast("trunc", f.intrinsic("smin", x, constant(high, "i32", x.width)), "i8")


def narrowed(
    f: Function, element: str, parts: Sequence[Value], clamps: Sequence[tuple[str, int]]
) -> Value:
    """Registers of values as they are stored in under 32 bits. Codes take a min or max first."""
    if element == "float16":
        return f.cast("fptrunc", f.join(parts), "half")
    if element == "bfloat16":
        return f.cast("trunc", f.binary("lshr", f.cast("bitcast", f.join(parts), "i32"), 16), "i16")
    signed = not element.startswith("u")
    x = _bytes(f, parts, signed)
    for op, limit in clamps:
        limit = min(max(limit, -128 * signed), 255 >> signed)
        x = f.intrinsic(f"{'s' if signed else 'u'}{op}", x, constant(limit, "i8", x.width))
    if BITS[element] == 8:
        return x
    if f.avx2 and x.width == 32:  # One multiply-add joins each pair of codes.
        weights = f.cast("bitcast", constant(0x1001, "i16", 16), "i8", 32)
        codes = f.binary("and", x, 0x0F) if signed else x
        pairs = f.call("llvm.x86.avx2.pmadd.ub.sw", [codes, weights], "i16", 16)
        return f.call("llvm.x86.sse2.packuswb.128", f.split(pairs, 8), "i8", 16)
    pairs = f.binary("and", f.cast("bitcast", x, "i16", x.width // 2), 0x0F0F)
    return f.cast("trunc", f.binary("or", pairs, f.binary("lshr", pairs, 4)), "i8")
