"""Stepping during backward, so that the model's gradients never all exist at once."""

import functools
from typing import TYPE_CHECKING, Any

import torch

from ..core.engine import Engine
from ..core.report import StepReport
from .sharding import is_dtensor

if TYPE_CHECKING:
    from .optimizer import Optimizer


class InBackward:
    """The hooks of `Optimizer.step_in_backward`. Also a context manager that removes them.

    Parameters that are added or unfrozen later are stepped by `step()`, as usual.
    """

    def __init__(self, optimizer: "Optimizer") -> None:
        self._optimizer = optimizer
        self._refuse_what_cannot_work()
        self._reports: dict[str, StepReport] = {}
        self._handles = [
            param.register_post_accumulate_grad_hook(
                functools.partial(self._step, Engine(optimizer.rule), name, group)
            )
            for name, param, group in zip(*optimizer._parameters())
            if param.requires_grad
        ]

    def _refuse_what_cannot_work(self) -> None:
        optimizer, distributed = self._optimizer, torch.distributed
        several = (
            distributed.is_available()
            and distributed.is_initialized()
            and distributed.get_world_size() > 1
        )
        conflicts = {
            "max_grad_norm, which needs all gradients at once": optimizer.max_grad_norm is not None,
            f"nonfinite={optimizer.nonfinite!r}, which needs all gradients at once": optimizer.nonfinite
            != "mask",
            "several processes, whose gradients are averaged after it would have stepped": several,
        }
        for conflict, present in conflicts.items():
            if present:
                raise ValueError(f"stepping during backward cannot be combined with {conflict}")

    def _step(self, engine: Engine, name: str, group: int, param: Any) -> None:
        self._refuse_what_cannot_work()
        if is_dtensor(param):
            raise ValueError(
                f"stepping during backward cannot be combined with sharding, as of {name!r}"
            )
        if name in self._reports:
            raise RuntimeError(
                f"parameter {name!r} got a second gradient before optimizer.step(): stepping "
                "during backward cannot be combined with gradient accumulation"
            )
        self._reports[name] = self._optimizer._apply(engine, [name], [param], [group])
        param.grad = None

    def finish_step(self, rest: StepReport) -> StepReport:
        """One report for the hooks' steps and for that of any other parameters."""
        reports = [report for report in (*self._reports.values(), rest) if report.backend] or [rest]
        self._reports = {}
        counts = [count for report in reports for count in report._counts]
        return StepReport(reports[0].backend, all(r.fused for r in reports), None, True, counts)

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        if self._optimizer._in_backward is self:
            self._optimizer._in_backward = None

    def __enter__(self) -> "InBackward":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()
