"""What passes between the modules that need torch and those that do not."""

from dataclasses import dataclass
from typing import NamedTuple


class CannotFollow(Exception):
    """The model cannot be built or run here. The message says why."""


@dataclass(frozen=True)
class MicroBatch:
    """What goes through the model at once."""

    batch: int
    #: None for the model's default, or for a model whose input has a fixed size.
    length: int | None
    checkpointing: bool


class Moment(NamedTuple):
    """The bytes that a micro-batch holds at one point of its forward or backward pass."""

    activations: int = 0
    logits: int = 0
    #: Those that backward is making, before they are added to `.grad` or to a store.
    gradients: int = 0
    #: Those that it has made so far, which stay only if nothing else holds their sum.
    finished_gradients: int = 0


class Peak(NamedTuple):
    """The bytes that the device holds when it is fullest."""

    weights: int
    gradients: int
    state: int
    activations: int
    logits: int


class Streamed(NamedTuple):
    """What streaming a model takes, beside its weights on the host."""

    #: The blocks that are on the device at once.
    weights: int
    #: What backward adds to those, while their gradients are made and sent to the host.
    gradients: int
    host_buffers: int
