"""One iteration of a loop over elements: a few registers' worth, one register at a time."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ...core.kernels.kernel import Kernel
from ..fusion.graph import Level, Node
from . import storage
from .ir import TYPES, Function, Value
from .schedule import Loop, Schedule


@dataclass
class BlockMemory:
    """Where the iterations over one block find their operands."""

    f: Function
    kernel: Kernel
    schedule: Schedule
    lanes: int
    #: By buffer name: its elements, and the backup of their old values if a store may be undone.
    pointers: Mapping[str, Value]
    backups: Mapping[str, Value]
    #: The stack array of each value that one loop passes to a later one.
    spills: Mapping[Node, Value]
    #: How many elements are valid.
    length: Value
    #: Values that hold throughout the block, as vectors.
    fixed: dict[Node, Value] = field(default_factory=dict)
    #: The block's window on each table of noise.
    windows: dict[Node, Value] = field(default_factory=dict)
    by_row: Mapping[Node, Value] = field(default_factory=dict)

    def element(self, name: str, index: Value, base: Value | None = None) -> Value:
        buffer = self.kernel.buffers[name]
        return storage.address(self.f, base or self.pointers[name], buffer, index)

    def spill_slot(self, node: Node, index: Value) -> tuple[Value, str]:
        element = spill_type(node.dtype)
        return self.f.at(self.spills[node], element, index), element


def spill_type(dtype: str) -> str:
    return "i8" if dtype == "bool" else TYPES[dtype]


def as_spilled(f: Function, x: Value) -> Value:
    """Return a value as it is kept on the stack, where a boolean takes a byte."""
    return f.cast("sext", x, "i8") if x.element == "i1" else x


def _evaluator(
    memory: BlockMemory, stage: int, index: Value, lane: Value, outcomes: Mapping[Node, bool]
) -> Callable[[Node], Value]:
    """Return a function that emits a node's register at `index` in the group and `lane` in the block."""
    f, lanes, values = memory.f, memory.lanes, dict(memory.fixed)

    def compute(node: Node) -> Value:
        if node.level == Level.POSITION:
            element = TYPES[node.dtype]
            return f.load(f.at(memory.windows[node], element, lane), element, lanes)
        if node in memory.by_row:
            element = TYPES[node.dtype]
            return f.load(f.at(memory.by_row[node], element, index), element, lanes)
        if memory.schedule.is_spilled(node, stage):
            x = f.load(*memory.spill_slot(node, index), lanes)
            return f.binary("icmp ne", x, 0) if node.dtype == "bool" else x
        if node.op == "load":
            element = memory.kernel.buffers[node.detail].element
            return storage.load(f, memory.element(node.detail, index), element, lanes)
        if node.op == "valid":
            limit = f.splat(f.cast("trunc", memory.length, "i32"), lanes)
            return f.binary("icmp slt", f.count_from(index, lanes), limit)
        if (chosen := node.branch(outcomes)) is not None:
            return value(chosen)
        if node.op == "select" and node.args[0] in memory.schedule.always_true:
            return value(node.args[1])
        if (
            f.extension == "avx512"
            and (code := memory.schedule.packed_input(node, stage)) is not None
        ):
            element = memory.kernel.buffers[code.detail].element
            return storage.look_up(
                f, memory.element(code.detail, index), element, table(node, code)
            )
        return f.operation(node, list(map(value, node.args)))

    @functools.cache
    def table(node: Node, code: Node) -> Value:
        """Return the node's value for each of sixteen codes, as a table for `look_up`."""
        if node is code:
            return storage.every_code(memory.kernel.buffers[code.detail].element)
        if node.level != Level.LANE:
            return values[node]
        return f.operation(node, [table(arg, code) for arg in node.args])

    def value(node: Node) -> Value:
        if node not in values:
            values[node] = compute(node)
        return values[node]

    return value


def _unclamped(node: Node, schedule: Schedule, stage: int) -> tuple[Node, list[tuple[str, int]]]:
    """Split a code into its value and its clamps, which are cheaper after narrowing to bytes."""
    clamps: list[tuple[str, int]] = []
    while node.op in ("min", "max") and node.args[1].op == "constant":
        if schedule.is_spilled(node, stage):
            break
        clamps.insert(0, (node.op, node.args[1].detail))
        node = node.args[0]
    return node, clamps


def iteration(
    memory: BlockMemory,
    loop: Loop,
    index: Value,
    lane: Value,
    width: int,
    outcomes: Mapping[Node, bool],
    gather: Callable[[Callable[[Node], Value], int], None],
) -> None:
    """Compute and store `width` elements. `gather` is given each register's values and offset."""
    f, buffers = memory.f, memory.kernel.buffers
    coded = {
        n: _unclamped(x, memory.schedule, loop.stage)
        for n, x in loop.stores.items()
        if storage.is_code(buffers[n].element)
    }
    stores = {**loop.stores, **{name: node for name, (node, _) in coded.items()}}
    narrow: dict[str, list[Value]] = {
        n: [] for n in stores if storage.BITS[buffers[n].element] < 32
    }

    def backup(name: str, at: Value, count: int) -> list[tuple[Value, Value]]:
        """The write that saves a buffer's old elements, if its store may have to be undone."""
        if name not in memory.backups:
            return []
        old = storage.raw(f, memory.element(name, at), buffers[name].element, count)
        return [(memory.element(name, at, memory.backups[name]), old)]

    for offset in range(0, width, memory.lanes):
        at = f.binary("add", index, offset)
        value = _evaluator(memory, loop.stage, at, f.binary("add", lane, offset), outcomes)
        gather(value, offset)
        # Writes come after all reads, since a spilled value may reuse the slot of one that is read.
        writes = [
            (memory.spill_slot(node, at)[0], as_spilled(f, value(node))) for node in loop.spills
        ]
        for name, node in stores.items():
            if name in narrow:
                narrow[name].append(value(node))
            else:
                writes += [*backup(name, at, memory.lanes), (memory.element(name, at), value(node))]
        for pointer, x in writes:
            f.store(pointer, x)
    for name, parts in narrow.items():
        clamps = coded[name][1] if name in coded else []
        new = storage.narrowed(f, buffers[name].element, parts, clamps)
        for pointer, x in [*backup(name, index, width), (memory.element(name, index), new)]:
            f.store(pointer, x)
