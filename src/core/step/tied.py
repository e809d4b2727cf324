"""Tied weights: one array that a step is given under several names."""

import collections
from collections.abc import Hashable, Sequence

from ..arrays import Array, dtype_name
from ..gradients.store import GradientSum
from ..gradients.transforms import array_key
from ..kernels.norms import compute_dtype
from ..runtime.device import Device, device_of
from ..runtime.memory import Fingerprint, identity, location
from ..runtime.sparse import dense
from .inputs import StepInputs
from .params import check_pair, gradient_fingerprint


def tied_weights(inputs: StepInputs, backend: str | None) -> dict[int, list[int]]:
    """Map the index of each tied weight to the indices of the names that have its gradients.

    The weight is stepped under its first name in the first group that has a gradient for it.
    """
    by_location = collections.defaultdict(list)
    for index, param in enumerate(inputs.params):
        if (where := location(param, backend)) is not None:
            by_location[where].append(index)
    sources: dict[int, list[int]] = {}
    firsts: dict[Hashable, int] = {}
    owners: dict[Hashable, int] = {}
    for index in (index for found in by_location.values() if len(found) > 1 for index in found):
        try:
            same = identity(device_of(inputs.params[index], backend), inputs.params[index])
        except (TypeError, ValueError, RuntimeError):  # Reported later, if it has a gradient.
            continue
        first = firsts.setdefault((same, inputs.groups[index]), index)
        if same and inputs.grads[index] is not None:
            sources.setdefault(owners.setdefault(same, first), []).append(index)
    return {owner: given for owner, given in sources.items() if given != [owner]}


def tied_gradient(device: Device, param: Array, grads: Sequence[Array]) -> Array:
    """Return a tied weight's gradient: the sum of the distinct arrays given under its names."""
    grads = list({id(grad): grad for grad in grads}.values())
    if len(grads) == 1:
        return grads[0]
    grads = [grad.decode() if isinstance(grad, GradientSum) else grad for grad in grads]
    distinct = {array_key(device, grad): grad for grad in grads}
    xp, dtype = device.xp, getattr(device.xp, compute_dtype(dtype_name(param)))
    with device.guard():
        first, *rest = (xp.astype(dense(device, g), dtype, copy=False) for g in distinct.values())
        return sum(rest, first)


class TiedWeight:
    """A tied weight, whose gradients are gathered under the one name that it is stepped under."""

    def __init__(
        self, inputs: StepInputs, owner: int, sources: list[int], backend: str | None
    ) -> None:
        self.owner, self.sources = owner, sources
        self._seen: list[tuple[int, Fingerprint, Fingerprint]] = []
        for index in sources:
            param, grad = inputs.params[index], inputs.grads[index]
            self._device = device = check_pair(inputs.names[index], param, grad, backend)
            weight = Fingerprint.of(device, param, direct=False, located=True)
            self._seen.append((index, weight, gradient_fingerprint(device, grad, False)))

    def is_unchanged(self, inputs: StepInputs) -> bool:
        return (self.owner in self.sources or inputs.grads[self.owner] is None) and all(
            param.matches(inputs.params[index]) and grad.matches(inputs.grads[index])
            for index, param, grad in self._seen
        )

    def merge(self, inputs: StepInputs, grads: list[Array]) -> None:
        """Replace its gradients in `grads` by their sum, at its owner's index."""
        parts = [inputs.grads[index] for index in self.sources]
        for index in self.sources:
            grads[index] = None
        grads[self.owner] = tied_gradient(self._device, inputs.params[self.owner], parts)
