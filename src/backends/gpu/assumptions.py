"""What the fast loop assumes about a block, and checks before it stores anything.

It assumes that values are finite, and that a division can be a product with the hardware's
reciprocal. That reciprocal is infinite for a subnormal divisor, which the test of the quotient finds.
It is zero for a divisor above 2¹²⁶, which that test misses, so divisors are checked against a bound.
"""

import math
from typing import NamedTuple

from ..fusion.graph import Level, Node
from ..fusion.trace import Program, not_implied
from .ranges import has_normal_reciprocal

#: No sum of terms below this comes near 2¹²⁶.
TERM_LIMIT = 2.0**100


class Assumptions(NamedTuple):
    finite: list[Node]
    #: Values whose magnitude is below `TERM_LIMIT`.
    bounded: list[Node]
    #: The divisions that multiply by the hardware's reciprocal.
    fast_quotients: set[Node]


NO_ASSUMPTIONS = Assumptions([], [], set())


def _unbounded_terms(divisor: Node) -> list[Node]:
    """The parts of a divisor that could make it finite and yet above 2¹²⁶."""
    if divisor.op == "sqrt":
        return []
    if divisor.op == "constant" and not TERM_LIMIT <= abs(divisor.detail) < math.inf:
        return []
    if divisor.op in ("add", "sub", "min", "max", "select"):
        return [term for arg in divisor.args[-2:] for term in _unbounded_terms(arg)]
    return [divisor]


def _may_be_subnormal(divisor: Node) -> bool:
    if divisor.op == "constant":
        return bool(0 < abs(divisor.detail) < 2.0**-126)
    if divisor.op in ("min", "max", "select"):
        return any(map(_may_be_subnormal, divisor.args[-2:]))
    return divisor.op != "sqrt"


def fast_loop_assumptions(program: Program) -> Assumptions:
    """The assumptions for a program that was traced for finite values."""
    stages = program.stages()
    divisions = [node for node in program.nodes if (node.op, node.dtype) == ("div", "float32")]
    proven = {node for node in divisions if has_normal_reciprocal(node.args[1])}
    # Checking a later division would delay the warp's vote, and the stores that wait for it.
    last = max((stages[node] for node in program.assumed), default=0)
    quotients = [
        node
        for node in divisions
        if node not in proven and node.level == Level.LANE and stages[node] <= last
    ]
    may_overflow = [node for node in quotients if _may_be_subnormal(node.args[1])]
    terms = [term for node in quotients for term in _unbounded_terms(node.args[1])]
    finite = not_implied([*program.assumed, *may_overflow], {})
    return Assumptions(finite, list(dict.fromkeys(terms)), {*proven, *quotients})
