"""Imports one parameter's entries of a torch state dict, and keeps what wrappers add to them."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from ...core.errors import CheckpointError
from ...core.options import StateConfig
from ...core.quantization.rounding import noise_key
from ...core.rules.hyperparameters import export_hyperparameters, split_plain_values
from ...core.rules.rule import Rule
from ...core.runtime.device import Device, device_of
from ...core.state.layout import StateLayout
from ...core.state.param_state import HEADER, ParamState, new_state
from ...core.state.state_dict import (
    check_header,
    check_state,
    restore_state,
)
from ...core.step.inputs import GroupConfig
from ..distributed.sharding import (
    to_local,
)
from ..importers.migrate import import_foreign_state
from ..importers.origins import is_foreign_key
from ..meta_tensors import is_meta_or_fake, meta_state
from ..parameters import describe_parameter
from . import casts, dcp
from .elements import encode_floats
from .exported import OffloadedTensor
from .layouts import local_state


def copy_extras(entries: Mapping[str, Any], param: Any) -> dict[str, Any]:
    """Copy a wrapper's entries onto the parameter's device."""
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


def _import_own(
    name: str,
    entries: Mapping[str, Any],
    param: Any,
    layout: StateLayout,
    device: Device,
    version: int | None,
) -> ParamState:
    """Import entries that slimstep wrote, in any layout."""
    entries = {key: x.detach() if type(x) is OffloadedTensor else x for key, x in entries.items()}
    check_header(name, stored := ParamState(entries))
    stored = dcp.without_stale_arrays(name, stored, list(layout.arrays))
    if version in (1, 2) and casts.has_bits(stored):
        raise CheckpointError(
            f"the scales of {name!r} were read into integers; give dcp.load the result of "
            "get_optimizer_state_dict, not of optimizer.state_dict()"
        )
    state = local_state(name, casts.restore_dtypes(name, stored), param, device)
    check_state(name, state)
    casts.undo_underflow(state, stored)
    state = restore_state(encode_floats(device, state, layout), device, layout, shared=False)
    return add_extras(state, copy_extras(stored.extras, param))


@torch.inference_mode(False)  # State that is made in that mode cannot be written outside it.
@torch.no_grad()
def import_param_state(
    name: str,
    param: Any,
    rule: Rule,
    group: Mapping[str, Any],
    state_config: StateConfig,
    seed: int,
    version: int | None,
    entries: Any,
) -> Any:
    """Return a checked state in the parameter's format, on its device or, if offloaded, the host.

    `version` is the format version of the stored group, or None for another library's. Arrays that
    need no conversion are still those of `entries`. A wrapper's entries alone come back as a dict.
    """
    if not isinstance(entries, Mapping):
        raise CheckpointError(f"the state of {name!r} is {type(entries).__name__}; expected a dict")
    if version and is_only_extras(entries):
        return copy_extras(entries, param)
    part, hyperparameters = to_local(param), export_hyperparameters(rule, group)
    static = split_plain_values(rule, hyperparameters).static
    layout = describe_parameter(name, param).layout(GroupConfig(rule, static, state_config))
    key = noise_key(seed, name)
    if is_meta_or_fake(part):
        step = entries.get("step", 0)
        step = 0 if torch.is_tensor(step) and is_meta_or_fake(step) else int(step)
        return meta_state(part, layout, step, key)
    device = device_of(part, None, f"parameter {name!r}")
    device = device.host if state_config.offload else device
    if "format" not in entries:
        step, arrays = import_foreign_state(name, entries, param, rule, group, layout, device)
        extras = {key: x for key, x in entries.items() if not is_foreign_key(key)}
        return add_extras(new_state(layout, arrays, key, step), copy_extras(extras, param))
    # FSDP1's state has neither of these, and DCP's has no shape.
    decoded = {"shape": list(param.shape), "key": key} | dcp.decode_header(entries)
    try:
        return _import_own(name, decoded, param, layout, device, version)
    except CheckpointError as error:
        if dcp.is_dcp_form(entries):
            raise CheckpointError(f"{error}. {dcp.ADVICE}") from None
        raise
