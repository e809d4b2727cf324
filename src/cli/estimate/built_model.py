"""A model on the meta device, and what it takes to train it on a micro-batch."""

import collections
import dataclasses
from typing import Any

from ...optim.streaming.plan import MemoryPlan
from . import batches, models, tracing
from .usage import MicroBatch, Moment, Streamed


class BuiltModel:
    """The model that a config describes. Raises `CannotFollow` if it cannot be built."""

    def __init__(self, config: dict[str, Any], dtype: str) -> None:
        self._model = models.build(config, dtype)
        self.name = type(self._model).__name__
        self.weights = models.weights_of(self._model)

    def settle(self, asked: MicroBatch) -> MicroBatch:
        """The micro-batch with this model's default length, and checkpointing only if it has that."""
        with models.foreign_code("reading the config"):
            default = batches.default_length(self._model)
        if default is None and asked.length is not None:
            raise ValueError(f"--length does not apply to {self.name}, whose images have one size")
        checkpointing = asked.checkpointing and models.set_checkpointing(self._model, True)
        return dataclasses.replace(
            asked, length=asked.length or default, checkpointing=checkpointing
        )

    def describe(self, micro_batch: MicroBatch) -> str:
        """The size of a micro-batch, in words."""
        return batches.describe(self._model, micro_batch.batch, micro_batch.length)

    def follow(self, micro_batch: MicroBatch) -> list[Moment]:
        """The memory in use through a forward and a backward pass."""
        model = self._model
        models.set_checkpointing(model, micro_batch.checkpointing)
        with models.foreign_code("following the model"):
            return tracing.trace(
                model,
                lambda: batches.compute_loss(model, micro_batch.batch, micro_batch.length),
                batches.vocabulary_size(model),
            )

    def streamed(self) -> Streamed:
        """What `slimstep.optim.stream` takes with no budget."""
        plan = MemoryPlan(self._model)
        forward = max(it.size for it in plan.blocks) + plan.layer_bytes
        forward += sum(it.size for it in plan.small)
        # A gradient too large for the pinned buffer gets memory of its own, and a tied one has two.
        uses = collections.Counter(
            it for _, it in self._model.named_parameters(remove_duplicate=False)
        )
        large = (it.nbytes * min(n, 2) for it, n in uses.items() if it.nbytes > plan.download_bytes)
        host = plan.host_bytes + max(large, default=0)
        return Streamed(forward, plan.working_bytes - forward, host)
