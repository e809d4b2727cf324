"""Generates the C++ that passes a tensor's buffers from an entry point to the loops."""

from collections.abc import Callable, Sequence

from ...core.arrays import ITEM_BYTES
from ...core.kernels.kernel import Kernel
from .factored import Stack
from .templates import CHUNK


def chunk_starts(kernel: Kernel) -> str:
    """The arguments of `run_blocks` that point at the chunk's first entry in each buffer."""
    starts = [
        f"b_{name} + origin.{it.per}"
        if it.factored
        else f"b_{name} + piece * {it.length(CHUNK, kernel.block)}"
        for name, it in kernel.buffers.items()
    ]
    return ", ".join(starts + ["origin"] * kernel.factored)


def aligned(kernel: Kernel, addresses: Sequence[str], per: str = "element") -> str:
    """The test that every buffer of this kind can be read four entries at once."""
    tests = [
        f"{address} % {4 // buffer.per_byte * ITEM_BYTES[buffer.held_as]} == 0"
        for address, buffer in zip(addresses, kernel.buffers.values())
        if buffer.per == per
    ]
    return " && ".join(tests) or "true"


#: Gives the C++ for a tensor's cell in the table, counted from that of its first buffer.
_Cell = Callable[[int], str]


def _stack(kernel: Kernel, cell: _Cell) -> str:
    cells = [cell(len(kernel.buffers) + number) for number in range(len(Stack._fields))]
    return f"  const Stack stack = {{{', '.join(cells[:3] + [f'int({it})' for it in cells[3:]])}}};"


def origin(kernel: Kernel, cell: _Cell, addresses: Sequence[str]) -> str:
    """The statements that define `origin`, the chunk's position in the factored buffers, if any."""
    if not kernel.factored:
        return ""
    value = f"origin_of(stack, piece * CHUNK, {aligned(kernel, addresses, 'column')})"
    return f"\n{_stack(kernel, cell)}\n  const Origin origin = {value};"


def parts(kernel: Kernel, cell: _Cell, pointer: str) -> str:
    """The statements that define `stack`, and a pointer to each summed buffer's partial sums."""
    numbered = enumerate(kernel.summed, len(kernel.buffers) + len(Stack._fields))
    lines = [f"  const auto p_{name} = {pointer.format(cell(at))};" for at, name in numbered]
    return "\n".join([_stack(kernel, cell), *lines])


def run_tile(kernel: Kernel, key: str) -> str:
    pointers = [*(f"b_{name}" for name in kernel.buffers), *(f"p_{name}" for name in kernel.summed)]
    return f"  run_tile({', '.join(pointers)}, stack, piece, unsigned({key}), lane, scalars);"


def merge(kernel: Kernel) -> str:
    return "\n".join(
        f"  merge<PER_{kernel.buffers[name].per.upper()}>(b_{name}, p_{name}, stack, piece, lane);"
        for name in kernel.summed
    )
