"""A parameter's gradient in the store, which is decoded only while a script works on it."""

import contextlib
import math
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from ...core.arrays import Scalar, dtype_name
from ...core.gradients.store import GradientSum, measure_sums
from ...core.locks import fork_safe_lock
from ...core.quantization.rounding import noise_key
from .placeholder import GradientSource, blank_like, outside_inference_mode

_CAPTURED = (
    "only one of backward and step() is in a CUDA graph, and a replay cannot keep the gradient store "
    "in step with the other; capture both together, with capturable=True, or use no store"
)


class Owner(Protocol):
    """What a stored gradient needs of its parameter's place in the store."""

    def take_sum(self, blank: torch.Tensor) -> GradientSum:
        """An empty sum for a gradient like `blank`."""

    def return_sum(self, total: GradientSum) -> None:
        """Keep a sum that is no longer needed, for the next gradient."""

    def take_assigned(self, beside: Sequence[GradientSource]) -> None:
        """If a script has assigned an ordinary tensor to `.grad`, make that a stored gradient."""

    def noise(self, total: GradientSum) -> tuple[int, Scalar]:
        """The key and the count of steps that seed the rounding noise."""


class DecodedGradients:
    """Sees to it that a store has one gradient decoded at a time, or those of one operator."""

    def __init__(self) -> None:
        #: Held while a gradient changes form. Autograd has a thread for each device.
        self.lock = fork_safe_lock()
        #: Whether a `GradScaler` has unscaled any gradient of the store.
        self.is_unscaled = False
        #: The store's last addend, if it went into a gradient that had been unscaled.
        self.late_addend: torch.Tensor | None = None
        #: The places whose gradient has been dropped, and may have been replaced.
        self.vacated: list[weakref.ref[Owner]] = []
        self._latest: weakref.WeakSet[StoredGradient] = weakref.WeakSet()
        self._held: weakref.WeakSet[StoredGradient] = weakref.WeakSet()

    def make_room(self, gradient: "StoredGradient", beside: Sequence[GradientSource] = ()) -> None:
        """Compress the others before this one is decoded."""
        vacated, self.vacated = self.vacated, []
        for owner in filter(None, (it() for it in vacated)):
            owner.take_assigned(beside)
        # A loop's variable still holds the previous gradient's memory, so each gets a second try.
        for other in [it for it in (*self._held, *self._latest) if it not in beside]:
            is_first_try = other in self._latest
            other.compress()
            self._latest.discard(other)
            self._held.discard(other)
            if is_first_try and other.is_decoded:
                self._held.add(other)
        self._latest.add(gradient)


class StoredGradient(GradientSource):
    """A gradient's values: a `GradientSum`, or an ordinary tensor while it is decoded.

    It lives as long as a placeholder does, so one that a script keeps past `zero_grad()` keeps its
    values. Once its owner is gone, the first write makes it an ordinary tensor for good.
    """

    def __init__(
        self, owner: "weakref.ref[Owner]", blank: torch.Tensor, others: DecodedGradients
    ) -> None:
        super().__init__(blank)
        self.owner, self._others = owner, others
        self._sum: GradientSum | None = None
        #: The values while they are decoded.
        self._tensor: torch.Tensor | None = None
        #: Whether `_tensor` has been written, and whether the script may hold its memory.
        self._is_edited = self._is_shared = False
        #: The times that it has been encoded again, each of which has noise of its own.
        self._edits = 0
        self._was_decoded = self._is_captured = False
        #: Whether a `GradScaler` has unscaled it.
        self.is_unscaled = False

    def __del__(self) -> None:
        if self._sum and (owner := self.owner()):
            owner.return_sum(self._sum)
            if self._was_decoded:  # As in `p.grad = p.grad / n`.
                self._others.vacated.append(self.owner)

    @property
    def is_decoded(self) -> bool:
        """Whether its values are in an ordinary tensor."""
        return self._tensor is not None

    def _decode(self) -> torch.Tensor:
        blank = self.blank
        with outside_inference_mode():
            if self._sum is None:
                return blank.new_empty_strided(blank.shape, blank.stride()).zero_()
            values: torch.Tensor = self._sum.decode(dtype=dtype_name(blank))
            if values.stride() == blank.stride():
                return values
            return blank.new_empty_strided(blank.shape, blank.stride()).copy_(values)

    def _own_sum(self, owner: Owner) -> tuple[GradientSum, int, Scalar]:
        """The sum, with the key and the count of steps for its next write."""
        self._sum = total = self._sum or owner.take_sum(self.blank)
        if not self._is_captured and total.device.is_capturing():
            if total.count:  # Every replay would add to it, even after `zero_grad()`.
                raise RuntimeError("call zero_grad() before capturing a gradient store's backward")
            self._is_captured = True
        key, steps = owner.noise(total)
        return total, noise_key(key, str(self._edits)) if self._edits else key, steps

    @contextlib.contextmanager
    def decoded(
        self, writes: bool, beside: Sequence[GradientSource] = ()
    ) -> Iterator[torch.Tensor]:
        with self._others.lock:
            if self._tensor is None:
                self._others.make_room(self, beside)
                self._tensor, self._was_decoded = self._decode(), True
            self._is_edited |= writes
            try:
                yield self._tensor
            finally:
                if self._is_captured:  # A replay changes the sum, and would leave this copy behind.
                    self.compress()

    def share(self) -> torch.Tensor:
        with self.decoded(writes=False) as values:
            self._is_shared = True
            return values

    def replacement(
        self, values: torch.Tensor, beside: Sequence[GradientSource] = ()
    ) -> "StoredGradient":
        values = values.contiguous() if 0 in values.stride() else values
        gradient = StoredGradient(self.owner, blank_like(values), self._others)
        with self._others.lock:
            self._others.make_room(gradient, beside)
            gradient._tensor, gradient._is_edited, gradient._is_shared = values, True, True
        return gradient

    def compress(self) -> None:
        """Encode any edits, and drop the decoded tensor unless the script still holds its memory."""
        with self._others.lock:
            if self._tensor is None:
                return
            if self._is_edited or self._is_shared:
                if (owner := self.owner()) is None:
                    return
                if self._is_edited or not torch.equal(self._tensor, self._decode()):
                    self._encode(owner, self._tensor)
            if self._is_shared:
                self._tensor = self._drop_unless_held()
            else:
                self._tensor = None
            self._is_edited, self._is_shared = False, self._tensor is not None

    def _encode(self, owner: Owner, values: torch.Tensor) -> None:
        self._edits += 1
        total, key, steps = self._own_sum(owner)
        # Processes that have all-reduced a gradient round it alike, whatever each had added before.
        count = total.count
        total.clear()
        total.count = count  # A long sum keeps its residual.
        total.assign(values, key, steps)

    def _drop_unless_held(self) -> torch.Tensor | None:
        """Let go of the decoded tensor, and return it again if its memory has outlived that."""
        assert self._tensor is not None
        storage, offset = weakref.ref(self._tensor.untyped_storage()), self._tensor.storage_offset()
        self._tensor = None
        if (held := storage()) is None:
            return None
        with outside_inference_mode():
            return self.blank.new_empty(0).set_(held, offset, self.blank.shape, self.blank.stride())

    def _compressed(self) -> tuple[Owner | None, bool]:
        """The owner, and whether the sum has the values, as it has unless they must stay decoded."""
        if not self._is_shared:
            self.compress()
        return self.owner(), self._tensor is None

    def add(self, addend: torch.Tensor, weight: float) -> None:
        with self._others.lock:
            self._others.late_addend = addend if self.is_unscaled else None
            owner, is_compressed = self._compressed()
            if not (owner and is_compressed):
                with self.decoded(writes=True) as values:
                    values.add_(addend, alpha=weight)
                return
            total, key, steps = self._own_sum(owner)
        total.add(addend.detach(), weight, key, steps)

    def scale(self, factor: Any) -> None:
        with self._others.lock:
            if self._compressed()[1] and self._sum:
                self._sum.scale(factor)
            else:
                with self.decoded(writes=True) as values:
                    values.mul_(factor)

    def unscale(self, factor: torch.Tensor) -> torch.Tensor:
        self.scale(factor)
        self.is_unscaled = self._others.is_unscaled = True
        with self._others.lock:
            if self._compressed()[1] and self._sum:
                return torch.as_tensor(self._sum.norm()).isfinite()
            with self.decoded(writes=False) as values:
                return values.isfinite().all()

    def norm(self, dtype: torch.dtype) -> torch.Tensor:
        with self._others.lock:
            if self._compressed()[1] and (total := self._sum):
                if total.device.runs_ahead:
                    return torch.as_tensor(total.norm()).to(dtype)
                (norm,), _ = measure_sums(total.device, [total])
                if math.isfinite(norm):  # Only the elements can tell a NaN from an infinity.
                    return torch.tensor(norm, dtype=dtype, device=self.blank.device)
            with self.decoded(writes=False) as values:
                wide = torch.promote_types(dtype, values.dtype)
                return torch.as_tensor(torch.linalg.vector_norm(values, dtype=wide)).to(dtype)

    def zero(self) -> None:
        with self._others.lock:
            self._edits, self.is_unscaled = 0, False
            if self._sum:
                self._sum.clear()
            if self._tensor is not None and self._is_shared:
                self._tensor.zero_()
            else:
                self._tensor, self._is_edited = None, False

    def for_step(self) -> Any:
        self.compress()
        if (owner := self.owner()) is None or self._tensor is not None:
            return self.share()
        if not (self._sum and self._sum.count):
            self._encode(owner, self._decode())
        if self._sum and self._is_captured != self._sum.device.is_capturing():
            raise RuntimeError(_CAPTURED)
        return self._sum
