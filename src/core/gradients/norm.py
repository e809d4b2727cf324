"""The global norm and the count of non-finite elements, from one read of the gradients."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ..arrays import Array, Scalar, dtype_name, size_of
from ..kernels.kernel import Batch, Kernel, Totals
from ..kernels.norms import compute_dtype, norm_from, norm_kernel
from ..kernels.ops import SCALARS, Ops
from ..runtime.batches import batch_totals, run, tensor_totals
from ..runtime.device import Device, to_host


class TensorGroup(NamedTuple):
    """Non-empty gradients of one dtype on one device."""

    device: Device
    dtype: str
    #: Whether a fused kernel can take the arrays without a copy.
    direct: bool
    names: Sequence[str]
    arrays: list[Array]

    def run(
        self, kernel: Kernel, scalars: Mapping[str, Scalar], **others: list[Array]
    ) -> Totals | None:
        """Run a kernel with these arrays as its buffer "grad"."""
        sizes, zeros = list(map(size_of, self.arrays)), [0] * len(self.arrays)
        batch = Batch(sizes, {"grad": self.arrays, **others}, [scalars], zeros, zeros)
        return run(self.device, kernel, batch, self.direct)


def group_tensors(grads: Mapping[str, tuple[Device, Array]], written: bool) -> list[TensorGroup]:
    """Sort dense gradients into the groups that one call of a kernel can take."""
    kinds: dict[tuple[Device, str, bool], list[str]] = {}
    for name, (device, grad) in grads.items():
        if size_of(grad):
            kind = device, dtype_name(grad), device.direct(grad, written)
            kinds.setdefault(kind, []).append(name)
    return [
        TensorGroup(*kind, names, [grads[name][1] for name in names])
        for kind, names in kinds.items()
    ]


def measure(
    grads: Mapping[str, tuple[Device, Array]], strict: bool, scalars: Mapping[str, Scalar]
) -> Iterator[tuple[TensorGroup, Totals]]:
    """The norm kernel's totals for each group. Of a sparse gradient it reads the stored values."""
    values = {
        name: (device, entries[1] if (entries := device.entries(grad)) else grad)
        for name, (device, grad) in grads.items()
    }
    for group in group_tensors(values, written=False):
        totals = group.run(norm_kernel(group.dtype, strict), scalars)
        assert totals
        yield group, totals


def combine_norms(ops: Ops, rows: Iterable[tuple[str, Sequence[Scalar]]]) -> tuple[Scalar, Scalar]:
    """Return the norm and the count of non-finite elements, from the norm kernel's totals by dtype."""
    norm, nonfinite = 0.0, 0.0
    for dtype, (*squares, count) in rows:
        norm, nonfinite = ops.hypot(norm, norm_from(ops, squares, dtype)), nonfinite + count
    return norm, nonfinite


class GradientNorm(NamedTuple):
    """The norm of some gradients and their count of non-finite elements."""

    #: The L2 norm of all the gradients together.
    norm: float
    #: The number of elements that are NaN or infinite.
    nonfinite: float
    #: The norm kernel's totals, with the names of the tensors that each is for.
    totals: list[tuple[Sequence[str], Totals]]


def grad_stats(grads: Mapping[str, tuple[Device, Array]]) -> GradientNorm:
    """Measure the gradients and bring the results to the host, which waits for a GPU."""
    measured = list(measure(grads, False, {}))
    rows = [
        (compute_dtype(it.dtype), to_host(batch_totals(totals)).tolist()) for it, totals in measured
    ]
    return GradientNorm(
        *combine_norms(SCALARS, rows), [(it.names, totals) for it, totals in measured]
    )


def nonfinite_names(totals: Iterable[tuple[Sequence[str], Totals]]) -> list[str]:
    """Return the names of the tensors whose count of non-finite elements is not zero."""
    return [
        name for names, part in totals for name, row in zip(names, tensor_totals(part)) if row[-1]
    ]


def format_names(names: Sequence[str]) -> str:
    """List the first few tensors for a message. With no names, the fault is on another rank."""
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(map(repr, names[:3])) + more if names else "another process's shard"


def clip_factor(ops: Ops, norm: Scalar, limit: Scalar) -> Scalar:
    """The factor that brings a finite norm within the limit."""
    over = norm > limit
    return ops.where(over, limit / ops.where(over, norm, 1.0), 1.0)
