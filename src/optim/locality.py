"""Keeps the headers of small state tensors together in memory.

Every step asks each state tensor for its address. The C allocator puts a tensor's header beside its
data, so each answer costs a page of its own: with many small tensors, a tenth of the step.
"""

from collections.abc import Iterable

import torch

from ..core.runtime.offload import is_offloaded
from ..core.state.param_state import ParamState

#: For larger tensors the header is nothing beside the data.
_SMALL_BYTES = 1 << 16
#: Fewer headers than this cost too little to matter.
_MANY = 64


def small_tensors(states: Iterable[ParamState]) -> list[tuple[ParamState, str]]:
    """The tensors that are worth moving, each as its state and its name."""
    places = [
        (state, name)
        for state in states
        for name, array in state.arrays.items()
        if type(array) is torch.Tensor and array.is_cpu
        if array.nbytes <= _SMALL_BYTES and not is_offloaded(array)
    ]
    return places if len(places) >= _MANY else []


def compact(places: list[tuple[ParamState, str]]) -> None:
    """Replace the tensors by copies, all of whose headers are made before any of their data."""
    with torch.inference_mode(False):
        copies = [state[name].new_empty(0) for state, name in places]
        for (state, name), copy in zip(places, copies):
            state[name] = copy.resize_(state[name].shape).copy_(state[name])
