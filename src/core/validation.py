"""Checks on records that come from outside, before a kernel or an optimizer relies on them."""

import math
from collections.abc import Mapping

from .arrays import Array, dtype_name, pieces
from .errors import CheckpointError
from .formats import FORMATS, parse_states
from .records import (
    SPARSE,
    Record,
    arrays_of,
    encoding_of,
    expected_arrays,
    extras_of,
    read,
    site_of_record,
    size_of_record,
)

#: NumPy's limit, and the largest size whose indices fit int64.
_MAX_DIMENSIONS, _MAX_SIZE = 64, 2**62


def is_count(value: object, limit: int = 2**63) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and 0 <= value < limit


def check_header(name: str, record: object) -> None:
    if not isinstance(record, Mapping):
        raise CheckpointError(f"the state of {name!r} is {type(record).__name__}; wanted a dict")
    shape, format, states = record.get("shape"), record.get("format"), record.get("states")
    valid = {
        "step": is_count(record.get("step")),
        "key": is_count(record.get("key"), 2**30),
        "format": isinstance(format, str) and (format == SPARSE or format in FORMATS),
        "shape": isinstance(shape, (list, tuple))
        and len(shape) <= _MAX_DIMENSIONS
        and all(map(is_count, shape))
        and math.prod(shape) < _MAX_SIZE,
        "states": isinstance(states, str),
        "home": isinstance(record.get("home", ""), str),
    }
    for field, good in valid.items():
        if not good:
            raise CheckpointError(f"the state of {name!r} has a bad {field}: {record.get(field)!r}")
    try:
        parse_states(states)
    except ValueError as error:
        raise CheckpointError(f"the state of {name!r}: {error}") from None


def check_forms(
    name: str, record: Record, forms: Mapping[str, tuple[tuple[int, ...], str]]
) -> None:
    """Check arrays, given by shape and dtype, against what the record's header implies."""
    entries = math.prod(forms["indices"][0]) if "indices" in forms else 0
    wanted = expected_arrays(record["format"], record["states"], size_of_record(record), entries)
    if forms.keys() != wanted.keys():
        raise CheckpointError(
            f"the state of {name!r} has the arrays {list(forms)}; wanted {list(wanted)}"
        )
    for part, (length, dtype) in wanted.items():
        if forms[part] != ((length,), dtype):
            raise CheckpointError(
                f"array {part!r} in the state of {name!r} has shape {forms[part][0]} and dtype "
                f"{forms[part][1]}; wanted ({length},) and {dtype}"
            )


def check_arrays(name: str, record: Record) -> None:
    """Check the shapes and dtypes of a record's arrays."""
    forms = {}
    for part, array in arrays_of(record).items():
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise CheckpointError(f"{part!r} in the state of {name!r} is not an array")
        forms[part] = (tuple(array.shape), dtype_name(array))
    check_forms(name, record, forms)


def check_values(name: str, record: Record) -> None:
    """Check that the state decodes to finite values, with no negative magnitude."""
    site = site_of_record(record)
    if site is None:
        return
    xp, size, coded = site.xp, size_of_record(record), encoding_of(record)

    def require(condition: Array, fault: str) -> None:
        if not bool(xp.all(condition)):
            raise CheckpointError(f"the state of {name!r} holds {fault}")

    def check(values: Mapping[str, Array]) -> None:
        for part, state in coded.states.items():
            require(xp.isfinite(values[part]), f"a NaN or an infinity in {part!r}")
            if state.kind != "average":
                require(values[part] >= 0, f"a negative value in {part!r}")

    with site.entered():
        if record["format"] != SPARSE:
            for start, stop in pieces(size, 1 << 20):
                check(read(site, record, start, stop))
            return
        indices = record["indices"]
        require((indices >= 0) & (indices < size), "an index out of range")
        if indices.shape[0] > 1:
            require(indices[1:] > indices[:-1], "indices out of order")
        check(record)


def check_no_extras(name: str, record: Record) -> None:
    if extras := extras_of(record):
        raise CheckpointError(
            f"the state of {name!r} has {list(extras)}, which its format has no place for"
        )


def check_record(name: str, record: Record) -> None:
    check_header(name, record)
    check_no_extras(name, record)
    check_arrays(name, record)
    check_values(name, record)
