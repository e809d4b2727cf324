"""Norms that neither overflow nor underflow, in one read and with no wider dtype.

The squares are summed three times: as they are, scaled down and scaled up. The plain sum is used
unless it has left the dtype's range, in which case one of the other two has not.
"""

import functools
from collections.abc import Mapping, Sequence

from ..arrays import Array, Scalar
from .kernel import Buffer, Kernel
from .ops import Ops

#: The scales for large and small values, and the sum below which the small one is used.
_RANGES = {"float32": (2.0**-90, 2.0**70, 2.0**-60), "float64": (2.0**-600, 2.0**600, 2.0**-800)}


def compute_dtype(dtype: str) -> str:
    """The dtype that arithmetic on `dtype` is done in."""
    return "float64" if dtype == "float64" else "float32"


def square_names(name: str) -> tuple[str, ...]:
    return f"{name}.plain", f"{name}.large", f"{name}.small"


def squares(x: Array, dtype: str) -> tuple[Array, ...]:
    down, up, _ = _RANGES[dtype]
    large, small = x * down, x * up
    return x * x, large * large, small * small


def norm_from(ops: Ops, sums: Sequence[Scalar], dtype: str) -> Scalar:
    """Return the norm from the three sums of `squares`, which may be 0-d float64 arrays."""
    plain, large, small = (ops.sqrt(total) for total in sums)
    down, up, tiny = _RANGES[dtype]
    return ops.where(
        ops.isfinite(plain),
        ops.where(plain * plain < tiny, small / up, plain),
        large / down,
    )


def rescaled(ops: Ops, x: Array, factor: Scalar) -> Array:
    """Return x times a factor that may itself be too small for float32."""
    tiny = ops.abs(factor) < 2.0**-100
    return ops.where(tiny, x * 2.0**-64 * (factor * 2.0**64), x * factor)


#: The totals of a kernel that measures a gradient.
NORM_TOTALS = (*square_names("grad"), "nonfinite")


def norm_totals(ops: Ops, x: Array, dtype: str, finite: Array) -> dict[str, Array]:
    """Return each element's terms of `NORM_TOTALS`: its `squares`, and 1 unless it is `finite`."""
    return dict(zip(NORM_TOTALS, (*squares(x, dtype), ops.where(finite, 0.0, 1.0))))


@functools.cache
def norm_kernel(dtype: str, strict: bool) -> Kernel:
    """Sums squares and counts non-finite elements.

    If `strict`, an element also counts where its square overflows once divided by the scalars
    "loss_scale" and "divisor".
    """

    def function(
        ops: Ops, inputs: Mapping[str, Array], scalars: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        x = inputs["grad"]
        scaled = x * (1 / (scalars["loss_scale"] * scalars["divisor"])) if strict else None
        finite = ops.all_finite(scaled * scaled if strict else x)  # type: ignore[operator]
        return norm_totals(ops, x, compute_dtype(dtype), finite)

    buffers = {"grad": Buffer(dtype, access="read", role="gradient")}
    return Kernel(f"the norm of {dtype}", function, buffers, 256, NORM_TOTALS, flush=True)
