"""Runs the steps of every front end, and reuses a plan for as long as it is valid."""

import threading
from collections.abc import Hashable

from ..locks import fork_safe_lock
from .capture import CapturedSteps
from .inputs import StepInputs
from .plan import Plan, compile_step
from .report import NonFiniteStreak, StepLog, StepReport, merge_reports


class Engine:
    """Plans and runs steps. Apart from the step count, all that it holds is a cache."""

    def __init__(self, step_count: int = 0, lock: "threading.RLock | None" = None) -> None:
        #: Held while weights and state change, so its holder never sees half a step.
        self.lock = lock or fork_safe_lock()
        self._captured, self._streak = CapturedSteps(), NonFiniteStreak()
        self.reset(step_count)

    def reset(self, step_count: int) -> None:
        """Start again from this count, as after loading a checkpoint."""
        self.log = StepLog(step_count)
        #: The last step's report. The next step overwrites those of its values that are on a
        #: device.
        self.report: StepReport | None = None
        #: The reports of the parts that were stepped early, as in `step_in_backward`.
        self.stepped_parts: dict[Hashable, StepReport] = {}
        #: The plan of each such part, and under None that of the whole step.
        self._plans: dict[Hashable, Plan] = {}
        #: Parts have a log of their own, so that they do not advance `step_count`.
        self._parts_log = StepLog()
        self._captured.invalidate()

    @property
    def names(self) -> list[str]:
        """The names of the parameters in the last step."""
        return self._plans[None].names if None in self._plans else []

    def step(self, inputs: StepInputs, part: Hashable = None) -> None:
        """Update weights and states. Under Ctrl-C, the step happens wholly or not at all.

        With a `part`, which is any key, these parameters are updated early. The next call without a
        `part` counts the step and reports on all of it.
        """
        with self.lock:
            log = self.log if part is None else self._parts_log
            log.warn_of_earlier_steps()
            plan = self._plans.get(part)
            context = plan.gather(inputs) if plan and plan.is_complete else None
            if plan is None or context is None:
                plan = self._plans[part] = compile_step(inputs, log, self._captured, plan)
                self._captured.invalidate()
                context = plan.gather(inputs)
                assert context, "the arrays changed while their step was being planned"
            with context.signals:
                plan.run(context)
                report = StepReport(
                    plan.backend,
                    plan.fused,
                    context.grad_norm,
                    context.should_step,
                    context.nonfinite,
                )
                if part is None:
                    parts, self.stepped_parts = list(self.stepped_parts.values()), {}
                    self.report = merge_reports([*parts, report]) if parts else report
                else:
                    self.stepped_parts[part] = report
            if part is None and self.report:
                logs = self.log, self._parts_log
                self._streak.update(self.report, logs, has_scaler=inputs.scaler is not None)
