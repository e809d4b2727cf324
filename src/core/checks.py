"""Validation of the numbers and arrays that users pass in."""

import math
from collections.abc import Mapping
from typing import Any

from .arrays import FLOATS, Array, dtype_name


class _NotANumberError(TypeError, ValueError):
    """torch raises ValueError for a tensor of several elements, and Python TypeError for a list."""


def is_count(value: object, limit: int = 2**63) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value < limit


def unwrap(value: Any) -> Any:
    """Return the Python value of a NumPy scalar or a one-element array, and anything else as it is."""
    is_single = hasattr(value, "item") and math.prod(getattr(value, "shape", (0,))) == 1
    return value.item() if is_single else value


def as_flag(value: Any, name: str) -> bool:
    """Convert True, False, 1 or 0, or an array of one, to a bool. As in torch, None is False."""
    if (flag := unwrap(value)) is not None and not (
        isinstance(flag, (int, float)) and flag in (0, 1)
    ):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(flag)


def as_items(value: Any) -> tuple[Any, ...] | None:
    """Return the items of a sequence, an array or a config file's list. None for anything else."""
    if isinstance(value, (str, bytes, Mapping)) or not hasattr(value, "__getitem__"):
        return None
    try:
        return tuple(value[index] for index in range(len(value)))
    except TypeError:  # An array with no dimensions.
        return None


def as_float(value: Any, name: str, least: float = -math.inf) -> float:
    """Convert a number or a one-element array to a finite float of at least `least`, or raise."""
    try:
        if isinstance(plain := unwrap(value), (str, bytes)):
            raise TypeError
        number = float(plain)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise _NotANumberError(f"{name} must be a number, got {value!r}") from None
    if not math.isfinite(number) or number < least:
        bound = f" and at least {least:g}" if least > -math.inf else ""
        raise ValueError(f"{name} must be finite{bound}, got {number}")
    return number


def as_limit(value: Any, name: str) -> float:
    """Convert a bound to a float, which may be infinite."""
    return float(value) if value in (math.inf, -math.inf) else as_float(value, name)


def float_dtype(array: Array, what: str) -> str:
    name = dtype_name(array)
    if name not in FLOATS:
        raise TypeError(f"{what} has dtype {name}; expected one of {', '.join(FLOATS)}")
    return name
