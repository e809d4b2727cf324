"""Which of a program's loops computes, keeps and stores each value."""

import collections
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.kernels.kernel import Kernel
from ..fusion.graph import REDUCTIONS, Level, Node
from ..fusion.trace import Program, Variant, needed_for

#: A loop is duplicated for each outcome of this many switches. Any others compute both branches.
_SWITCHES = 2
SIGN_BIT = -(2**31)


def _is_constant(node: Node, value: float) -> bool:
    return node.op == "constant" and node.detail == value


def flips_sign(reduction: Node) -> bool:
    """Whether it is the maximum of x ^ SIGN_BIT, which the unsigned maximum of x gives for less."""
    (x,) = reduction.args
    return reduction.op == "block_max" and x.op == "xor" and _is_constant(x.args[1], SIGN_BIT)


def operand(reduction: Node) -> Node:
    """The value that a loop reduces."""
    return reduction.args[0].args[0] if flips_sign(reduction) else reduction.args[0]


@dataclass
class Loop:
    """One pass over the elements of a few blocks."""

    stage: int
    #: Values to keep on the stack for a later loop.
    spills: list[Node] = field(default_factory=list)
    stores: dict[str, Node] = field(default_factory=dict)
    reductions: list[Node] = field(default_factory=list)
    #: Values that it tests for being finite.
    finite_tests: list[Node] = field(default_factory=list)
    totals: dict[int, Node] = field(default_factory=dict)
    #: Every node that it computes or reads.
    needs: list[Node] = field(default_factory=list)

    @property
    def results(self) -> list[Node]:
        operands = map(operand, self.reductions)
        return [
            *self.spills,
            *self.stores.values(),
            *operands,
            *self.finite_tests,
            *self.totals.values(),
        ]

    @property
    def cost(self) -> int:
        """An estimate of its instructions for one register."""
        each = [node for node in self.needs if node.level == Level.LANE and node.op != "bitcast"]
        return sum(8 if node.op in ("div", "sqrt") else 1 for node in each) + len(self.results)

    @property
    def switches(self) -> list[Node]:
        """Conditions that hold for a whole block, so that only one branch need be computed."""
        conditions = {node.args[0] for node in self.needs if node.is_switch}
        return [node for node in self.needs if node in conditions][:_SWITCHES]


class Schedule:
    """Divides a program into loops, which end where a block reduction needs all of a block."""

    def __init__(self, program: Program, kernel: Kernel) -> None:
        self._buffers = kernel.buffers
        reductions = [node for node in program.nodes if node.op in REDUCTIONS]
        # Decoding, a root, a division and a reduction variant too long a dependency chain for a
        # processor to overlap with the next iteration's. Two shorter loops run faster.
        long = any(node.op == "div" and node.level == Level.LANE for node in needed_for(reductions))
        self.stages = program.stages(split=long)
        if program.variant > Variant.GENERAL:
            self._postpone_totals(program)
        self.loops = [Loop(stage) for stage in range(max(self.stages.values()) + 1)]
        for node in reductions:
            self.loops[self.stages[node] - 1].reductions.append(node)
        #: Block maxima of values that are never negative, whose bits also show whether all are finite.
        #: A "max" is that of two roots. If one were negative, the block would only take a slower variant.
        self.finite_via_max = {
            node: root
            for node in reductions
            if node.op == "block_max" and node.args[0].op == "bitcast"
            if (root := node.args[0].args[0]).op in ("sqrt", "abs", "max")
            and root in set(program.assumed)
        }
        positive = {_uncast(node.args[0]) for node in program.positive}
        #: The tests that a root is above zero, where the program assumes that anyway.
        self.always_true = {
            node
            for node in program.nodes
            if node.op == "gt" and _is_constant(node.args[1], 0)
            if node.args[0].op == "sqrt" and node.args[0] in positive
        }
        for node in program.assumed:
            if node not in set(self.finite_via_max.values()):
                self.loops[self.stages[node]].finite_tests.append(node)
        #: The loop after which the assumptions are checked.
        self.check = max(
            [self.stages[node] for node in program.assumed]
            + [self.stages[node] - 1 for node in [*self.finite_via_max, *program.positive]],
            default=-1,
        )
        for number, node in enumerate(program.totals):
            if node.op != "constant" or node.detail:
                self.loops[self.stages[node]].totals[number] = node
        self._place_stores(program, kernel)
        for loop in reversed(self.loops):
            loop.needs = needed_for(loop.results, functools.partial(self._is_given, loop.stage))
            for node in loop.needs:
                if self.is_spilled(node, loop.stage):
                    home = self.loops[self.stages[node]]
                    home.spills = list(dict.fromkeys([*home.spills, node]))

    def _postpone_totals(self, program: Program) -> None:
        """Compute the totals in the shortest loop that can, which has registers to spare for them."""
        others = set(needed_for([*program.stores.values(), *program.assumed, *program.positive]))
        own = [it for it in needed_for(program.totals) if it not in others]
        if not own or any(it.op in REDUCTIONS for it in own):
            return
        lengths = collections.Counter(self.stages[it] for it in others if it.level == Level.LANE)
        ready = max(self.stages[it] for it in own)
        stage = min(
            (it for it in lengths if it >= ready), key=lambda it: (lengths[it], it), default=ready
        )
        self.stages |= {it: stage for it in own if it.level == Level.LANE and it.op != "load"}

    def is_spilled(self, node: Node, stage: int) -> bool:
        """Whether this loop gets the value from an earlier one. Loads and casts are redone."""
        redone = node.op in ("load", "bitcast", "valid")
        return node.level == Level.LANE and self.stages[node] < stage and not redone

    def packed_input(self, node: Node, stage: int) -> Node | None:
        """Return the load of packed codes that is a 32-bit node's only per-element input, or None."""
        given = functools.partial(self._is_given, stage)
        varying = [n for n in needed_for([node], given) if n.level in (Level.LANE, Level.POSITION)]
        source, *others = (n for n in varying if given(n) or not n.args)
        packed = source.op == "load" and self._buffers[source.detail].packed
        return source if packed and not others and node.dtype in ("float32", "int32") else None

    def _is_given(self, stage: int, node: Node) -> bool:
        return node.level != Level.LANE or self.is_spilled(node, stage)

    def _place_stores(self, program: Program, kernel: Kernel) -> None:
        """Store each buffer in the first loop that has its new value and is done with the old one."""
        stores = {n: x for n, x in program.stores.items() if kernel.buffers[n].per != "block"}
        last_read: dict[str, int] = {}
        users = [(node, self.stages[node]) for node in program.nodes if node.op != "bitcast"]
        for node, stage in users:
            for arg in node.args:
                if (source := _uncast(arg)).op == "load":
                    last_read[source.detail] = max(last_read.get(source.detail, 0), stage)
        copied = any(_uncast(node).op == "load" for node in stores.values())
        for name, node in stores.items():
            stage = len(self.loops) if copied else max(self.stages[node], last_read.get(name, 0))
            self.loops[min(stage, len(self.loops) - 1)].stores[name] = node

    def slots(self) -> Mapping[Node, tuple[str, int]]:
        """Assign each spilled value a stack array, by dtype and number. Dead values' arrays are reused."""
        last = {node: loop.stage for loop in self.loops for node in loop.needs}
        slots: dict[Node, tuple[str, int]] = {}
        for loop in self.loops:
            for node in loop.spills:
                taken = {slot for other, slot in slots.items() if last[other] > loop.stage}
                free = ((node.dtype, n) for n in range(len(taken) + 1))
                slots[node] = next(slot for slot in free if slot not in taken)
        return slots


def _uncast(node: Node) -> Node:
    return node.args[0] if node.op == "bitcast" else node
