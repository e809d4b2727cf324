"""Prints the loads, arithmetic and stores of a traced program, for one tile of elements.

Buffer N has the pointer `bN`. In the fast loop it also has `aN`, which is known to be aligned.
"""

from collections.abc import Iterable

from ... import Kernel
from ..codegen import Level, Node, Program
from .expressions import expression, narrowed, packed, unpacked, variable, widened

#: The neighbouring elements that a thread takes at once in the fast loop. It is the same for every
#: buffer, or Triton would move values between threads.
VECTOR = 4
#: For each kind of factored buffer, the entry that an element belongs to.
_ENTRY = {
    "row": "{0} // columns",
    "column": "{0} // (rows * columns) * columns + {0} % columns",
    "matrix": "{0} // (rows * columns)",
}


class Printer:
    """Prints the statements of one program, for whole aligned tiles or else with masks."""

    def __init__(self, kernel: Kernel, program: Program, is_fast: bool = False) -> None:
        self._kernel, self._program, self._is_fast = kernel, program, is_fast
        self._numbers = {name: number for number, name in enumerate(kernel.buffers)}
        self._exact = program.scalar_state_operations()

    def definitions(self, nodes: Iterable[Node]) -> list[str]:
        """The statements that compute these nodes, except the uniform ones, which come earlier."""
        return [f"{variable(it)} = {self._value(it)}" for it in nodes if it.level > Level.UNIFORM]

    def _value(self, node: Node) -> str:
        if node.op != "load":
            return expression(node, node in self._exact)
        buffer = self._kernel.buffers[node.detail]
        address, mask = self._address(node.detail)
        entries = f"tl.load({address}{mask}{', 0' * bool(mask)})"
        if not buffer.packed:
            return widened(buffer, entries)
        if not self._is_fast:
            return unpacked(buffer, entries, f"(place % {buffer.per_byte})")
        codes = unpacked(buffer, f"{entries}[:, :, None]", f"tl.arange(0, {VECTOR})")
        return f"tl.reshape({codes}, (ROWS, BLOCK))"

    def _address(self, name: str) -> tuple[str, str]:
        """The pointers to the tile's entries of a buffer, and any argument that masks them."""
        buffer, pointer = self._kernel.buffers[name], f"b{self._numbers[name]}"
        mask = "" if self._is_fast else ", has_block" if buffer.per == "block" else ", valid"
        if buffer.factored:
            return f"{pointer} + ({_ENTRY[buffer.per].format('(start + index)')})", mask
        if buffer.per == "block":
            return f"{pointer} + block", mask
        if not self._is_fast and buffer.packed:  # The last byte is read whole.
            byte = f"index // {buffer.per_byte}"
            return f"{pointer} + {byte}", f", has_block & ({byte} * {buffer.per_byte} < size)"
        if not self._is_fast:
            return f"{pointer} + index", mask
        if not buffer.packed:
            return f"a{self._numbers[name]} + index", mask
        words = f"block * (BLOCK // {VECTOR}) + tl.arange(0, BLOCK // {VECTOR})[None, :]"
        return f"a{self._numbers[name]} + ({words})", mask

    def _store(self, name: str) -> str:
        buffer, value = self._kernel.buffers[name], variable(self._program.stores[name])
        address, mask = self._address(name)
        if not buffer.packed:
            return f"tl.store({address}, {narrowed(buffer, value)}{mask})"
        if self._is_fast:
            return f"tl.store({address}, {packed(buffer, value, VECTOR)})"
        count = buffer.per_byte
        starts = f"(block * BLOCK + tl.arange(0, BLOCK // {count})[None, :] * {count})"
        address = f"b{self._numbers[name]} + {starts} // {count}"
        return f"tl.store({address}, {packed(buffer, value, count)}, {starts} < size)"

    def effects(self) -> list[str]:
        """The stores, and the additions to the totals."""
        names = [name for name in self._kernel.written if name not in self._kernel.summed]
        # Every thread must have read a block's entry, or a byte of codes, before one writes it.
        buffers = [self._kernel.buffers[name] for name in names]
        lines = ["tl.debug_barrier()"] * any(it.per == "block" or it.packed for it in buffers)
        lines += map(self._store, names)
        term = "{}" if self._is_fast else "tl.where(has_block, {}, 0)"
        for number, node in enumerate(self._program.totals):
            if node.op != "constant" or node.detail:
                lines.append(f"total{number} += {term.format(variable(node))}")
        return lines
