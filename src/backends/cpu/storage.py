"""Vector loads and stores of each kind of element."""

import functools
from collections.abc import Sequence

from ...core.elements import ELEMENTS
from ...core.kernels.kernel import Buffer
from .ir import TYPES, Function, Value, constant, i64, integers

BITS = {name: element.bits for name, element in ELEMENTS.items()}


def is_code(element: str) -> bool:
    return BITS[element] <= 8


def address(f: Function, base: Value, buffer: Buffer, index: Value) -> Value:
    """The address of an element, which is the first in its byte if several share one."""
    if buffer.packed:
        return f.at(base, "i8", f.binary("lshr", index, buffer.per_byte.bit_length() - 1))
    return f.at(base, f"i{BITS[buffer.element]}", index)


def raw(f: Function, pointer: Value, element: str, width: int) -> Value:
    """Load elements without converting them."""
    if BITS[element] < 8:
        return f.load(pointer, "i8", width * BITS[element] // 8)
    return f.load(pointer, TYPES.get(element, f"i{BITS[element]}"), width)


def load(f: Function, pointer: Value, element: str, width: int) -> Value:
    """Load elements, widened to the float or int32 that a kernel computes with."""
    if element in TYPES:
        return f.load(pointer, TYPES[element], width)
    if element == "float16":
        return f.cast("fpext", f.load(pointer, "half", width), "float")
    if element == "bfloat16" and f.extension == "avx2" and width == 8:
        # The load fills both halves of the register, so that one shuffle of bytes widens them.
        both = f.shuffle(f.load(pointer, "i8", 16), [*range(16)] * 2)
        order = integers([(0x0100 + 0x0202 * n) << 16 | 0x8080 for n in range(8)])
        operands = both, f.cast("bitcast", order, "i8", 32)
        return f.cast("bitcast", f.x86("pshuf.b", operands, "i8", 32), "float", 8)
    if element == "bfloat16":
        wide = f.cast("zext", f.load(pointer, "i16", width), "i32")
        return f.cast("bitcast", f.binary("shl", wide, 16), "float")
    signed = not element.startswith("u")
    if BITS[element] == 8:
        return f.cast("sext" if signed else "zext", f.load(pointer, "i8", width), "i32")
    # Every lane shifts its code to the top of its word, and back.
    bits = BITS[element]
    shifts = integers([32 - bits - lane * bits % 32 for lane in range(width)])
    tops = f.binary("shl", _words(f, pointer, bits, width), shifts)
    return f.binary("ashr" if signed else "lshr", tops, 32 - bits)


def _words(f: Function, pointer: Value, bits: int, width: int) -> Value:
    """Load, for each packed code, the 32-bit word that contains it."""
    if width * bits < 32:
        return f.splat(f.cast("zext", f.load(pointer, f"i{width * bits}"), "i32"), width)
    words = f.load(pointer, "i32", width * bits // 32)
    return f.shuffle(words, [lane * bits // 32 for lane in range(width)])


def every_code(element: str) -> Value:
    """The packed code in the lowest bits of each number from 0 to 15."""
    count = 1 << BITS[element]
    sign = 0 if element.startswith("u") else count // 2
    return integers([((n % count) ^ sign) - sign for n in range(16)])


def look_up(f: Function, pointer: Value, element: str, table: Value) -> Value:
    """With AVX-512, the entries for sixteen packed codes. Its shuffle reads only the lowest four bits."""
    bits = BITS[element]
    shifts = integers([lane * bits % 32 for lane in range(16)])
    indices = f.binary("lshr", _words(f, pointer, bits, 16), shifts)
    operands = f.cast("bitcast", table, "i32"), indices
    return f.cast("bitcast", f.x86("permvar.si", operands, "i32", 16), table.element)


def none_is_zero(f: Function, pointer: Value, element: str, count: int, lanes: int) -> Value:
    """Whether all of `count` unsigned codes are above zero. It tests them without widening."""
    size, width = count * BITS[element] // 8, 4 * lanes
    parts = [f.load(f.at(pointer, "i8", i64(at)), "i8", width) for at in range(0, size, width)]
    lesser = functools.partial(f.intrinsic, "umin")
    least = functools.reduce(lesser, parts)
    if BITS[element] == 4:  # The least byte has the least upper half.
        lower = [f.binary("and", x, 0x0F) for x in parts]
        least = functools.reduce(lesser, lower, f.binary("and", least, -0x10))
    test = f.binary("icmp ne", least, 0)
    return f.call(f"llvm.vector.reduce.and.{test.suffix}", [test], "i1")


def _bytes(f: Function, parts: Sequence[Value], signed: bool) -> Value:
    """Pack registers of int32 into one of bytes, with saturation."""
    if f.extension and len(parts) == 4:
        lanes = parts[0].width
        words = [f.x86("packssdw", parts[at : at + 2], "i16", 2 * lanes) for at in (0, 2)]
        mixed = f.x86("packsswb" if signed else "packuswb", words, "i8", 4 * lanes)
        # Packing works within each 128 bits. One shuffle puts all back in order.
        order = [at for part in range(4) for at in range(part, lanes, 4)]
        ordered = f.shuffle(f.cast("bitcast", mixed, "i32", lanes), order)
        return f.cast("bitcast", ordered, "i8", 4 * lanes)
    x, (low, high) = f.join(parts), (-128, 127) if signed else (0, 255)
    x = f.intrinsic("smax", x, constant(low, "i32", x.width))
    return f.cast("trunc", f.intrinsic("smin", x, constant(high, "i32", x.width)), "i8")


def narrowed(
    f: Function, element: str, parts: Sequence[Value], clamps: Sequence[tuple[str, int]]
) -> Value:
    """Convert registers to an element type of under 32 bits. `clamps` are applied to codes first."""
    if element == "float16":
        return f.cast("fptrunc", f.join(parts), "half")
    if element == "bfloat16" and f.extension == "avx512" and len(parts) % 2 == 0:
        # One shuffle takes the upper halves of two registers.
        halves = [f.cast("bitcast", part, "i16", 32) for part in parts]
        joined = [f.join(halves[at : at + 2]) for at in range(0, len(parts), 2)]
        return f.join([f.shuffle(pair, range(1, 64, 2)) for pair in joined])
    if element == "bfloat16":
        return f.cast("trunc", f.binary("lshr", f.cast("bitcast", f.join(parts), "i32"), 16), "i16")
    signed = not element.startswith("u")
    x = _bytes(f, parts, signed)
    for op, limit in clamps:
        limit = min(max(limit, -128 * signed), 255 >> signed)
        x = f.intrinsic(f"{'s' if signed else 'u'}{op}", x, constant(limit, "i8", x.width))
    if BITS[element] == 8:
        return x
    if BITS[element] == 2:  # One multiplication gathers a word's four codes in its top byte.
        words = f.binary("and", f.cast("bitcast", x, "i32", x.width // 4), 0x03030303)
        return f.cast("trunc", f.binary("lshr", f.binary("mul", words, 0x01041040), 24), "i8")
    if f.extension == "avx2" and x.width == 32:  # One multiply-add joins each pair of codes.
        weights = f.cast("bitcast", constant(0x1001, "i16", 16), "i8", 32)
        codes = f.binary("and", x, 0x0F) if signed else x
        pairs = f.call("llvm.x86.avx2.pmadd.ub.sw", [codes, weights], "i16", 16)
        return f.call("llvm.x86.sse2.packuswb.128", f.split(pairs, 8), "i8", 16)
    pairs = f.binary("and", f.cast("bitcast", x, "i16", x.width // 2), 0x0F0F)
    return f.cast("trunc", f.binary("or", pairs, f.binary("lshr", pairs, 4)), "i8")
