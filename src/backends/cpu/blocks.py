"""The vector loops that run a program over a few consecutive blocks.

A block reduction splits a program into stages. Each stage is one loop over the elements, and
hands values to later stages through buffers on the stack. Between stages, the arithmetic that is
done once per block runs for all the blocks at once, as one short vector.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.kernel import Kernel
from ..fusion.graph import REDUCTIONS, Level, Node
from ..fusion.trace import Program
from . import storage
from .ir import TYPES, Function, Value, Variable, constant, i64

#: Totals are summed in this many lanes on every CPU, so that all add in the same order.
TOTAL_LANES = 16
#: How many elements ahead memory is fetched.
PREFETCH = 1024
_LINE = 64


@dataclass
class Context:
    """What the loop over tensors provides."""

    f: Function
    kernel: Kernel
    #: Elements per iteration, and per register. Several registers' worth hides latency.
    width: int
    register: int
    uniforms: dict[Node, Value] = field(default_factory=dict)
    tables: dict[Node, Value] = field(default_factory=dict)
    totals: list[Variable] = field(default_factory=list)


class Blocks:
    """Prints `program` for `count` blocks, the first of which `pointers` point at."""

    def __init__(
        self,
        context: Context,
        program: Program,
        pointers: Mapping[str, Value],
        count: int,
        key: Value,
        length: Value | None = None,
    ) -> None:
        """`length` is the number of valid elements, if the program asks."""
        self.context, self.f, self.kernel = context, context.f, context.kernel
        self.program, self.pointers, self.count = program, pointers, count
        self.key, self.length = key, length
        self.stages = program.stages()
        #: Nothing is stored until the assumptions have been checked.
        self.commit = max((self.stages[node] + 1 for node in program.assumed), default=0)
        self.stores = {
            name: (node, max(self.stages[node], self.commit))
            for name, node in program.stores.items()
            if self.kernel.buffers[name].per == "element"
        }
        self.totals = {i: n for i, n in enumerate(program.totals) if n.op != "constant" or n.detail}
        self.per_block: dict[Node, Value] = {}
        self.carried: dict[Node, Value] = {}
        self.window = next((n.args[0] for n in program.nodes if n.op == "position"), None)

    def _used_in(self, stage: int) -> list[Node]:
        """The values that a stage's loop needs, whichever stage computes them."""
        nodes = [n for n in self.program.nodes if n.level == Level.LANE and self.stages[n] == stage]
        nodes += self._reductions(stage)
        used = [arg for node in nodes for arg in node.args]
        used += [node for node, at in self.stores.values() if at == stage]
        return used + [
            n for n in (*self.totals.values(), *self.program.assumed) if self.stages[n] == stage
        ]

    def _reductions(self, stage: int) -> list[Node]:
        return [n for n in self.program.nodes if n.op in REDUCTIONS and self.stages[n] == stage + 1]

    def emit(self, otherwise: str = "") -> None:
        """Jumps to the label `otherwise`, with nothing changed, if an assumption fails."""
        f = self.f
        last = max([*self.stages.values(), *(at for _, at in self.stores.values())])
        uses = [self._used_in(stage) for stage in range(last + 1)]
        for stage, used in enumerate(uses):
            for node in used:
                if (
                    node.level == Level.LANE
                    and self.stages[node] < stage
                    and node not in self.carried
                ):
                    element = "i8" if node.dtype == "bool" else TYPES[node.dtype]
                    self.carried[node] = f.allocate(element, self.count * self.kernel.block)
        sums = {
            i: f.variable(constant(0, TYPES[n.dtype], TOTAL_LANES)) for i, n in self.totals.items()
        }
        by_dtype = {
            node.dtype: f.variable(constant(0, TYPES[node.dtype], self.context.register))
            for node in self.program.assumed
        }
        probes = {node: by_dtype[node.dtype] for node in self.program.assumed}
        loops = [stage for stage, used in enumerate(uses) if used]
        for stage, used in enumerate(uses):
            self._block_arithmetic(stage)
            if used:
                self._stage(stage, used, sums, probes, loops.index(stage), len(loops))
            if stage + 1 == self.commit:
                for probe in by_dtype.values():  # A sum that met a NaN or an infinity stays one.
                    x = probe.get()
                    finite = f.binary(
                        "fcmp oeq", f.binary("fsub", x, x), constant(0, x.element, x.width)
                    )
                    f.unless(
                        f.call(f"llvm.vector.reduce.and.{finite.suffix}", [finite], "i1"), otherwise
                    )
        for name, node in self.program.stores.items():
            if name not in self.stores:
                f.store(self.pointers[name], self._block_operand(node))
        for index, variable in sums.items():
            x, total = variable.get(), self.context.totals[index]
            total.set(
                f.binary(
                    "fadd",
                    total.get(),
                    x if x.element == "double" else f.cast("fpext", x, "double"),
                )
            )

    def _block_operand(self, node: Node) -> Value:
        if node.level == Level.UNIFORM:
            return self.f.splat(self.context.uniforms[node], self.count)
        return self.per_block[node]

    def _block_arithmetic(self, stage: int) -> None:
        f = self.f
        for node in self.program.nodes:
            if node.level != Level.BLOCK or self.stages[node] != stage or node.op in REDUCTIONS:
                continue
            if node.op == "load":
                value = f.load(self.pointers[node.detail], TYPES[node.dtype], self.count)
            elif node.op == "block_key":
                value = f.count_from(self.key, self.count)
            else:
                value = f.operation(node, [self._block_operand(arg) for arg in node.args])
            self.per_block[node] = value

    def _stage(
        self,
        stage: int,
        used: list[Node],
        sums: Mapping[int, Variable],
        probes: Mapping[Node, Variable],
        turn: int,
        turns: int,
    ) -> None:
        f, width, register = self.f, self.context.width, self.context.register
        results = {node: f.allocate("i32", self.count) for node in self._reductions(stage)}
        values = {
            n: f.splat(self.context.uniforms[n], width) for n in used if n.level == Level.UNIFORM
        }
        spilled = {
            node: f.variable(self.per_block[node]).pointer
            for node in [*used, *([self.window] if self.window is not None else [])]
            if node.level == Level.BLOCK
        }
        with f.loop(self.count) as block:
            scalars = {
                node: f.load(f.at(pointer, TYPES[node.dtype], block), TYPES[node.dtype])
                for node, pointer in spilled.items()
            }
            values |= {node: f.splat(scalar, width) for node, scalar in scalars.items()}
            extremes = {
                node: f.variable(constant(2**31 - (node.op == "block_min"), "i32", register))
                for node in results
            }
            first = f.binary("mul", block, self.kernel.block)
            with f.loop(self.kernel.block, width) as lane:
                index = f.binary("add", first, lane)
                if self.length is None:
                    self._prefetch(index, turn, turns)
                if self.window is not None:
                    position = f.binary("add", f.cast("zext", scalars[self.window], "i64"), lane)
                    for node in dict.fromkeys(n for n in used if n.level == Level.POSITION):
                        entry = f.at(self.context.tables[node], TYPES[node.dtype], position)
                        values[node] = f.load(entry, TYPES[node.dtype], width)
                self._elements(stage, used, index, values)
                for node, extreme in extremes.items():
                    pick = functools.partial(f.intrinsic, f"s{node.op[-3:]}")
                    extreme.set(
                        pick(
                            functools.reduce(pick, f.split(values[node.args[0]], register)),
                            extreme.get(),
                        )
                    )
                for node, probe in probes.items():
                    if self.stages[node] == stage:
                        add = functools.partial(f.binary, "fadd")
                        probe.set(
                            add(functools.reduce(add, f.split(values[node], register)), probe.get())
                        )
                for number, node in self.totals.items():
                    if self.stages[node] == stage:
                        for part in f.split(values[node], TOTAL_LANES):
                            sums[number].set(f.binary("fadd", sums[number].get(), part))
            for node, extreme in extremes.items():
                x = extreme.get()
                result = f.call(f"llvm.vector.reduce.s{node.op[-3:]}.{x.suffix}", [x], "i32")
                f.store(f.at(results[node], "i32", block), result)
        self.per_block |= {node: f.load(at, "i32", self.count) for node, at in results.items()}

    def _elements(
        self, stage: int, used: list[Node], index: Value, values: dict[Node, Value]
    ) -> None:
        """One iteration: compute the stage's values, and store those that are due."""
        f, width, buffers = self.f, self.context.width, self.kernel.buffers

        def carried(node: Node) -> tuple[Value, str]:
            element = "i8" if node.dtype == "bool" else TYPES[node.dtype]
            return f.at(self.carried[node], element, index), element

        def element_of(name: str) -> tuple[Value, str]:
            buffer = buffers[name]
            return storage.address(f, self.pointers[name], buffer, index), buffer.element

        for node in dict.fromkeys(
            n for n in used if n.level == Level.LANE and self.stages[n] < stage
        ):
            x = f.load(*carried(node), width)
            values[node] = f.binary("icmp ne", x, 0) if node.dtype == "bool" else x
        for node in self.program.nodes:
            if node.level != Level.LANE or self.stages[node] != stage:
                continue
            if node.op == "load":
                x = storage.load(f, *element_of(node.detail), width)
            elif node.op == "valid":
                assert self.length
                limit = f.splat(f.cast("trunc", self.length, "i32"), width)
                x = f.binary("icmp slt", f.count_from(index, width), limit)
            elif self.context.register == 8 and (code := self._zero_code(node)) is not None:
                pairs = zip(f.split(values[node.args[2]], 8), f.split(values[code], 8))
                parts = [
                    f.call("llvm.x86.avx2.psign.d", [f.cast("bitcast", x, "i32"), sign], "i32", 8)
                    for x, sign in pairs
                ]
                x = f.cast("bitcast", f.join(*parts), TYPES[node.dtype])
            else:
                x = f.operation(node, [values[arg] for arg in node.args])
            values[node] = x
            if node in self.carried:
                f.store(carried(node)[0], f.cast("sext", x, "i8") if node.dtype == "bool" else x)
        for name, (node, due) in self.stores.items():
            if due == stage:
                storage.store(f, *element_of(name), values[node])

    def _zero_code(self, node: Node) -> Node | None:
        """The unsigned code, if the node is `where(code == 0, 0, x)`: one instruction in AVX2."""
        if node.op != "select" or node.args[0].op != "eq" or self.stages[node]:
            return None
        code, *zeros = *node.args[0].args, node.args[1]
        unsigned = code.op == "load" and self.kernel.buffers[code.detail].element.startswith("u")
        plain = all(zero.op == "constant" and zero.detail == 0 for zero in zeros)
        return code if unsigned and plain and node.dtype != "float64" else None

    def _prefetch(self, index: Value, turn: int, turns: int) -> None:
        """Fetch this loop's share of what is needed soon, so that memory is busy in every stage."""
        f = self.f
        lines = [
            (name, offset)
            for name, buffer in self.kernel.buffers.items()
            if buffer.per == "element"
            for offset in range(0, self.context.width * storage.BITS[buffer.element] // 8, _LINE)
        ]
        ahead = f.binary("add", index, PREFETCH)
        for name, offset in lines[turn::turns]:
            start = storage.address(f, self.pointers[name], self.kernel.buffers[name], ahead)
            hints = [constant(hint, "i32") for hint in (0, 3, 1)]  # read, keep, data
            f.call("llvm.prefetch.p0", [f.at(start, "i8", i64(offset)), *hints])
