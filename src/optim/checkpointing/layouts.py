"""Chooses the layout of a state in a torch state dict, and reads any layout back as flat arrays."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ...core.errors import CheckpointError
from ...core.quantization.formats import factor_shape, with_residual
from ...core.runtime.device import Device
from ...core.state.layout import SPARSE
from ...core.state.param_state import ParamState
from ...core.state.state_dict import (
    check_arrays,
    export_state,
)
from ..distributed.sharding import (
    factor_like,
    is_dtensor,
    join_shards,
    shard_like,
    splits_rows_only,
    to_full,
    to_local,
)
from ..distributed.slices import is_fsdp1
from ..meta_tensors import is_meta_or_fake
from . import casts
from .elements import from_elements, to_elements
from .rows import Grid, export_dtype, from_rows, to_rows

#: The layout by rows repeats scales, which costs little for rows at least this wide.
_WIDE = 256
_FLOATS = ("fp32", "fp64")


def _float_format(state: ParamState) -> str:
    return "fp64" if state.format == "fp64" else "fp32"


def _without_factors(state: ParamState) -> ParamState:
    encoding = state.encoding
    states = encoding.moments_only.description
    entries = {name: x for name, x in state.items() if name not in encoding.factors}
    return ParamState(entries, states=with_residual(states) if encoding.has_residual else states)


def _local_factor(name: str, array: Any, per: str, param: Any) -> Any:
    like = factor_like(param, per)
    if not hasattr(array, "shape") or math.prod(array.shape) != like.numel():
        raise CheckpointError(f"the state of {name!r} has a factor that does not fit the parameter")
    return shard_like(array if is_dtensor(array) else array.reshape(like.shape), like).reshape(-1)


def _export_slice(state: ParamState) -> dict[str, Any]:
    """Export for FSDP1, which reshards tensors of one dtype and wants the rest equal on all ranks."""
    dtype = getattr(torch, state.encoding.dtype)
    arrays = {name: x.to(dtype) for name, x in to_elements(state).items()}
    header = {"step": int(state["step"]), "format": _float_format(state), "states": state["states"]}
    return state.extras | header | arrays


def export_param_state(state: ParamState, param: Any) -> dict[str, Any]:
    """Return a state's entries, in the most compact layout that fits the parameter's sharding."""
    if state.encoding.factors:
        factors = {}
        for name, it in state.encoding.factors.items():
            like = factor_like(param, it.per)
            part = state[name].view(factor_shape(it.per, state.shape))
            factors[name] = join_shards(part, like, like.shape)
        others = export_param_state(_without_factors(state), param)
        return others | {"states": state["states"]} | factors
    flat = export_state(state)
    if is_meta_or_fake(to_local(param)):
        return flat
    if is_fsdp1(param):
        return _export_slice(state)
    if state.format == SPARSE:
        return flat
    others = {name: x for name, x in flat.items() if name not in state.arrays}
    others["shape"] = list(param.shape)
    if not splits_rows_only(param):
        arrays = {
            name: join_shards(x, param, param.shape) for name, x in to_elements(state).items()
        }
        return others | {"format": _float_format(state)} | arrays
    encoding = state.encoding
    grid, whole = Grid.of(state.shape, encoding), Grid.of(param.shape, encoding)
    scaled = any(buffer.per == "block" for buffer in encoding.buffers.values())
    if scaled and grid.width < _WIDE and not is_dtensor(param):
        return flat | casts.as_bits(encoding, state.arrays)
    protect = casts.as_float64 if is_dtensor(param) else casts.as_bits
    rows = protect(encoding, to_rows(grid, state))
    return others | {
        name: join_shards(x, param, (whole.rows, x.shape[1])) for name, x in rows.items()
    }


def to_shardable(name: str, entries: Mapping[str, Any]) -> Mapping[str, Any]:
    """Lay out an unsharded parameter's exported entries as a sharded one's are: by rows."""
    if "shape" not in entries or entries["format"] == SPARSE:
        return entries
    state = _without_factors(ParamState(entries))
    if any(is_dtensor(x) or is_meta_or_fake(x) for x in state.arrays.values()):
        return entries
    arrays = casts.restore_dtypes(name, state).arrays
    if all(x.ndim == 1 for x in arrays.values()):
        arrays = to_rows(Grid.of(state.shape, state.encoding), arrays)
    return {**entries, **casts.as_float64(state.encoding, arrays)}


def local_state(name: str, state: ParamState, param: Any, device: Device) -> ParamState:
    """Return this process's shard of a stored state of any layout, as flat arrays."""
    if factors := state.encoding.factors:
        others = local_state(name, _without_factors(state), param, device)
        own = {
            key: _local_factor(name, state.get(key), it.per, param) for key, it in factors.items()
        }
        return ParamState(others | own, states=state["states"])
    arrays, part, shape, encoding = state.arrays, to_local(param), state.shape, state.encoding
    header = state.header | {"shape": list(part.shape)}
    is_by_element = state.format in _FLOATS and all(
        torch.is_tensor(x) and x.shape == param.shape for x in arrays.values()
    )
    if is_by_element and (shape == param.shape or is_fsdp1(param)):
        if param.ndim == 2 and param.shape[1] in (2, 3):
            # Scalars by row have this shape too, with a phase in the first column.
            for key in filter(arrays.__contains__, encoding.scalars):
                arrays[key] = to_full(arrays[key])[:, -1:].expand(param.shape)
        arrays = from_elements(encoding, {key: shard_like(x, param) for key, x in arrays.items()})
        return ParamState(header | arrays)
    if flat := all(getattr(x, "ndim", 1) == 1 for x in arrays.values()):
        arrays = {key: to_full(x) for key, x in arrays.items()}  # DCP may have sharded them.
    for key, buffer in encoding.buffers.items() if flat else ():
        if getattr(arrays.get(key), "dtype", None) == export_dtype(buffer):
            arrays[key] = arrays[key].view(getattr(torch, buffer.held_as))
    if flat and shape == part.shape:
        return ParamState(header | arrays)
    if is_fsdp1(param):
        raise CheckpointError(
            f"the state of {name!r} is not for this slice of a model under FSDP1, which only shards "
            "state that was saved under FSDP1, or by torch_state_dict()"
        )
    if shape != param.shape:
        raise CheckpointError(
            f"the checkpoint is another model's: {name!r} has shape {shape} there, "
            f"and {tuple(param.shape)} here"
        )
    if state.format == SPARSE or not all(hasattr(array, "ndim") for array in arrays.values()):
        raise CheckpointError(f"the state of {name!r} is in no layout that fits this parameter")
    if flat:
        check_arrays(name, ParamState(state | arrays))
        arrays = {key: device.to_device(x) for key, x in arrays.items()}
        arrays = to_rows(Grid.of(shape, encoding), arrays)
    if splits_rows_only(param) and all(array.ndim == 2 for array in arrays.values()):
        shards = {key: shard_like(array, param) for key, array in arrays.items()}
        return ParamState(header | from_rows(name, device, Grid.of(part.shape, encoding), shards))
    whole = {key: to_full(array) for key, array in arrays.items()}
    state = ParamState(state.header | from_rows(name, device, Grid.of(shape, encoding), whole))
    state = ParamState(state.header, format=_float_format(state), **to_elements(state))
    return local_state(name, state, param, device)
