"""One parameter's state on its way into and out of a torch state dict."""

import copy
import math
from collections.abc import Mapping
from typing import Any

import torch

from ...core.errors import CheckpointError
from ...core.options import StateConfig
from ...core.quantization.formats import factor_shape, with_residual
from ...core.quantization.rounding import noise_key
from ...core.rules.hyperparameters import export_hyperparameters, split_plain_values
from ...core.rules.rule import Rule
from ...core.runtime.device import Device, device_of
from ...core.state.layout import SPARSE
from ...core.state.param_state import HEADER, ParamState, new_state
from ...core.state.state_dict import (
    check_arrays,
    check_header,
    check_state,
    export_state,
    restore_state,
)
from ...core.step.inputs import GroupConfig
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
from ..importers.migrate import import_foreign_state
from ..importers.origins import is_foreign_key
from ..meta_tensors import is_meta_or_fake, meta_state
from ..parameters import describe_parameter
from . import casts, dcp
from .elements import encode_floats, from_elements, to_elements
from .rows import Grid, export_dtype, from_rows, to_rows

#: Rows at least this wide list their scales at little cost.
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
    """FSDP1 joins and cuts tensors of one dtype by element, and expects ranks to agree on the rest."""
    dtype = getattr(torch, state.encoding.dtype)
    arrays = {name: x.to(dtype) for name, x in to_elements(state).items()}
    header = {"step": int(state["step"]), "format": _float_format(state), "states": state["states"]}
    return state.extras | header | arrays


def export_param_state(
    state: ParamState, param: Any, call: dcp.Call | None = None
) -> dict[str, Any]:
    """In the most compact layout that fits the parameter's sharding, and what DCP may do with it."""
    if state.encoding.factors:
        factors = {}
        for name, it in state.encoding.factors.items():
            like = factor_like(param, it.per)
            part = state[name].view(factor_shape(it.per, state.shape))
            factors[name] = join_shards(part, like, like.shape)
        others = export_param_state(_without_factors(state), param, call)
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
    is_better_flat = scaled and grid.width < _WIDE and not is_dtensor(param)
    if is_better_flat and not call:
        return flat | casts.protect(encoding, state.arrays)
    if is_better_flat and call and call.full_state_dict:
        sendable = {n: x.view(export_dtype(encoding.buffers[n])) for n, x in state.arrays.items()}
        return flat | casts.protect(encoding, sendable)
    rows = casts.protect(encoding, to_rows(grid, state))
    if is_better_flat:
        return others | {name: dcp.RowsOrFlat.of(x, state[name]) for name, x in rows.items()}
    return others | {
        name: join_shards(x, param, (whole.rows, x.shape[1])) for name, x in rows.items()
    }


def _local_state(name: str, state: ParamState, param: Any, device: Device) -> ParamState:
    """A state of slimstep's in any layout, as a flat one for this process's shard."""
    if factors := state.encoding.factors:
        others = _local_state(name, _without_factors(state), param, device)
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
    flat = all(getattr(x, "ndim", 1) == 1 and not is_dtensor(x) for x in arrays.values())
    for key, buffer in encoding.buffers.items() if flat else ():
        if getattr(arrays.get(key), "dtype", None) == export_dtype(buffer):
            arrays[key] = arrays[key].view(getattr(torch, buffer.held_as))
    if flat and shape == part.shape:
        return ParamState(header | arrays)
    if is_fsdp1(param):
        raise CheckpointError(
            f"the state of {name!r} is not for this slice of a model under FSDP1, which can only cut "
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
    return _local_state(name, state, param, device)


def copy_extras(entries: Mapping[str, Any], param: Any) -> dict[str, Any]:
    """Copies of a wrapper's entries, on the parameter's device."""
    return {
        key: x.to(param.device, copy=True) if torch.is_tensor(x) else copy.deepcopy(x)
        for key, x in entries.items()
    }


def is_only_extras(entries: object) -> bool:
    """Whether these entries are all a wrapper's, with no optimizer's state among them."""
    if not isinstance(entries, Mapping) or {"format", "states"} & entries.keys():
        return False
    return not any(map(is_foreign_key, entries.keys() - {"step"}))


def add_extras(state: ParamState, entries: Mapping[str, Any] | None) -> ParamState:
    """Give a state those of a wrapper's entries whose names it does not use itself."""
    for key, value in (entries or {}).items():
        if key not in HEADER and key not in state:
            state[key] = value
    return state


@torch.inference_mode(False)  # State that is made in that mode cannot be written outside it.
@torch.no_grad()
def import_param_state(
    name: str,
    entries: Any,
    param: Any,
    rule: Rule,
    group: Mapping[str, Any],
    state_config: StateConfig,
    seed: int,
) -> ParamState:
    """Checked state, in arrays of its own, in the parameter's format, on its device or the host."""
    if not isinstance(entries, Mapping):
        raise CheckpointError(f"the state of {name!r} is {type(entries).__name__}; expected a dict")
    part, hyperparameters = to_local(param), export_hyperparameters(rule, group)
    static = split_plain_values(rule, hyperparameters).static
    layout, key = (
        describe_parameter(name, param).layout(GroupConfig(rule, static, state_config)),
        noise_key(seed, name),
    )
    if is_meta_or_fake(part):
        step = entries.get("step", 0)
        step = 0 if torch.is_tensor(step) and is_meta_or_fake(step) else int(step)
        return meta_state(part, layout, step, key)
    device = device_of(part, None, f"parameter {name!r}")
    device = device.host if state_config.offload else device
    if "format" not in entries:
        step, arrays = import_foreign_state(name, entries, param, rule, group, layout, device)
        state = new_state(layout, arrays, key, step)
        extras = {key: x for key, x in entries.items() if not is_foreign_key(key)}
        return add_extras(state, copy_extras(extras, param))
    # FSDP1's state has neither of these, and DCP drops the empty shape of a scalar.
    header = {"shape": list(param.shape), "key": key}
    check_header(name, stored := ParamState(header | dcp.unflatten_header(entries)))
    state = _local_state(name, casts.restore_dtypes(name, stored), param, device)
    check_state(name, state)
    casts.undo_underflow(state, stored)
    encoded = encode_floats(device, state, layout)
    state = restore_state(encoded, device, layout, shared=encoded is state)
    return add_extras(state, copy_extras(stored.extras, param))
