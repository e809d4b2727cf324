"""Prints a kernel as a Triton module, with a function for each pass over a table of tensors.

`prepare` computes each tensor's scalars. A `sum_N` for each summed buffer N, and then `run_blocks`,
go over the elements. Each of their programs is one warp, so reductions need no shared memory.
"""

import string
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ... import Kernel
from ..codegen import Level, Node, Program, ScalarProgram, TracedKernel, needed_for, trace_kernel
from .expressions import ON_SCALARS, bits, expression, stored_type, variable
from .layout import CHUNK, TERMS, Cell, Work
from .statements import VECTOR, Printer

_HEADER = """\
import triton
import triton.language as tl

from $library import expm1, hypot, locate, log1p, nearest, power, tanh

# The kernel is $name.
$constants
"""

_PREPARE = """
@triton.jit(do_not_specialize=["tensors", "advances"])
def prepare(table, numbers, scalars, tensors, advances, WIDEST: tl.constexpr, LANES: tl.constexpr):
    # The host has computed all that it could, in float64, and left NaN for the rest.
    tensor = tl.program_id(0) * LANES + tl.arange(0, LANES)
    exists = tensor < tensors
    cells = table + tl.where(exists, tensor, 0) * CELLS
    numbers += tl.load(cells + NUMBERS) * $number_count
    counter = tl.load(cells + COUNTER)
    is_counted = exists & (counter != 0)
    counter = counter.to(tl.pointer_type(WIDEST))
    step = tl.load(counter, mask=is_counted, other=0) + 1
    $values
    is_live = (live != 0) & (tl.load(cells + SIZE) != 0)
    tl.store(counter, step, mask=is_counted & is_live & (advances != 0))
    scalars += tensor * SCALARS
    tl.store(scalars, is_live.to(WIDEST), mask=exists)
    $stores
"""

#: How every pass over the elements starts.
_SETUP = """\
tensor, number = locate(work + END, tensors)
cells = table + tensor * CELLS
work += tensor * WORK
scalars += tensor * SCALARS
partials += tl.load(work + OFFSET)
start = $start
size = tl.where(tl.load(scalars) != 0, tl.load(cells + SIZE), 0) - start
key = (tl.load(cells + KEY) + start // BLOCK).to(tl.int32)"""

_BLOCKS = """
@triton.jit(do_not_specialize=["tensors"])
def run_blocks(table, work, scalars, partials, tensors, ROWS: tl.constexpr):
    $setup
    $sums
    row = tl.arange(0, ROWS)[:, None]
    place = tl.arange(0, BLOCK)[None, :]
    size = tl.minimum(tl.maximum(size, 0), CHUNK).to(tl.int32)
    first = 0
    # The fast loop takes whole, aligned blocks of finite values. It stores nothing of any others.
    last = tl.where(($misalignment) == 0, size // (ROWS * BLOCK) * ROWS, 0)
    while first < last:
        block = first + row
        index = block * BLOCK + place
        faults = tl.full((ROWS, BLOCK), 0, tl.float32)  # It gains 0 * x, which is NaN for a bad x.
        $checks
        if tl.max(faults.to(tl.uint32, bitcast=True)) == 0:
            $fast
            first += ROWS
        else:
            last = first
    while first * BLOCK < size:
        block = first + row
        index = block * BLOCK + place
        valid = index < size
        has_block = block * BLOCK < size
        $general
        first += ROWS
    $totals
"""

_SUM = """
@triton.jit(do_not_specialize=["tensors"])
def sum_$number(table, work, scalars, partials, tensors, ITEMS: tl.constexpr, STEP: tl.constexpr):
    # The tensor has the shape (-1, terms, width). An item is one part of the terms of one entry.
    $setup
    terms = $terms
    width = $width
    entries = tl.load(work + ENTRIES)
    item = number * ITEMS + tl.expand_dims(tl.arange(0, ITEMS), $axis)
    exists = item < entries * tl.load(work + PARTS)
    entry = item % entries
    origin = entry // width * terms * width + entry % width
    first_term = item // entries * TERMS + tl.expand_dims(tl.arange(0, STEP), 1 - $axis)
    sums = tl.full(first_term.shape, 0, partials.dtype.element_ty)
    done = 0
    while done < tl.minimum(tl.minimum(terms, TERMS), size):
        valid = exists & (first_term + done < terms)
        index = origin + (first_term + done) * width
        block = index // BLOCK
        place = (index % BLOCK).to(tl.int32)
        has_block = valid
        $body
        sums += tl.where(valid, $value, 0)
        done += STEP
    tl.store(partials + item, tl.sum(sums, $axis, keep_dims=True), mask=exists)
"""

#: For each kind of factored buffer, the terms and the width of its `Buffer.axes`.
_AXES = {"row": ("columns", "1"), "column": ("rows", "columns"), "matrix": ("rows * columns", "1")}


class TritonSource(NamedTuple):
    text: str
    scalars: ScalarProgram
    #: Whether it has a `run_blocks`. A kernel that only sums factored buffers does not.
    has_blocks: bool


def _fill(template: str, **values: object) -> str:
    """Fill in a template. A list of lines takes the indentation of its placeholder."""
    lines = []
    for line in template.splitlines():
        value = values.get(line.strip().removeprefix("$"))
        if isinstance(value, list) and line.lstrip().startswith("$"):
            lines += textwrap.indent("\n".join(value), line[: line.index("$")]).splitlines()
        else:
            lines.append(string.Template(line).substitute(values))
    return "\n".join(lines) + "\n"


def _prepare(kernel: Kernel, program: ScalarProgram) -> str:
    """The function that writes each tensor's row of scalars: `live`, and the program's outputs."""
    names = ["live", *(f"s{number}" for number in range(program.length))]
    lines = [f"{name} = tl.load(numbers + {column})" for column, name in enumerate(names)]
    addresses = Cell.BUFFERS + len(kernel.buffers)
    for column, (name, meaning) in enumerate(zip(names, ["live", *program.inputs]), addresses):
        lines += [
            f"address = tl.load(cells + {column})  # {meaning!a}",
            f"{name} = tl.load(address.to(tl.pointer_type(WIDEST)), address != 0, {name})",
        ]
        lines += [f"{name} = tl.where(is_counted, step, {name})"] * (meaning == "step")
    computed = names[len(names) - len(program.instructions) :]
    for name, (op, args) in zip(computed, program.instructions):
        value = ON_SCALARS[op].format(*(f"s{number}" for number in args))
        lines.append(f"{name} = tl.where({name} == {name}, {name}, {value})")
    outputs = enumerate(program.outputs, 1)
    stores = [f"tl.store(scalars + {column}, s{it}, mask=exists)" for column, it in outputs]
    return _fill(_PREPARE, number_count=len(names), values=lines, stores=stores)


def _setup(kernel: Kernel, nodes: Sequence[Node], start: str) -> list[str]:
    """The statements that find a tensor's buffers from element `start` on, and its uniform values."""
    lines = _fill(_SETUP, start=start).splitlines()
    if kernel.factored:
        lines += [
            "rows = tl.load(cells + MATRIX_ROWS)",
            "columns = tl.load(cells + MATRIX_COLUMNS)",
        ]
    for number, (name, buffer) in enumerate(kernel.buffers.items()):
        entries = 0 if buffer.factored else buffer.length(kernel.block, kernel.block)
        offset = f"start // BLOCK * {entries * np.dtype(buffer.held_as).itemsize}"
        lines += [
            f"address{number} = tl.load(cells + {Cell.BUFFERS + number}) + {offset}  # {name!a}",
            f"b{number} = address{number}.to(tl.pointer_type({stored_type(buffer)}))",
        ]
    uniform = (it for it in nodes if it.level == Level.UNIFORM)
    return lines + [f"{variable(it)} = {expression(it, is_exact=True)}" for it in uniform]


def _blocks(kernel: Kernel, traced: TracedKernel) -> str:
    def needed(program: Program) -> list[Node]:
        stores = [it for name, it in program.stores.items() if name not in kernel.summed]
        return needed_for([*stores, *program.totals])

    general, fast = Printer(kernel, traced.general), Printer(kernel, traced.finite, is_fast=True)
    checked = needed_for(traced.finite.assumed)
    all_nodes = needed_for([*needed(traced.general), *needed(traced.finite), *checked])
    setup = _setup(kernel, all_nodes, start="number * CHUNK")
    remainders = []
    for number, buffer in enumerate(kernel.buffers.values()):
        if buffer.per == "element":
            alignment = min(16, VECTOR * bits(buffer) // 8)
            entry = f"tl.uint{8 * alignment}" if buffer.packed else stored_type(buffer)
            pointer = f"address{number}.to(tl.pointer_type({entry}))"
            setup.append(f"a{number} = tl.multiple_of({pointer}, {alignment})")
            remainders.append(f"address{number} & {alignment - 1}")
    checks = fast.definitions(checked)
    for it in traced.finite.assumed:
        zero, faults = f"tl.full((), 0, tl.{it.dtype})", f"faults.to(tl.{it.dtype})"
        checks.append(f"faults = tl.fma({variable(it)}, {zero}, {faults}).to(tl.float32)")
    rest = sorted(set(needed(traced.finite)) - set(checked), key=lambda it: it.number)
    totals = range(len(kernel.totals))
    return _fill(
        _BLOCKS,
        setup=setup,
        sums=[f"total{n} = tl.full((ROWS, BLOCK), 0, partials.dtype.element_ty)" for n in totals],
        misalignment=" | ".join(remainders) or "size & 0",
        checks=checks,
        fast=fast.definitions(rest) + fast.effects(),
        general=general.definitions(needed(traced.general)) + general.effects(),
        totals=[
            f"tl.store(partials + number * {len(totals)} + {n}, tl.sum(total{n}))" for n in totals
        ],
    )


def _sum(kernel: Kernel, program: Program, name: str) -> str:
    nodes, per = needed_for([program.stores[name]]), kernel.buffers[name].per
    return _fill(
        _SUM,
        number=list(kernel.buffers).index(name),
        setup=_setup(kernel, nodes, start="0"),
        terms=_AXES[per][0],
        width=_AXES[per][1],
        axis=0 if per == "column" else 1,  # Neighbours in memory lie along the tile's last axis.
        body=Printer(kernel, program).definitions(nodes),
        value=variable(program.stores[name]),
    )


def can_print(kernel: Kernel) -> bool:
    """False if a factored sum needs a reduction over blocks, since `sum_N` cuts across them."""
    summed = needed_for(trace_kernel(kernel).general.stores[name] for name in kernel.summed)
    return not any(it.op in ("block_max", "block_min", "block_sum") for it in summed)


def triton_source(kernel: Kernel) -> TritonSource:
    """Return the module for a kernel that `can_print`."""
    traced = trace_kernel(kernel)
    constants = {it.name: it.value for it in (*Cell, *Work)}
    constants |= {"BLOCK": kernel.block, "CHUNK": CHUNK, "TERMS": TERMS, "WORK": len(Work)}
    constants["CELLS"] = Cell.BUFFERS + len(kernel.buffers) + 1 + len(traced.scalars.inputs)
    constants["SCALARS"] = 1 + len(traced.scalars.outputs)
    header = _fill(
        _HEADER,
        name=ascii(kernel.name),
        library=f"{__package__}.library",
        constants=[f"{name} = tl.constexpr({value})" for name, value in constants.items()],
    )
    has_blocks = bool(kernel.totals) or kernel.written != kernel.summed
    passes = [_sum(kernel, traced.general, name) for name in kernel.summed]
    passes += [_blocks(kernel, traced)] if has_blocks else []
    text = "\n".join([header, _prepare(kernel, traced.scalars), *passes])
    return TritonSource(text, traced.scalars, has_blocks)
