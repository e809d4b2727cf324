"""Generate `run_tile`, the function that works out a kernel's sums over one warp's tile."""

from ...core.kernels.kernel import Kernel
from ..fusion.graph import REDUCTIONS, Graph, Level, Node
from ..fusion.table import scalar_dtype
from ..fusion.trace import KernelSource, needed_for, trace
from .block_loop import pointer_types
from .expressions import TYPES, definition, element_kind, packing, variable
from .templates import fill

#: The C++ for the current element's index, in each kind of buffer.
_INDICES = {
    "element": "index", "block": "block", "row": "line", "matrix": "matrix",
    "column": "matrix * stack.columns + column",
}  # fmt: skip
#: The nodes whose C++ in a tile differs from that in a loop over blocks.
_SOURCES = {
    "valid": "true",
    "block_key": "int(key + unsigned(block))",
    "position": "{} + int(index & (BLOCK - 1))",
}


def _summed_values(kernel: Kernel, graph: Graph) -> dict[str, Node]:
    stores = trace(kernel, graph).stores
    return {name: stores[name] for name in kernel.summed}


def can_tile(kernel: Kernel) -> bool:
    """Whether tiles can compute the kernel's sums. They cut across blocks, and cannot reduce one."""
    values = _summed_values(kernel, Graph()).values() if kernel.summed else ()
    return not any(node.op in REDUCTIONS for node in needed_for(values))


def _definition(kernel: Kernel, node: Node) -> str:
    if node.op in _SOURCES:
        value = _SOURCES[node.op].format(*map(variable, node.args))
    elif node.op != "load":
        return definition(node)
    elif (buffer := kernel.buffers[node.detail]).packed:
        value = f"packed_code<{packing(buffer)}>(b_{node.detail}, index)"
    else:
        value = f"{element_kind(buffer)}::widen(b_{node.detail}[{_INDICES[buffer.per]}])"
    return f"const {TYPES[node.dtype]} {variable(node)} = {value};"


def tile_loop(kernel: Kernel, namespace: str) -> KernelSource:
    """A C++ namespace with `run_tile`, which takes the buffers and then their partial sums.

    It needs a dialect's prelude, warp.h and factored.h before it.
    """
    graph = Graph()
    values = _summed_values(kernel, graph)
    nodes, distinct = needed_for(values.values()), dict.fromkeys(values.values())
    parameters = [f"{kind} b_{name}" for name, kind in pointer_types(kernel).items()]
    parameters += [f"GLOBAL real* p_{name}" for name in values]
    setup = [f"{it.split()[-1]} = as_global({it.split()[-1]});" for it in parameters]
    setup += [definition(node) for node in nodes if node.level == Level.UNIFORM]
    setup += [f"Columns<{TYPES[it.dtype]}> columns{it.number} = {{}};" for it in distinct]
    body = [_definition(kernel, node) for node in nodes if node.level != Level.UNIFORM]
    body += [f"terms{it.number}[k] = counts ? {variable(it)} : 0;" for it in distinct]
    after_row = [f"add_row(&columns{it.number}, terms{it.number}, tile, step);" for it in distinct]
    after_tile = []
    for name, node in values.items():
        per = kernel.buffers[name].per
        call = f"put_{per}(b_{name}, p_{name}, stack, tile, lane"
        if per == "row":
            after_row.append(f"{call}, line, exists, terms{node.number});")
        else:
            after_tile.append(f"{call}, columns{node.number}.sums);")
    text = fill(
        "tile_loop.h",
        namespace=namespace,
        block=kernel.block,
        block_bits=kernel.block.bit_length() - 1,
        real=TYPES[scalar_dtype(kernel)],
        parameters=",\n    ".join(parameters),
        setup="\n".join(f"  {line}" for line in setup),
        before_row="\n".join(f"    {TYPES[it.dtype]} terms{it.number}[SLOTS];" for it in distinct),
        body="\n".join(f"      {line}" for line in body),
        after_row="\n".join(f"    {line}" for line in after_row),
        after_tile="\n".join(f"  {line}" for line in after_tile),
    )
    return KernelSource(f"// The sums of {kernel.name!r}\n{text}", list(graph.scalars.values()))
