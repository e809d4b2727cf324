"""A backend for any array-API library that has no plugin: device ids, transfers, no kernels."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from array_api_compat import array_namespace, device, is_array_api_obj, is_dask_namespace, to_device

from ..core.arrays import Array, Namespace, dtype_name, mesh_sharding, size_of
from ..core.kernels.kernel import Kernel
from ..core.runtime.backend import Backend, DeviceId
from . import host

#: The parts of the array API standard that every step on the portable path uses.
_FUNCTIONS = (
    "abs arange asarray astype bool broadcast_to concat float32 full int32 isfinite max maximum "
    "min minimum ones reshape sqrt stack sum where zeros"
)
_ATTRIBUTES = {"device": device, "dtype": dtype_name, "shape": size_of}


def check_library(library: str, xp: Namespace, sample: Array) -> None:
    """Raise if a library lacks a part of the array API standard that slimstep needs."""
    missing = [f"{library}.{name}" for name in _FUNCTIONS.split() if not hasattr(xp, name)]
    for name, read in _ATTRIBUTES.items():
        try:
            read(sample)
        except AttributeError:
            missing.append(f"the attribute .{name} of an array")
    for name, keyword, call in () if missing else _keyword_calls(xp):
        try:
            call()
        except TypeError:
            missing.append(f"the argument {keyword}= of {library}.{name}")
    if missing:
        raise TypeError(
            f"{library} lacks parts of the array API standard that slimstep needs: "
            f"{', '.join(missing)}; convert its arrays to NumPy's or torch's"
        )


def _keyword_calls(xp: Namespace) -> list[tuple[str, str, Callable[[], Array]]]:
    one = xp.ones((1,), dtype=xp.float32)
    return [
        ("zeros", "device", lambda: xp.zeros((1,), dtype=xp.float32, device=None)),
        ("astype", "copy", lambda: xp.astype(one, xp.float32, copy=False)),
        ("sum", "dtype", lambda: xp.sum(one, dtype=xp.float32)),
    ]


@functools.cache
def generic_backend(library: str, xp: Namespace) -> Backend:
    """Devices are named after the library and numbered in the order that it lists them."""
    info = xp.__array_namespace_info__() if hasattr(xp, "__array_namespace_info__") else None
    natives = [native for native in (info.devices() if info else ()) if native is not None]

    def device_of(array: Array) -> DeviceId:
        native = device(array)
        if native is None:
            raise TypeError("the array is on no device; under jax.jit, use slimstep.jax")
        if sharding := mesh_sharding(array):
            native = _first_device(sharding)
        if native not in natives:
            natives.append(native)
        return DeviceId(library, natives.index(native))

    def to_host(array: Array) -> Any:
        try:
            return np.asarray(array)
        except (TypeError, ValueError, RuntimeError):
            return np.from_dlpack(array, device="cpu")

    def from_host(values: Any, id: DeviceId) -> Array:
        with context(id):
            return xp.asarray(np.array(values), device=natives[id.number])

    context = _outside_any_mesh if library == "jax" else host.ignore_float_errors
    move = _put_on_one_device if library == "jax" else to_device
    return Backend(
        name=library,
        accepts=lambda array: is_array_api_obj(array) and array_namespace(array) is xp,
        devices=lambda: [DeviceId(library, number) for number in range(len(natives))],
        device_of=device_of,
        to_host=to_host,
        from_host=from_host,
        transfer=lambda array, id: move(array, natives[id.number]),
        compile=_refuse_dask_weights if is_dask_namespace(xp) else None,
        bitcast=host.reinterpret if _can_reinterpret(xp) else None,
        context=context,
    )


def _first_device(sharding: Any) -> Any:
    """Where a sharded array is stepped, one tensor at a time, and where its state is kept."""
    if not sharding.is_fully_addressable:
        raise TypeError("the array is sharded over several processes; use slimstep.jax")
    return min(sharding.device_set, key=lambda it: it.id)


def _put_on_one_device(array: Array, native: Any) -> Array:
    """`to_device` would leave a mesh's Explicit axes in the array's type."""
    import jax

    return jax.device_put(array, jax.sharding.SingleDeviceSharding(native))


@contextlib.contextmanager
def _outside_any_mesh(id: DeviceId) -> Iterator[None]:
    """Under `jax.set_mesh`, no operation takes an array that is on one device."""
    import jax

    with contextlib.ExitStack() as stack:
        stack.enter_context(host.ignore_float_errors(id))
        if not jax.sharding.get_abstract_mesh().empty:
            stack.enter_context(jax.set_mesh(None))
        yield


def _refuse_dask_weights(kernel: Kernel, _: DeviceId) -> None:
    """Raise for a kernel that updates weights. Any other takes the portable path."""
    if any(kernel.buffers[name].role == "weight" for name in kernel.written):
        raise TypeError(
            "dask arrays cannot be stepped: they are lazy, so each step would add to the graph of "
            "the weights and compute all earlier steps again; step the result of `.compute()`"
        )


def _can_reinterpret(xp: Namespace) -> bool:
    try:
        return int(host.reinterpret(xp.ones(1, dtype=xp.float32), xp.int32)[0]) == 127 << 23
    except (AttributeError, TypeError):
        return False
