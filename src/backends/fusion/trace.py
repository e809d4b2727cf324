"""Traces a kernel: runs its function on symbols, and records the operations as a program."""

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...core.errors import Unavailable
from ...core.kernels.kernel import Buffer, Kernel
from ...core.kernels.ops import ON_NUMBERS, SCALARS, Ops, is_number
from .graph import REDUCTIONS, Graph, Level, Node
from .scalars import ScalarExpr, Symbols, is_scalar

#: Functions of the array API that are one operation.
_OPERATIONS = {
    "abs": "abs", "add": "add", "divide": "div", "equal": "eq", "greater": "gt",
    "greater_equal": "ge", "less": "lt", "less_equal": "le", "logical_and": "and",
    "logical_or": "or", "logical_xor": "xor", "maximum": "max", "minimum": "min",
    "multiply": "mul", "negative": "neg", "not_equal": "ne", "sqrt": "sqrt", "subtract": "sub",
}  # fmt: skip
#: A non-finite operand makes the result of these non-finite.
_PROPAGATING = ("add", "sub", "mul", "fma", "neg", "abs", "sqrt")


class Variant(enum.IntEnum):
    """What a program assumes about its blocks. Each variant assumes more than the last, and is faster."""

    GENERAL = 0
    #: Whole blocks of finite values.
    FINITE = 1
    #: Such blocks in which no magnitude is zero either, before or after the step.
    ZERO_FREE = 2


def computed_dtype(buffer: Buffer) -> str:
    if buffer.element == "float64":
        return "float64"
    return "float32" if "float" in buffer.element else "int32"


class _Tracer(Ops):
    float32, float64, int32 = "float32", "float64", "int32"

    def __init__(self, graph: Graph, buffers: Mapping[str, Buffer], variant: Variant) -> None:
        super().__init__()
        self._graph, self._buffers, self._variant = graph, buffers, variant
        self.assumed: list[Node] = []
        self.nonzero: list[str] = []
        self.positive: list[Node] = []
        self.valid = variant > Variant.GENERAL or graph.node("valid", (), "bool", Level.LANE)
        self.block_key = graph.node("block_key", (), "int32", Level.BLOCK)

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **keywords: Any) -> Any:
            if name in ON_NUMBERS and all(map(is_scalar, args)):
                numbers = all(map(is_number, args))
                return getattr(SCALARS, name)(*args) if numbers else ScalarExpr.call(name, *args)
            if name not in _OPERATIONS:
                raise Unavailable(f"the operation {name} cannot be fused")
            return self._graph.apply(_OPERATIONS[name], *args)

        return self if name == "linalg" else call

    def where(self, condition: Any, yes: Any, no: Any) -> Any:
        if is_number(condition):
            return yes if condition else no
        if all(map(is_scalar, (condition, yes, no))):
            return ScalarExpr.call("where", condition, yes, no)
        branches = self._graph.unify(yes, no)
        args = (self._graph.lift(condition, "bool"), *branches)
        return self._graph.node("select", args, branches[0].dtype)

    def convert(self, x: Any, dtype: str) -> Any:
        x = self._graph.lift(x, dtype)
        if x.dtype == "bool":
            return self.where(x, self._graph.lift(1, dtype), 0)
        return x if x.dtype == dtype else self._graph.node("convert", [x], dtype)

    def astype(self, x: Any, dtype: str, copy: bool = True) -> Any:
        if dtype not in ("float32", "float64"):
            raise Unavailable("the operation astype is fused only into a float")
        return self.convert(x, dtype)

    def _bitcast_to(self, x: Node, dtype: str) -> Node:
        return x.args[0] if x.op == "bitcast" else self._graph.node("bitcast", [x], dtype)

    def bits(self, x: Any) -> Any:
        return self._bitcast_to(self._graph.lift(x, "float32"), "int32")

    def from_bits(self, patterns: Any) -> Any:
        return self._bitcast_to(patterns, "float32")

    def signed(self, x: Any, like: Any) -> Any:
        unsigned = like.op == "load" and self._buffers[like.detail].element.startswith("uint")
        if unsigned and self._variant == Variant.ZERO_FREE:
            self.nonzero.append(like.detail)
            return x + 0  # Keeps the depth of the other variants, and so their multiply-adds.
        return self._graph.apply("signed", x, like)

    def block_max(self, x: Any) -> Any:
        return self._graph.node("block_max", [x], "int32", Level.BLOCK)

    def block_min(self, x: Any) -> Any:
        return self._graph.node("block_min", [x], "int32", Level.BLOCK)

    def block_sum(self, x: Any) -> Any:
        return self._graph.node("block_sum", [x], "int32", Level.BLOCK)

    def block_least_positive(self, x: Any) -> Any:
        if self._variant < Variant.ZERO_FREE:
            return super().block_least_positive(x)
        self.positive.append(self.block_min(x))
        return self.positive[-1]

    def position(self, window: Any, length: int) -> Any:
        return self._graph.node("position", [window], "int32", Level.POSITION)

    def isfinite(self, x: Any) -> Any:
        return ScalarExpr.call("isfinite", x) if is_scalar(x) else abs(x) < float("inf")

    def all_finite(self, *values: Any) -> Any:
        needed = not_implied([value for value in values if isinstance(value, Node)], {})
        if self._variant == Variant.GENERAL:
            return super().all_finite(*needed)
        self.assumed += needed
        return True

    def sign(self, x: Any) -> Any:
        if is_scalar(x):
            return ScalarExpr.call("sign", x)
        return self.where(x > 0, 1, self.where(x < 0, -1, x))

    def square(self, x: Any) -> Any:
        return x * x

    def reciprocal(self, x: Any) -> Any:
        return 1.0 / x

    def pow(self, x: Any, exponent: Any) -> Any:
        return x**exponent

    def logical_not(self, x: Any) -> Any:
        return ~x

    def zeros_like(self, x: Any) -> Any:
        return self._graph.lift(0, x.dtype)

    def ones_like(self, x: Any) -> Any:
        return self._graph.lift(1, x.dtype)


def not_implied(values: list[Node], outcomes: Mapping[Node, bool]) -> list[Node]:
    """Return the values that must be tested, to know that all of them are finite.

    One needs no test if its NaN or infinity would reach another. `outcomes` has switches' conditions.
    """
    implied: set[int] = set()

    def visit(node: Node) -> None:
        args = node.args if node.op in _PROPAGATING else node.args[:1] if node.op == "div" else ()
        for arg in args if (chosen := node.branch(outcomes)) is None else [chosen]:
            if arg.number not in implied:
                implied.add(arg.number)
                visit(arg)

    for value in values:
        visit(value)
    return list({value.number: value for value in values if value.number not in implied}.values())


def needed_for(roots: Iterable[Node], given: Callable[[Node], bool] | None = None) -> list[Node]:
    """Return the roots and their dependencies, operands first. The search stops at `given` nodes."""
    visited: dict[int, Node] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node.number not in visited:
            visited[node.number] = node
            pending += () if given and given(node) else node.args
    return [visited[number] for number in sorted(visited)]


@dataclass
class Program:
    """What a kernel does to one block."""

    #: Every operation, with operands before their uses.
    nodes: list[Node]
    #: The new value of each written buffer, by name.
    stores: dict[str, Node]
    #: Each element's term of each total.
    totals: list[Node]
    variant: Variant
    #: Its assumptions: values that are finite, buffers that hold no code 0, and block minima that
    #: are above zero. Generated code checks them, and leaves a block unchanged if one fails.
    assumed: list[Node]
    nonzero: list[str]
    positive: list[Node]

    def scalar_state_operations(self) -> set[Node]:
        """The float32 divisions and roots that update scalar states, which must be rounded correctly.

        Such a state may be a count or a product over all steps, so an approximation's bias adds up.
        """
        return {
            node
            for stored in self.stores.values()
            if all(it.level != Level.LANE for it in needed_for([stored]))
            for node in needed_for([stored])
            if node.op in ("div", "sqrt") and node.dtype == "float32"
        }

    def stages(self, split: bool = False) -> dict[Node, int]:
        """For each node, how many passes over the block finish before it is computed.

        A block reduction ends a pass, and with `split` so does a square root. A node is computed as
        early as possible, unless a later pass has its operands anyway and so need not keep its value.
        """
        stages: dict[Node, int] = {}
        usable: dict[Node, int] = {}
        for node in self.nodes:
            ready = max((usable[arg] for arg in node.args), default=0) + (node.op in REDUCTIONS)
            stages[node] = max(stages[arg] for arg in node.args) if node.is_switch else ready
            usable[node] = ready + (split and node.op == "sqrt" and node.level == Level.LANE)
        roots = {*self.stores.values(), *self.totals, *self.assumed}
        uses: dict[Node, list[int]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for arg in node.args:
                uses[arg].append(stages[node] - (node.op in REDUCTIONS))
                if arg.op == "bitcast":  # The same value under another type.
                    uses[arg.args[0]].append(uses[arg][-1])
        for node in self.nodes:
            operands = [arg for arg in node.args if arg.level == Level.LANE]
            if node.level == Level.LANE and operands and node not in roots:
                due = min(uses[node])
                if all(due in uses[arg] or (split and arg.op == "load") for arg in operands):
                    stages[node] = due
        return stages


class KernelSource(NamedTuple):
    """A generated kernel, and the expressions whose values each call passes to it."""

    text: str
    scalars: list[ScalarExpr]


def trace(kernel: Kernel, graph: Graph, variant: Variant = Variant.GENERAL) -> Program:
    """Return a kernel's program for one variant. Programs that share a graph share equal nodes."""
    ops = _Tracer(graph, kernel.buffers, variant)
    inputs = {
        name: graph.node(
            "load",
            (),
            computed_dtype(buffer),
            Level.BLOCK if buffer.per == "block" else Level.LANE,
            name,
        )
        for name, buffer in kernel.buffers.items()
        if buffer.access != "write"
    }
    try:
        results = kernel.function(ops, inputs, Symbols())
    except (AttributeError, TypeError) as error:  # If it is a bug, the portable path raises it.
        raise Unavailable(f"it cannot be traced: {error}") from error
    stores = {
        name: graph.lift(results[name], computed_dtype(kernel.buffers[name]))
        for name in kernel.written
    }
    stores |= {n: ops.convert(stores[n], kernel.buffers[n].element) for n in kernel.summed}
    totals = [graph.lift(results[name], "float32") for name in kernel.totals]
    nodes = needed_for([*stores.values(), *totals, *ops.assumed, *ops.positive])
    return Program(nodes, stores, totals, variant, ops.assumed, ops.nonzero, ops.positive)


def sum_sources(kernel: Kernel, programs: Sequence[Program]) -> dict[str, str]:
    """Map each summed buffer to the first that sums the same values, so that they are added once."""
    first: dict[tuple[int, ...], str] = {}
    return {
        name: first.setdefault(tuple(it.stores[name].number for it in programs), name)
        for name in kernel.summed
    }


def trace_scalars(function: Callable[[Ops, Any], Mapping[str, Any]]) -> Mapping[str, Any]:
    """Return the results of a function of scalars alone, as expressions or numbers."""
    return function(_Tracer(Graph(), {}, Variant.GENERAL), Symbols())
