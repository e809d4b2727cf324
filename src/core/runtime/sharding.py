"""What the core knows of a parameter that is sharded over several processes."""

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from ..arrays import Array


class PartialSum(NamedTuple):
    """One process's sums over some axes of its shard of `whole`."""

    values: Array
    whole: Array
    axes: Sequence[int]


class ProcessGroup(Protocol):
    """The processes that hold a tensor's shards, and the collectives that a step runs among them.

    Tensors that are sharded over the same processes have equal groups.
    """

    @property
    def size(self) -> int:
        """The number of processes."""

    def sharding_of(self, whole: Array) -> Hashable:
        """A value that is equal for tensors of this group that are sharded alike."""

    def sharded_axes(self, whole: Array) -> Collection[int]:
        """The axes along which a tensor of this group is sharded."""

    def sum(self, values: Any) -> Any:
        """All-reduce a matrix, for norms. It may overwrite an array, and returns lists for lists."""

    def complete_sums(self, sums: Sequence[PartialSum]) -> None:
        """All-reduce each sum in place over the shards of its axes, for factored state."""

    def map_whole(self, function: Callable[[Array], Array], parts: Array, like: Array) -> Array:
        """Gather whole tensors, apply `function` to them and shard the results, for Muon.

        `parts` stacks this process's shards of tensors that are sharded as `like` is. Each process
        computes some of the whole tensors.
        """


class Shard(NamedTuple):
    """Marks a parameter as this process's part of the tensor `whole`."""

    whole: Array
    #: The elements of the whole tensor.
    size: int
    #: The shard's number, which gives it rounding noise of its own.
    part: int
    #: None if every process has the whole tensor.
    process_group: ProcessGroup | None
