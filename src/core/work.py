"""What a front end hands to the engine for one step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from .arrays import Array, Scalar
from .formats import Sparse, check_format
from .records import Record
from .rule import Settings, as_limit
from .validation import is_count

StateOption: TypeAlias = str | Sparse | Callable[[str, Array], str | Sparse]

NONFINITE = ("mask", "skip", "raise")


class Ranks(Protocol):
    """The processes that hold the shards of a tensor. Equal for tensors sharded alike."""

    def sum(self, values: Sequence[Scalar]) -> Sequence[Scalar]:
        """Add up each of these numbers over the processes."""


class Shard(NamedTuple):
    """Says that a parameter is this process's part of a larger one."""

    whole: Array
    size: int
    #: Tells the parts apart, so that each has its own rounding noise.
    part: int
    ranks: Ranks | None


@dataclass(frozen=True)
class Storage:
    """How state is to be stored."""

    state: StateOption = "fp32"
    min_size: int = 4096

    def __post_init__(self) -> None:
        if not callable(self.state):
            check_format(self.state)
        if not is_count(self.min_size):
            raise ValueError(f"min_size must be an integer >= 0, got {self.min_size!r}")

    def format(self, name: str, param: Array, size: int, double: bool) -> str | Sparse:
        """The format for one parameter. `double` says that its weights are float64."""
        chosen = self.state(name, param) if callable(self.state) else self.state
        chosen = check_format(chosen, f"state for parameter {name!r}")
        if size < self.min_size or chosen == "fp32":
            return "fp64" if double else "fp32"
        return chosen


@dataclass(frozen=True)
class Policy:
    """The options that hold for a step as a whole."""

    max_grad_norm: float | None = None
    nonfinite: str = "mask"
    backend: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.max_grad_norm is not None:
            limit = as_limit(self.max_grad_norm, "max_grad_norm")
            if limit <= 0:
                raise ValueError(f"max_grad_norm must be above 0, or None not to clip; got {limit}")
            object.__setattr__(self, "max_grad_norm", limit)
        if self.nonfinite not in NONFINITE:
            raise ValueError(f"nonfinite must be one of {NONFINITE}, got {self.nonfinite!r}")
        if not isinstance(self.backend, str | None):
            raise TypeError(f"backend must be a name or None, got {self.backend!r}")
        if not isinstance(self.seed, int):
            raise TypeError(f"seed must be an integer, got {self.seed!r}")

    @classmethod
    def of(cls, optimizer: Any) -> "Policy":
        return cls(optimizer.max_grad_norm, optimizer.nonfinite, optimizer.backend, optimizer.seed)


@dataclass
class Work:
    """The lists from `names` to `shards` have an entry per parameter."""

    names: list[str]
    #: A parameter that cannot be written is replaced here by its new value.
    params: list[Array]
    grads: list[Array | None]
    #: Updated in place. An empty one has no state yet.
    records: list[Record]
    #: Indices into `settings` and `storages`.
    groups: list[int]
    shards: list[Shard | None] | None
    settings: list[Settings]
    storages: list[Storage]
    policy: Policy
