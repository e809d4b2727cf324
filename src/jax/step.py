"""One parameter's step through a stage with compressed state."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Scalar
from ..core.kernels.factored import expanded
from ..core.kernels.kernel import Kernel
from ..core.kernels.ops import Ops
from ..core.quantization.formats import FACTOR_AXES
from ..core.quantization.gradients import ArrayGradient
from ..core.step import kernels as core
from ..core.step.kernels import StepSpec
from ..core.step.matrices import apply_matrix_function
from . import launch, portable
from .kernels import Constants, update_kernel, with_one_offset
from .portable import Arrays, Scalars, split_scalars
from .sharding import as_auto
from .tiling import Tiling

#: A stage gives this scalar if its update is the scalar times the m / (√v + offset) that int8 stores.
RATIO_FACTOR = "ratio_factor"


@dataclasses.dataclass(frozen=True)
class ParameterStep:
    """Everything that one parameter's step is compiled for."""

    spec: StepSpec
    constants: Constants
    #: None if the state has no blocks.
    tiling: Tiling | None
    may_fuse: bool

    def __call__(self, arrays: Arrays, key: Scalar, scalars: Scalars) -> tuple[Array, Arrays]:
        """Return the update, in at least float32, and the new state arrays.

        `arrays` has the state arrays, "grad", and "param" if the rule reads the weights.
        """
        numbers, traced = split_scalars(scalars)
        return _jitted(self, tuple(numbers.items()), arrays, key, traced)  # type: ignore[no-any-return]

    def run(
        self, numbers: Any, arrays: Arrays, key: Array, traced: Scalars, exact: bool = False
    ) -> tuple[Array, Arrays]:
        """Trace the step. If it is `exact`, the update is not rounded to codes or to bfloat16."""
        spec, grad, scalars = self.spec, arrays["grad"], {**dict(numbers), **traced}
        has_weights, factor = "param" in arrays, scalars.get(RATIO_FACTOR)
        given = {**arrays, "grad": grad.astype(spec.gradient.dtype)}
        if grad.dtype == jnp.bfloat16 and self.tiling and not (has_weights or exact):
            # XLA would widen the whole gradient in order to slice it.
            spec = dataclasses.replace(spec, gradient=ArrayGradient("bfloat16"))
            given["grad"] = jax.lax.bitcast_convert_type(grad, jnp.int16)
        factors: Arrays = {}
        if spec.state.factors or spec.norms or spec.rule.matrix:
            factors, matrix, norms = self._whole_tensor_values(given, dict(numbers), traced)
            given, scalars = given | _broadcast(factors, grad) | matrix, scalars | norms

        is_stored = factor is not None and spec.state.offsets and not spec.static.slow_averages
        kernel = expanded(update_kernel(spec, self.constants, has_weights, exact or not is_stored))
        if self.tiling is None:
            new = portable.evaluate(kernel, None, given, key, scalars)
        else:
            new = launch.run(kernel, self.tiling, given, key, scalars, self.may_fuse)
        if "grad" not in new:
            update = self._update_from_codes(grad.astype(jnp.float32), new, factor)
        elif (update := new.pop("grad")).dtype == jnp.int16:
            update = jax.lax.bitcast_convert_type(update, jnp.bfloat16)
        return update.astype(jnp.promote_types(grad.dtype, jnp.float32)), {**new, **factors}

    def _update_from_codes(self, grad: Array, new: Arrays, factor: Scalar) -> Array:
        """Decode the update. XLA fuses this into whatever applies it, so it is never in memory."""
        tiling, codec = self.tiling, self.spec.state.codec("m")
        assert tiling

        def decode(parts: Arrays) -> Array:
            blocks = {it: tiling.to_blocks(x, codec.parts[it]) for it, x in parts.items()}
            return tiling.from_blocks(codec.decode(Ops(jnp), blocks), codec.parts[""])

        ratio = as_auto(decode, new["m"], {it: new[f"m{it}"] for it in codec.parts})
        return jnp.where(jnp.isfinite(grad * grad), factor * ratio, 0.0 * grad)

    def _whole_tensor_values(self, arrays: Arrays, numbers: Scalars, traced: Scalars) -> Any:
        """Return the rule's new factors, its "matrix" and the sums of squares for its norms."""
        spec, grad = self.spec, arrays["grad"]

        def compute(arrays: Arrays, traced: Scalars) -> Any:
            scalars = {**dict(self.constants), **numbers, **traced}
            factors = self._new_factors(arrays, scalars) if spec.state.factors else {}
            arrays, matrix = {**arrays, **factors}, {}
            if spec.rule.matrix:
                terms = self._first_pass(core.matrix_kernel(spec), arrays, scalars)["matrix"]
                device = jax.default_backend()
                result = apply_matrix_function(spec, scalars, device, Ops(jnp), terms[None])
                matrix["matrix"] = result[0].astype(terms.dtype)
            norms = self._first_pass(core.norms_kernel(spec), arrays, scalars) if spec.norms else {}
            return factors, matrix, norms

        like = (
            {name: arrays[name] for name in spec.state.factors},
            {"matrix": grad} if spec.rule.matrix else {},
            dict.fromkeys(core.norms_kernel(spec).totals, traced["step"]),
        )
        return as_auto(compute, like, arrays, traced)

    def _first_pass(self, kernel: Kernel, arrays: Arrays, scalars: Scalars) -> dict[str, Array]:
        """Evaluate a kernel that reads the state and writes only scratch arrays or totals."""
        grad, encoding = arrays["grad"], self.spec.state
        given = {**arrays, **_broadcast({name: arrays[name] for name in encoding.factors}, grad)}
        given |= dict.fromkeys(kernel.written, jnp.zeros_like(grad))
        kernel = with_one_offset(expanded(kernel), encoding)
        return portable.evaluate(kernel, self.tiling, given, 0, scalars)

    def _new_factors(self, arrays: Arrays, scalars: Scalars) -> dict[str, Array]:
        terms, factors = self._first_pass(core.sums_kernel(self.spec), arrays, scalars), {}
        for name, state in self.spec.state.factors.items():
            term = terms[core.sum_name(name)]
            axes = tuple(axis for axis in FACTOR_AXES[state.per] if -axis <= term.ndim)
            count = float(max(1, math.prod(term.shape[axis] for axis in axes)))
            given = {"entries": arrays[name], "sums": term.sum(axes, keepdims=True)}
            kernel = core.factor_kernel(self.spec, name)
            new = portable.evaluate(kernel, None, given, 0, {**scalars, "terms": count})
            factors[name] = new["entries"]
        return factors


def _broadcast(factors: Arrays, like: Array) -> dict[str, Array]:
    return {name: x + jnp.zeros_like(like, x.dtype) for name, x in factors.items()}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _step(step: ParameterStep, numbers: Any, *operands: Any) -> tuple[Array, Arrays]:
    return step.run(numbers, *operands)


@_step.defjvp
def _differentiate(step: ParameterStep, numbers: Any, primals: Any, tangents: Any) -> Any:
    """Codes have no derivative, so differentiate the update from before it is rounded."""
    return jax.jvp(functools.partial(step.run, numbers, exact=True), primals, tangents)


#: Parameters of one shape are traced once.
_jitted = jax.jit(_step, static_argnums=(0, 1))
