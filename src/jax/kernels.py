"""The kernel of one stateful stage of an optimizer: gradients in, a direction out."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from ..core.arrays import Array, Namespace, Scalar
from ..core.kernels.kernel import Buffer, Kernel
from ..core.kernels.ops import Ops, is_number
from ..core.quantization.corrections import StateUpdate
from ..core.quantization.formats import parse_states
from ..core.quantization.rounding import Dither, round_to_16_bits
from ..core.quantization.state_encoding import StateEncoding
from ..core.rules.hyperparameters import Hyper, StaticConfig, hyper_view
from ..core.rules.rule import Moments, Rule
from .portable import Arrays, Scalars
from .storage import stored_buffers

#: `(xp, grad, old, h)` gives the new moments, and `(xp, grad, old, new, h)` the direction.
Advance = Callable[[Namespace, Array, Moments, Hyper], Moments]
Direction = Callable[[Namespace, Array, Moments, Moments, Hyper], Array]


def is_zero(x: Scalar) -> bool:
    """Whether a scalar is known to be zero while a kernel is compiled."""
    return is_number(x) and x == 0


@dataclasses.dataclass(frozen=True)
class Scaling:
    """The moments of one of the core's rules, with the direction that optax takes from them."""

    rule: Rule
    direction: Direction
    #: For moments that do not advance as the rule's do.
    advance: Advance | None = None
    #: If the direction is a multiple of m / (√v + offset), which int8 stores, `factor(h)` gives it.
    factor: Callable[[Hyper], Scalar] | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    """A scaling with all that its kernel is compiled for, besides formats."""

    scaling: Scaling
    static: StaticConfig
    #: Flags and zeros, on which the scaling may branch, and the names of the other scalars.
    constants: tuple[tuple[str, Any], ...]
    variables: tuple[str, ...]

    def hyper(self, ops: Ops, scalars: Scalars) -> Hyper:
        """The `h` of the core's rule, with each scalar of the scaling's own as an attribute."""
        values = dict(self.constants) | {name: scalars[name] for name in self.variables}
        h = hyper_view(ops, self.scaling.rule, self.static, values)
        h.__dict__.update(values, matrix=0.0)
        return h

    def step(self, ops: Ops, grad: Array, old: Moments, h: Hyper) -> tuple[Array, Moments]:
        """The direction and the new moments. Where the gradient is not finite, nothing moves."""
        rule, advance = self.scaling.rule, self.scaling.advance
        new = advance(ops, grad, old, h) if advance else rule.update(ops, 0.0, grad, old, h)[1]
        sums = [
            new[name] for name, it in parse_states(self.static.states).items() if it.kind == "sum"
        ]
        finite = ops.all_finite(grad * grad, *sums)
        new = {name: ops.where(finite, new[name], old[name]) for name in old}
        return ops.where(finite, self.scaling.direction(ops, grad, old, new, h), 0.0), new


@functools.cache
def scaling_kernel(program: Program, format: str, dtype: str, directs: bool) -> Kernel:
    """Advances compressed moments and, if it `directs`, replaces the gradient by the direction.

    Besides the program's scalars it takes "tick", and the "old_offset" of the stored ratios.
    """
    rule, encoding = program.scaling.rule, StateEncoding(format, program.static.states)

    def function(ops: Ops, inputs: Arrays, scalars: Scalars) -> dict[str, Array]:
        h, grad = program.hyper(ops, scalars), inputs["grad"]
        stored = {**inputs, **dict.fromkeys(encoding.offsets.values(), scalars["old_offset"])}
        old = encoding.decode(ops, stored)
        direction, new = program.step(ops, grad, old, h)
        offset, decays = h.offset if rule.offset else None, rule.decays(h) if rule.decays else {}
        update = StateUpdate(ops, encoding, stored, old, grad, h.step, decays, offset)
        dithers = Dither.streams(ops, scalars["tick"], encoding.block, len(new))
        if dtype != "float32":
            direction = round_to_16_bits(ops, direction, dtype, None)
        return {"grad": direction, **update.encode(new, program.static.slow_averages, dithers)}

    gradient = Buffer(dtype, access="update" if directs else "read", role="gradient")
    buffers = {"grad": gradient, **stored_buffers(encoding)}
    name = f"{rule.name} with {format} state and {dtype} gradients"
    return Kernel(name, function, buffers, encoding.block, flush=True)
