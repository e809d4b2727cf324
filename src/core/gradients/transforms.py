"""Gradient utilities. Each takes one array or a tree, on any mix of devices; None leaves pass."""

import functools
from collections.abc import Callable, Hashable, Mapping

from .. import tree
from ..arrays import Array, Scalar
from ..checks import as_float, as_limit, float_dtype
from ..errors import warn
from ..kernels.kernel import Buffer, Kernel
from ..kernels.norms import rescaled
from ..kernels.ops import SCALARS, Ops
from ..runtime.device import Device, chosen_backend, device_of, guard_all
from ..runtime.memory import check_disjoint, identity, written_extent
from ..tree import Tree
from .kernels import round_for_storage
from .norm import (
    GradientNorm,
    clip_factor,
    format_names,
    grad_stats,
    group_tensors,
    nonfinite_names,
)


@functools.cache
def scale_kernel(dtype: str) -> Kernel:
    def function(
        ops: Ops, inputs: Mapping[str, Array], scalars: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        return {
            "grad": round_for_storage(ops, rescaled(ops, inputs["grad"], scalars["factor"]), dtype)
        }

    return Kernel(f"scaling {dtype}", function, {"grad": Buffer(dtype, role="gradient")})


@functools.cache
def clip_kernel(dtype: str) -> Kernel:
    def function(
        ops: Ops, inputs: Mapping[str, Array], scalars: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        x, low, high = inputs["grad"], scalars["low"], scalars["high"]
        return {
            "grad": round_for_storage(
                ops, ops.where(x < low, low, ops.where(x > high, high, x)), dtype
            )
        }

    return Kernel(f"clipping {dtype}", function, {"grad": Buffer(dtype, role="gradient")})


def locate_gradients(grads: Tree, backend: str | None = None) -> dict[str, tuple[Device, Array]]:
    """Return a tree's arrays by name, each with its device. Raise unless all are floats."""
    arrays = {}
    for name, grad in tree.flatten(grads).items():
        if grad is not None:
            arrays[name] = device_of(grad, chosen_backend(backend), f"gradient {name!r}"), grad
            float_dtype(grad, f"gradient {name!r}")
    return arrays


def array_key(device: Device, array: Array) -> Hashable:
    """Return a key that is equal for one array under several names, as a tied weight's gradient is."""
    return (not device.entries(array) and identity(device, array)) or id(array)


class _UniqueGradients:
    """A tree's arrays, with one that appears under several names taken once."""

    def __init__(self, grads: Tree, backend: str | None) -> None:
        self._grads = grads
        self._owners: dict[str, str] = {}
        self._arrays: dict[str, tuple[Device, Array]] = {}
        seen: dict[Hashable, str] = {}
        for name, (device, array) in locate_gradients(grads, backend).items():
            same = None if device.entries(array) else identity(device, array)
            self._owners[name] = seen.setdefault(same, name) if same else name
            if self._owners[name] == name:
                self._arrays[name] = device, array
        self._devices = [device for device, _ in self._arrays.values()]

    def grad_stats(self) -> GradientNorm:
        with guard_all(self._devices):
            return grad_stats(self._arrays)

    def transform(self, kernel_for: Callable[[str], Kernel], **scalars: float) -> Tree:
        for name, (device, array) in self._arrays.items():
            if device.entries(array):
                raise TypeError(f"gradient {name!r} is sparse; use the optimizer's max_grad_norm")
        extents = [
            (span, name, device, array)
            for name, (device, array) in self._arrays.items()
            if (span := written_extent(device, array, f"gradient {name!r}"))
        ]
        check_disjoint(extents, "gradient")
        results = {}
        with guard_all(self._devices):
            for group in group_tensors(self._arrays, written=True):
                before = list(group.arrays)
                group.run(kernel_for(group.dtype), scalars)
                pairs = zip(group.names, before, group.arrays)
                results.update({name: new for name, old, new in pairs if new is not old})
        leaves = tree.flatten(self._grads)
        new = [results.get(self._owners.get(name, name), leaf) for name, leaf in leaves.items()]
        return tree.updated(self._grads, list(leaves.values()), new)


def global_norm(grads: Tree, *, backend: str | None = None) -> float:
    """Return the L2 norm of all the gradients together. It is finite whenever they are.

    Args:
        grads: An array, or a tree of arrays on any devices. None leaves are passed over.
        backend: A backend's name, or "portable" for no fused kernels. None goes by the arrays.

    Example:
        >>> import numpy as np, slimstep
        >>> slimstep.global_norm({"w": np.float32([3, 0]), "b": np.float32([4])})
        5.0
    """
    return float(_UniqueGradients(grads, backend).grad_stats().norm)


def is_finite(grads: Tree, *, backend: str | None = None) -> bool:
    """Return whether the gradients are free of NaNs and infinities.

    Args:
        grads: An array, or a tree of arrays on any devices. None leaves are passed over.
        backend: A backend's name, or "portable" for no fused kernels. None goes by the arrays.

    Example:
        >>> import numpy as np, slimstep
        >>> slimstep.is_finite([np.float32([1, 2]), np.float32([np.nan])])
        False
    """
    return not _UniqueGradients(grads, backend).grad_stats().nonfinite


def scale_gradient(grads: Tree, scale: float, *, backend: str | None = None) -> Tree:
    """Multiply the gradients by a number, in place where they are writable.

    Args:
        grads: An array, or a tree of arrays on any devices. None leaves are passed over.
        scale: The factor.
        backend: A backend's name, or "portable" for no fused kernels. None goes by the arrays.

    Returns:
        The gradients, with new arrays in place of any that cannot be written.

    Example:
        >>> import numpy as np, slimstep
        >>> slimstep.scale_gradient(np.float32([1, 2]), 0.5).tolist()
        [0.5, 1.0]
    """
    return _UniqueGradients(grads, backend).transform(scale_kernel, factor=as_float(scale, "scale"))


def clip_by_norm(grads: Tree, max_norm: float, *, backend: str | None = None) -> Tree:
    """Scale the gradients down to a global norm, in place where they are writable.

        g ← g · min(1, max_norm / ‖g‖)

    Gradients that are not finite come back unchanged, with a warning, for the optimizer or a loss
    scaler to deal with. An optimizer's `max_grad_norm` clips inside the step, which is cheaper.

    Args:
        grads: An array, or a tree of arrays on any devices. None leaves are passed over.
        max_norm: The largest L2 norm of all the gradients together.
        backend: A backend's name, or "portable" for no fused kernels. None goes by the arrays.

    Returns:
        The gradients, with new arrays in place of any that cannot be written.

    Example:
        >>> import numpy as np, slimstep
        >>> slimstep.clip_by_norm(np.float32([6, 8]), 5.0).tolist()
        [3.0, 4.0]
    """
    limit = as_limit(max_norm, "max_norm")
    if limit < 0:
        raise ValueError(f"max_norm must be at least 0, got {limit}")
    leaves = _UniqueGradients(grads, backend)
    stats = leaves.grad_stats()
    if stats.nonfinite:
        warn(
            f"gradient {format_names(nonfinite_names(stats.totals))} is not finite; nothing was clipped"
        )
    if stats.nonfinite or stats.norm <= limit:
        return grads
    return leaves.transform(scale_kernel, factor=clip_factor(SCALARS, stats.norm, limit))


def clip_by_value(
    grads: Tree, min_value: float, max_value: float, *, backend: str | None = None
) -> Tree:
    """Clamp each element of the gradients, in place where they are writable. A NaN stays a NaN.

    Args:
        grads: An array, or a tree of arrays on any devices. None leaves are passed over.
        min_value: The lower bound.
        max_value: The upper bound.
        backend: A backend's name, or "portable" for no fused kernels. None goes by the arrays.

    Returns:
        The gradients, with new arrays in place of any that cannot be written.

    Example:
        >>> import numpy as np, slimstep
        >>> slimstep.clip_by_value(np.float32([-3, 0.5, 3]), -1.0, 1.0).tolist()
        [-1.0, 0.5, 1.0]
    """
    low, high = as_limit(min_value, "min_value"), as_limit(max_value, "max_value")
    if low > high:
        raise ValueError(f"min_value {low} is above max_value {high}")
    return _UniqueGradients(grads, backend).transform(clip_kernel, low=low, high=high)
