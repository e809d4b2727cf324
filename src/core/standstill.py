"""Notices training that stands still because its learning rate stays at zero."""

from collections.abc import Iterable, Mapping
from typing import Any

from array_api_compat import device

from .errors import warn
from .rules.rule import Rule

#: The steps to wait. A warm-up leaves zero sooner, even if a loss scaler skips its first few steps.
_PATIENCE = 10


def _has_zero_lr(rule: Rule, group: Mapping[str, Any]) -> bool:
    lr = group.get("lr") if "lr" in rule.defaults else None
    if hasattr(lr, "shape") and str(device(lr)) != "cpu":
        return False  # Reading it would make each step wait for the device.
    ignores_lr = rule.foreign.ignores_lr
    return bool(lr == 0) and not (ignores_lr and ignores_lr(group))


class StandstillWatch:
    """Warns when every group has had `lr=0` for several steps in a row."""

    def __init__(self) -> None:
        self._steps = 0

    def count(self, groups: Iterable[tuple[Rule, Mapping[str, Any]]]) -> None:
        """Count a step that these groups have taken."""
        self._steps = self._steps + 1 if all(_has_zero_lr(*it) for it in groups) else 0
        if self._steps == _PATIENCE:
            warn(
                f"lr has been 0 in every parameter group for {_PATIENCE} steps, so training stands "
                "still. Check that the scheduler is stepped, and that it has not run past its end"
            )
