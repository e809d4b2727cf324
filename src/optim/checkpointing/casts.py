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


def fragile_arrays(encoding: StateEncoding) -> set[str]:
    """The float32 arrays by block, whose rounding would spoil codes that the cast left alone.

    The scale of an int8 ratio is not among them: it is near 0.01 for gradients of any size.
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


def protect(encoding: StateEncoding, arrays: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The arrays with the fragile ones in float64, which DCP converts to and from without loss."""
    fragile = fragile_arrays(encoding)
    return {n: x.double() if n in fragile and not x.is_mps else x for n, x in arrays.items()}


def restore_dtypes(name: str, state: ParamState) -> ParamState:
    """A state in any layout, with float32 again wherever its format has that."""
    encoding, buffers = state.encoding, state.encoding.buffers
    cast: dict[str, Any] = {
        part: x
        for part, x in state.arrays.items()
        if part in buffers
        and buffers[part].held_as == "float32"
        and getattr(x, "dtype", None) in (torch.float16, torch.bfloat16, torch.float64)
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
    return ParamState(state | {part: x.float() for part, x in cast.items()})


def undo_underflow(state: ParamState, stored: Mapping[str, Any]) -> None:
    """Raise each magnitude that became zero beside an average that did not: its step would be huge."""
    for name, average in state.encoding.states.items():
        reference = average.relative_to
        if reference and state.format == "fp32" and stored[reference].dtype == torch.float16:
            state[reference] = state[reference].masked_fill(
                (state[reference] == 0) & (state[name] != 0), _UNDERFLOW
            )
