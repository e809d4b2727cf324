"""Encodes and decodes a parameter's state, and converts it between formats and devices."""

import dataclasses
import functools
from collections.abc import Callable, Mapping

from ..arrays import Array, Scalar, pieces, write_run
from ..kernels.kernel import Buffer, Kernel
from ..kernels.ops import Ops
from ..quantization.formats import RESIDUAL, Sparse, factor_shape
from ..quantization.state_encoding import StateEncoding
from ..runtime.batches import run_one
from ..runtime.device import Device
from ..runtime.offload import wait_for_writers
from ..runtime.sparse import Entries, overlay, true_indices
from .layout import SPARSE, StateLayout, format_name
from .param_state import ParamState

#: Gives each state's values for row-major elements [start, stop).
ValueReader = Callable[[int, int], Mapping[str, Array]]
#: The elements that are converted at a time: a multiple of every format's block.
PIECE = 1 << 18


def zero_arrays(device: Device, layout: StateLayout) -> dict[str, Array]:
    """Return the arrays of a state that is all zeros, which in every format are zeros too."""
    return {name: device.zeros(*spec) for name, spec in layout.arrays.items()}


@functools.cache
def codec_kernel(coded: StateEncoding, encode: bool) -> Kernel:
    """Return the kernel that converts between the stored arrays and each state's "NAME_value"."""

    def function(
        ops: Ops, inputs: Mapping[str, Array], _: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        if encode:
            return coded.encode(ops, {name: inputs[f"{name}_value"] for name in coded.states})
        return {f"{name}_value": value for name, value in coded.decode(ops, inputs).items()}

    plain = Buffer(coded.dtype, access="read" if encode else "write")
    buffers = {f"{name}_value": plain for name in coded.states}
    if encode:
        shared = dataclasses.replace(plain, per="block")
        buffers |= {f"{name}_value": shared for name in coded.scalars}
    for name, buffer in coded.buffers.items():
        buffers[name] = dataclasses.replace(buffer, access="write" if encode else "read")
    name = f"{'encoding' if encode else 'decoding'} {coded.format}"
    return Kernel(name, function, buffers, coded.block)


def decode_range(device: Device, state: ParamState, start: int, stop: int) -> dict[str, Array]:
    """Decode elements [start, stop) of a state that is on `device`, into new vectors."""
    coded = state.encoding.moments_only
    if state["format"] == SPARSE:
        zeros = device.zeros(stop - start, "float32")
        return {
            name: device.copy(overlay(device, Entries(state["indices"], state[name]), start, zeros))
            for name in coded.states
        }
    first = start // coded.block * coded.block
    arrays = {f"{name}_value": device.zeros(stop - first, coded.dtype) for name in coded.states}
    for name, buffer in coded.buffers.items():
        begin, end = buffer.length(first, coded.block), buffer.length(stop, coded.block)
        arrays[name] = state[name][begin:end] if end > begin else state[name]
    if coded.states:
        run_one(device, codec_kernel(coded, False), arrays, stop - first)
    return {
        name: arrays[f"{name}_value"][start - first :] if start > first else arrays[f"{name}_value"]
        for name in coded.states
    }


def significant(
    device: Device, coded: StateEncoding, values: Mapping[str, Array], limit: float
) -> Array:
    """Return the mask of the elements that sparse state keeps: those with a state above `limit`."""
    xp = device.xp
    sizes = (
        xp.sqrt(values[name]) if moment.is_square else xp.abs(values[name])
        for name, moment in coded.states.items()
    )
    return functools.reduce(xp.logical_or, (size > limit for size in sizes))


def encode_arrays(device: Device, layout: StateLayout, source: ValueReader) -> dict[str, Array]:
    """Encode a state's arrays piece by piece, rounding to nearest. A residual and any factors are zero."""
    xp, coded, format, size = device.xp, layout.encoding.moments_only, layout.format, layout.size
    arrays = zero_arrays(device, layout)
    parts: dict[str, list[Array]] = {name: [] for name in arrays}
    for start, stop in pieces(size if coded.states else 0, PIECE):
        given = source(start, stop)
        values = {
            name: xp.astype(device.to_device(given[name]), getattr(xp, coded.dtype), copy=False)
            if name in given
            else device.zeros(stop - start, coded.dtype)
            for name in coded.states
        }
        if isinstance(format, Sparse):
            mask = significant(device, coded, values, format.threshold)
            parts["indices"].append(true_indices(device, mask, start, size))
            for name, value in values.items():
                parts[name].append(value[mask])
            continue
        values |= {name: device.copy(values[name][:: coded.block]) for name in coded.scalars}
        piece = zero_arrays(device, StateLayout(format, coded.description, (stop - start,)))
        piece |= {f"{name}_value": value for name, value in values.items()}
        run_one(device, codec_kernel(coded, True), piece, stop - start)
        for name, buffer in coded.buffers.items():
            if device.writable(arrays[name]):
                write_run(xp, arrays[name], buffer.length(start, coded.block), piece[name])
            else:
                parts[name].append(piece[name])
    return {name: xp.concat(parts[name]) if parts[name] else arrays[name] for name in arrays}


def reusable_arrays(state: ParamState, layout: StateLayout) -> dict[str, Array]:
    """Return those of the state's arrays that `layout` can keep without conversion."""
    old, new = state.encoding, layout.encoding
    if SPARSE in (state.format, format_name(layout.format)):
        is_same = (state.format, old) == (format_name(layout.format), new)
        return state.arrays if is_same else {}
    alike = [name for name in (*new.states, *new.factors) if new.stores_alike(old, name)]
    names = {RESIDUAL, *(part for name in alike for part in new.buffers_of(name))}
    return {name: x for name, x in state.arrays.items() if name in names and name in new.buffers}


def convert_state(device: Device, state: ParamState, layout: StateLayout) -> ParamState:
    """Return the state on `device` and in `layout`, without its extras, sharing what arrays it can."""
    reused = {name: device.to_device(x) for name, x in reusable_arrays(state, layout).items()}
    if all(name in reused for name in state.arrays.keys() & layout.arrays.keys()):
        added = {n: device.zeros(*spec) for n, spec in layout.arrays.items() if n not in reused}
        return ParamState(state.header | layout.header, **reused, **added)
    origin = state.device() or device

    def source(start: int, stop: int) -> dict[str, Array]:
        with origin.guard():
            values = decode_range(origin, state, start, stop)
            if layout.format == "fp64":
                return values
            # The values are narrowed before they move, as `device` may have no float64.
            xp = origin.xp
            return {name: xp.astype(x, xp.float32, copy=False) for name, x in values.items()}

    with device.guard():
        arrays = encode_arrays(device, layout, source) | reused
        for name in layout.encoding.factors.keys() & state.encoding.factors.keys():
            arrays[name] = device.xp.astype(device.to_device(state[name]), arrays[name].dtype)
    return ParamState(state.header | layout.header, **arrays)


def decode_state(state: ParamState, backend: str | None = None) -> dict[str, Array]:
    """Return each state as a new float array of the parameter's shape, or one that broadcasts to it."""
    device = state.device(backend)
    if device is None:
        return {}
    wait_for_writers(state.arrays.values())
    with device.guard():
        values = decode_range(device, state, 0, state.size)
        shapes = dict.fromkeys(values, state.shape)
        for name, factor in state.encoding.factors.items():
            values[name] = device.copy(state[name])
            shapes[name] = factor_shape(factor.per, state.shape)
        return {name: device.xp.reshape(x, shapes[name]) for name, x in values.items()}
