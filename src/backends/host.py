"""NumPy arrays, through which values pass between libraries."""

import contextlib
import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from ..core.arrays import ITEM_BYTES, Array, dtype_name
from ..core.errors import Unavailable
from ..core.runtime.backend import ColumnFingerprint, DeviceId, Layout, Scan


def ignore_float_errors(device: DeviceId) -> contextlib.AbstractContextManager[Any]:
    """Kernels compute with non-finite values and then discard them."""
    return np.errstate(all="ignore")


def bfloat16() -> Any:
    try:
        import ml_dtypes
    except ImportError:
        raise Unavailable("NumPy needs the package ml_dtypes to hold bfloat16") from None
    return ml_dtypes.bfloat16


def by_attributes(address: Callable[[Array], int], *names: str) -> ColumnFingerprint:
    """Return a fingerprint of these attributes. A list per attribute is quicker than a tuple per array."""
    getters = list(map(operator.attrgetter, names))
    return ColumnFingerprint(
        lambda arrays: Scan([list(map(it, arrays)) for it in getters], list(map(address, arrays)))
    )


def reinterpret(array: Array, dtype: Any) -> Array:
    return array.view(dtype)


def exact_overlap(
    address: Callable[[Array], int], layout: Callable[[Array], Layout]
) -> Callable[[Array, Array], bool]:
    """NumPy's test for shared elements, on views that describe the memory and never read it."""

    def outline(array: Array, origin: int) -> Any:
        interface = {
            "version": 3,
            "data": (address(array) - origin + 2**47, True),
            "shape": tuple(array.shape),
            "strides": layout(array).strides,
            "typestr": f"<i{ITEM_BYTES[dtype_name(array)]}",
        }
        return np.asarray(types.SimpleNamespace(__array_interface__=interface))

    return lambda a, b: bool(np.shares_memory(outline(a, address(a)), outline(b, address(a))))
