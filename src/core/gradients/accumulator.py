"""Weighted sums of gradients."""

import functools
import os
from collections.abc import Mapping
from typing import Any, Literal

from .. import tree
from ..arrays import Array, Scalar, dtype_name, size_of
from ..checks import as_float
from ..kernels.kernel import Buffer, Kernel
from ..kernels.norms import compute_dtype
from ..kernels.ops import Ops
from ..options import DEFAULT_OPTIONS
from ..quantization.rounding import noise_key
from ..runtime.device import Device, guard_all
from ..runtime.sparse import dense
from ..tree import Tree
from .norm import group_tensors
from .store import GradientFormat, GradientStore, SumLayout
from .transforms import locate_gradients, scale_gradient


@functools.cache
def accumulate_kernel(dtype: str) -> Kernel:
    """The kernel that adds "weight" times a gradient to a total."""

    def function(
        ops: Ops, inputs: Mapping[str, Array], scalars: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        return {"total": inputs["total"] + scalars["weight"] * inputs["grad"]}

    buffers = {
        "grad": Buffer(dtype, access="read", role="gradient"),
        "total": Buffer(compute_dtype(dtype)),
    }
    return Kernel(f"accumulating {dtype}", function, buffers)


def accumulate(
    totals: dict[str, Array], grads: Mapping[str, tuple[Device, Array]], weight: float
) -> None:
    """Add weight times each gradient to the total of its name, in float32 or wider."""
    with guard_all(device for device, _ in grads.values()):
        grads = {name: (device, dense(device, grad)) for name, (device, grad) in grads.items()}
        for name, (device, grad) in grads.items():
            if name not in totals:
                totals[name] = device.zeros(tuple(grad.shape), compute_dtype(dtype_name(grad)))
        for group in group_tensors(grads, written=False):
            column = [totals[name] for name in group.names]
            group.run(accumulate_kernel(group.dtype), {"weight": weight}, total=column)
            totals.update(zip(group.names, column))


def check_addable(name: str, grad: Array, earlier: Array) -> None:
    """Refuse a gradient that cannot be added to an earlier one."""
    if tuple(grad.shape) != tuple(earlier.shape):
        raise ValueError(
            f"gradient {name!r} has shape {tuple(grad.shape)}; expected {tuple(earlier.shape)}, as before"
        )
    if compute_dtype(dtype_name(grad)) != compute_dtype(dtype_name(earlier)):
        raise TypeError(
            f"gradient {name!r} has dtype {dtype_name(grad)}; expected {dtype_name(earlier)}, as before"
        )


class GradientAccumulator:
    """The weighted mean of micro-batches' gradients.

    Weight each by the number of examples or tokens that its loss is the mean of, and the result
    is the gradient of the whole batch. A None gradient counts as zero. Pass the accumulator to an
    optimizer's `step` in place of the gradients, or take them out with `pop`.

    Args:
        format: How the sums are stored: "fp32", "bf16" or "int8". Tensors of under 4,096 elements
            are always summed in float32 or wider.
        offload: Keeps the sums in host memory ("cpu") or in memory-mapped scratch files ("disk").
        offload_dir: The folder for those files. None is the system's temporary directory.
        backend: A backend's name, or "portable" for no fused kernels. None goes by the arrays.

    Example:
        >>> import numpy as np, slimstep
        >>> accumulator = slimstep.GradientAccumulator()
        >>> accumulator.add({"w": np.float32([1, 2])}, weight=3)
        >>> accumulator.add({"w": np.float32([5, 6])}, weight=1)
        >>> accumulator.pop()["w"].tolist()
        [2.0, 3.0]
    """

    def __init__(
        self,
        *,
        format: GradientFormat = "fp32",
        offload: Literal["cpu", "disk"] | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
        backend: str | None = None,
    ) -> None:
        self._backend, self._store = backend, GradientStore(format, offload, offload_dir)
        #: The times that it has been emptied, which choose the rounding noise.
        self._rounds = 0
        self._reset()

    def _reset(self) -> None:
        #: Plain float32 sums are ordinary arrays, which one launch serves. Others are in the store.
        self._totals: dict[str, Array] = {}
        self._store.clear()
        self._names: Tree = None
        #: The number of `add` calls, and the sum of their weights, since the last `pop`.
        self.count = 0
        self.weight = 0.0

    def add(self, grads: Tree, weight: float = 1.0) -> None:
        """Add one micro-batch's gradients. The caller may then reuse or free its arrays.

        Args:
            grads: An array, or a tree of arrays with the same names as in earlier micro-batches.
            weight: The micro-batch's weight in the mean. At 0 its gradients are not read.
        """
        weight = as_float(weight, "weight", 0)
        names, arrays = tree.flatten(grads).keys(), locate_gradients(grads, self._backend)
        if self.count and (unmatched := names ^ tree.flatten(self._names).keys()):
            raise ValueError(f"gradient {min(unmatched)!r} is in only some of the micro-batches")
        for name in arrays.keys() & self._totals.keys():
            device, grad = arrays[name]
            check_addable(name, grad, self._totals[name])
            if not device.holds(self._totals[name]):
                raise ValueError(f"gradient {name!r} is on {device}, and was elsewhere before")
        if weight:  # An empty micro-batch's mean loss, and so its gradient, is often NaN.
            self._accumulate(arrays, weight)
        self._names = tree.rebuild(grads, iter(names))
        self.count += 1
        self.weight += weight

    def _layout(self, array: Array) -> SumLayout:
        is_small = size_of(array) < DEFAULT_OPTIONS["min_size"]
        return self._store.layout(tuple(array.shape), dtype_name(array), is_small)

    def _accumulate(self, arrays: Mapping[str, tuple[Device, Array]], weight: float) -> None:
        store = self._store
        if store.format == "fp32" and store.offload is None:
            accumulate(self._totals, arrays, weight)
            return
        store.allocate((name, name, on, self._layout(x)) for name, (on, x) in arrays.items())
        for name, (_, grad) in arrays.items():
            store.sums[name].add(grad, weight, noise_key(0, f"{name}/gradient"), self._rounds)

    def _sums(self) -> Tree:
        """The tree of sums: arrays, `GradientSum`s, and None where nothing has been added."""
        if not self.weight:
            raise ValueError("nothing with a weight above 0 has been added")
        totals = {name: it for name, it in self._store.sums.items() if it.count} | self._totals
        return tree.rebuild(self._names, map(totals.get, tree.flatten(self._names).values()))

    def _empty(self) -> None:
        self._rounds += 1
        self._reset()

    def pop(self) -> Tree:
        """Return the weighted mean, as a tree like those added, and empty the accumulator."""
        sums = self._sums()
        if self._totals:
            mean = scale_gradient(sums, 1 / self.weight, backend=self._backend)
        else:
            leaves = tree.flatten(sums).values()
            mean = tree.rebuild(sums, (it and it.decode(1 / self.weight) for it in leaves))
        self._empty()
        return mean

    def __getstate__(self) -> dict[str, Any]:
        store = self._store
        decoded = {name: it.decode() for name, it in store.sums.items() if it.count}
        options = store.format, *(store.offload or (None, None))
        return vars(self) | {"_store": options, "_totals": self._totals | decoded}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        store = GradientStore(*state.get("_store", ("fp32", None, None)))
        vars(self).update({"_rounds": 0, **state}, _store=store, _totals={})
        self._accumulate(locate_gradients(state["_totals"], self._backend), 1.0)
