"""The parts of an optimizer's docstring that belong to its rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

LR = "The learning rate."
L2_PENALTY = "The L2 penalty, which is added to the gradient."
DECOUPLED_DECAY = "The decoupled weight decay, which is multiplied by the learning rate."


@dataclass(frozen=True, kw_only=True)
class Description:
    """What `help` and editors say about the classes of a rule."""

    summary: str
    equations: str
    #: What each hyperparameter does.
    arguments: Mapping[str, str]
    paper: str
    #: The type of each hyperparameter whose default does not show it.
    types: Mapping[str, Any] = field(default_factory=dict)
