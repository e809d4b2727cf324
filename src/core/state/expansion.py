"""Limits on making sparse state dense while loading, before its parameter has been seen.

A dense state's shape is bounded by the size of its arrays. A damaged sparse state can claim any
shape in a few bytes.
"""

from ..errors import CheckpointError
from .param_state import ParamState

#: From this many elements on, the claimed shape is checked against the indices.
_HUGE = 1 << 28
#: Such a shape may have this many times as many elements as its last index.
_MAX_REACH = 1 << 10


def check_plausible_size(name: str, state: ParamState) -> None:
    """Raise if a valid sparse state is huge, and all of its entries lie at its very start."""
    indices = state["indices"]
    if state.size < _HUGE:
        return
    end = int(indices[indices.shape[0] - 1]) + 1 if indices.shape[0] else 0
    if state.size > _MAX_REACH * end:
        raise CheckpointError(
            f"the sparse state of {name!r} claims the shape {state.shape}, but its entries end at "
            f"element {end}; if that shape is right, load it with state=Sparse() and then set "
            "`state` to the dense format"
        )


class ExpansionBudget:
    """Bounds the dense state that one load makes. The rest is converted at its first step."""

    #: A load may make `_RATIO` times the bytes that it read, plus `_ALLOWANCE`, counted as float32.
    _ALLOWANCE, _RATIO = 1 << 24, 16

    def __init__(self) -> None:
        self._remaining = self._ALLOWANCE

    def take(self, state: ParamState) -> bool:
        """Whether the sparse state may be made dense now. If so, its cost is deducted."""
        cost = state.float32_nbytes - self._RATIO * state.nbytes
        if cost > self._remaining:
            return False
        self._remaining -= cost
        return True
