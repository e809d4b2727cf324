"""A kernel's LLVM module: the loop over tensors, around the loops over blocks.

Every thread calls the one function, and takes runs of chunks from a shared counter.
A group of whole blocks tries the program's variants in turn, the fastest first. A group that is
partial, or holds a non-finite value, is copied to the stack block by block for the general variant.
"""

import dataclasses

from ...core.kernels.kernel import Kernel
from ...core.quantization.rounding import WINDOWS
from ..fusion import table
from ..fusion.graph import Graph, Level, Node
from ..fusion.trace import KernelSource, Program, Variant, needed_for, sum_sources, trace
from . import storage
from .blocks import TOTAL_LANES, BlockLoops, LoopContext
from .factored import FactoredBuffers, MatrixFields, used_buffers
from .grouping import CHUNK, grouping_for
from .ir import TYPES, Function, Value, constant, i64
from .target import Target

#: The most chunks that a thread takes. Threads that alternate between neighbouring ones are slower:
#: each has to start its streams anew, and prefetches lines that the other is writing.
RUN = 32
#: The bits of x86's MXCSR that treat subnormal results and operands as zero. Without them,
#: moments that have decayed that far slow a step several times over on some CPUs.
_FLUSH = 0x8040

#: The function takes one pointer, to these as 64-bit words, as a thread's entry point does.
ARGUMENTS = {
    "table": "ptr", "tensors": "i64", "scalars": "ptr", "totals": "ptr", "counter": "ptr",
    "threads": "i64",
}  # fmt: skip


def source(kernel: Kernel, target: Target) -> KernelSource:
    """Return the kernel's LLVM IR, which defines the function `run`."""
    graph = Graph()
    general, finite, zero_free = (trace(kernel, graph, variant) for variant in Variant)
    whole = [zero_free, finite] if zero_free.nonzero and zero_free.positive else [finite]
    names, sources = list(kernel.buffers), sum_sources(kernel, [general, *whole])
    for program in (general, *whole):
        program.stores = {n: x for n, x in program.stores.items() if sources.get(n, n) == n}
    if kernel.factored:
        kernel = dataclasses.replace(kernel, buffers=used_buffers(kernel, [general, *whole]))
    f = Function(target.extension)
    context = LoopContext(f, kernel, max(target.register, 8), grouping_for(kernel, finite, target))
    loop = _ChunkLoop(context, general, whole, names, sources)
    loop.emit(len(graph.scalars), flush=kernel.flush and target.is_x86)
    lines = [
        f"; {kernel.name!r}",
        f'target triple = "{target.triple}"',
        "define void @run(ptr %arguments) #0 {",
        *f.allocations,
        *f.lines,
        "}",
        *sorted(f.declarations),
        f'attributes #0 = {{ nounwind "prefer-vector-width"="{32 * target.register}" }}',
    ]
    return KernelSource("\n".join(lines) + "\n", list(graph.scalars.values()))


class _ChunkLoop:
    """Emits the loop that takes chunks of tensors, and runs the loops over blocks on each."""

    def __init__(
        self,
        context: LoopContext,
        general: Program,
        whole: list[Program],
        names: list[str],
        sources: dict[str, str],
    ) -> None:
        """`names` are those of the table's buffers, some of which the kernel may have left out."""
        self.names = names
        self.context, self.f, self.kernel = context, context.f, context.kernel
        self.general, self.whole, self.sources = general, whole, sources
        self.nodes = needed_for(node for program in (general, *whole) for node in program.nodes)
        self.arguments = [
            self.f.load(self.f.at(Value("%arguments", "ptr"), "i64", i64(index)), element)
            for index, element in enumerate(ARGUMENTS.values())
        ]

    def _cell(self, row: int, tensor: Value, element: str = "i64") -> Value:
        f, (cells, tensors, *_) = self.f, self.arguments
        return f.load(
            f.at(cells, "i64", f.binary("add", f.binary("mul", tensors, row), tensor)), element
        )

    def _factored_cells(self, tensor: Value) -> MatrixFields | None:
        if not self.kernel.factored:
            return None
        rows = enumerate(("i64", "i64", "i64", "ptr"), table.ADDRESSES + len(self.names))
        return MatrixFields(*(self._cell(row, tensor, element) for row, element in rows))

    def _take_chunk(self, done: str) -> tuple[str, Value]:
        """Emit the code that takes the next chunk, or jumps to `done`. Return its label and the chunk."""
        f, (_, tensors, *_, counter, threads) = self.f, self.arguments
        chunks = self._cell(table.END_CHUNK, f.binary("sub", tensors, 1))
        cursor, stop = f.variable(i64(0)), f.variable(i64(0))
        top = f.label()
        with f.when(f.binary("icmp eq", cursor.get(), stop.get())):
            # Runs shorten towards the end, so that the threads finish together.
            taken = f.let(f"load atomic i64, {counter} monotonic, align 8", "i64")
            share = f.binary("sdiv", f.binary("sub", chunks, taken), f.binary("mul", threads, 4))
            run = f.intrinsic("smax", f.intrinsic("smin", share, i64(RUN)), i64(1))
            cursor.set(f.let(f"atomicrmw add {counter}, {run} monotonic", "i64"))
            stop.set(f.binary("add", cursor.get(), run))
        chunk = cursor.get()
        cursor.set(f.binary("add", chunk, 1))
        f.jump_unless(f.binary("icmp slt", chunk, chunks), done)
        return top, chunk

    def emit(self, scalar_count: int, flush: bool) -> None:
        f, (_, _, scalars, totals, *_) = self.f, self.arguments
        if flush:
            saved, changed = f.allocate("i32", 1), f.allocate("i32", 1)
            f.call("llvm.x86.sse.stmxcsr", [saved])
            f.store(changed, f.binary("or", f.load(saved, "i32"), _FLUSH))
            f.call("llvm.x86.sse.ldmxcsr", [changed])
        current, tabulated, done = f.variable(i64(0)), f.variable(i64(-1)), f.fresh("L")

        next_chunk, chunk = self._take_chunk(done)
        search = f.label()  # A thread's chunks only go up, so its tensors do too.
        tensor = current.get()
        end = self._cell(table.END_CHUNK, tensor)
        with f.when(f.binary("icmp sge", chunk, end)):
            current.set(f.binary("add", tensor, 1))
            f.jump_out(search)
        size, row = self._cell(table.SIZE, tensor), self._cell(table.SCALARS, tensor)
        cells = self._factored_cells(tensor)
        length = cells.chunk_length if cells and self.kernel.summed else CHUNK
        padding = CHUNK - 1 if isinstance(length, int) else f.binary("sub", length, 1)
        count = f.binary("udiv", f.binary("add", size, padding), length)
        start = f.binary("mul", f.binary("sub", chunk, f.binary("sub", end, count)), length)

        real = TYPES[table.scalar_dtype(self.kernel)]
        self._uniforms(f.at(scalars, real, f.binary("mul", row, scalar_count)), real)
        with f.when(f.binary("icmp ne", row, tabulated.get())):
            tabulated.set(row)
            self._tables()
        self.context.totals = [
            f.variable(constant(0, "double", TOTAL_LANES)) for _ in self.kernel.totals
        ]
        stop = f.intrinsic("smin", f.binary("add", start, length), size)
        bases = {
            name: self._cell(row, tensor, "ptr")
            for row, name in enumerate(self.names, table.ADDRESSES)
        }
        if cells:
            group = self.context.grouping.group
            factors = FactoredBuffers(
                f, self.kernel, self.sources, bases, cells, group, start, stop
            )
            self._chunk(tensor, bases, start, stop, factors)
            factors.finish(count)
        else:
            self._chunk(tensor, bases, start, stop, None)
        first_total = f.binary("mul", chunk, len(self.kernel.totals))
        for number, variable in enumerate(self.context.totals):
            x = variable.get()
            total = f.call(
                f"llvm.vector.reduce.fadd.{x.suffix}", [constant(0, "double"), x], "double"
            )
            f.store(f.at(totals, "double", f.binary("add", first_total, number)), total)
        f.jump(next_chunk)

        f.start_block(done)
        if flush:
            f.call("llvm.x86.sse.ldmxcsr", [saved])
        f.do("ret void")

    def _uniforms(self, row: Value, real: str) -> None:
        f, values = self.f, self.context.uniforms
        for node in self.nodes:
            element = TYPES[node.dtype]
            if node.op == "constant":
                values[node] = constant(node.detail, element)
            elif node.op == "scalar":
                x = f.load(f.at(row, real, i64(node.detail)), real)
                values[node] = x if element == real else f.cast("fptrunc", x, element)
            elif node.level == Level.UNIFORM:
                values[node] = f.operation(node, [values[arg] for arg in node.args])

    def _tables(self) -> None:
        """Tabulate the rounding noise, which depends only on the position and the step."""
        f, context = self.f, self.context
        length = WINDOWS + self.kernel.block
        for node in self.nodes:
            for arg in node.args if node.level == Level.LANE else ():
                if arg.level == Level.POSITION and arg not in context.tables:
                    context.tables[arg] = f.allocate(TYPES[arg.dtype], length)
        if not context.tables:
            return
        with f.loop(length, context.lanes) as position:
            values: dict[Node, Value] = {}
            for node in needed_for(context.tables):
                if node.level == Level.UNIFORM:
                    values[node] = f.splat(context.uniforms[node], context.lanes)
                elif node.op == "position":
                    values[node] = f.count_from(position, context.lanes)
                elif node.level == Level.POSITION:
                    values[node] = f.operation(node, [values[arg] for arg in node.args])
            for node, pointer in context.tables.items():
                f.store(f.at(pointer, TYPES[node.dtype], position), values[node])

    def _chunk(
        self,
        tensor: Value,
        bases: dict[str, Value],
        start: Value,
        stop: Value,
        factors: FactoredBuffers | None,
    ) -> None:
        f, kernel, grouping = self.f, self.kernel, self.context.grouping
        first_key, cursor = self._cell(table.KEY, tensor), f.variable(start)
        # The end of the last group that failed. Its blocks all take the general variant.
        resume = f.variable(start)
        top = f.label()
        at = cursor.get()
        after = f.binary("add", at, grouping.group)
        block, left = f.binary("udiv", at, kernel.block), f.binary("sub", stop, at)
        key = f.binary("add", first_key, block)
        pointers = {
            name: storage.address(f, bases[name], buffer, block if buffer.per == "block" else at)
            for name, buffer in kernel.buffers.items()
            if not buffer.factored
        }
        general, advanced = f.fresh("L"), f.fresh("L")
        f.jump_unless(f.binary("icmp sge", left, grouping.group), general)
        f.jump_unless(f.binary("icmp sge", at, resume.get()), general)
        tiles = factors.pointers(i64(grouping.group)) if factors else {}
        if factors:
            self.context.by_row = factors.tabulate(self.whole[-1], tiles, self.context)
        for program in self.whole:
            count, otherwise = grouping.group // kernel.block, f.fresh("L")
            BlockLoops(self.context, program, pointers | tiles, count, key, left).emit(otherwise)
            cursor.set(after)
            f.jump(advanced)
            f.start_block(otherwise)
        resume.set(after)
        f.jump(general)

        f.start_block(general)
        length = f.intrinsic("smin", left, i64(kernel.block))
        self._general_block(pointers | (factors.pointers(length) if factors else {}), key, length)
        cursor.set(f.binary("add", at, kernel.block))
        f.jump(advanced)
        f.start_block(advanced)
        if factors:
            factors.advance(f.binary("sub", f.intrinsic("smin", cursor.get(), stop), at))
        f.jump_unless(f.binary("icmp sge", cursor.get(), stop), top)

    def _general_block(self, pointers: dict[str, Value], key: Value, length: Value) -> None:
        f, kernel, copies, sizes = self.f, self.kernel, {}, {}
        for name, buffer in kernel.buffers.items():
            if buffer.per != "block" and name in pointers:
                bits = storage.BITS[buffer.element]
                copies[name] = f.allocate("i8", full := kernel.block * bits // 8)
                sizes[name] = f.binary("lshr", f.binary("add", f.binary("mul", length, bits), 7), 3)
                f.clear(copies[name], i64(full))
                f.copy(copies[name], pointers[name], sizes[name])
        BlockLoops(self.context, self.general, pointers | copies, 1, key, length).emit()
        for name in kernel.written:
            if name in copies:
                f.copy(pointers[name], copies[name], sizes[name])
