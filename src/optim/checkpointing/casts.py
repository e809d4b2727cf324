"""Lets a state dict survive a trainer that casts its float32 tensors to 16 bits before saving."""

from collections.abc import Mapping
from typing import Any

import torch

from ...core.errors import CheckpointError
from ...core.quantization.codecs import Asymmetric
from ...core.quantization.state_encoding import StateEncoding
from ...core.state.param_state import ParamState

#: float16 rounds anything up to this to zero.
_UNDERFLOW = 2.0**-25
_OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)


def _fragile_arrays(encoding: StateEncoding) -> set[str]:
    """Return the per-block float32 arrays that a cast to 16 bits would ruin.

    The scale of an int8 ratio survives one: it is near 0.01 for gradients of any size.
    """
    ratios = {
        f"{name}_scale"
        for name in encoding.states
        if encoding.reference_state(name) in encoding.offsets
    }
    return {
        name
        for name, buffer in encoding.buffers.items()
        if (buffer.per, buffer.held_as) == ("block", "float32")
    } - {*ratios, *encoding.offsets.values()}


def as_bits(encoding: StateEncoding, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """View the fragile arrays as int32, which no cast touches and which takes no memory."""
    fragile = _fragile_arrays(encoding)
    return {name: x.view(torch.int32) if name in fragile else x for name, x in arrays.items()}


def as_float64(encoding: StateEncoding, arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Widen the fragile arrays. DCP converts by value when it reads a checkpoint into them."""
    fragile = _fragile_arrays(encoding)
    return {n: x.double() if n in fragile and not x.is_mps else x for n, x in arrays.items()}


def has_bits(state: ParamState) -> bool:
    """Whether `as_bits` has made any of a stored state's arrays."""
    arrays = map(state.get, _fragile_arrays(state.encoding))
    return any(getattr(x, "dtype", None) == torch.int32 for x in arrays)


def restore_dtypes(name: str, state: ParamState) -> ParamState:
    """Return a state of any layout with float32 again wherever its format has that."""
    encoding, buffers = state.encoding, state.encoding.buffers
    floats = {
        part: x
        for part, x in state.arrays.items()
        if part in buffers and buffers[part].held_as == "float32" and torch.is_tensor(x)
    }
    cast = {part: x for part, x in floats.items() if x.dtype in _OTHER_FLOATS}
    bits = {
        part: x.view(torch.float32)
        for part, x in floats.items()
        if x.dtype == torch.int32 and part in _fragile_arrays(encoding)
    }
    for moment in encoding.states:
        scale = cast.get(f"{moment}_scale")
        if (
            isinstance(encoding.codec(moment), Asymmetric)
            and scale is not None
            and scale.itemsize < 4
        ):
            raise CheckpointError(
                f"the state of {name!r} has int4 scales that were cast to {scale.dtype}, which lost "
                "their zero points; expected float32 or float64"
            )
    return ParamState(state | bits | {part: x.float() for part, x in cast.items()})


def undo_underflow(state: ParamState, stored: Mapping[str, Any]) -> None:
    """Raise each v that a cast made zero beside a non-zero m, whose step would be huge."""
    for name, average in state.encoding.states.items():
        reference = average.relative_to
        if reference and state.format == "fp32" and stored[reference].dtype == torch.float16:
            state[reference] = state[reference].masked_fill(
                (state[reference] == 0) & (state[name] != 0), _UNDERFLOW
            )
