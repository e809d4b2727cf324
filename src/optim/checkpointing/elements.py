"""State laid out by element, so that a checkpoint can be resharded along any dimension.

Each state is decoded into floats. Encoding those again would choose other scales, so their low 12
bits carry the arrays that they were decoded from, and a run with the same sharding resumes exactly.
Any other run reads the floats, whose error from those bits is far below that of the codes.
"""

from collections.abc import Mapping

import torch

from ...core.arrays import pieces
from ...core.quantization.formats import RESIDUAL
from ...core.quantization.state_encoding import StateEncoding
from ...core.runtime.device import Device
from ...core.state.convert import PIECE, decode_range, decode_state, encode_arrays
from ...core.state.layout import StateLayout, array_specs
from ...core.state.param_state import ParamState

#: Values in the other formats are encoded again without loss.
_CARRIED = ("int8", "int4", "int2")
_BITS = 12
_TINY = torch.finfo(torch.float32).tiny


def _carried_arrays(encoding: StateEncoding, size: int) -> dict[str, dict[str, int]]:
    """Return the bytes of each array, for each state whose floats have room to carry its arrays."""
    forms, result = array_specs(encoding.format, encoding.description, (size,)), {}
    for name, format in encoding.formats.items():
        own = {
            part: forms[part][0] * getattr(torch, forms[part][1]).itemsize
            for part in encoding.buffers_of(name)
        }
        if format in _CARRIED and 0 < 8 * sum(own.values()) <= _BITS * size:
            result[name] = own
    return result


def _embed(values: torch.Tensor, data: torch.Tensor) -> None:
    """Write bytes into the floats' low bits: one into each float, and the rest as nibbles."""
    words = values.view(-1).view(torch.int32)
    first, rest = data[: len(words)], data[len(words) :]
    halves = torch.stack([rest & 15, rest >> 4], dim=1).view(-1)
    words &= -1 << _BITS
    words[: len(first)] |= first
    words[: len(halves)] |= halves.int() << 8


def _extract(values: torch.Tensor, count: int) -> torch.Tensor:
    words = values.view(torch.int32)
    halves = ((words[: 2 * max(count - len(words), 0)] >> 8) & 15).byte()
    return torch.cat([words[:count].byte(), halves[0::2] | (halves[1::2] << 4)])


def to_elements(state: ParamState) -> dict[str, torch.Tensor]:
    """Return each state as floats, and any residual, in the parameter's shape."""
    arrays = decode_state(state)
    for name, parts in _carried_arrays(state.encoding, state.size).items():
        _embed(arrays[name], torch.cat([state[part].view(torch.uint8) for part in parts]))
    if state.encoding.has_residual:
        arrays[RESIDUAL] = state[RESIDUAL].view(state.shape)
    return arrays


def from_elements(
    encoding: StateEncoding, arrays: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return a state that is laid out by element as flat float32 or float64 arrays."""
    flat = {name: x.reshape(-1) for name, x in arrays.items()}
    for name in flat.keys() & encoding.scalars:
        flat[name] = flat[name][:: encoding.block].contiguous()
    if RESIDUAL in flat and flat[RESIDUAL].is_floating_point():  # As FSDP1 needs it.
        flat[RESIDUAL] = flat[RESIDUAL].to(torch.int8)
    return flat


def encode_floats(device: Device, state: ParamState, layout: StateLayout) -> ParamState:
    """Encode a float32 state in an integer format, exactly if it carries its arrays. Others pass."""
    layout = layout._replace(states=state["states"])
    has_codes = any(it in _CARRIED for it in layout.encoding.formats.values())
    if state.format != "fp32" or not has_codes or not state.size:
        return state
    floats = {name: device.to_device(x) for name, x in state.arrays.items()}
    state = ParamState(state | floats)

    def source(start: int, stop: int) -> dict[str, torch.Tensor]:
        values = decode_range(device, state, start, stop)
        # A zero that carries bits reads as a subnormal number.
        return {name: x * (x.abs() >= _TINY) for name, x in values.items()}

    arrays = encode_arrays(device, layout, source)
    arrays |= {
        name: floats[name].clone() for name in floats.keys() & {RESIDUAL, *state.encoding.factors}
    }
    encoded = ParamState(state.header | layout.header | arrays)
    found, carried = ParamState(encoded), _carried_arrays(layout.encoding, state.size)
    for name, parts in carried.items():
        data = _extract(floats[name], sum(parts.values())).split(list(parts.values()))
        found.update({part: x.clone().view(arrays[part].dtype) for part, x in zip(parts, data)})
    for start, stop in pieces(state.size, PIECE):
        values = decode_range(device, found, start, stop)
        for name in carried:
            expected = floats[name][start:stop]
            if not torch.allclose(values[name], expected, 2.0 ** (_BITS - 22), _TINY):
                return encoded
    return found
