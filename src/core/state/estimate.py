"""The memory that training will take, from shapes and dtypes alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from ..arrays import ITEM_BYTES
from ..quantization.formats import Sparse
from .layout import StateLayout


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes on the parameters' devices, and off them. Activations come on top."""

    weights: int = 0
    #: The gradients or their store. One gradient, or FSDP's group of them, briefly exists beside a
    #: store.
    gradients: int = 0
    state: int = 0
    #: State and stored gradients in host memory or in scratch files.
    offloaded: int = 0

    def __add__(self, other: "MemoryEstimate") -> "MemoryEstimate":
        pairs = zip(vars(self).values(), vars(other).values())
        return MemoryEstimate(*(ours + theirs for ours, theirs in pairs))


def _bytes(specs: Iterable[tuple[int, str]]) -> int:
    return sum(length * ITEM_BYTES[dtype] for length, dtype in specs)


def estimate_gradient(specs: Iterable[tuple[int, str]], is_offloaded: bool) -> MemoryEstimate:
    """Return the memory of a stored gradient, from the length and dtype of each of its arrays."""
    return MemoryEstimate(**{"offloaded" if is_offloaded else "gradients": _bytes(specs)})


def estimate_state(name: str, layout: StateLayout, is_offloaded: bool) -> MemoryEstimate:
    if isinstance(layout.format, Sparse):
        raise ValueError(
            f"parameter {name!r} has Sparse state, whose size depends on its gradients"
        )
    size = _bytes(layout.arrays.values())
    return MemoryEstimate(**{"offloaded" if is_offloaded else "state": size})
