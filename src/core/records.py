"""A record is one parameter's state: a plain dict, the same in memory and in a checkpoint.

Beside its arrays it holds "step", "format", "shape", "states" and "key"; docs/checkpoints.md
specifies them.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .arrays import Array, Scalar, bytes_of, pieces, write_run
from .execute import run_one
from .formats import Encoding, Sparse
from .indexing import Entries, index_dtype, overlay, true_indices
from .kernel import Buffer, Kernel
from .ops import Ops
from .site import Site, site_of

Record: TypeAlias = dict[str, Any]
#: Gives each state's values for row-major elements [start, stop).
Source = Callable[[int, int], Mapping[str, Array]]

SPARSE = "sparse"
HEADER = ("step", "format", "shape", "states", "key", "home")
#: A multiple of every format's block.
_PIECE = 1 << 18


def format_name(format: str | Sparse) -> str:
    return SPARSE if isinstance(format, Sparse) else format


@functools.lru_cache(256)
def encoding(format: str, states: str) -> Encoding:
    """The encoding of a record's arrays; a sparse record's values are plain float32."""
    return Encoding("fp32" if format == SPARSE else format, states)


def encoding_of(record: Record) -> Encoding:
    return encoding(record["format"], record["states"])


def size_of_record(record: Record) -> int:
    return int(math.prod(record["shape"]))


def arrays_of(record: Record) -> dict[str, Array]:
    names = _array_names(record["format"], record["states"]) if record else ()
    return {name: value for name, value in record.items() if name in names}


def extras_of(record: Mapping[str, Any]) -> dict[str, Any]:
    """What others have put in a record, as wrappers of torch's optimizers do."""
    names = _array_names(record["format"], record["states"])
    return {name: x for name, x in record.items() if name not in names and name not in HEADER}


@functools.lru_cache(256)
def _array_names(format: str, states: str) -> frozenset[str]:
    return frozenset(expected_arrays(format, states, 0))


def record_bytes(record: Record) -> int:
    return sum(map(bytes_of, arrays_of(record).values()))


def float32_bytes(record: Record) -> int:
    return 4 * size_of_record(record) * len(encoding_of(record).states)


def site_of_record(record: Record, backend: str | None = None) -> Site | None:
    """Where a record's arrays are, if it has any."""
    return next((site_of(array, backend) for array in arrays_of(record).values()), None)


def expected_arrays(
    format: str, states: str, size: int, entries: int = 0
) -> dict[str, tuple[int, str]]:
    """The length and dtype of each array of a record. A sparse one has `entries` of each."""
    coded = encoding(format, states)
    if format == SPARSE:
        return {"indices": (entries, index_dtype(size))} | dict.fromkeys(
            coded.states, (entries, "float32")
        )
    return {
        name: (buffer.length(size, coded.block), buffer.held_as)
        for name, buffer in coded.buffers.items()
    }


def zero_arrays(site: Site, format: str, states: str, size: int) -> dict[str, Array]:
    """State that is all zeros. In every format that is arrays of zeros."""
    return {name: site.zeros(*form) for name, form in expected_arrays(format, states, size).items()}


@functools.cache
def _codec_kernel(coded: Encoding, encode: bool) -> Kernel:
    def function(
        ops: Ops, inputs: Mapping[str, Array], _: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        if encode:
            return coded.encode(ops, {name: inputs[f"{name}_value"] for name in coded.states})
        return {f"{name}_value": value for name, value in coded.decode(ops, inputs).items()}

    plain = Buffer(coded.dtype, access="read" if encode else "write")
    buffers = {f"{name}_value": plain for name in coded.states}
    for name, buffer in coded.buffers.items():
        buffers[name] = Buffer(buffer.element, buffer.per, "write" if encode else "read")
    name = f"{'encoding' if encode else 'decoding'} {coded.format}"
    return Kernel(name, function, buffers, coded.block)


def read(site: Site, record: Record, start: int, stop: int) -> dict[str, Array]:
    """Decode elements [start, stop) of a record that is on `site`, into new vectors."""
    coded = encoding_of(record)
    if record["format"] == SPARSE:
        zeros = site.zeros(stop - start, "float32")
        return {
            name: site.copy(overlay(site, Entries(record["indices"], record[name]), start, zeros))
            for name in coded.states
        }
    first = start // coded.block * coded.block
    arrays = {f"{name}_value": site.zeros(stop - first, coded.dtype) for name in coded.states}
    for name, buffer in coded.buffers.items():
        begin, end = buffer.length(first, coded.block), buffer.length(stop, coded.block)
        arrays[name] = record[name][begin:end] if end > begin else record[name]
    if coded.states:
        run_one(site, _codec_kernel(coded, False), arrays, stop - first)
    return {
        name: arrays[f"{name}_value"][start - first :] if start > first else arrays[f"{name}_value"]
        for name in coded.states
    }


def significant(site: Site, coded: Encoding, values: Mapping[str, Array], limit: float) -> Array:
    """Where sparse state is kept: some average, or the root of some magnitude, exceeds `limit`."""
    xp = site.xp
    sizes = (
        xp.abs(values[name]) if state.kind == "average" else xp.sqrt(values[name])
        for name, state in coded.states.items()
    )
    return functools.reduce(xp.logical_or, (size > limit for size in sizes))


def build(
    site: Site, format: str | Sparse, states: str, size: int, source: Source
) -> dict[str, Array]:
    """Encode a record's arrays piece by piece, rounding to nearest."""
    xp, coded = site.xp, encoding(format_name(format), states)
    arrays = zero_arrays(site, format_name(format), states, size)
    parts: dict[str, list[Array]] = {name: [] for name in arrays}
    for start, stop in pieces(size if coded.states else 0, _PIECE):
        given = source(start, stop)
        values = {
            name: xp.astype(site.adopt(given[name]), getattr(xp, coded.dtype), copy=False)
            if name in given
            else site.zeros(stop - start, coded.dtype)
            for name in coded.states
        }
        if isinstance(format, Sparse):
            kept = significant(site, coded, values, format.threshold)
            parts["indices"].append(true_indices(site, kept, start, size))
            for name, value in values.items():
                parts[name].append(value[kept])
            continue
        piece = zero_arrays(site, format, states, stop - start)
        piece |= {f"{name}_value": value for name, value in values.items()}
        run_one(site, _codec_kernel(coded, True), piece, stop - start)
        for name, buffer in coded.buffers.items():
            if site.writable(arrays[name]):
                write_run(xp, arrays[name], buffer.length(start, coded.block), piece[name])
            else:
                parts[name].append(piece[name])
    return {name: xp.concat(parts[name]) if parts[name] else arrays[name] for name in arrays}


def converted(site: Site, record: Record, format: str | Sparse, states: str) -> Record:
    """The record on `site`, in this format and with these states. Arrays that can be are shared."""
    header = {name: record[name] for name in HEADER if name in record}
    if (record["format"], record["states"]) == (format_name(format), states):
        return header | {name: site.adopt(array) for name, array in arrays_of(record).items()}
    origin = site_of_record(record) or site

    def source(start: int, stop: int) -> dict[str, Array]:
        with origin.entered():
            values = read(origin, record, start, stop)
            if format == "fp64":
                return values
            xp = origin.xp  # They are narrowed here, as `site` may have no float64.
            return {name: xp.astype(x, xp.float32, copy=False) for name, x in values.items()}

    with site.entered():
        arrays = build(site, format, states, size_of_record(record), source)
    return header | {"format": format_name(format), "states": states} | arrays


def decoded(record: Record, backend: str | None = None) -> dict[str, Array]:
    """Each state as a new float array of the parameter's shape."""
    site = site_of_record(record, backend)
    if site is None:
        return {}
    with site.entered():
        values = read(site, record, 0, size_of_record(record))
        return {name: site.xp.reshape(x, tuple(record["shape"])) for name, x in values.items()}
