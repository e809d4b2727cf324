"""Generates a complete CUDA source: a prelude, the kernels' loops, and an entry point."""

import functools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ....core.kernels.kernel import Kernel
from ....core.runtime.executor import ScalarFunction
from ...fusion import table
from ...fusion.scalars import ScalarProgram
from ...fusion.trace import KernelSource, trace_scalars
from .. import calls
from ..block_loop import block_loop, pointer_types
from ..expressions import TYPES
from ..factored import Pass, factored_header, passes
from ..templates import CHUNK, NAME, THREADS, fill, header
from ..tile_loop import tile_loop
from . import arguments
from .arguments import SMALL

#: Operations on doubles that are not a call to the C function of the same name.
_SCALAR_OPERATIONS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "truediv": "{0} / {1}",
    "mod": "modulo({0}, {1})", "neg": "-{0}", "abs": "fabs({0})", "square": "{0} * {0}",
    "lt": "{0} < {1}", "le": "{0} <= {1}", "gt": "{0} > {1}", "ge": "{0} >= {1}",
    "eq": "{0} == {1}", "ne": "{0} != {1}", "isfinite": "is_finite({0})",
    "maximum": "larger({0}, {1})", "minimum": "smaller({0}, {1})",
    "sign": "({0} > 0) - ({0} < 0)", "where": "{0} != 0 ? {1} : {2}",
}  # fmt: skip


def _cell(number: int) -> str:
    return f"tensor[BUFFERS + {number}]"


def _scalar_statements(program: ScalarProgram, read: str) -> str:
    """C++ that defines s0, s1 and so on. `read` gives the input whose number replaces its {}."""
    values = [f"{read.format(n)}  /* {name} */" for n, name in enumerate(program.inputs)]
    for constant in program.constants:
        (bits,) = struct.unpack("q", struct.pack("d", constant))
        values.append(f"as_double(i64({bits % 2**64:#x}ull))  /* {constant:g} */")
    for op, args in program.instructions:
        names = [f"s{number}" for number in args]
        pattern = _SCALAR_OPERATIONS.get(op, f"{op}({', '.join(names)})")
        values.append(pattern.format(*names))
    return "\n".join(f"  const double s{number} = {value};" for number, value in enumerate(values))


def _preamble(capacity: int) -> list[str]:
    constants = {"CAPACITY": capacity, "CHUNK": CHUNK, "WARPS_PER_BLOCK": THREADS // 32}
    constants |= {"PAYLOAD_BITS": arguments.PAYLOAD_BITS}
    constants |= {
        it.name: it.value for it in (*arguments.Header, *arguments.Row, *arguments.ScalarLocation)
    }
    listed = "".join(f"\n  {name} = {value}," for name, value in constants.items())
    declarations = fill("cuda/arguments.h", constants=listed, boxed=f"{arguments.BOXED}ll")
    return [header("cuda/prelude.h"), header("warp.h"), declarations]


class CudaKernel(NamedTuple):
    #: C++, with the placeholder "$namespace" for its namespace's name.
    text: str
    #: The scalars that it reads, in the order of their words.
    inputs: list[str]


@functools.cache
def cuda_kernel(kernel: Kernel, which: Pass = Pass.BLOCKS) -> CudaKernel:
    pointers, real = pointer_types(kernel), TYPES[table.scalar_dtype(kernel)]
    definitions = "\n".join(
        f"  {kind} b_{name} = ({kind})address_in(arguments, {_cell(number)});"
        for number, (name, kind) in enumerate(pointers.items())
    )
    if which == Pass.BLOCKS:
        loop, addresses = block_loop(kernel, "$namespace"), [f"i64(b_{it})" for it in pointers]
        work = fill(
            "cuda/blocks.h",
            pointers=definitions,
            origin=calls.origin(kernel, _cell, addresses),
            chunk_starts=calls.chunk_starts(kernel),
            aligned=calls.aligned(kernel, addresses),
            total_count=len(kernel.totals),
        )
    else:
        if which == Pass.TILES:
            loop, work = tile_loop(kernel, "$namespace"), calls.run_tile(kernel, "tensor[KEY]")
        else:
            loop = KernelSource(f"namespace $namespace {{ typedef {real} real; }}\n", [])
            work = calls.merge(kernel)
        finish = "  finish_chunk<0>(arguments, tensor.index, scalars, lane);\n"
        work = "\n".join([definitions, calls.parts(kernel, _cell, "(real*){}"), work, finish])
    program = ScalarProgram(loop.scalars)
    chunk = fill(
        "cuda/chunk.h",
        namespace="$namespace",
        input_count=len(program.inputs),
        scalar_program=_scalar_statements(program, "read_scalar(row[{}], counter, offset)"),
        scalar_count=len(program.outputs),
        scalar_results=", ".join(f"real(s{number})" for number in program.outputs),
        work=work,
    )
    return CudaKernel(loop.text + chunk, program.inputs)


def _fits_96_registers(kernel: Kernel) -> bool:
    streams = sum(buffer.per == "element" for buffer in kernel.buffers.values())
    streams = len(kernel.buffers) if kernel.summed else streams  # A tile holds eight of each.
    return table.scalar_dtype(kernel) == "float32" and streams <= 4


def cuda_cases(kernels: Sequence[Kernel]) -> list[tuple[Kernel, Pass]]:
    """Return the passes of an entry point, in the order of the cases of its switch."""
    return [case for kernel in kernels for case in passes(kernel)]


def cuda_source(kernels: Sequence[Kernel], capacity: int = SMALL) -> str:
    """One entry point for all of `kernels`, which takes `capacity` words of arguments."""
    bodies = [
        cuda_kernel(*case).text.replace("$namespace", f"kernel{number}")
        for number, case in enumerate(cuda_cases(kernels))
    ]
    call = "    case {0}: kernel{0}::run_chunk(arguments, tensor, piece, lane); break;"
    entry = fill(
        "cuda/entry.h",
        name=NAME,
        # Five thread blocks fit a multiprocessor at 96 registers; a larger kernel would spill.
        resident=5 if all(map(_fits_96_registers, kernels)) else 2,
        cases="\n".join(map(call.format, range(len(bodies)))),
    )
    headers = [*_preamble(capacity), header("cuda/tensors.h")]
    return "\n".join([*headers, *factored_header(kernels, "double"), *bodies, entry])


class ScalarSource(NamedTuple):
    text: str
    inputs: list[str]
    results: list[str]


def cuda_scalar_source(function: ScalarFunction) -> ScalarSource:
    """A kernel that evaluates `function`, and sets a flag if its result "nonfinite" is not 0."""
    results = trace_scalars(function)
    program = ScalarProgram(list(results.values()))
    outputs = [f"s{number}" for number in program.outputs]
    entry = fill(
        "cuda/scalars.h",
        name=NAME,
        scalar_program=_scalar_statements(program, "read_input(inputs + 3 * {}, lane)"),
        stores="\n".join(f"  results[{number}] = {it};" for number, it in enumerate(outputs)),
        nonfinite=outputs[list(results).index("nonfinite")],
    )
    return ScalarSource("\n".join([*_preamble(SMALL), entry]), program.inputs, list(results))
