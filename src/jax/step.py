"""One parameter's step through a stage whose moments are compressed."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Scalar
from ..core.kernels.ops import Ops
from ..core.quantization.state_encoding import StateEncoding
from . import launch
from .kernels import Program, scaling_kernel
from .portable import Arrays, Scalars, split_scalars
from .sharding import as_auto
from .tiling import Tiling


@dataclasses.dataclass(frozen=True)
class CompressedStep:
    program: Program
    encoding: StateEncoding
    tiling: Tiling
    may_fuse: bool

    def __call__(self, grad: Array, arrays: Arrays, key: Scalar, scalars: Scalars) -> Any:
        """The direction, in at least float32, and the new arrays."""
        numbers, traced = split_scalars(scalars)
        return _jitted(self, tuple(numbers.items()), grad, arrays, key, traced)

    @property
    def stores_direction(self) -> bool:
        """Whether the new codes are the direction, but for a factor and their rounding."""
        program = self.program
        return bool(
            program.scaling.factor and self.encoding.offsets and not program.static.slow_averages
        )

    def run(
        self, directs: bool, numbers: Any, grad: Array, arrays: Arrays, key: Array, traced: Scalars
    ) -> tuple[Array, Arrays]:
        """If the kernel `directs`, it writes the direction over the gradient, even in bfloat16."""
        if grad.dtype == jnp.bfloat16:  # XLA would widen all of it to move a piece.
            dtype, given = "bfloat16", jax.lax.bitcast_convert_type(grad, jnp.int16)
        else:
            dtype, given = "float32", grad.astype(jnp.float32)
        kernel = scaling_kernel(self.program, self.encoding.format, dtype, directs)
        scalars, operands = {**dict(numbers), **traced}, {**arrays, "grad": given}
        new = launch.run(kernel, self.tiling, operands, key, scalars, self.may_fuse)
        if not directs:
            direction = self._read_direction(grad.astype(jnp.float32), new, scalars)
        elif (direction := new.pop("grad")).dtype == jnp.int16:
            direction = jax.lax.bitcast_convert_type(direction, jnp.bfloat16)
        return direction.astype(jnp.promote_types(grad.dtype, jnp.float32)), new

    def _read_direction(self, grad: Array, new: Arrays, scalars: Scalars) -> Array:
        """XLA fuses this into whatever applies the update, so the direction is never in memory."""
        ops, codec, factor = Ops(jnp), self.encoding.codec("m"), self.program.scaling.factor
        assert factor

        def decode(parts: Arrays) -> Array:
            blocks = {it: self.tiling.to_blocks(x, codec.parts[it]) for it, x in parts.items()}
            return self.tiling.from_blocks(codec.decode(ops, blocks), codec.parts[""])

        ratio = as_auto(decode, new["m"], {it: new[f"m{it}"] for it in codec.parts})
        direction = factor(self.program.hyper(ops, scalars)) * ratio
        return jnp.where(jnp.isfinite(grad * grad), direction, 0.0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _step(step: CompressedStep, numbers: Any, *operands: Any) -> tuple[Array, Arrays]:
    return step.run(not step.stores_direction, numbers, *operands)


@_step.defjvp
def _differentiate(step: CompressedStep, numbers: Any, primals: Any, tangents: Any) -> Any:
    """Codes have no derivative, so this takes the direction from before they are rounded."""

    def run(grad: Array, *others: Any) -> tuple[Array, Arrays]:
        return step.run(
            True, numbers, grad.astype(jnp.promote_types(grad.dtype, "float32")), *others
        )

    return jax.jvp(run, primals, tangents)


#: Parameters of one shape are traced once.
_jitted = jax.jit(_step, static_argnums=(0, 1))
