"""What a plugin needs to generate kernels of its own: the tracer's output, and the probe."""

from typing import NamedTuple

from ...core.kernels.kernel import Kernel
from ..fusion.graph import Graph, Level, Node
from ..fusion.scalars import ScalarProgram
from ..fusion.trace import Program, Variant, needed_for, trace
from .probe import probe

__all__ = [
    "Level",
    "Node",
    "Program",
    "ScalarProgram",
    "TracedKernel",
    "needed_for",
    "probe",
    "trace_kernel",
]


class TracedKernel(NamedTuple):
    """A kernel's function as lists of operations, for a code generator to print."""

    #: The program for any block.
    general: Program
    #: A faster one for whole blocks. It may store nothing unless its `assumed` values are finite.
    finite: Program
    #: The arithmetic on hyperparameters. A "scalar" node's `detail` is an index into its outputs.
    scalars: ScalarProgram


def trace_kernel(kernel: Kernel) -> TracedKernel:
    """Record the operations of a kernel. Raises `Unavailable` if one of them cannot be fused."""
    graph = Graph()
    general, finite = trace(kernel, graph), trace(kernel, graph, Variant.FINITE)
    return TracedKernel(general, finite, ScalarProgram(list(graph.scalars.values())))
