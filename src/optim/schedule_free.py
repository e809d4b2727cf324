"""The torch optimizer with a schedule-free rule's two modes."""

from typing import Any

from ..core.driver import Parameter
from ..core.runtime.executor import Scalars
from ..core.state.averaging import NOT_TRAINING
from ..core.step.inputs import GroupConfig
from .optimizer import Optimizer


class ScheduleFreeOptimizer(Optimizer):
    """Adds `train` and `eval`. Each group's "train_mode" has the mode, so a checkpoint records it."""

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with any rule, hyperparameters or options of the state of their own."""
        super().add_param_group(param_group)
        self.param_groups[-1].setdefault("train_mode", self.param_groups[0].get("train_mode", True))

    def train(self) -> None:
        """Move the weights back to where training goes on."""
        self._switch(training=True)

    def eval(self) -> None:
        """Move the weights to their average, to evaluate or keep."""
        self._switch(training=False)

    def _switch(self, training: bool) -> None:
        groups = self.param_groups

        def move(parameters: list[Parameter]) -> None:
            moving = [it for it in parameters if groups[it.group]["train_mode"] != training]
            self._move_weights(moving, not training)
            for group in groups:
                group["train_mode"] = training

        if any(group["train_mode"] != training for group in groups):
            self._replace_weights(move)

    def _read_numbered_group(self, number: int) -> tuple[GroupConfig, Scalars]:
        if not self.param_groups[number]["train_mode"]:
            raise RuntimeError(NOT_TRAINING)
        return super()._read_numbered_group(number)
