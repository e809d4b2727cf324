"""How a kernel goes through a chunk of a tensor: how much at a time, and how far ahead."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ...core.kernels.kernel import Kernel
from ..fusion.trace import Program
from .schedule import Loop, Schedule
from .storage import BITS
from .target import Target

#: The least that a thread takes at a time. Each chunk has its own totals, so sums do not depend on
#: the number of threads.
CHUNK = 1 << 16
#: The bytes of a cache line.
LINE = 64


class Grouping(NamedTuple):
    #: The number of elements in a group of blocks, which go through each loop together.
    group: int
    #: The prefetch distance, in elements.
    ahead: int


def grouping_for(kernel: Kernel, program: Program, target: Target) -> Grouping:
    if [it.access for it in kernel.buffers.values() if not it.factored] == ["read"]:
        return Grouping(kernel.block, 2048)  # A single stream must prefetch far to saturate memory.
    if not kernel.blockwise:
        return Grouping(kernel.block, 448)
    # A larger group amortizes the per-block arithmetic, but takes more of the first-level cache.
    # That pays in a kernel bound by arithmetic: one of several loops, and short blocks or few bytes.
    bits = sum(BITS[it.element] for it in kernel.buffers.values() if it.per == "element")
    has_many_loops = len(Schedule(program, kernel).loops) > 2
    group = 1024 if has_many_loops and (kernel.block < 256 or bits <= 48) else 512
    if not target.cpu.startswith("znver"):  # Measured on Skylake, whose first-level cache is small.
        return Grouping(group, group + 128)
    # Measured on Zen 5, which finishes a group within the latency of memory, and on Zen 3.
    return Grouping(group, group + 768 if target.register == 16 else group * 7 // 8)


def lines_to_fetch(
    kernel: Kernel, loops: Sequence[Loop], width: int
) -> list[list[tuple[str, int]]]:
    """For each loop, the buffers and byte offsets that an iteration over `width` elements fetches.

    Buffers are shared out in proportion to the loops' costs, so that memory is busy throughout.
    """
    shares: list[list[tuple[str, int]]] = [[] for _ in loops]
    # The processor's own prefetching serves one loop best, unless work on tiles interrupts it.
    if len(loops) == 1 and kernel.written and not kernel.factored:
        return shares
    lines = {
        name: range(0, width * BITS[buffer.element] // 8, LINE)
        for name, buffer in kernel.buffers.items()
        if buffer.per == "element"
    }
    spent = list(itertools.accumulate(loop.cost for loop in loops))
    counts = list(map(len, lines.values()))
    for name, count, end in zip(lines, counts, itertools.accumulate(counts)):
        middle = (end - count / 2) / sum(counts) * spent[-1]
        shares[bisect.bisect_left(spent, middle)] += [(name, offset) for offset in lines[name]]
    return shares
