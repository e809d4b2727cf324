"""How a kernel goes through a chunk of a tensor: how much at a time, and how far ahead."""

from typing import NamedTuple

from ...core.kernel import Kernel
from ..fusion.trace import Program
from .schedule import Schedule
from .target import Target

#: The least that a thread takes at a time. Each chunk has its own totals, so sums do not depend on
#: the number of threads.
CHUNK = 1 << 16


class Walk(NamedTuple):
    #: The elements whose blocks go through their loops together.
    group: int
    #: How many elements ahead memory is fetched.
    ahead: int


def walk_for(kernel: Kernel, program: Program, target: Target) -> Walk:
    if len(kernel.buffers) == 1 and not kernel.written:
        return Walk(kernel.block, 2048)  # One stream alone has to keep memory busy.
    if not kernel.blockwise:
        return Walk(kernel.block, 448)
    # More blocks share the cost of the arithmetic on them, but crowd the first-level cache. That
    # pays only for short blocks, in a program whose time goes on arithmetic and not on memory.
    long = kernel.block < 256 and len(Schedule(program, kernel).loops) > 2
    group = 1024 if long else 512
    # Measured on Zen 5, which gets through a group before memory has answered, and on Zen 3.
    return Walk(group, group + 768 if target.register == 16 else group * 7 // 8)
