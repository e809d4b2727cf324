"""How a kernel goes through a chunk of a tensor: how much at a time, and in what order."""

from typing import NamedTuple

from ...core.kernel import Kernel
from ..fusion.trace import Program
from .ir import Function, Value
from .schedule import Schedule

#: The least that a thread takes at a time. Each chunk has its own totals, so sums do not depend on
#: the number of threads.
CHUNK = 1 << 16


class Walk(NamedTuple):
    #: The elements whose blocks go through their loops together.
    group: int
    #: How many elements ahead memory is fetched.
    ahead: int
    #: A whole chunk is cut into this many parts, which give a group each in turn.
    streams: int = 1

    def offset(self, f: Function, done: Value, length: Value) -> Value:
        """Where to go on in a chunk of `length` elements, when `done` of them are done."""
        if self.streams == 1:
            return done
        groups = f.binary("udiv", done, self.group)
        part = f.binary("mul", f.binary("urem", groups, self.streams), CHUNK // self.streams)
        within = f.binary("mul", f.binary("udiv", groups, self.streams), self.group)
        spread = f.binary("add", f.binary("add", part, within), f.binary("urem", done, self.group))
        return f.select(f.binary("icmp eq", length, CHUNK), spread, done)


def walk_for(kernel: Kernel, program: Program) -> Walk:
    if len(kernel.buffers) == 1 and not kernel.written:
        # A processor fetches too little ahead in one stream to keep memory busy.
        return Walk(kernel.block, 128, streams=4)
    if not kernel.blockwise:
        return Walk(kernel.block, 448)
    # More blocks share the cost of the arithmetic on them, but crowd the first-level cache. That
    # pays only for short blocks, in a program whose time goes on arithmetic and not on memory.
    long = kernel.block < 256 and len(Schedule(program, kernel).loops) > 2
    return Walk(1024, 896) if long else Walk(512, 448)
