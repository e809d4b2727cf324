"""The Triton for each operation of a traced kernel, and for each load and store.

No name from a rule is ever printed as code: buffers, scalars and values are numbered.
"""

import struct

import numpy as np

from ... import Buffer
from ..codegen import Level, Node

_NAN_WINS = "propagate_nan=tl.PropagateNan.ALL"
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<"}
_SHARED = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in (_COMPARISONS | _INFIX).items()},
    "abs": "tl.abs({0})",
    "select": "tl.where({0}, {1}, {2})",
}
_ON_FLOATS = _SHARED | {
    "neg": "{0} * -1.0",  # Triton's minus is 0 - x, which loses the sign of zero.
    "div": "{0} / {1}",
    "sqrt": "tl.sqrt({0})",
    "fma": "tl.fma({0}, {1}, {2})",
    "min": f"tl.minimum({{0}}, {{1}}, {_NAN_WINS})",
    "max": f"tl.maximum({{0}}, {{1}}, {_NAN_WINS})",
    "convert": "{0}.to({dtype})",
    "bitcast": "{0}.to({dtype}, bitcast=True)",
}
#: `index` and `block` count from the program's `start`, and `place` from the start of the block.
_ON_INTEGERS = _SHARED | {
    **{op: f"tl.{op}({{0}}, {{1}}, sanitize_overflow=False)" for op in ("add", "sub", "mul")},
    **{
        f"block_{op}": f"tl.{op}(tl.broadcast_to({{0}}, index.shape), 1, keep_dims=True)"
        for op in ("max", "min", "sum")
    },
    "shr": "{0} >> {1}",
    "neg": "tl.sub(0, {0}, sanitize_overflow=False)",
    "min": "tl.minimum({0}, {1})",
    "max": "tl.maximum({0}, {1})",
    "signed": "{0} * tl.maximum(tl.minimum({1}, 1), -1)",
    "convert": "nearest({0}).to(tl.int32)",
    "bitcast": _ON_FLOATS["bitcast"],
    "block_key": "tl.add(key, block, sanitize_overflow=False).to(tl.int32)",
    "position": "{0} + place",
    "valid": "valid",
}
_CORRECTLY_ROUNDED = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}

#: The operations of a `ScalarProgram`, in which truth values are 0 and 1.
ON_SCALARS = {
    **{op: _ON_FLOATS[op] for op in ("add", "sub", "mul", "neg", "abs", "sqrt")},
    **{op: f"({_SHARED[op]}).to(WIDEST)" for op in _COMPARISONS},
    **{op: f"tl.{op}({{0}})" for op in ("ceil", "cos", "exp", "floor", "log", "log2", "sin")},
    **{op: f"{op}({{0}})" for op in ("expm1", "log1p", "tanh")},
    "truediv": _ON_FLOATS["div"],
    "maximum": _ON_FLOATS["max"],
    "minimum": _ON_FLOATS["min"],
    "pow": "power({0}, {1})",
    "hypot": "hypot({0}, {1})",
    "mod": "{0} - {1} * tl.floor({0} / {1})",
    "log10": "tl.log({0}) / tl.log(tl.full((), 10, WIDEST))",
    "square": "{0} * {0}",
    "isfinite": "(tl.abs({0}) < float('inf')).to(WIDEST)",
    "sign": "({0} > 0).to(WIDEST) - ({0} < 0).to(WIDEST)",
    "where": "tl.where({0} != 0, {1}, {2})",
}


def variable(node: Node) -> str:
    return f"v{node.number}"


def expression(node: Node, is_exact: bool = False) -> str:
    """The value of any node but a load. `is_exact` asks for a correctly rounded division or root."""
    dtype = "tl.int1" if node.dtype == "bool" else f"tl.{node.dtype}"
    if node.op == "scalar":
        return f"tl.load(scalars + {1 + node.detail}).to({dtype})"
    if node.op == "constant" and node.is_float:  # Its bits are exact, and cover infinity and -0.
        raw = struct.pack(">f" if node.dtype == "float32" else ">d", node.detail)
        word = f"tl.full((), {int.from_bytes(raw):#x}, tl.uint{8 * len(raw)})"
        return f"{word}.to({dtype}, bitcast=True)  # {node.detail:g}"
    if node.op == "constant":
        return f"tl.full((), {(int(node.detail) + 2**31) % 2**32 - 2**31}, {dtype})"
    if node.op in _COMPARISONS and node.level == Level.UNIFORM:
        # The interpreter broadcasts a scalar comparison in the dtype of its operands.
        return f"({_SHARED[node.op].format(*map(variable, node.args))}).to(tl.int32) != 0"
    patterns = _ON_FLOATS if node.is_float else _ON_INTEGERS
    if is_exact and node.dtype == "float32":
        patterns = patterns | _CORRECTLY_ROUNDED
    return patterns[node.op].format(*map(variable, node.args), dtype=dtype)


def bits(buffer: Buffer) -> int:
    """The width of one element."""
    return 8 * np.dtype(buffer.held_as).itemsize // buffer.per_byte


def stored_type(buffer: Buffer) -> str:
    """What its pointer points to. bfloat16 is handled as bits, which older GPUs can do too."""
    return "tl.float16" if buffer.element == "float16" else f"tl.{buffer.held_as}"


def widened(buffer: Buffer, stored: str) -> str:
    """Stored entries as the float32, float64 or int32 that kernels compute with."""
    if buffer.element == "bfloat16":
        return f"({stored}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
    wide = {"float64": "float64", "float32": "float32", "float16": "float32"}
    return f"{stored}.to(tl.{wide.get(buffer.element, 'int32')})"


def narrowed(buffer: Buffer, value: str) -> str:
    if buffer.element == "bfloat16":
        value = f"({value}.to(tl.int32, bitcast=True) >> 16)"
    return f"{value}.to({stored_type(buffer)})"


def unpacked(buffer: Buffer, words: str, places: str) -> str:
    """The codes at these places in words that hold several, the first in the lowest bits."""
    width, sign = bits(buffer), 1 << (bits(buffer) - 1)
    codes = f"(({words}.to(tl.int32) >> ({places} * {width})) & {2 * sign - 1})"
    return f"(({codes} ^ {sign}) - {sign})" if buffer.element.startswith("int") else codes


def packed(buffer: Buffer, codes: str, count: int) -> str:
    """A tile of codes, with each `count` neighbours in one word."""
    codes = f"tl.broadcast_to({codes}, index.shape) & {(1 << bits(buffer)) - 1}"
    groups = f"tl.reshape({codes}, (ROWS, BLOCK // {count}, {count}))"
    return f"tl.sum({groups} << (tl.arange(0, {count}) * {bits(buffer)}), 2)"
