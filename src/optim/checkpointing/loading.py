"""Loads the parameters' states of a state dict, changing nothing until all have been checked."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ...core.rules.rule import Rule
from ...core.runtime.device import chosen_backend, device_of
from ...core.runtime.offload import wait_for_writers
from ...core.runtime.placement import Offload, Place
from ...core.state.param_state import ParamState
from ...core.state.placement import StateLoad
from ..distributed.sharding import to_local
from ..meta_tensors import is_meta_or_fake
from .dcp import is_dcp_form
from .deferred import Deferred, DeferredLoads
from .exported import is_from_file

#: Imports one parameter's entries.
Convert = Callable[[Any], Any]


def _aliased_arrays(old: object, entries: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arrays of a parameter's old state that its entries in a state dict are views of.

    That is the case after torch.distributed.checkpoint has loaded into `state_dict()`.
    """
    given = {name: to_local(x) for name, x in entries.items() if torch.is_tensor(x)}
    return {
        name: array
        for name, array in (old.arrays if isinstance(old, ParamState) else {}).items()
        if name in given and given[name].data_ptr() == array.data_ptr()
    }


def borrowed_arrays(state: ParamState, entries: Mapping[str, Any]) -> set[str]:
    """Return the names of an imported state's arrays that may lie in the state dict's memory."""
    given = [to_local(entries[name]) for name in state.arrays if name in entries]
    if not all(map(torch.is_tensor, given)):
        return set(state.arrays)
    addresses = {x.untyped_storage().data_ptr() for x in given}
    return {name for name, x in state.arrays.items() if x.untyped_storage().data_ptr() in addresses}


@torch.inference_mode(False)
def copy_arrays(names: Collection[str], place: Place | None, state: ParamState) -> None:
    """Give a state its own copy of these arrays, or of all of them in an offloaded place."""
    if place:
        load = StateLoad()
        load.add(None, state, lambda: state, place, {})
        load.reserve()
        load.finish()
    else:
        state.update({name: state[name].clone() for name in names if name in state})


def _is_relative_to_weights(rule: Rule, entries: Mapping[str, Any]) -> bool:
    """Whether these are another library's entries, whose import reads the parameter's values."""
    is_relative = bool(rule.foreign.includes_weights) or "error_bits" in entries
    return is_relative and "format" not in entries


def _import_again(convert: Convert, entries: Mapping[str, Any], state: ParamState) -> None:
    wait_for_writers(state.arrays.values())
    for name, array in convert(entries).arrays.items():
        if name in state:
            state[name].copy_(array)


class TensorStateLoad:
    """Call `check` for each parameter, then `reserve`. After those, `finish` gives the states.

    Arrays that need no conversion are copied by `finish`, once the old state is freed. Those from
    `torch.load` are copied later still, when the caller has usually dropped the state dict.
    """

    def __init__(self, old: Mapping[Any, Any], pending: DeferredLoads, backend: str | None) -> None:
        self._old, self._pending, self._backend = old, pending, chosen_backend(backend)
        self._load = StateLoad()
        self._extras: dict[Any, Any] = {}
        self._borrowed: dict[Any, set[str]] = {}
        self._deferred: dict[Any, tuple[Callable[[ParamState], None], bool]] = {}
        #: The most steps that any parameter has taken.
        self.step_count = 0

    def check(
        self,
        param: Any,
        read: Callable[[], Any],
        convert: Convert,
        rule: Rule,
        offload: Offload | None,
    ) -> None:
        """Check one parameter's state. `read` returns its entries, perhaps from a file."""
        if not (entries := read()):
            return
        state = convert(entries)
        if type(state) is not ParamState:  # It has only a wrapper's entries.
            self._extras[param] = state
            return
        self.step_count = max(self.step_count, state["step"])
        if is_meta_or_fake(part := to_local(param)):
            self._load.add(param, state, lambda: state, None, {})
            return
        place = Place(device_of(part, self._backend), offload) if offload else None
        aliased = _aliased_arrays(old := self._old.get(param), entries)
        borrowed = borrowed_arrays(state, entries) - aliased.keys()
        can_wait = part.is_cpu and not (offload and offload.place == "disk")
        if can_wait and borrowed and all(is_from_file(entries.get(name)) for name in borrowed):
            self._deferred[param] = functools.partial(copy_arrays, borrowed, place), False
            place = None
        elif not place:
            self._borrowed[param] = borrowed
        if _is_relative_to_weights(rule, entries):
            copies = {
                k: x.to("cpu", copy=True) if torch.is_tensor(x) else x for k, x in entries.items()
            }
            self._deferred[param] = functools.partial(_import_again, convert, copies), True
        elif aliased and not is_dcp_form(entries):
            # The optimizer's own state dict has come back, as in Accelerate's `prepare`.
            pending = self._pending.get(param)
            if pending and pending.state is old and pending.state["step"] == state["step"]:
                self._deferred[param] = pending.apply, pending.reads_weights
        self._load.add(param, state, lambda: convert(read()), place, aliased)

    def reserve(self) -> None:
        """Get the memory for all offloaded states, or raise."""
        self._old = {}
        self._load.reserve()

    def finish(self) -> dict[Any, Any]:
        """Return each parameter's state, and replace the optimizer's deferred work."""
        self._pending.clear()
        states = self._load.finish()
        for param, names in self._borrowed.items():
            copy_arrays(names, None, states[param])
        self._pending.update({p: Deferred(states[p], *it) for p, it in self._deferred.items()})
        return self._extras | states
