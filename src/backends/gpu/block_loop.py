"""Generate `run_blocks`, the function that runs one kernel over a warp's blocks."""

from ...core.kernels.kernel import Kernel
from ..fusion.graph import Graph, Level, Node
from ..fusion.table import scalar_dtype
from ..fusion.trace import KernelSource, Program, Variant, needed_for, trace
from .assumptions import NO_ASSUMPTIONS, TERM_LIMIT, Assumptions, fast_loop_assumptions
from .expressions import STORED_TYPES, TYPES, access, definition, variable
from .templates import fill


def pointer_types(kernel: Kernel) -> dict[str, str]:
    """The type of each buffer's parameter of `run_blocks`, in order."""
    return {
        name: f"{'const ' * (buffer.access == 'read')}GLOBAL {STORED_TYPES[buffer.held_as]}*"
        for name, buffer in kernel.buffers.items()
    }


class _LoopBody:
    """The statements for one block. Each reduction over the block starts a new stage."""

    def __init__(self, kernel: Kernel, program: Program, assumptions: Assumptions) -> None:
        self._buffers, self._program = kernel.buffers, program
        self._fast_quotients = assumptions.fast_quotients
        self._exact = program.scalar_state_operations()
        self._stages = stages = program.stages()
        #: The nodes whose values a lane keeps in an array, for a later stage.
        self._reduced = {
            arg
            for node in program.nodes
            for arg in node.args
            if arg.level == Level.LANE and stages[arg] < stages[node]
        }
        self._checks = [(node, f"is_finite({variable(node)})") for node in assumptions.finite]
        self._checks += [
            (node, f"magnitude({variable(node)}) < {TERM_LIMIT!r}f") for node in assumptions.bounded
        ]

    def statements(self) -> list[str]:
        last = max(self._stages.values())
        checked = max((self._stages[node] for node, _ in self._checks), default=-1)
        lines = ["bool as_assumed = true;"] if self._checks else []
        pending: list[str] = []
        for stage in range(last + 1):
            computation, effects = self._stage(stage)
            lines += computation
            pending += effects
            if stage == checked:
                lines.append("if (!all_lanes(as_assumed)) break;")
            if stage >= checked:
                lines += pending
                pending = []
        block_stores = [
            f"if (lane == 0) b_{name}[block] = {variable(node)};"
            for name, node in self._program.stores.items()
            if self._buffers[name].per == "block"
        ]
        # The barrier makes sure that every lane has read a block's entry before lane 0 writes it.
        return lines + ["sync_lanes();", *block_stores] * bool(block_stores)

    def _definition(self, node: Node) -> str:
        if node in self._exact:
            return definition(node, "exact_")
        return definition(node, "fast_" * (node in self._fast_quotients))

    def _stage(self, stage: int) -> tuple[list[str], list[str]]:
        """A stage's computation, and the statements that then store its results and add to totals.

        It goes element by element, so that few values are alive at once.
        """
        stages, program = self._stages, self._program
        nodes = [node for node in program.nodes if stages[node] == stage]
        before = [self._definition(node) for node in nodes if node.level == Level.BLOCK]
        each: list[str] = []
        defined: set[Node] = set()

        def keep(node: Node, array: str) -> None:
            before.append(f"{TYPES[node.dtype]} {array}[PER_LANE];")
            each.append(f"{array}[j] = {variable(node)};")

        def define(node: Node) -> None:
            if node in defined or node.level in (Level.UNIFORM, Level.BLOCK):
                return
            defined.add(node)
            kind, array = TYPES[node.dtype], f"values{node.number}"
            if node.op == "load" and stage == 0:
                load = access("load", node.detail, self._buffers[node.detail], array)
                before.append(f"{kind} {array}[PER_LANE]; {load}")
            if node.op == "load" or (node.level == Level.LANE and stages[node] < stage):
                each.append(f"const {kind} {variable(node)} = {array}[j];")
                return
            for arg in node.args:
                define(arg)
            each.append(self._definition(node))
            if node in self._reduced:
                keep(node, array)

        for node in nodes:
            if node.level == Level.LANE:
                define(node)
        each += [f"as_assumed &= {test};" for node, test in self._checks if stages[node] == stage]
        effects = []
        for name, node in program.stores.items():
            if stages[node] == stage and self._buffers[name].per == "element":
                keep(node, f"out_{name}")
                effects.append(access("store", name, self._buffers[name], f"out_{name}"))
        for number, node in enumerate(program.totals):
            if stages[node] == stage and (node.op != "constant" or node.detail):
                keep(node, f"terms{number}")
                effects.append(f"EACH totals[{number}] += terms{number}[j];")
        return [*before, "EACH {", *(f"  {line}" for line in each), "}"], effects


def block_loop(kernel: Kernel, namespace: str) -> KernelSource:
    """A C++ namespace with the kernel's `run_blocks`, `BLOCK` and `real`.

    It needs a dialect's prelude and warp.h before it. Any number can share a translation unit.
    The kernel may read factored buffers, which takes factored.h too, but it sums none.
    """
    graph = Graph()
    general, fast = trace(kernel, graph), trace(kernel, graph, Variant.FINITE)
    setup = [f"b_{name} = as_global(b_{name});" for name in kernel.buffers]
    setup += [
        definition(node)
        for node in needed_for([*general.nodes, *fast.nodes])
        if node.level == Level.UNIFORM
    ]
    fast_body = _LoopBody(kernel, fast, fast_loop_assumptions(fast)).statements()
    general_body = _LoopBody(kernel, general, NO_ASSUMPTIONS).statements()
    parameters = [f"{kind} b_{name}" for name, kind in pointer_types(kernel).items()]
    text = fill(
        "block_loop.h",
        namespace=namespace,
        block=kernel.block,
        real=TYPES[scalar_dtype(kernel)],
        parameters=",\n    ".join(parameters + ["Origin origin"] * kernel.factored),
        setup="\n".join(f"  {line}" for line in setup),
        fast_body="\n".join(f"    {line}" for line in fast_body),
        general_body="\n".join(f"    {line}" for line in general_body),
    )
    return KernelSource(f"// {kernel.name!r}\n{text}", list(graph.scalars.values()))
