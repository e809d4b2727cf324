"""Factored buffers. The loops over blocks see each as a tile on the stack, with an entry per element.

A tile that is read is filled before a group of blocks runs, and one that is written is added up
afterwards. Both go row by row, so no element needs a division or a gather to find its entry.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...core.arrays import ITEM_BYTES, ceil_div
from ...core.kernels.kernel import Buffer, Kernel, MatrixShape
from ..fusion.graph import Level, Node
from ..fusion.trace import Program, needed_for
from .blocks import TOTAL_LANES, LoopContext
from .grouping import CHUNK
from .ir import TYPES, Function, Value, Variable, constant, i64

#: The fewest rows in a chunk that sums. Each chunk has its own sums of columns.
_CHUNK_ROWS = 256
#: Columns of no more rows than this are added up in their buffer, which needs no workspace.
_FEW_ROWS = 32


class MatrixFields(NamedTuple):
    """The fields of a tensor's column in the table that follow its buffers' addresses."""

    rows: Value
    columns: Value
    chunk_length: Value
    #: A count of finished chunks, and then slots of doubles, each for the sums of one matrix. A
    #: chunk has one for a matrix that began before it, and one for the others. All is left at zero.
    workspace: Value


def _summed(kernel: Kernel, per: str) -> list[str]:
    return [name for name in kernel.summed if kernel.buffers[name].per == per]


def chunk_length(kernel: Kernel, matrix_shape: MatrixShape) -> int:
    """Return a chunk's elements: whole blocks, and for sums whole rows, or whole matrices of few rows."""
    if not kernel.summed:
        return CHUNK
    rows, columns = matrix_shape
    unit = math.lcm(kernel.block, columns * rows if rows <= _FEW_ROWS else columns)
    return ceil_div(max(CHUNK, _CHUNK_ROWS * columns), unit) * unit


def workspace_words(kernel: Kernel, size: int, matrix_shape: MatrixShape) -> int:
    rows, columns = matrix_shape
    slot = len(_summed(kernel, "matrix"))
    slot += len(_summed(kernel, "column")) * columns * (rows > _FEW_ROWS)
    return 1 + slot * (2 * ceil_div(size, chunk_length(kernel, matrix_shape)) - 1)


def used_buffers(kernel: Kernel, programs: Sequence[Program]) -> dict[str, Buffer]:
    """Return the buffers that are loaded or written, so that no other is prefetched or tiled."""
    loaded = {node.detail for it in programs for node in it.nodes if node.op == "load"}
    return {n: it for n, it in kernel.buffers.items() if n in loaded or it.access != "read"}


def _by_row(kernel: Kernel, program: Program) -> list[Node]:
    """Return the outermost divisions and roots whose value is the same throughout a row."""
    same: set[Node] = set()
    for node in program.nodes:
        if node.op == "load":
            holds = kernel.buffers[node.detail].per in ("row", "matrix")
        else:
            holds = node.level == Level.UNIFORM or (bool(node.args) and same >= set(node.args))
        same |= {node} if holds else set()
    slow = [
        n for n in program.nodes if n in same and n.level == Level.LANE and n.op in ("div", "sqrt")
    ]
    inner = set(needed_for(arg for node in slow for arg in node.args))
    return [node for node in slow if node not in inner]


class _Cursor(NamedTuple):
    matrix: Variable
    row: Variable
    column: Variable


def _vector_and_scalar_loops(f: Function, count: Value) -> Iterator[tuple[Value, int]]:
    """Yield the index and width in a vector loop over `count`, and then in a scalar one for the rest."""
    whole = f.binary("and", count, -TOTAL_LANES)
    with f.span(i64(0), whole, TOTAL_LANES) as index:
        yield index, TOTAL_LANES
    with f.span(whole, count) as index:
        yield index, 0


def _as(f: Function, x: Value, element: str) -> Value:
    if x.element == element:
        return x
    return f.cast("fpext" if element == "double" else "fptrunc", x, element)


def _add_into(f: Function, pointer: Value, x: Value) -> None:
    f.store(pointer, f.binary("fadd", f.load(pointer, x.element, x.width), x))


class FactoredBuffers:
    """Emits the reads and sums of factored buffers for one chunk, of the elements [start, stop)."""

    def __init__(
        self,
        f: Function,
        kernel: Kernel,
        sources: Mapping[str, str],
        bases: Mapping[str, Value],
        cells: MatrixFields,
        group: int,
        start: Value,
        stop: Value,
    ) -> None:
        """`sources` names, for each summed buffer, the first one that is given the same values."""
        self.f, self.kernel, self.sources, self.bases = f, kernel, sources, bases
        self.cells, self.group = cells, group
        self.types = {n: TYPES[it.element] for n, it in kernel.buffers.items() if it.factored}
        self.tiles = {  # A fill may overshoot by less than a vector.
            name: f.allocate(element, group + TOTAL_LANES)
            for name, element in self.types.items()
            if sources.get(name, name) == name
        }
        #: For each tile that is read, the index of the one entry that fills it, or -1.
        self.filled = {name: f.variable(i64(-1)) for name in self.tiles if name not in sources}
        self.area = f.binary("mul", cells.rows, cells.columns)
        #: Whether each element has entries of its own, as in a 1 × 1 convolution.
        self.single = f.binary("icmp eq", self.area, 1)
        line = f.binary("udiv", start, cells.columns)
        position = [f.binary(op, line, cells.rows) for op in ("udiv", "urem")]
        self.cursor = _Cursor(*map(f.variable, [*position, f.binary("urem", start, cells.columns)]))
        if kernel.summed:
            self._start_sums(start, stop)

    def _entry(self, name: str, index: Value) -> Value:
        return self.f.at(self.bases[name], self.types[name], index)

    def _index(self, per: str, cursor: _Cursor) -> Value:
        """Return the index at the cursor, in a buffer with an entry per row, column or matrix."""
        f, matrix = self.f, cursor.matrix.get()
        if per == "row":
            return f.binary("add", f.binary("mul", matrix, self.cells.rows), cursor.row.get())
        if per == "column":
            return f.binary("add", f.binary("mul", matrix, self.cells.columns), cursor.column.get())
        return matrix

    def _walk(
        self,
        cursor: _Cursor,
        count: Value,
        part: Callable[[Value, Value], None] = lambda offset, length: None,
        after_row: Callable[[], None] = lambda: None,
        after_matrix: Callable[[], None] = lambda: None,
    ) -> None:
        """Advance the cursor by `count` elements, and call `part` for each stretch within one row."""
        f, offset = self.f, self.f.variable(i64(0))
        top = f.label()
        room = f.binary("sub", self.cells.columns, cursor.column.get())
        length = f.intrinsic("smin", room, f.binary("sub", count, offset.get()))
        part(offset.get(), length)
        offset.set(f.binary("add", offset.get(), length))
        cursor.column.set(f.binary("add", cursor.column.get(), length))
        with f.when(f.binary("icmp eq", length, room)):
            after_row()
            cursor.column.set(i64(0))
            cursor.row.set(f.binary("add", cursor.row.get(), 1))
            with f.when(f.binary("icmp eq", cursor.row.get(), self.cells.rows)):
                after_matrix()
                cursor.row.set(i64(0))
                cursor.matrix.set(f.binary("add", cursor.matrix.get(), 1))
        f.jump_unless(f.binary("icmp eq", offset.get(), count), top)

    def pointers(self, count: Value) -> dict[str, Value]:
        """Return where the next `count` elements read or write each factored buffer."""
        f = self.f
        places = {name: f.variable(tile) for name, tile in self.tiles.items()}
        for (single,) in f.cases([self.single]):
            for name in self.filled:
                if single:
                    places[name].set(self._entry(name, self.cursor.matrix.get()))
                elif self.kernel.buffers[name].per == "column":
                    places[name].set(self._read_columns(name, count))
                else:
                    self._fill(name, count)
        return {name: place.get() for name, place in places.items()}

    def tabulate(
        self, program: Program, pointers: Mapping[str, Value], context: LoopContext
    ) -> dict[Node, Value]:
        """Compute the group's `_by_row` values into tiles, once for a row where the group lies in one."""
        f, lanes, by_row = self.f, context.lanes, _by_row(self.kernel, program)
        tiles = {node: f.allocate(TYPES[node.dtype], self.group) for node in by_row}

        def values_at(index: Value) -> dict[Node, Value]:
            values: dict[Node, Value] = {}
            for node in needed_for(by_row):
                if node.level == Level.UNIFORM:
                    values[node] = f.splat(context.uniforms[node], lanes)
                elif node.op == "load":
                    element = TYPES[node.dtype]
                    values[node] = f.load(
                        f.at(pointers[node.detail], element, index), element, lanes
                    )
                else:
                    values[node] = f.operation(node, [values[arg] for arg in node.args])
            return values

        end = f.binary("add", self.cursor.column.get(), self.group)
        for (in_one_row,) in (
            f.cases([f.binary("icmp sle", end, self.cells.columns)]) if tiles else ()
        ):
            first = values_at(i64(0)) if in_one_row else None
            with f.loop(self.group, lanes) as index:
                values = first or values_at(index)
                for node, tile in tiles.items():
                    f.store(f.at(tile, TYPES[node.dtype], index), values[node])
        return tiles

    def _read_columns(self, name: str, count: Value) -> Value:
        """Return the next elements' column entries: the buffer itself within a row, or else a copy."""
        f, element, tile = self.f, self.types[name], self.tiles[name]
        cursor = _Cursor(*(f.variable(it.get()) for it in self.cursor))
        in_place = self._entry(name, self._index("column", cursor))

        def copy(offset: Value, length: Value) -> None:
            source = self._entry(name, self._index("column", cursor))
            target = f.at(tile, element, offset)
            for index, width in _vector_and_scalar_loops(f, length):
                x = f.load(f.at(source, element, index), element, width)
                f.store(f.at(target, element, index), x)

        end = f.binary("add", cursor.column.get(), count)
        with f.when(wraps := f.binary("icmp sgt", end, self.cells.columns)):
            self._walk(cursor, count, copy)
        return f.select(wraps, tile, in_place)

    def _fill(self, name: str, count: Value) -> None:
        """Fill a tile with row or matrix entries, unless it already holds the only one that is needed."""
        f, element, per = self.f, self.types[name], self.kernel.buffers[name].per
        span, passed = self.cells.columns, self.cursor.column.get()
        if per == "matrix":
            above = f.binary("mul", self.cursor.row.get(), span)
            span, passed = self.area, f.binary("add", above, passed)
        first, left = self._index(per, self.cursor), f.binary("sub", span, passed)
        lasting = f.select(f.binary("icmp sge", left, count), first, i64(-2))
        with f.when(f.binary("icmp ne", lasting, self.filled[name].get())):
            self.filled[name].set(f.intrinsic("smax", lasting, i64(-1)))
            entry, offset, end = f.variable(first), f.variable(i64(0)), f.variable(left)
            top = f.label()
            x = f.splat(f.load(self._entry(name, entry.get()), element), TOTAL_LANES)
            is_last = f.binary("icmp sge", end.get(), count)
            stop = f.select(is_last, i64(self.group), end.get())
            with f.span(offset.get(), stop, TOTAL_LANES) as index:
                f.store(f.at(self.tiles[name], element, index), x)
            entry.set(f.binary("add", entry.get(), 1))
            offset.set(end.get())
            end.set(f.binary("add", end.get(), span))
            f.jump_unless(is_last, top)

    def _slot(self, number: Value) -> Value:
        f = self.f
        index = f.binary("add", f.binary("mul", number, self.slot_length), 1)
        return f.at(self.cells.workspace, "double", index)

    def _slots(self, start: Value) -> tuple[Value, Value]:
        """Return a chunk's two slots: for a matrix that began before `start`, and for its own matrices."""
        f = self.f
        own = f.binary("shl", f.binary("udiv", start, self.cells.chunk_length), 1)
        return self._slot(f.binary("sub", own, 1)), self._slot(own)

    def _start_sums(self, start: Value, stop: Value) -> None:
        f, cells = self.f, self.cells
        self.rows, self.columns, self.matrices = (
            _summed(self.kernel, per) for per in ("row", "column", "matrix")
        )
        self.few_rows = f.binary("icmp sle", cells.rows, _FEW_ROWS)
        #: How many sums of columns a slot has for each buffer, after those of the matrix.
        self.kept = f.select(self.few_rows, i64(0), cells.columns)
        kept = f.binary("mul", self.kept, len(self.columns))
        self.slot_length = f.binary("add", kept, len(self.matrices))
        earlier, self.own_slot = self._slots(start)
        continues = f.binary("icmp ne", self.cursor.row.get(), 0)
        self.slot = f.variable(f.select(continues, earlier, self.own_slot))
        across = dict.fromkeys(self.sources[name] for name in [*self.rows, *self.matrices])
        self.row_sums = {name: f.variable(constant(0, "double")) for name in across}
        with f.when(self.few_rows):
            entries = f.binary("udiv", f.binary("sub", stop, start), cells.rows)
            for name in self.columns:
                size = f.binary("mul", entries, ITEM_BYTES[self.kernel.buffers[name].element])
                f.clear(self._entry(name, self._index("column", self.cursor)), size)

    def _column_sums(self, slot: Value, name: str) -> Value:
        f = self.f
        before = f.binary("mul", self.kept, self.columns.index(name))
        return f.at(slot, "double", f.binary("add", before, len(self.matrices)))

    def advance(self, count: Value) -> None:
        """Advance past `count` elements that have been computed, and add their values to the sums."""
        f, matrix = self.f, self.cursor.matrix
        for (single,) in f.cases([self.single]):
            if single:
                for name, source in self.sources.items():
                    size = f.binary("mul", count, ITEM_BYTES[self.kernel.buffers[name].element])
                    f.copy(self._entry(name, matrix.get()), self.tiles[source], size)
                matrix.set(f.binary("add", matrix.get(), count))
            elif self.kernel.summed:
                self._walk(self.cursor, count, self._add, self._end_row, self._end_matrix)
            else:
                self._walk(self.cursor, count)

    def _add(self, offset: Value, length: Value) -> None:
        """Add up part of a row. Each tile is read once, for all of its sums."""
        f = self.f
        for few_rows in f.cases([self.few_rows] if self.columns else []):
            targets = {
                name: (self._entry(name, self._index("column", self.cursor)), self.types[name])
                if any(few_rows)
                else (
                    f.at(
                        self._column_sums(self.slot.get(), name), "double", self.cursor.column.get()
                    ),
                    "double",
                )
                for name in self.columns
            }
            lanes = {name: f.variable(constant(0, "double", TOTAL_LANES)) for name in self.row_sums}
            for index, width in _vector_and_scalar_loops(f, length):
                at = f.binary("add", offset, index)
                values = {
                    name: f.load(f.at(tile, self.types[name], at), self.types[name], width)
                    for name, tile in self.tiles.items()
                    if name in self.sources
                }
                for name, (pointer, element) in targets.items():
                    x = _as(f, values[self.sources[name]], element)
                    _add_into(f, f.at(pointer, element, index), x)
                for name, total in (lanes if width else self.row_sums).items():
                    _add_into(f, total.pointer, _as(f, values[name], "double"))
            with f.when(f.binary("icmp sge", length, TOTAL_LANES)):
                for name, total in self.row_sums.items():
                    x = lanes[name].get()
                    while x.width > 1:
                        x = f.binary("fadd", *f.split(x, x.width // 2))
                    _add_into(f, total.pointer, f.cast("bitcast", x, "double", 0))

    def _end_row(self) -> None:
        f = self.f
        for name in self.rows:
            x = _as(f, self.row_sums[self.sources[name]].get(), self.types[name])
            f.store(self._entry(name, self._index("row", self.cursor)), x)
        for number, name in enumerate(self.matrices):
            pointer = f.at(self.slot.get(), "double", i64(number))
            _add_into(f, pointer, self.row_sums[self.sources[name]].get())
        for total in self.row_sums.values():
            total.set(constant(0, "double"))

    def _end_matrix(self) -> None:
        with self.f.when(self.f.binary("icmp eq", self.slot.get(), self.own_slot)):
            self._empty(self.own_slot, self.cursor.matrix.get())
        self.slot.set(self.own_slot)

    def _take(self, pointer: Value, width: int = 0) -> Value:
        x = self.f.load(pointer, "double", width)
        self.f.store(pointer, constant(0, "double", width))
        return x

    def _empty(self, slot: Value, matrix: Value) -> None:
        """Move a finished matrix's sums to their buffers."""
        f = self.f
        for number, name in enumerate(self.matrices):
            x = self._take(f.at(slot, "double", i64(number)))
            f.store(self._entry(name, matrix), _as(f, x, self.types[name]))
        for name in self.columns:
            sums, first = self._column_sums(slot, name), f.binary("mul", matrix, self.kept)
            for index, width in _vector_and_scalar_loops(f, self.kept):
                x = self._take(f.at(sums, "double", index), width)
                f.store(
                    self._entry(name, f.binary("add", first, index)), _as(f, x, self.types[name])
                )

    def finish(self, chunks: Value) -> None:
        """The last of a tensor's chunks to end adds up, in order, the matrices that chunks share."""
        if not self.kernel.summed:
            return
        f, tickets, length = self.f, self.cells.workspace, self.cells.chunk_length
        ticket = f.let(f"atomicrmw add {tickets}, i64 1 acq_rel", "i64")
        with f.when(f.binary("icmp eq", f.binary("add", ticket, 1), chunks)):
            f.store(tickets, i64(0))
            total = f.variable(self._slot(i64(0)))
            with f.span(i64(1), chunks) as chunk:
                start = f.binary("mul", chunk, length)
                earlier, own = self._slots(start)
                matrix, passed = (f.binary(op, start, self.area) for op in ("udiv", "urem"))
                for (continues,) in f.cases([f.binary("icmp ne", passed, 0)]):
                    if not continues:
                        total.set(own)
                        continue
                    for index, width in _vector_and_scalar_loops(f, self.slot_length):
                        x = self._take(f.at(earlier, "double", index), width)
                        _add_into(f, f.at(total.get(), "double", index), x)
                    with f.when(f.binary("icmp sle", f.binary("sub", self.area, passed), length)):
                        self._empty(total.get(), matrix)
                        total.set(own)
