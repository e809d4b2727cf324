"""Generates a complete Metal source: a prelude, a kernel's loop, and an entry point."""

from ....core.errors import Unavailable
from ....core.kernels.kernel import Kernel
from ...fusion import table
from ...fusion.trace import KernelSource
from .. import calls
from ..block_loop import block_loop, pointer_types
from ..factored import factored_header
from ..templates import CHUNK, NAME, fill, header
from ..tile_loop import tile_loop


def _cell(number: int) -> str:
    return f"CELL({table.ADDRESSES + number})"


def _preamble(kernel: Kernel) -> list[str]:
    if table.scalar_dtype(kernel) == "float64":
        raise Unavailable("Metal has no float64")
    return [header("metal/prelude.h"), header("warp.h"), *factored_header([kernel], "float")]


def _parameters(kernel: Kernel) -> str:
    return ",\n    ".join(f"{pointer} b_{name}" for name, pointer in pointer_types(kernel).items())


def metal_source(kernel: Kernel) -> KernelSource:
    """The source, and the scalars that the host works out for it, as Metal has no doubles."""
    start, loop = _preamble(kernel), block_loop(kernel, "generated")
    offsets = list(map(_cell, range(len(kernel.buffers))))
    entry = fill(
        "metal/entry.h",
        name=NAME,
        namespace="generated",
        chunk=CHUNK,
        parameters=_parameters(kernel),
        origin=calls.origin(kernel, _cell, offsets),
        chunk_starts=calls.chunk_starts(kernel),
        aligned=calls.aligned(kernel, offsets),
        scalar_count=len(loop.scalars),
        total_count=len(kernel.totals),
        size_row=table.SIZE,
        key_row=table.KEY,
        scalars_row=table.SCALARS,
        end_row=table.END_CHUNK,
    )
    return KernelSource("\n".join([*start, loop.text, entry]), loop.scalars)


def metal_sums_source(kernel: Kernel) -> KernelSource:
    """As `metal_source`, for the two passes that write a kernel's summed buffers."""
    start, loop = _preamble(kernel), tile_loop(kernel, "generated")
    entry = fill(
        "metal/sums.h",
        name=NAME,
        namespace="generated",
        parameters=_parameters(kernel),
        scalar_count=len(loop.scalars),
        scalars_row=table.SCALARS,
        pointers=calls.parts(kernel, _cell, "workspace + {}"),
        merge=calls.merge(kernel),
        run_tile=calls.run_tile(kernel, f"CELL({table.KEY})"),
    )
    return KernelSource("\n".join([*start, loop.text, entry]), loop.scalars)
