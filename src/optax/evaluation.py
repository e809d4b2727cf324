"""Lets the stages of the core's step run on JAX's tracers."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from ..core.arrays import Array
from ..core.kernels import reference
from ..core.kernels.kernel import Totals
from ..core.kernels.ops import Ops
from ..core.runtime.executor import (
    DeviceCounter,
    Executor,
    Launch,
    NonFiniteFlag,
    Operands,
    Scalars,
    TensorSums,
    TensorTable,
    scalar_rows,
)
from ..jax import launch
from ..jax.tiling import Tiling


class TracingExecutor(Executor):
    """Results replace the arrays in their operands."""

    def __init__(self, fused: bool) -> None:
        self._fused = fused
        # Tracing tells no device, so a matrix function does as on a CPU: Muon iterates in float32.
        self.device_kind = "cpu"

    def bind(
        self,
        tables: Sequence[TensorTable],
        nonfinite_flag: NonFiniteFlag | None = None,
        counter: DeviceCounter | None = None,
    ) -> Launch:
        return lambda operands, scalars, _: [
            self._evaluate(table, given, scalars) for table, given in zip(tables, operands)
        ]

    def _evaluate(
        self, table: TensorTable, given: Operands, scalars: Sequence[Scalars]
    ) -> Totals | None:
        kernel, (size,), (key,) = table.kernel, table.sizes, table.keys
        (row,), _ = scalar_rows(table, given, scalars)
        vectors = {name: given.arrays[name][0].reshape(-1) for name in kernel.buffers}
        totals: list[Array] = []
        if table.advances:
            outputs = launch.run(
                kernel, Tiling.flat(size, kernel.block), vectors, key, row, self._fused
            )
        else:
            ops = Ops(jnp, jax.lax.bitcast_convert_type)
            outputs, totals = reference.evaluate(ops, kernel, vectors, size, key, row)
        for name, output in outputs.items():
            given.arrays[name][0] = output.reshape(given.arrays[name][0].shape)
        return Totals(jnp.stack(totals)[None], [1]) if totals else None

    def tensor_sums(self, table: TensorTable, totals: Totals | None) -> TensorSums:
        assert totals
        return totals.partials

    def scratch(self, shape: tuple[int, ...], dtype: str) -> Array:
        return jnp.zeros(shape, dtype)

    def transform(self, function: Callable[[Ops, Array], Array], scratch: Array) -> Array:
        return function(Ops(jnp), scratch).astype(scratch.dtype)
