"""Refuses to capture, in a CUDA graph, a value that one of torch's schedulers will change."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..core.kernels.ops import is_number
from ..core.runtime.device import chosen_backend, device_of


def refuse_frozen_schedules(groups: Sequence[Mapping[str, Any]], backend: str | None) -> None:
    """Raise if a scheduler changes a plain number that a graph is capturing, and would freeze."""
    for group in groups:
        if "initial_lr" in group and is_number(group.get("lr")):
            fault = 'lr; pass lr=torch.tensor(..., device="cuda")'
        elif "max_momentum" in group:
            fault = "the momentum; give it cycle_momentum=False"
        else:
            continue
        if any(device_of(it, chosen_backend(backend)).is_capturing() for it in group["params"][:1]):
            raise RuntimeError(
                f"slimstep cannot capture this step: replays would not see the scheduler change {fault}"
            )
