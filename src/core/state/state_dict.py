"""An optimizer's state as plain data, and the checks on reading it back."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from ..arrays import Array, dtype_name, pieces
from ..checks import is_count
from ..errors import CheckpointError
from ..quantization.formats import State, parse_format, parse_states
from ..rules.hyperparameters import default_hyperparameters, export_hyperparameters
from ..rules.rule import Rule
from ..runtime.device import Device, device_of
from ..runtime.offload import wait_for_writers
from .convert import convert_state, decode_range
from .layout import SPARSE, StateLayout, array_specs, encoding
from .param_state import ParamState

#: The version of the format that is written. Every earlier one is read.
VERSION = 3


def export_state(state: ParamState) -> dict[str, Any]:
    """The state as a plain dict, with its step count read. The arrays are shared, not copied."""
    wait_for_writers(state.arrays.values())
    return {**state, "step": int(state["step"]), "shape": list(state.shape)}


def copy_state(state: ParamState) -> dict[str, Any]:
    """As `export_state`, with copies of the arrays."""
    return export_state(state) | {part: device_of(x).copy(x) for part, x in state.arrays.items()}


class SavedGroup(NamedTuple):
    names: Sequence[str]
    rule: Rule
    #: Its hyperparameters, and any other plain values that are to be kept.
    options: Mapping[str, Any]


def export_state_dict(
    rule: Rule,
    values: Mapping[str, Any],
    step_count: int,
    states: Mapping[str, ParamState],
    groups: Sequence[SavedGroup] = (),
) -> dict[str, Any]:
    """An optimizer's state dict, which shares the arrays. `values` has the hyperparameters."""
    saved = [
        {
            "parameters": it.names,
            "options": {**it.options, **export_hyperparameters(it.rule, it.options)},
        }
        | ({} if it.rule is rule else {"rule": it.rule.name})
        for it in groups
    ]
    return {
        "version": VERSION,
        "rule": rule.name,
        "step_count": step_count,
        "hyperparameters": export_hyperparameters(rule, values),
        "parameters": {name: export_state(state) for name, state in states.items() if state},
    } | ({"groups": saved} if saved else {})


def stored_group(
    stored: Mapping[str, Any], origins: Collection[int], rule: Rule, what: str
) -> dict[str, Any]:
    """Return the saved options of some parameters, which must have shared one group of this rule."""
    groups = [stored["groups"][origin] for origin in origins]
    for group in groups:
        check_rule(rule, group.get("rule", stored["rule"]))
    if len(groups) > 1:
        raise CheckpointError(f"the parameters of {what} were saved in {len(groups)} groups")
    return dict(groups[0]["options"]) if groups else {}


def group_numbers(stored: Mapping[str, Any]) -> dict[str, int]:
    """The number of each parameter's group in a checkpoint, if it has groups."""
    groups = enumerate(stored.get("groups", ()))
    return {name: number for number, group in groups for name in group["parameters"]}


def check_version(version: Any) -> None:
    """Raise unless this release reads that version of the format."""
    if not is_count(version) or version == 0:
        raise CheckpointError(f"not a slimstep checkpoint: its version is {version!r}")
    if version > VERSION:
        raise CheckpointError(
            f"the checkpoint has format version {version}, and this slimstep reads up to "
            f"{VERSION}; upgrade slimstep"
        )


def check_rule(rule: Rule, name: object) -> None:
    """Raise unless a checkpoint's rule is this one."""
    if name != rule.name:
        raise CheckpointError(f"the checkpoint is of the rule {name!r}; expected {rule.name!r}")


def _is_group(group: object) -> bool:
    return (
        isinstance(group, dict)
        and isinstance(group.get("options"), dict)
        and isinstance(group.get("parameters"), list)
        and all(isinstance(name, str) for name in group["parameters"])
    )


def check_outline(state: object) -> None:
    """Check a state dict's structure, apart from its hyperparameters and its parameters' states."""
    if not isinstance(state, Mapping):
        raise CheckpointError(
            f"not a slimstep checkpoint: it is {type(state).__name__}, not a dict"
        )
    check_version(state.get("version"))
    parameters = state.get("parameters")
    valid = {
        "rule": isinstance(state.get("rule"), str),
        "step_count": is_count(state.get("step_count")),
        "hyperparameters": isinstance(state.get("hyperparameters"), Mapping),
        "parameters": isinstance(parameters, Mapping) and all(type(n) is str for n in parameters),
        "groups": isinstance(groups := state.get("groups", []), list)
        and all(map(_is_group, groups)),
    }
    for field, good in valid.items():
        if not good:
            raise CheckpointError(f"the checkpoint has no valid {field!r}")


def load_hyperparameters(rule: Rule, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's hyperparameters, or their defaults. The next step checks their ranges."""
    try:
        return export_hyperparameters(rule, {**default_hyperparameters(rule), **values})
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the checkpoint has a bad hyperparameter: {error}") from None


def restore_state(
    state: ParamState, device: Device | None, layout: StateLayout | None, shared: bool = True
) -> ParamState:
    """Return a checked state with arrays of its own, on `device` and in `layout` if those are given.

    `shared` says that the caller still holds the state's arrays, so they must be copied.
    """
    device, result = device or state.device(), ParamState(export_state(state))
    if device is None:
        return result
    if layout is not None:
        result = convert_state(device, result, layout._replace(states=state["states"]))
    for part, array in state.arrays.items():
        if shared and result.get(part) is array:
            result[part] = device.copy(array)
    return result


#: NumPy's limit, and the largest size whose indices fit int64.
_MAX_DIMENSIONS, _MAX_SIZE = 64, 2**62


def _is_format(text: str) -> bool:
    try:
        return text == SPARSE or bool(parse_format(text))
    except ValueError:
        return False


def check_header(name: str, state: object) -> None:
    """Check the entries beside a state's arrays."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"the state of {name!r} is {type(state).__name__}; expected a dict")
    shape, format, states = state.get("shape"), state.get("format"), state.get("states")
    valid = {
        "step": is_count(state.get("step")),
        "key": is_count(state.get("key"), 2**30),
        "format": isinstance(format, str) and _is_format(format),
        "shape": isinstance(shape, (list, tuple))
        and len(shape) <= _MAX_DIMENSIONS
        and all(map(is_count, shape))
        and math.prod(shape) < _MAX_SIZE,
        "states": isinstance(states, str),
        "home": isinstance(state.get("home", ""), str),
    }
    for field, good in valid.items():
        if not good:
            raise CheckpointError(f"the state of {name!r} has a bad {field}: {state.get(field)!r}")
    try:
        parse_states(states)
        if format == SPARSE and not encoding(SPARSE, states).has_only_moments:
            raise ValueError(f"sparse state cannot hold {states!r}")
    except ValueError as error:
        raise CheckpointError(f"the state of {name!r}: {error}") from None


def check_specs(
    name: str, state: ParamState, specs: Mapping[str, tuple[tuple[int, ...], str]]
) -> None:
    """Check arrays, given by shape and dtype, against what the state's header implies."""
    entries = math.prod(specs["indices"][0]) if "indices" in specs else 0
    expected = array_specs(state["format"], state["states"], state.shape, entries)
    if specs.keys() != expected.keys():
        raise CheckpointError(
            f"the state of {name!r} has the arrays {list(specs)}; expected {list(expected)}"
        )
    for part, (length, dtype) in expected.items():
        if specs[part] != ((length,), dtype):
            raise CheckpointError(
                f"array {part!r} in the state of {name!r} has shape {specs[part][0]} and dtype "
                f"{specs[part][1]}; expected ({length},) and {dtype}"
            )


def check_arrays(name: str, state: ParamState) -> None:
    """Check the shapes and dtypes of a state's arrays."""
    specs = {}
    for part, array in state.arrays.items():
        if not (hasattr(array, "shape") and hasattr(array, "dtype")):
            raise CheckpointError(f"{part!r} in the state of {name!r} is not an array")
        specs[part] = (tuple(array.shape), dtype_name(array))
    check_specs(name, state, specs)


def check_values(name: str, state: ParamState) -> None:
    """Check that the state decodes to finite values, with no negative magnitude."""
    device = state.device()
    if device is None:
        return
    xp, size, coded = device.xp, state.size, state.encoding

    def require(condition: Array, fault: str) -> None:
        if not bool(xp.all(condition)):
            raise CheckpointError(f"the state of {name!r} holds {fault}")

    def check(values: Mapping[str, Array], states: Mapping[str, State] = coded.states) -> None:
        for part, moment in states.items():
            require(xp.isfinite(values[part]), f"a NaN or an infinity in {part!r}")
            if moment.is_square:
                require(values[part] >= 0, f"a negative value in {part!r}")

    with device.guard():
        if state["format"] != SPARSE:
            check(state, coded.factors)
            for start, stop in pieces(size, 1 << 20):
                check(decode_range(device, state, start, stop))
            return
        indices = state["indices"]
        require((indices >= 0) & (indices < size), "an index out of range")
        if indices.shape[0] > 1:
            require(indices[1:] > indices[:-1], "indices out of order")
        check(state)


def check_no_extras(name: str, state: ParamState) -> None:
    """Raise if the state has entries beyond its header and its format's arrays."""
    if extras := state.extras:
        raise CheckpointError(
            f"the state of {name!r} has {list(extras)}, which its format has no place for"
        )


def check_state(name: str, state: ParamState) -> None:
    """Check a state whose header is valid."""
    check_no_extras(name, state)
    check_arrays(name, state)
    check_values(name, state)
