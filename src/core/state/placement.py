"""Puts parameters' state where it is to be kept: on their devices, or offloaded."""

import collections
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from ..arrays import Array, dtype_name, size_of
from ..runtime.device import Device, to_host
from ..runtime.offload import Arena, ArraySpec, is_offloaded, is_placed, wait_for_writers
from ..runtime.placement import Offload, Place
from .convert import convert_state, reusable_arrays, zero_arrays
from .layout import StateLayout
from .param_state import ParamState


def reserve(needs: Iterable[tuple[Place, Iterable[ArraySpec]]]) -> dict[Place, Arena]:
    """Return an arena for each place that offloads. Raises if there is too little memory."""
    specs = collections.defaultdict[tuple[Device, Offload], list[ArraySpec]](list)
    for place, more in needs:
        if place.offload:
            specs[place.device, place.offload] += more
    return {Place(*where): Arena(*where, it) for where, it in specs.items()}


def _placed_arrays(state: ParamState | None, place: Place, layout: StateLayout) -> dict[str, Array]:
    """Return those of a state's arrays that are already offloaded to `place`, as host arrays."""
    if not (state and place.offload):
        return {}
    arrays, host = reusable_arrays(state, layout), place.home
    assert host.backend.from_buffer
    return {
        name: x
        if host.holds(x)
        else host.backend.from_buffer(memoryview(to_host(x)).cast("B"), dtype_name(x))
        for name, x in arrays.items()
        if is_placed(x, place.device, place.offload)
    }


def missing_specs(state: ParamState | None, place: Place, layout: StateLayout) -> list[ArraySpec]:
    """Return the specs of the arrays that `place_arrays` will take from an arena."""
    placed = _placed_arrays(state, place, layout)
    return [spec for name, spec in layout.arrays.items() if name not in placed]


def _fill(target: Array, source: Array) -> Array:
    to_host(target)[...] = to_host(source)
    return target


def place_arrays(
    state: ParamState | None, place: Place, layout: StateLayout, arena: Arena | None
) -> dict[str, Array]:
    """Return a state's arrays in this layout and place, or zeros for None. `state` is not changed."""
    device = place.device
    if not state:
        if arena:
            return {name: arena.zeros(spec) for name, spec in layout.arrays.items()}
        return zero_arrays(device, layout)
    wait_for_writers(state.arrays.values())
    placed = _placed_arrays(state, place, layout)
    arrays = convert_state(place.home, ParamState(state | placed), layout).arrays
    if arena:
        specs = {name: spec for name, spec in layout.arrays.items() if name not in placed}
        return arrays | {name: _fill(arena.zeros(it), arrays[name]) for name, it in specs.items()}
    return {
        name: x if device.direct(x, written=True) and not is_offloaded(x) else device.copy(x)
        for name, x in arrays.items()
    }


class _Pending(NamedTuple):
    read: Callable[[], ParamState]
    place: Place
    specs: dict[str, ArraySpec]
    targets: dict[str, Array]


class StateLoad:
    """Takes in the states of a checkpoint, and changes nothing until all have been checked.

    Call `add` for each parameter, then `reserve`. After those `finish` has no more reason to fail,
    so the old state can be dropped first. An offloaded state is read again there, so that only one
    parameter's is in ordinary memory at a time.
    """

    def __init__(self) -> None:
        self._states: dict[Hashable, ParamState] = {}
        self._pending: dict[Hashable, _Pending] = {}
        self._arenas: dict[Place, Arena] = {}

    def add(
        self,
        key: Hashable,
        state: ParamState,
        read: Callable[[], ParamState],
        place: Place | None,
        aliased: Mapping[str, Array],
    ) -> None:
        """`state` is what `read` gives. `aliased` has old arrays that the checkpoint shares."""
        if not (place and place.offload):
            self._states[key] = state
            return
        specs = {name: (size_of(x), dtype_name(x)) for name, x in state.arrays.items()}
        targets = {
            name: x
            for name, x in aliased.items()
            if specs.get(name) == (size_of(x), dtype_name(x))
            and is_placed(x, place.device, place.offload)
        }
        specs = {name: spec for name, spec in specs.items() if name not in targets}
        self._pending[key] = _Pending(read, place, specs, targets)

    def reserve(self) -> None:
        """Get the memory for all offloaded states, or raise."""
        self._arenas = reserve((it.place, it.specs.values()) for it in self._pending.values())

    def finish(self) -> dict[Any, ParamState]:
        """Return each state in its place."""
        for key in list(self._pending):
            read, place, specs, targets = self._pending.pop(key)
            targets |= {name: self._arenas[place].zeros(spec) for name, spec in specs.items()}
            self._states[key] = state = read()
            state.update({name: _fill(x, state[name]) for name, x in targets.items()})
        return self._states
