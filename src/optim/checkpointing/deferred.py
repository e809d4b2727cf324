"""The work that a load leaves until the optimizer's state is next used."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ...core.state.param_state import ParamState


class Deferred(NamedTuple):
    """What is left to do for one parameter's loaded state."""

    state: ParamState
    #: Updates the state in place.
    apply: Callable[[ParamState], None]
    #: Whether it reads the weights, which may be loaded at any time before they are first moved.
    reads_weights: bool


class DeferredLoads(dict[Any, Deferred]):
    """Each parameter's deferred work. It is dropped if someone replaces the parameter's state."""

    def run(self, states: Mapping[Any, Any], weights_will_move: bool = False) -> None:
        """Bring the states up to date. What reads the weights is repeated until they move."""
        for param in list(self):
            state, apply, reads_weights = self[param]
            if is_current := states.get(param) is state:
                apply(state)
            if weights_will_move or not (reads_weights and is_current):
                del self[param]
