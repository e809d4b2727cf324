"""The ways to train a model, fastest first, and the memory that each takes."""

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ... import optimizers
from ...core.gradients.accumulator import GradientAccumulator
from ...core.runtime.copying import BUFFER_BYTES
from ...core.state.estimate import MemoryEstimate
from .usage import Moment, Peak, Streamed
from .weights import Weights

_TORCH = "torch.optim.AdamW"


@dataclass(frozen=True)
class Way:
    """An optimizer with its options. The fields are named as the flags of `slimstep run` are."""

    optimizer: str
    gradients: Literal["int8"] | None = None
    offload: Literal["cpu", "disk"] | None = None
    #: "disk" streams the weights from a scratch file, and True from host memory.
    stream: bool | Literal["disk"] = False

    @property
    def is_ours(self) -> bool:
        return self.optimizer != _TORCH

    @property
    def options(self) -> dict[str, Any]:
        """The fields that are set."""
        return {name: value for name, value in dataclasses.asdict(self).items() if value}

    def __str__(self) -> str:
        words = [self.optimizer, "int8 store" if self.gradients else ""]
        words.append(f"offload to {self.offload}" if self.offload else "")
        words.append({False: "", True: "streamed", "disk": "streamed from disk"}[self.stream])
        return ", ".join(filter(None, words))

    def as_python(self) -> list[str]:
        """The lines for a training loop that has `model`, `device` and `lr`."""
        lines = []
        if self.stream:
            disk = ', offload="disk"' if self.stream == "disk" else ""
            lines.append(f"slimstep.optim.stream(model, device{disk})")
        options = "".join(
            f', {name}="{self.options[name]}"'
            for name in ("gradients", "offload")
            if name in self.options
        )
        return [
            *lines,
            f"optimizer = slimstep.optim.{self.optimizer}(model.parameters(), lr{options})",
        ]

    def as_command(self) -> str | None:
        """The command that runs a Trainer's script this way, if `slimstep run` can."""
        if self.stream == "disk":
            return None
        flags = (
            f"--{name}" if it is True else f"--{name} {it}" for name, it in self.options.items()
        )
        return f"slimstep run {' '.join(flags)} train.py"


#: In the order of the bytes that they move to and from the host, and then the disk.
WAYS = [
    Way(_TORCH),
    Way("AdamW8bit"),
    Way("AdamW8bit", "int8"),
    Way("AdamW4bit", "int8"),
    Way("AdamW8bit", "int8", "cpu"),
    Way("AdamW4bit", "int8", "cpu"),
    Way("AdamW8bit", "int8", stream=True),
    Way("AdamW4bit", "int8", stream=True),
    Way("AdamW2bit", "int8", stream=True),
    Way("AdamW8bit", "int8", "disk"),
    Way("AdamW8bit", "int8", "disk", stream=True),
    Way("AdamW8bit", "int8", "disk", stream="disk"),
]


@dataclass(frozen=True)
class Needs:
    """The bytes that one way to train takes."""

    way: Way
    peak: Peak
    host: int
    disk: int

    @property
    def device(self) -> int:
        return sum(self.peak)


def _held(way: Way, weights: Weights, micro_batches: int) -> MemoryEstimate:
    """The parameters, their gradients or the store, and the state, as if none were offloaded."""
    if (
        not way.is_ours
    ):  # Fused, so a step has no temporaries. Both moments have the weights' dtype.
        return MemoryEstimate(weights.nbytes, weights.nbytes, 2 * weights.nbytes)
    optimizer = getattr(optimizers, way.optimizer)()
    store = GradientAccumulator(format=way.gradients) if way.gradients else None
    total = MemoryEstimate()
    for tensor, count in collections.Counter(weights.parameters.values()).items():
        one = optimizer.estimate_memory(tensor, store, micro_batches=micro_batches)
        total += MemoryEstimate(*(count * it for it in dataclasses.astuple(one)))
    return total


def needs(
    way: Way, weights: Weights, streamed: Streamed, moments: Sequence[Moment], micro_batches: int
) -> Needs:
    """What a way takes, given the memory in use through a micro-batch."""
    held = _held(way, weights, micro_batches)
    places = {"cpu": 0, "disk": 0}
    resident, sums, state = held.weights + weights.frozen_bytes, held.gradients, held.state
    if way.stream or way.offload:
        places[way.offload or "cpu"] += sums + state
        sums = state = 0
    if way.stream:
        places["disk" if way.stream == "disk" else "cpu"] += held.weights
        places["cpu"] += streamed.host_buffers
        resident = streamed.weights + weights.frozen_bytes

    def gradients(moment: Moment) -> int:
        if way.stream:
            return streamed.gradients if moment.gradients or moment.finished_gradients else 0
        if way.gradients or micro_batches > 1:
            return sums + moment.gradients
        return moment.finished_gradients + moment.gradients

    fullest = max(moments, key=lambda it: gradients(it) + it.activations + it.logits)
    peak = Peak(resident, gradients(fullest), state, fullest.activations, fullest.logits)
    if way.offload and not way.stream:  # The step copies the state through two buffers.
        buffers = min(2 * BUFFER_BYTES, held.state + held.gradients)
        peak = max(peak, Peak(resident, 0, buffers, 0, 0), key=sum)
    return Needs(way, peak, places["cpu"], places["disk"])
