"""Weighted sums of gradients."""

import collections
import functools
import os
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypeVar, cast

from .. import tree
from ..arrays import Array, Scalar, dtype_name, size_of
from ..checks import as_float
from ..kernels.kernel import Buffer, Kernel
from ..kernels.norms import compute_dtype
from ..kernels.ops import Ops
from ..options import DEFAULT_OPTIONS
from ..pickling import upgrade_fields
from ..quantization.rounding import noise_key
from ..runtime.device import Device, chosen_backend, device_of, guard_all
from ..runtime.memory import identity
from ..runtime.sparse import dense
from ..tree import Tree
from .norm import group_tensors
from .store import GradientFormat, GradientStore, GradientSum, SumLayout
from .transforms import array_key, locate_gradients, scale_gradient

#: The names under which a micro-batch has one array. There are several for a tied weight.
_Names = tuple[str, ...]
_Key = TypeVar("_Key")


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
    totals: dict[_Key, Array], grads: Mapping[_Key, tuple[Device, Array]], weight: float
) -> None:
    """Add weight times each gradient to the total of its name, in float32 or wider."""
    with guard_all(device for device, _ in grads.values()):
        grads = {name: (device, dense(device, grad)) for name, (device, grad) in grads.items()}
        for name, (device, grad) in grads.items():
            if name not in totals:
                totals[name] = device.zeros(tuple(grad.shape), compute_dtype(dtype_name(grad)))
        keys = {repr(key): key for key in grads}
        for group in group_tensors(dict(zip(keys, grads.values())), written=False):
            column = [totals[keys[name]] for name in group.names]
            group.run(accumulate_kernel(group.dtype), {"weight": weight}, total=column)
            totals.update(zip(map(keys.__getitem__, group.names), column))


def check_addable(name: str, grad: Array, earlier: Array) -> None:
    """Refuse a gradient that cannot be added to an earlier one."""
    (dtype, shape), expected = (
        (compute_dtype(dtype_name(x)), tuple(x.shape)) for x in (grad, earlier)
    )
    if (dtype, shape) != expected:
        raise (TypeError if shape == expected[1] else ValueError)(
            f"gradient {name!r} is {dtype_name(grad)} of shape {shape}; expected {expected[0]} of "
            f"shape {expected[1]}, as before"
        )


def _by_array(arrays: Mapping[str, tuple[Device, Array]]) -> dict[_Names, tuple[Device, Array]]:
    """Return each distinct array once, under all of its names."""
    names: dict[Hashable, list[str]] = {}
    for name, located in arrays.items():
        names.setdefault(array_key(*located), []).append(name)
    return {tuple(sorted(it)): arrays[it[0]] for it in names.values()}


def _add_up(sums: Sequence[Any]) -> Array:
    """Return the total of these arrays or `GradientSum`s: the one itself if alone, and None for none."""
    if len(sums) < 2:
        return sums[0] if sums else None
    first, *rest = (it.decode() if isinstance(it, GradientSum) else it for it in sums)
    with device_of(first).guard():
        return sum(rest, first)


class GradientAccumulator:
    """The weighted mean of micro-batches' gradients.

    Weight each by the number of examples or tokens that its loss is the mean of, and the result
    is the gradient of the whole batch. A None gradient counts as zero. Pass the accumulator to an
    optimizer's `step` in place of the gradients, or take them out with `pop`. An array under
    several names is summed once, and comes out as one array under those names.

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
        #: How often it has been emptied, which seeds the rounding noise.
        self._rounds = 0
        self._reset()

    def _reset(self) -> None:
        #: Plain float32 sums are ordinary arrays, which one launch serves. Others are in the store.
        self._totals: dict[_Names, Array] = {}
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
        earlier = {name: total for names, total in self._all_sums().items() for name in names}
        for name in arrays.keys() & earlier.keys():
            (device, grad), total = arrays[name], earlier[name]
            check_addable(name, grad, total)
            if not (
                device is total.device if isinstance(total, GradientSum) else device.holds(total)
            ):
                raise ValueError(f"gradient {name!r} is on {device}, and was elsewhere before")
        if weight:  # An empty micro-batch's mean loss, and so its gradient, is often NaN.
            self._accumulate(_by_array(arrays), weight)
        self._names = tree.rebuild(grads, iter(names))
        self.count += 1
        self.weight += weight

    def _layout(self, array: Array) -> SumLayout:
        is_small = size_of(array) < DEFAULT_OPTIONS["min_size"]
        return self._store.layout(tuple(array.shape), dtype_name(array), is_small)

    def _accumulate(self, arrays: Mapping[_Names, tuple[Device, Array]], weight: float) -> None:
        store = self._store
        if store.format == "fp32" and store.offload is None:
            accumulate(self._totals, arrays, weight)
            return
        store.allocate((names, names[0], on, self._layout(x)) for names, (on, x) in arrays.items())
        for names, (_, grad) in arrays.items():
            store.sums[names].add(grad, weight, noise_key(0, f"{names[0]}/gradient"), self._rounds)

    def _all_sums(self) -> dict[Any, Any]:
        """Return the arrays or `GradientSum`s that have been added to, by their names."""
        return {names: it for names, it in self._store.sums.items() if it.count} | self._totals

    def _sums(self, params: Mapping[str, Array] | None = None) -> Tree:
        """Return the tree of sums: arrays, `GradientSum`s, and None where nothing has been added.

        A name has several sums to add up if it shared its array in only some micro-batches. A step
        adds up a tied weight's different gradients, so one name for each of `params` then takes
        the shared sum.
        """
        if not self.weight:
            raise ValueError("nothing with a weight above 0 has been added")
        sums = self._all_sums()
        counts = collections.Counter(name for names in sums for name in names)
        parts: dict[str, list[Any]] = collections.defaultdict(list)
        for names, total in sums.items():
            takers = names
            if params and params.keys() >= set(names) and max(map(counts.__getitem__, names)) > 1:
                weights = locate_gradients({name: params[name] for name in names}, self._backend)
                takers = {identity(*it) or name: name for name, it in weights.items()}.values()
            for name in takers:
                parts[name].append(total)
        names = tree.flatten(self._names).values()
        return tree.rebuild(self._names, (_add_up(parts[name]) for name in names))

    def _empty(self) -> None:
        sums = self._store.sums
        for unused in [
            key for key, it in sums.items() if not it.count and len(cast(_Names, key)) > 1
        ]:
            del sums[unused]  # Those names may never share an array again.
        self._rounds += 1
        self._reset()

    def pop(self) -> Tree:
        """Return the weighted mean, as a tree like those added, and empty the accumulator."""
        sums, factor = self._sums(), 1 / self.weight
        leaves = tree.flatten(sums).values()
        distinct = {id(it): it for it in leaves}
        means = {
            key: it.decode(factor) for key, it in distinct.items() if isinstance(it, GradientSum)
        }
        arrays = {key: it for key, it in distinct.items() if key not in means}
        means |= zip(arrays, scale_gradient(list(arrays.values()), factor, backend=self._backend))
        self._empty()
        return tree.rebuild(sums, (means[id(it)] for it in leaves))

    def __getstate__(self) -> dict[str, Any]:
        store = self._store
        decoded = {names: it.decode() for names, it in store.sums.items() if it.count}
        options = store.format, *(store.offload or (None, None))
        return vars(self) | {"_store": options, "_totals": decoded | self._totals}

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields, backend = upgrade_fields(self, state), chosen_backend(state.get("_backend"))
        vars(self).update(fields, _store=GradientStore(*fields["_store"]), _totals={})
        totals = fields["_totals"].items()
        self._accumulate({names: (device_of(x, backend), x) for names, x in totals}, 1.0)
