"""The values of a traced kernel. Python's operators on them record operations."""

import enum
import math
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from ...core.errors import Unavailable
from .scalars import ScalarExpr, is_scalar

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
REDUCTIONS = ("block_max", "block_min", "block_sum")


class Level(enum.IntEnum):
    """How often a value changes, and so where a code generator computes it."""

    UNIFORM = 0  # once per tensor
    POSITION = 1  # with `position` alone, so it can be tabulated
    BLOCK = 2  # once per block
    LANE = 3  # for each element


class Node:
    """One operation. Its dtype is "float32", "float64", "int32" or "bool".

    `op` is a source (constant, scalar, load, block_key, position, valid), a reduction, or one of
    add sub mul div fma neg abs sqrt min max and or xor shl shr signed select convert bitcast and
    the comparisons. `detail` is a constant's value, a scalar's index or a buffer's name.
    """

    __array_ufunc__ = None  # NumPy's scalars then defer to our operators.

    def __init__(
        self,
        graph: "Graph",
        op: str,
        args: tuple["Node", ...],
        dtype: str,
        level: Level,
        detail: Any,
    ) -> None:
        self.graph, self.op, self.args = graph, op, args
        self.dtype, self.level, self.detail = dtype, level, detail
        self.number = len(graph.nodes)
        #: The length of the longest chain of operations, of its own level, that leads to it.
        self.depth: int = max((arg.depth + 1 for arg in args if arg.level == level), default=0)

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_square(self) -> bool:
        """Whether it is x * x, for a value x that differs by element."""
        return self.op == "mul" and self.level == Level.LANE and self.args[0] is self.args[1]

    @property
    def is_switch(self) -> bool:
        """Whether it is a select whose condition is the same throughout a block."""
        choosing = self.op == "select" and self.level == Level.LANE
        return choosing and self.args[0].level in (Level.UNIFORM, Level.BLOCK)

    def branch(self, outcomes: Mapping["Node", bool]) -> "Node | None":
        """Return the operand that a switch selects, if `outcomes` has its condition, or else None."""
        if self.is_switch and self.args[0] in outcomes:
            return self.args[1 if outcomes[self.args[0]] else 2]
        return None

    def __hash__(self) -> int:
        return self.number

    def __bool__(self) -> NoReturn:
        raise Unavailable("it branches on an array's value; use xp.where")

    def __getitem__(self, _: object) -> NoReturn:
        raise Unavailable("it indexes an array, which is not elementwise")

    def __neg__(self) -> "Node":
        return self.graph.apply("neg", self)

    def __abs__(self) -> "Node":
        return self.graph.apply("abs", self)

    def __invert__(self) -> "Node":
        return self.graph.apply("xor", self, True if self.dtype == "bool" else -1)

    def __pow__(self, exponent: Any) -> "Node":
        if not isinstance(exponent, (int, float)) or abs(exponent) not in (0.5, 1, 2, 3, 4):
            raise Unavailable("the operation pow is fused only for exponents ±0.5, ±1, ±2, ±3, ±4")
        result: Any = self.graph.apply("sqrt", self) if abs(exponent) == 0.5 else self
        for _ in range(int(abs(exponent)) - 1):
            result = result * self
        return self.graph.apply("div", 1.0, result) if exponent < 0 else result


def _install(method: str, op: str) -> None:
    setattr(Node, f"__{method}__", lambda self, other: self.graph.apply(op, self, other))
    setattr(Node, f"__r{method}__", lambda self, other: self.graph.apply(op, other, self))


for _op in ("add", "sub", "mul", "and", "or", "xor", *COMPARISONS):
    _install(_op, _op)
for _method, _op in {"truediv": "div", "lshift": "shl", "rshift": "shr"}.items():
    _install(_method, _op)


def _is_decoded_square(node: Node) -> bool:
    """Whether it squares a root decoded from a logarithmic code. Such a root is never negative."""
    return node.is_square and node.args[0].op == "bitcast"


def as_float32(value: float) -> float:
    try:
        return float(struct.unpack("f", struct.pack("f", value))[0])
    except OverflowError:
        return math.copysign(math.inf, value)


class Graph:
    """Builds nodes, shares equal ones, and simplifies arithmetic as it goes."""

    def __init__(self) -> None:
        self.nodes: dict[Any, Node] = {}
        #: The expressions whose values a call passes in.
        self.scalars: dict[Any, ScalarExpr] = {}

    def node(
        self,
        op: str,
        args: Iterable[Node],
        dtype: str,
        level: Level | None = None,
        detail: Any = None,
    ) -> Node:
        args = tuple(args)
        if level is None:
            levels = {arg.level for arg in args}
            level = Level.LANE if {Level.POSITION, Level.BLOCK} <= levels else max(levels)
        key = (op, tuple(arg.number for arg in args), dtype, repr(detail))
        if key not in self.nodes:
            self.nodes[key] = Node(self, op, args, dtype, level, detail)
        return self.nodes[key]

    def lift(self, value: Any, dtype: str) -> Node:
        """Return a number or a `ScalarExpr` as a node of this dtype."""
        if isinstance(value, Node):
            return value
        if not is_scalar(value):
            raise Unavailable(f"it computes with a {type(value).__name__} from outside the rule")
        if not isinstance(value, ScalarExpr):
            cast = {"float32": as_float32, "float64": float, "int32": int, "bool": bool}[dtype]
            return self.node("constant", (), dtype, Level.UNIFORM, cast(value))
        if dtype == "bool":
            return self.apply("ne", self.lift(value, "float32"), 0.0)
        if dtype == "int32":
            return self.node("convert", [self.lift(value, "float32")], dtype)
        self.scalars.setdefault(value.key, value)
        return self.node("scalar", (), dtype, Level.UNIFORM, list(self.scalars).index(value.key))

    def unify(self, *values: Any) -> list[Node]:
        dtypes = {value.dtype for value in values if isinstance(value, Node)} or {"float32"}
        if len(dtypes) > 1:
            raise Unavailable(f"it mixes the dtypes {sorted(dtypes)}; convert with xp.astype")
        (dtype,) = dtypes
        return [self.lift(value, dtype) for value in values]

    def apply(self, op: str, *values: Any) -> Node:
        if op == "div" and is_scalar(values[1]):
            op, values = "mul", (values[0], 1 / values[1])
        args = self.unify(*values)
        if args[0].dtype == "bool" and op not in ("and", "or", "xor"):
            raise Unavailable("it does arithmetic on a comparison; convert with xp.astype")
        if op in ("add", "sub") and args[0].is_float and (fused := self._fused(op, *args)):
            return fused[0]
        if op == "sqrt" and args[0].op == "max" and _is_decoded_square(args[0].args[0]):
            square, other = args[0].args  # √max(a², b) = max(a, √b) saves amsgrad a root.
            return self.apply("max", square.args[0], self.apply("sqrt", other))
        if op == "mul" and args[0] is args[1] and args[0].is_switch:
            condition, *branches = args[
                0
            ].args  # Square each branch, as that square may exist already.
            squares = (self.apply("mul", x, x) for x in branches)
            return self.node("select", (condition, *squares), args[0].dtype)
        if op == "mul" and args[0].is_float and (folded := self._folded(*args)):
            return folded[0]
        return self.node(op, args, "bool" if op in COMPARISONS else args[0].dtype)

    def _folded(self, left: Node, right: Node) -> list[Node]:
        """Rewrite s·(b·x) as (s·b)·x, for a scalar s and a per-block b. The list is empty if it cannot."""
        scalar, product = sorted((left, right), key=lambda node: node.level)
        if scalar.op == "scalar" and product.level == Level.BLOCK:
            return [self.node("mul", (scalar, product), scalar.dtype)]
        if scalar.op == "scalar" and product.op == "mul":
            for factor, other in (product.args, product.args[::-1]):
                if inner := self._folded(scalar, factor) if factor.level > scalar.level else []:
                    return [self._product(inner[0], other)]
        return []

    def _product(self, x: Node, y: Node) -> Node:
        """Return x·y. With b and d per block, (a·b)·(c + d) becomes the cheaper a·(c·b + d·b)."""
        if (x.op, y.op) == ("mul", "add"):
            (b, a), (d, c) = (sorted(n.args, key=lambda arg: arg.level) for n in (x, y))
            if b.level == d.level == Level.BLOCK and c.level == Level.LANE:
                x, y = a, self.apply("add", self.apply("mul", c, b), self.apply("mul", d, b))
        return self.node("mul", (x, y), x.dtype)

    def _fused(self, op: str, left: Node, right: Node) -> list[Node]:
        """Return a sum as a fused multiply-add, or an empty list if neither operand is a product.

        Fusing here gives every device the same roundings. Of two products, it fuses the one that
        is ready later, which shortens the critical path.
        """
        level = max(left.level, right.level)
        first, second = (node.op == "mul" and node.level == level for node in (left, right))
        if second and not (first and left.depth > right.depth):
            a, b = sorted(right.args, key=lambda node: node.level)
            return [self.node("fma", (-a if op == "sub" else a, b, left), left.dtype)]
        if first:
            return [self.node("fma", (*left.args, -right if op == "sub" else right), left.dtype)]
        return []
