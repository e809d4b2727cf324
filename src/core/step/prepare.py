"""Allocates, moves or converts each parameter's state for a plan, before its first update."""

from collections.abc import Mapping, Sequence

from ..quantization.rounding import noise_key
from ..runtime.device import Device
from ..runtime.executor import DeviceCounter, device_counters
from ..state.param_state import ParamState, new_state
from ..state.placement import missing_specs, place_arrays, reserve
from .inputs import StepInputs
from .params import CheckedParam


def prepare_states(inputs: StepInputs, members: Mapping[int, CheckedParam]) -> None:
    """Allocate, move or convert the states. Offloaded memory is reserved before any changes."""
    pending = {at: it for at, it in members.items() if not it.is_prepared(inputs.states[at])}
    arenas = reserve(
        (it.place, missing_specs(inputs.states[at], it.place, it.layout))
        for at, it in pending.items()
        if it.key.offload
    )
    for index, checked in pending.items():
        state, layout = inputs.states[index], checked.layout
        arrays = place_arrays(state, checked.place, layout, arenas.get(checked.place))
        if not state:
            key = noise_key(inputs.options.seed, inputs.names[index])
            inputs.states[index] = state = new_state(layout, arrays, key)
            inputs.store(index, state)
            continue
        for name in state.arrays.keys() - arrays.keys():
            del state[name]
        state.update(layout.header | arrays)


def move_counts(states: Sequence[ParamState], device: Device | None) -> None:
    """Move the states' step counts to `device`, or to the host if that is None."""
    moving = [state for state in states if not _is_counted_on(state["step"], device)]
    counts = [int(state["step"]) for state in moving]
    for state, count in zip(moving, device_counters(device, counts) if device else counts):
        state["step"] = count


def _is_counted_on(count: object, device: Device | None) -> bool:
    if device is None:
        return type(count) is int
    return isinstance(count, DeviceCounter) and device.holds(count.array)
