"""The torch optimizer that transformers' `AdafactorSchedule` can drive."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from .distributed.sharding import to_full
from .optimizer import Optimizer


class ReportsStepSize(Optimizer):
    """Adds the method by which that scheduler asks its optimizer for a learning rate to log."""

    def _get_lr(self, group: Mapping[str, Any], state: Mapping[str, Any]) -> float:
        """The step size of a group's first parameter, whose state is `state`."""
        if not (group["as_transformers"] and group["relative_step"]):
            raise ValueError(
                "AdafactorSchedule overwrites lr, so it needs an optimizer that computes its own: "
                "pass lr=None, with relative_step=True"
            )
        step = max(int(state.get("step", 0)), 1)
        lr = min(1e-6 * step if group["warmup_init"] else 1e-2, 1 / math.sqrt(step))
        if not group["scale_parameter"]:
            return lr
        param = group["params"][0].detach()
        norm = float(to_full(torch.linalg.vector_norm(param)))
        return lr * max(float(group["eps"][1]), norm / math.sqrt(max(param.numel(), 1)))
