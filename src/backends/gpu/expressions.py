"""The C++ for each operation of a traced kernel, which CUDA and Metal share."""

import struct

from ...core.kernels.kernel import Buffer
from ..fusion.graph import REDUCTIONS, Node

TYPES = {"float32": "float", "float64": "double", "int32": "int", "bool": "bool"}
STORED_TYPES = {
    **TYPES, "int8": "signed char", "uint8": "unsigned char", "int16": "unsigned short",
}  # fmt: skip
_KINDS = {"float16": "Float16", "bfloat16": "BFloat16"}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<",
    "shr": ">>", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
_CALLS = {
    "div": "quotient",
    "sqrt": "root",
    "fma": "multiply_add",
    "min": "smaller",
    "max": "larger",
}


def _literal(node: Node) -> str:
    """Floats are given by their bits, which is exact and covers infinity."""
    if node.dtype == "float32":
        return f"as_float(int({int.from_bytes(struct.pack('>f', node.detail)):#x}u)) /* {node.detail:g} */"
    if node.dtype == "float64":
        return f"as_double(i64({int.from_bytes(struct.pack('>d', node.detail)):#x}ull)) /* {node.detail:g} */"
    return f"int({int(node.detail) % 2**32:#x}u)"


def variable(node: Node) -> str:
    return f"v{node.number}"


def _expression(node: Node) -> str:
    op, args, kind = node.op, [variable(arg) for arg in node.args], TYPES[node.dtype]
    if op == "constant":
        return _literal(node)
    if op in REDUCTIONS:
        return f"{op}<PER_LANE>(values{node.args[0].number})"
    if node.dtype == "int32" and op in ("add", "sub", "mul", "shl"):  # Only unsigned may wrap.
        return f"int(unsigned({args[0]}) {_INFIX[op]} unsigned({args[1]}))"
    if op in _INFIX:
        return f" {_INFIX[op]} ".join(args)
    if op in _CALLS:
        return f"{_CALLS[op]}({', '.join(args)})"
    patterns = {
        "scalar": f"{kind}(scalars[{node.detail}])",
        "load": f"block_entry(b_{node.detail}[block])",
        "block_key": "int(key + block)",
        "position": "{0} + lane * 4 + AWAY(j)",
        "valid": "AWAY(j) < at.left",
        "neg": "-{0}",
        "abs": "magnitude({0})" if node.is_float else "larger({0}, -{0})",
        "signed": "{1} > 0 ? {0} : {1} < 0 ? -{0} : 0",
        "select": "{0} ? {1} : {2}",
        "convert": kind + "({0})" if node.is_float else "nearest({0})",
        "bitcast": "as_float({0})" if node.is_float else "as_bits({0})",
    }
    return patterns[op].format(*args)


def element_kind(buffer: Buffer) -> str:
    """The type in warp.h that widens and narrows its elements."""
    stored = STORED_TYPES[buffer.held_as]
    return _KINDS.get(buffer.element) or f"Plain<{stored}, {TYPES.get(buffer.element, 'int')}>"


def packing(buffer: Buffer) -> str:
    """The template arguments for a buffer of packed codes: their width, and their sign bit or 0."""
    bits = 8 // buffer.per_byte
    return f"{bits}, {0 if buffer.element.startswith('uint') else 1 << (bits - 1)}"


def access(verb: str, name: str, buffer: Buffer, values: str) -> str:
    """The statement that loads or stores a lane's elements of a buffer, in the array `values`."""
    if buffer.factored:
        return f"load_entries<PER_LANE, PER_{buffer.per.upper()}>(b_{name}, at, origin, {values});"
    if buffer.packed:
        return f"{verb}_packed<PER_LANE, {packing(buffer)}>(b_{name}, at, {values});"
    return f"{verb}<PER_LANE, {element_kind(buffer)}>(b_{name}, at, {values});"


def definition(node: Node, prefix: str = "") -> str:
    """The statement that computes a node.

    A `prefix` of "fast_" or "exact_" chooses that form of the prelude's division or root.
    """
    return f"const {TYPES[node.dtype]} {variable(node)} = {prefix}{_expression(node)};"
