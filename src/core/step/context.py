"""The data that the stages of one step pass to each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from ..arrays import Scalar
from ..kernels.kernel import Totals
from ..runtime.executor import Scalars
from ..runtime.sharding import ProcessGroup
from .signals import DeferredSignals


class NamedTotals(NamedTuple):
    """A kernel's totals, with the names of its tensors. The last total counts non-finite elements."""

    names: Sequence[str]
    totals: Totals


class SquareSums(NamedTuple):
    """The norm kernel's totals over some gradients: three sums of squares and a count."""

    #: The dtype that they were computed in.
    dtype: str
    values: Sequence[Scalar]
    process_group: ProcessGroup | None


@dataclass(slots=True)
class StepContext:
    #: The `StepInputs`; None under `jax.jit`, whose stages need none.
    inputs: Any
    #: Each bucket's operands.
    operands: dict[Any, Any]
    #: Each group's hyperparameters, with the "factor" that clips and unscales gradients.
    scalars: Sequence[Scalars]
    signals: DeferredSignals = field(default_factory=DeferredSignals)
    #: The totals of the stages that read the gradients.
    grad_totals: list[NamedTotals] = field(default_factory=list)
    square_sums: list[SquareSums] = field(default_factory=list)
    #: The stored gradients that the host knows not to be finite.
    nonfinite_names: list[str] = field(default_factory=list)
    #: The results of the decision stage. They are 0-d arrays if a device decides.
    grad_norm: Scalar | None = None
    should_step: Scalar = True
    #: The counts of the elements that the updates masked.
    update_totals: list[NamedTotals] = field(default_factory=list)
    #: The counts of non-finite elements for the report: numbers, 0-d arrays or `Totals`.
    nonfinite: list[Any] = field(default_factory=list)


Stage: TypeAlias = Callable[[StepContext], None]
