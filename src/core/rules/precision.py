"""How a rule says that one of its states does not train well in few bits."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from .hyperparameters import Hyper


class NeedsBits(NamedTuple):
    """The fewest bits with which a state trains like float32, and what goes wrong with fewer."""

    bits: int
    cause: str


#: From the hyperparameters, gives the needs of each state that has any.
LeastBits = Callable[[Hyper], Mapping[str, NeedsBits]]


def momentum_bits(h: Hyper) -> dict[str, NeedsBits]:
    """The needs of a state m that decays by `h.momentum`."""
    if h.momentum > 0.9:
        return {"m": NeedsBits(8, "rounding errors add up in a momentum above 0.9")}
    return {}
