"""The step count, the report of the last step, and warnings about earlier steps on a GPU."""

from collections.abc import Sequence
from typing import Any

from ..arrays import Scalar
from ..errors import warn
from ..kernels.kernel import Totals
from ..kernels.ops import is_number
from ..pickling import upgrade_fields
from ..runtime.batches import batch_totals
from ..runtime.device import Device, device_of
from ..runtime.executor import DeviceCounter, Executor, NonFiniteFlag, device_counters

_FIELDS = ("backend", "fused", "grad_norm", "skipped", "nonfinite")


class StepReport:
    """The outcome of a step. On a GPU, reading its numbers waits for the step to finish."""

    def __init__(
        self,
        backend: str,
        fused: bool,
        grad_norm: Scalar | None,
        should_step: Scalar,
        counts: Sequence[Scalar | Totals],
    ) -> None:
        #: The name of the backend; names joined by "+" if there were several.
        self.backend = backend
        #: Whether every parameter went through a fused kernel.
        self.fused = fused
        self._norm, self._should_step, self._counts = grad_norm, should_step, counts

    @property
    def grad_norm(self) -> float | None:
        """The global norm before clipping and after unscaling, if the step measured it."""
        return None if self._norm is None else float(self._norm)

    @property
    def skipped(self) -> bool:
        """Whether the step changed nothing, because a gradient was not finite."""
        return not bool(self._should_step)

    @property
    def nonfinite(self) -> int:
        """How many elements were not finite."""
        return int(sum(float(_as_scalar(count)) for count in self._counts))

    def __repr__(self) -> str:
        return f"StepReport({', '.join(f'{name}={getattr(self, name)!r}' for name in _FIELDS)})"

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_fields(self, state))


def _as_scalar(count: Scalar | Totals) -> Scalar:
    return batch_totals(count)[-1] if isinstance(count, Totals) else count


def _copy(value: Scalar | None) -> Scalar | None:
    return value if value is None or is_number(value) else device_of(value).copy(value)


def snapshot_report(report: StepReport | None) -> StepReport | None:
    """Return the report with copies of its device values, as the next step overwrites those."""
    if report is None:
        return None
    counts = [_as_scalar(it) if isinstance(it, Totals) else _copy(it) for it in report._counts]
    values = _copy(report._norm), _copy(report._should_step), counts
    return StepReport(report.backend, report.fused, *values)


def may_have_stepped(report: StepReport) -> bool:
    """False if the host skipped the step. It does not wait for a device's decision."""
    return report._should_step is not False


def merge_reports(reports: Sequence[StepReport]) -> StepReport:
    """Merge the reports of a step's parts. Such a step is never clipped or skipped."""
    reports = [report for report in reports if report.backend] or reports
    backends = sorted({name for report in reports for name in report.backend.split("+")})
    counts = [count for report in reports for count in report._counts]
    return StepReport("+".join(backends), all(it.fused for it in reports), None, True, counts)


def export_report(report: StepReport | None) -> tuple[Any, ...] | None:
    """Return the arguments that rebuild this report, as plain values."""
    if report is None:
        return None
    return report.backend, report.fused, report.grad_norm, not report.skipped, [report.nonfinite]


class StepLog:
    """The records that outlive a plan: the step count, and the flags for non-finite steps."""

    def __init__(self, step_count: int = 0) -> None:
        self._on_host = step_count
        self._counters: dict[Device, DeviceCounter] = {}
        self._flags: dict[tuple[Executor, str | None], NonFiniteFlag] = {}
        #: Whether a flag has been raised since `NonFiniteStreak` last looked.
        self.was_flagged = False

    @property
    def step_count(self) -> int:
        """The steps taken. Reading it waits for any device that counts steps."""
        return self._on_host + sum(map(int, self._counters.values()))

    def count_step(self) -> None:
        self._on_host += 1

    def counter_on(self, device: Device) -> DeviceCounter:
        """Return the counter of the steps that this device decides on."""
        if device not in self._counters:
            (self._counters[device],) = device_counters(device, [0])
        return self._counters[device]

    def nonfinite_flag(self, executor: Executor, outcome: str | None) -> NonFiniteFlag | None:
        """Return a flag for non-finite values if the device runs ahead of the host, or else None.

        `outcome` ends the warning that follows each time the flag is raised. With None there is no
        warning.
        """
        if executor.device.runs_ahead and (executor, outcome) not in self._flags:
            self._flags[executor, outcome] = executor.nonfinite_flag()
        return self._flags.get((executor, outcome))

    @property
    def has_flags(self) -> bool:
        return bool(self._flags)

    def warn_of_earlier_steps(self) -> None:
        """Warn of the flags that devices have raised since the last call."""
        for (_, outcome), flag in self._flags.items():
            if flag.poll():
                self.was_flagged = True
                if outcome:
                    warn(
                        f"an earlier step had gradients or updates that were not finite; {outcome}"
                    )


class NonFiniteStreak:
    """Warns of a run of non-finite steps, and again each time that its length doubles.

    Python shows a repeated warning only once, so each message has the length in it.
    """

    def __init__(self) -> None:
        self._calls = self._length = self._finite = 0

    def update(self, report: StepReport, logs: Sequence[StepLog], has_scaler: bool) -> None:
        """Record the step just taken, and any flags that devices have raised. It does not wait."""
        self._calls += 1
        if not (any(filter(is_number, report._counts)) or any(it.was_flagged for it in logs)):
            self._finite += 1
            # A device may be several steps behind, so a few steps with no flag do not end the run.
            if self._length and (self._finite >= 8 or not any(it.has_flags for it in logs)):
                self._length = 0
            return
        for log in logs:
            log.was_flagged = False
        self._length, self._finite = self._length + 1, 0
        # A loss scale needs several skipped steps to come down.
        multiple, rest = divmod(self._length, 20 if has_scaler else 8)
        if rest == 0 and multiple.bit_count() == 1:
            warn(
                f"training may be standing still: {self._length} steps in a row have had gradients "
                f"or updates that were not finite, up to call {self._calls} of step(); "
                'nonfinite="raise" names the parameters'
            )
