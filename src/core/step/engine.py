"""Runs an optimizer's steps, for every front end, with a plan that it keeps while it is valid."""

import threading
from collections.abc import Hashable

from ..errors import warn_once
from ..locks import fork_safe_lock
from .capture import CapturedSteps
from .inputs import StepInputs
from .plan import Plan, compile_step
from .report import NonFiniteStreak, StepLog, StepReport, merge_reports


class Engine:
    """Holds no state of the optimizer's but the count of steps. The rest is a cache."""

    def __init__(self, step_count: int = 0, lock: "threading.RLock | None" = None) -> None:
        #: Held while weights and state change. Whoever holds it sees the state of one step.
        self.lock = lock or fork_safe_lock()
        self._captured, self._streak = CapturedSteps(), NonFiniteStreak()
        self.reset(step_count)
        #: The warnings of unsafe formats given so far.
        self.warned: set[str] = set()

    def reset(self, step_count: int) -> None:
        """Start again from this count, as after loading a checkpoint."""
        self.log = StepLog(step_count)
        #: The last step's. The next step overwrites any values of it that are on a device.
        self.report: StepReport | None = None
        #: The reports of the parts of the current step that have been taken ahead of it.
        self.stepped_parts: dict[Hashable, StepReport] = {}
        #: Each part's plan, and under None the whole step's.
        self._plans: dict[Hashable, Plan] = {}
        #: Where parts count themselves, as they are not steps.
        self._parts_log = StepLog()
        self._captured.invalidate()

    @property
    def names(self) -> list[str]:
        """The parameters of the last step."""
        return self._plans[None].names if None in self._plans else []

    def step(self, inputs: StepInputs, part: Hashable = None) -> None:
        """Update weights and states. Under Ctrl-C, the step happens wholly or not at all.

        With a key as `part`, these parameters are updated ahead of the step that counts and reports
        them, which is the next call without one.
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
            warn_once(plan.unsafe_format_warnings(inputs), self.warned)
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
