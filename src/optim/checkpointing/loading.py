"""Loads the parameters' states of a state dict, changing nothing until all have been checked."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...core.runtime.device import chosen_backend, device_of
from ...core.runtime.placement import Offload, Place
from ...core.state.param_state import ParamState
from ...core.state.placement import StateLoad
from ..distributed.sharding import to_local
from ..meta_tensors import is_meta_or_fake


def _aliased_arrays(old: object, entries: Mapping[str, Any]) -> dict[str, Any]:
    """The arrays of a parameter's old state that are the very memory of its entries in a state dict.

    That is the case after torch.distributed.checkpoint has loaded into `state_dict()`.
    """
    given = {name: to_local(x) for name, x in entries.items() if torch.is_tensor(x)}
    return {
        name: array
        for name, array in (old.arrays if isinstance(old, ParamState) else {}).items()
        if name in given and given[name].data_ptr() == array.data_ptr()
    }


class TensorStateLoad:
    """Call `check` for each parameter, then `reserve`. After those, `finish` gives the states."""

    def __init__(self, old: Mapping[Any, Any], backend: str | None) -> None:
        self._old, self._backend = old, chosen_backend(backend)
        self._extras: dict[Any, Any] = {}
        self._load = StateLoad()
        #: The most steps that any parameter has taken.
        self.step_count = 0

    def check(
        self,
        param: Any,
        stored: Mapping[Any, Any],
        key: Any,
        convert: Callable[[Any], Any],
        offload: Offload | None,
    ) -> None:
        """`convert` imports the parameter's entry in `stored`, which may read it from a file."""
        if not (entries := stored.get(key)):
            return
        state = convert(entries)
        if type(state) is not ParamState:  # It has only a wrapper's entries.
            self._extras[param] = state
            return
        self.step_count = max(self.step_count, state["step"])
        place, aliased = None, {}
        if offload and not is_meta_or_fake(to_local(param)):
            place = Place(device_of(to_local(param), self._backend), offload)
            aliased = _aliased_arrays(self._old.get(param), entries)
        self._load.add(param, state, lambda: convert(stored[key]), place, aliased)

    def reserve(self) -> None:
        self._old = {}
        self._load.reserve()

    def finish(self) -> dict[Any, Any]:
        with torch.inference_mode(False):
            return self._extras | self._load.finish()
