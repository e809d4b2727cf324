"""What a step did, and counts that a device has yet to settle."""

from collections.abc import Sequence
from typing import Any

from .arrays import Array, Scalar
from .ops import SCALARS
from .site import Site


class Pending:
    """A count of steps that depends on whether a device skipped some. Reading it waits."""

    def __init__(self, array: Array) -> None:
        self.array = array

    def __int__(self) -> int:
        return int(self.array)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def usable_on(sites: Sequence[Site], count: int | Pending) -> int | Pending:
    """The count for steps on these sites. It stays pending only if there is one, and it is there."""
    stays = isinstance(count, Pending) and [site.holds(count.array) for site in sites] == [True]
    return count if stays else int(count)


def advanced(count: int | Pending, live: Scalar) -> int | Pending:
    """The count after a step that ran if `live`: a bool, or a 0-d array of float64."""
    if isinstance(live, bool):
        return Pending(count.array + int(live)) if isinstance(count, Pending) else int(count) + live
    return Pending((count.array if isinstance(count, Pending) else int(count)) + live)


class StepReport:
    """The outcome of a step. On a GPU, reading its numbers waits for the step to finish."""

    def __init__(
        self, backend: str, fused: bool, norm: Scalar | None, live: Scalar, counts: list[Scalar]
    ) -> None:
        #: The name of the backend; names joined by "+" if there were several.
        self.backend = backend
        #: Whether every parameter went through a fused kernel.
        self.fused = fused
        self._norm, self._live, self._counts = norm, live, counts

    @property
    def grad_norm(self) -> float | None:
        """The global norm before clipping and after unscaling, if the step measured it."""
        return None if self._norm is None else float(self._norm)

    @property
    def skipped(self) -> bool:
        return not bool(self._live)

    @property
    def nonfinite(self) -> int:
        """How many elements were not finite."""
        return int(sum(float(count) for count in self._counts))

    def __repr__(self) -> str:
        fields = ("backend", "fused", "grad_norm", "skipped", "nonfinite")
        return f"StepReport({', '.join(f'{name}={getattr(self, name)!r}' for name in fields)})"


def as_live(count: Scalar) -> Scalar:
    """Whether a step goes ahead, given its count of non-finite elements."""
    return count == 0 if isinstance(count, float) else 1.0 - SCALARS.minimum(count, 1.0)
