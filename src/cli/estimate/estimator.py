"""Works out what each way to train a model takes, which ways fit, and what to shorten if none does."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...core.arrays import FLOATS
from . import ways
from .sources import Source
from .usage import CannotFollow, MicroBatch, Moment, Streamed
from .ways import Needs
from .weights import DEFAULT_DTYPE, Weights

if TYPE_CHECKING:
    from .built_model import BuiltModel

_SHORTEST_LENGTH = 64


@dataclass(frozen=True)
class Limits:
    """The bytes that there are. None is no limit."""

    device: float | None
    host: float | None

    def allow(self, needs: Needs) -> bool:
        pairs = (needs.device, self.device), (needs.host, self.host)
        return all(limit is None or size <= limit for size, limit in pairs)


def _stored_dtype(config: dict[str, Any]) -> str | None:
    """The dtype to train in by default, if the config says what the weights are stored in."""
    inner = config.get("text_config")
    for it in (config, inner if isinstance(inner, dict) else {}):
        if stored := it.get("dtype") or it.get("torch_dtype"):
            name = str(stored).removeprefix("torch.")
            return name if name in FLOATS else DEFAULT_DTYPE
    return DEFAULT_DTYPE if config.get("quantization_config") else None


def _build(config: dict[str, Any] | None, dtype: str | None) -> "BuiltModel":
    if config is None:
        raise CannotFollow("there is no config.json to build the model from")
    try:  # Counting from headers needs no torch, and no room for it.
        from .built_model import BuiltModel
    except (ImportError, MemoryError) as error:
        raise CannotFollow(f"building the model needs torch: {error}") from None
    return BuiltModel(config, dtype or _stored_dtype(config) or "float32")


class Estimate:
    """Each way's needs for one model and micro-batch.

    If the model cannot be built or followed, activations are left out, and `uncounted` says why.
    """

    def __init__(
        self, source: Source, dtype: str | None, micro_batch: MicroBatch, micro_batches: int
    ) -> None:
        self.micro_batch, self.micro_batches = micro_batch, micro_batches
        self.component = source.component
        self.uncounted: str | None = None
        self.model: BuiltModel | None = None
        try:
            self.model = _build(source.config, dtype)
            self.weights: Weights = self.model.weights
        except CannotFollow as reason:
            self.uncounted, self.weights = str(reason), _count_stored(source, dtype, reason)
        if not self.weights.count:
            raise ValueError("the model has no floating-point tensors to train")
        largest = self.weights.largest_bytes
        self._streamed = self.model.streamed() if self.model else Streamed(largest, largest, 0)
        #: The least that any micro-batch takes: the largest gradient, and at the end all of them.
        self._least = [Moment(gradients=largest), Moment(finished_gradients=self.weights.nbytes)]
        moments = self._least
        if self.model:
            try:
                self.micro_batch = self.model.settle(micro_batch)
                moments = self.model.follow(self.micro_batch)
            except CannotFollow as reason:
                self.uncounted = str(reason)
        self.needs = self._needs(moments)

    def _needs(self, moments: Sequence[Moment]) -> list[Needs]:
        given = self.weights, self._streamed, moments, self.micro_batches
        return [ways.needs(way, *given) for way in ways.WAYS]

    def fits(self, needs: Needs, limits: Limits) -> bool:
        """Whether a way is known to fit."""
        return self.uncounted is None and limits.allow(needs)

    def least_needs(self) -> list[Needs]:
        """Each way's needs with no activations at all."""
        return self._needs(self._least)

    def shortened(self, limits: Limits) -> tuple[MicroBatch, Needs] | None:
        """The first smaller micro-batch with which a way fits, and that way."""
        assert self.model
        for smaller in self._smaller_micro_batches():
            try:
                found = fastest(self._needs(self.model.follow(smaller)), limits)
            except CannotFollow:  # A UNet, say, takes only some sizes.
                continue
            if found:
                return smaller, found
        return None

    def _smaller_micro_batches(self) -> Iterator[MicroBatch]:
        """First with checkpointing, then with ever fewer sequences, then with shorter ones."""
        assert self.model
        it = self.model.settle(dataclasses.replace(self.micro_batch, checkpointing=True))
        if it != self.micro_batch:
            yield it
        while it.batch > 1:
            yield (it := dataclasses.replace(it, batch=it.batch // 2))
        while it.length and it.length >= 2 * _SHORTEST_LENGTH:
            yield (it := dataclasses.replace(it, length=it.length // 2))


def fastest(needs: Sequence[Needs], limits: Limits) -> Needs | None:
    """The first of slimstep's ways that is within the limits."""
    return next((it for it in needs if it.way.is_ours and limits.allow(it)), None)


def _count_stored(source: Source, dtype: str | None, reason: CannotFollow) -> Weights:
    if source.read_weights is None:
        raise ValueError(f"{reason}; and there are no safetensors files to count instead")
    try:
        return source.read_weights(dtype)
    except ValueError as error:
        raise error if source.config is None else ValueError(f"{reason}; and {error}") from None
