"""The vector loops that run a program over a few consecutive blocks.

Each loop passes values to later ones through buffers on the stack. Between loops, the per-block
arithmetic runs for all of the group's blocks at once, as one short vector.

Roots and quotients use the processor's own instructions: Newton's method is slower, and even inexact
bit tricks would save only 6% of an int8 step on Skylake. Overlapping the loops of successive blocks,
or keeping arrays in huge pages, gains nothing.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ...core.kernels.kernel import Kernel
from ..fusion.graph import REDUCTIONS, Level, Node
from ..fusion.trace import Program, Variant, not_implied
from . import storage
from .elements import BlockMemory, as_spilled, iteration, spill_type
from .grouping import LINE, Grouping, lines_to_fetch
from .ir import TYPES, Function, Value, Variable, constant, i64
from .schedule import SIGN_BIT, Loop, Schedule, flips_sign, operand

#: Totals are summed in this many lanes on every CPU, so that all add in the same order.
TOTAL_LANES = 16
#: The registers of float32 that one iteration computes. The int8 codes of four fill one register.
REGISTERS = 4
_INFINITY = 0x7F800000
#: What each reduction starts from.
_IDENTITIES = {"block_max": -(2**31), "block_min": 2**31 - 1, "block_sum": 0}


def _root_of_test(node: Node) -> Node | None:
    """Return x if the node is finite wherever x² is, since one multiply-add tests that.

    That holds for x² itself, and for x times a constant that is not huge.
    """
    if node.op != "mul":
        return None
    x, factor = node.args
    return x if node.is_square or (factor.op == "constant" and abs(factor.detail) < 2**60) else None


def _finite_sum_kind(node: Node) -> tuple[str, bool]:
    """The dtype of the sum that tests a value, and whether it is a sum of squares."""
    return node.dtype, _root_of_test(node) is not None


@dataclass
class LoopContext:
    """The values that the loop over tensors provides to the loops over blocks."""

    f: Function
    kernel: Kernel
    #: Elements that are computed at a time.
    lanes: int
    grouping: Grouping
    uniforms: dict[Node, Value] = field(default_factory=dict)
    tables: dict[Node, Value] = field(default_factory=dict)
    totals: list[Variable] = field(default_factory=list)
    #: Stack arrays of values that depend only on the row, filled before a group of blocks runs.
    by_row: dict[Node, Value] = field(default_factory=dict)


class BlockLoops:
    """Generates `program` for `count` blocks, the first of which `pointers` point at."""

    def __init__(
        self,
        context: LoopContext,
        program: Program,
        pointers: Mapping[str, Value],
        count: int,
        key: Value,
        left: Value,
    ) -> None:
        """`left` counts the elements from there to the end of the chunk."""
        f, kernel = self.f, self.kernel = context.f, context.kernel
        self.context, self.program, self.count, self.key = context, program, count, key
        self.schedule = schedule = Schedule(program, kernel)
        #: Whether to unroll and prefetch. The general variant seldom runs, and is kept quick to compile.
        self.is_fast = program.variant > Variant.GENERAL
        self.width = REGISTERS * context.lanes if self.is_fast else TOTAL_LANES
        self.per_block: dict[Node, Value] = {}
        #: The offset at which a block reads the tables of noise. A program has one at most.
        self.window = [node.args[0] for node in program.nodes if node.op == "position"]
        size, slots = count * kernel.block, schedule.slots()
        room = {
            slot: f.allocate(spill_type(slot[0]), size) for slot in dict.fromkeys(slots.values())
        }
        #: The bytes to back up, of each buffer that is overwritten before the assumptions are checked.
        self.backup_bytes = {
            name: size * storage.BITS[kernel.buffers[name].element] // 8
            for loop in schedule.loops[: schedule.check + 1]
            for name in loop.stores
            if kernel.buffers[name].access == "update"
        }
        backups = {name: f.allocate("i8", length) for name, length in self.backup_bytes.items()}
        spills = {node: room[slot] for node, slot in slots.items()}
        self.memory = BlockMemory(
            f, kernel, schedule, context.lanes, pointers, backups, spills, left
        )
        self.memory.by_row = context.by_row if self.is_fast else {}
        self.sums = {
            number: [
                f.variable(constant(0, TYPES[node.dtype], context.lanes))
                for _ in range(TOTAL_LANES // context.lanes)
            ]
            for loop in schedule.loops
            for number, node in loop.totals.items()
        }
        #: Running sums, which are finite only if all their terms are. Squares have one of their own:
        #: a multiply-add does not round them, so a negative sum could hide their overflow.
        self.finite_sums = {
            kind: f.variable(constant(0, TYPES[kind[0]], context.lanes))
            for kind in dict.fromkeys(
                _finite_sum_kind(it) for loop in schedule.loops for it in loop.finite_tests
            )
        }

    def emit(self, otherwise: str = "") -> None:
        """Emit the loops. If an assumption fails, they undo their stores and jump to `otherwise`."""
        f, loops = self.f, self.schedule.loops
        for name in self.program.nonzero:
            codes = self.memory.pointers[name], self.kernel.buffers[name].element
            size = self.count * self.kernel.block
            f.jump_unless(storage.none_is_zero(f, *codes, size, self.context.lanes), otherwise)
        for name, buffer in self.kernel.buffers.items():
            if buffer.per == "block":
                f.prefetch(self.memory.pointers[name], LINE)
        fetches = lines_to_fetch(self.kernel, loops, self.width)
        for loop in loops:
            self._block_arithmetic(loop.stage)
            if loop.results:
                self._loop(loop, fetches[loop.stage] if self.is_fast else [])
            if loop.stage == self.schedule.check:
                self._check(otherwise)
        for name, node in self.program.stores.items():
            if self.kernel.buffers[name].per == "block":
                f.store(self.memory.pointers[name], self._block_operand(node))
        for number, parts in self.sums.items():
            x, total = f.join([part.get() for part in parts]), self.context.totals[number]
            wide = x if x.element == "double" else f.cast("fpext", x, "double")
            total.set(f.binary("fadd", total.get(), wide))

    def _check(self, otherwise: str) -> None:
        f, memory = self.f, self.memory
        tests = [
            f.binary("icmp uge", self.per_block[n], _INFINITY) for n in self.schedule.finite_via_max
        ]
        tests += [f.binary("icmp sle", self.per_block[n], 0) for n in self.program.positive]
        for total in self.finite_sums.values():  # A sum that met a NaN or an infinity stays one.
            zero = f.binary("fsub", total.get(), total.get())
            tests.append(f.binary("fcmp uno", zero, zero))
        failures = [f.call(f"llvm.vector.reduce.or.{test.suffix}", [test], "i1") for test in tests]
        with f.when(functools.reduce(functools.partial(f.binary, "or"), failures)):
            for name, size in self.backup_bytes.items():
                f.copy(memory.pointers[name], memory.backups[name], i64(size))
            f.jump_out(otherwise)

    def _block_operand(self, node: Node) -> Value:
        if node.level == Level.UNIFORM:
            return self.f.splat(self.context.uniforms[node], self.count)
        return self.per_block[node]

    def _block_arithmetic(self, stage: int) -> None:
        f, stages = self.f, self.schedule.stages
        for node in self.program.nodes:
            if node.level != Level.BLOCK or stages[node] != stage or node.op in REDUCTIONS:
                continue
            if node.op == "load":
                element = self.kernel.buffers[node.detail].element
                value = storage.load(f, self.memory.pointers[node.detail], element, self.count)
            elif node.op == "block_key":
                value = f.count_from(self.key, self.count)
            else:
                value = f.operation(node, [self._block_operand(arg) for arg in node.args])
            self.per_block[node] = value

    def _is_unsigned(self, reduction: Node) -> bool:
        return reduction in self.schedule.finite_via_max or flips_sign(reduction)

    def _pick(self, reduction: Node, *operands: Value) -> Value:
        if reduction.op == "block_sum":
            return self.f.binary("add", *operands)
        name = "umax" if self._is_unsigned(reduction) else f"s{reduction.op[-3:]}"
        return functools.reduce(functools.partial(self.f.intrinsic, name), operands)

    def _loop(self, loop: Loop, lines: Sequence[tuple[str, int]]) -> None:
        f, context, memory = self.f, self.context, self.memory
        columns = {
            node: f.variable(as_spilled(f, self.per_block[node]))
            for node in [*loop.needs, *self.window]
            if node.level == Level.BLOCK
        }
        results = {node: f.allocate("i32", context.lanes * self.count) for node in loop.reductions}
        uniforms = {n: context.uniforms[n] for n in loop.needs if n.level == Level.UNIFORM}
        splats = {node: f.splat(x, context.lanes) for node, x in uniforms.items()}
        with f.loop(self.count) as block:
            scalars = dict(uniforms)
            for node, column in columns.items():
                x = f.load(f.at(column.pointer, column.element, block), column.element)
                scalars[node] = f.binary("icmp ne", x, 0) if node.dtype == "bool" else x
            memory.fixed = splats | {n: f.splat(scalars[n], context.lanes) for n in columns}
            for node in loop.needs:
                if node.level == Level.POSITION:
                    start = f.cast("zext", scalars[self.window[0]], "i64")
                    memory.windows[node] = f.at(context.tables[node], TYPES[node.dtype], start)
            extremes = {}
            for node in loop.reductions:
                first = 0 if self._is_unsigned(node) else _IDENTITIES[node.op]
                extremes[node] = f.variable(constant(first, "i32", context.lanes))
            switches = loop.switches if self.is_fast else []
            for outcomes in f.cases([scalars[node] for node in switches]):
                self._elements(loop, block, dict(zip(switches, outcomes)), extremes, lines)
            for node, extreme in extremes.items():
                x = extreme.get()
                f.store(f.at(results[node], x.type, block), x)
        for node, pointer in results.items():
            places = [f.at(pointer, "i32", i64(context.lanes * at)) for at in range(self.count)]
            registers = [f.load(at, "i32", context.lanes) for at in places]
            result = f.reduce_each(registers, functools.partial(self._pick, node))
            self.per_block[node] = f.binary("xor", result, SIGN_BIT) if flips_sign(node) else result

    def _elements(
        self,
        loop: Loop,
        block: Value,
        outcomes: Mapping[Node, bool],
        extremes: Mapping[Node, Variable],
        lines: Sequence[tuple[str, int]],
    ) -> None:
        f, unknown = self.f, set(not_implied(self.program.assumed, outcomes))
        finite_tests = [node for node in loop.finite_tests if node in unknown]
        waiting: dict[Node, Value] = {}

        def gather(value: Callable[[Node], Value], offset: int) -> None:
            def add(variable: Variable, node: Node) -> None:
                if node.is_square:
                    variable.set(f.intrinsic("fmuladd", *map(value, node.args), variable.get()))
                else:
                    variable.set(f.binary("fadd", variable.get(), value(node)))

            for name, line in lines[offset // self.context.lanes :: REGISTERS]:  # Spread out.
                f.prefetch(self.memory.element(name, ahead), line)
            for node, extreme in extremes.items():
                extreme.set(self._pick(node, value(operand(node)), extreme.get()))
            for node in finite_tests:
                total = self.finite_sums[_finite_sum_kind(node)]
                if (root := _root_of_test(node)) is not None:
                    total.set(f.intrinsic("fmuladd", value(root), value(root), total.get()))
                elif node.op == "mul":  # It may be near overflow, so a product would fail.
                    add(total, node)
                elif node in waiting:  # One multiply-add tests two registers.
                    total.set(f.intrinsic("fmuladd", waiting.pop(node), value(node), total.get()))
                else:
                    waiting[node] = value(node)
            for number, node in loop.totals.items():
                add(self.sums[number][offset % TOTAL_LANES // self.context.lanes], node)

        first = f.binary("mul", block, self.kernel.block)
        with f.loop(self.kernel.block, self.width) as lane:
            index = f.binary("add", first, lane)
            ahead = f.binary("add", index, self.context.grouping.ahead)
            iteration(self.memory, loop, index, lane, self.width, outcomes, gather)
