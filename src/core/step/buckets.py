"""Buckets: the sets of parameters that one kernel launch steps.

A kernel is bound to its arrays' addresses, so a stale binding would write to freed memory. At each
step a bucket therefore checks that its arrays' shapes, dtypes and addresses are unchanged.
"""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..arrays import ITEM_BYTES, Array
from ..quantization.gradients import GradientEncoding
from ..quantization.rounding import noise_key
from ..runtime.copying import should_copy
from ..runtime.executor import Operands, TensorTable, executor_for
from ..runtime.memory import Fingerprints, WrittenMemory, extent
from ..runtime.offload import is_reachable, wait_for_writers
from ..state.param_state import ParamState
from .inputs import StepInputs
from .kernels import step_kernel
from .params import CheckedParam
from .prepare import move_counts

_REVISION, _STEP = operator.attrgetter("revision"), operator.itemgetter("step")
_NONE, _ONE = itertools.repeat(None), itertools.repeat(1)


@dataclass(slots=True)
class BucketInputs(Operands):
    """A bucket's operands in one step, and the states that the arrays among them came from."""

    states: Sequence[Any] = field(default=())
    #: The `GradientSum`s, if the gradients are stored.
    sums: Sequence[Any] = field(default=())
    #: Whether a gradient was copied because it shares memory with a weight that the step writes.
    has_copies: bool = False


def _picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Return a function that picks these ascending indices out of a list."""
    if indices[-1] - indices[0] < len(indices):
        return operator.itemgetter(slice(indices[0], indices[-1] + 1))
    return operator.itemgetter(*indices)


def _last_two(shape: tuple[int, ...]) -> tuple[int, int]:
    """Return the rows and columns of a tensor's matrices. A vector counts as one row."""
    *_, rows, columns = 1, 1, *shape
    return rows, columns


class Bucket:
    """Parameters that share a kernel. Constructing it changes nothing, and needs no state yet."""

    def __init__(self, inputs: StepInputs, members: dict[int, CheckedParam]) -> None:
        #: Each parameter's index in the inputs.
        self.indices, self.checked = list(members), list(members.values())
        self.names = [inputs.names[index] for index in members]
        self.groups = [inputs.groups[index] for index in members]
        self.shapes = [it.layout.shape for it in self.checked]
        self.sizes = [it.layout.size for it in self.checked]
        key = self.checked[0].key
        self.device, self.spec = key.device, key.spec
        self.empty, self.sparse = key.empty, key.sparse
        self.process_group, self.offload = key.process_group, key.offload
        #: The encoding of the gradients, if they are `GradientSum`s.
        self.store = it if isinstance(it := self.spec.gradient, GradientEncoding) else None
        #: Whether the weights and gradients are contiguous and aligned, as a fused kernel needs.
        #: `direct` also requires that the device can reach the state.
        self.has_direct_gradients = key.direct
        self.direct = key.direct and is_reachable(self.device, self.offload)
        self._state_memory = self.checked[0].place.home.backend.memory
        self._kernel = step_kernel(self.spec)
        launcher = None if self.empty else self.device.launcher(self._kernel)
        self.fused = self.empty or launcher is not None
        self.executor = executor_for(self.device, launcher)
        #: The step's kernel and tensors, once `bind_state` has run.
        self.table: TensorTable

        self._pick, self._everyone = _picker(self.indices), range(len(members))
        self._params = Fingerprints([it.param for it in self.checked])
        self._grads = Fingerprints([it.grad for it in self.checked])
        self._grad_bytes = [size * ITEM_BYTES[self.spec.gradient.dtype] for size in self.sizes]
        self._revisions: list[int] | None = None
        self._state_addresses: dict[str, list[int]] = {}

    def buffers_to_copy(self, given: BucketInputs) -> list[str]:
        """Return the pinned buffers to stage through the device, if that beats reading them in place."""
        pinned = list(self.spec.state.buffers) if self.offload else []
        if self.store and given.sums and all(it.offload for it in given.sums):
            pinned += self.store.buffers
        pinned = [name for name in pinned if name in self._kernel.buffers] if self.direct else []
        is_faster = pinned and should_copy(self.device, self._kernel, sum(self.sizes), pinned)
        return pinned if is_faster else []

    def bind_state(
        self, inputs: StepInputs, counted_on_device: bool, copied: Sequence[str]
    ) -> None:
        """Build `table` from the states' addresses. `prepare_states` must have run."""
        states = self._pick(inputs.states)
        move_counts(states, self.device if counted_on_device else None)
        identities = list(map(CheckedParam.state_identity, self.checked, states))
        for checked, identity in zip(self.checked, identities):
            checked.state = identity
        revisions, addresses = zip(*identities)
        self._revisions = list(revisions)
        self._state_addresses = dict(zip(self.spec.state.buffers, map(list, zip(*addresses))))
        fixed = {}
        if self.direct and self.device.backend.memory:
            fixed = {"param": self._params.addresses, **self._state_addresses}
        keys = [
            noise_key(state["key"], str(it.part)) if it.part else state["key"]
            for state, it in zip(states, self.checked)
        ]
        counters = list(map(_STEP, states)) if counted_on_device else None
        self.table = TensorTable(
            self._kernel,
            self.direct,
            self.sizes,
            keys,
            self.groups,
            addresses=fixed,
            counters=counters,
            advances=True,
            matrix_shapes=list(map(_last_two, self.shapes)) if self._kernel.factored else (),
            copied=copied,
        )

    def gather(
        self, inputs: StepInputs, all_grads: Sequence[Array], written: WrittenMemory
    ) -> BucketInputs | None:
        """Return the operands of the parameters that have gradients, or None if a layout changed."""
        grads, params = self._pick(all_grads), self._pick(inputs.params)
        given = BucketInputs(self._everyone, {}, {})
        starts = self._grads.match(grads, given.select)
        if starts is None:  # The usual cause is that some gradients are None.
            present = map(operator.is_not, grads, _NONE)
            given.active = list(itertools.compress(self._everyone, present))
            grads, params = given.select(grads), given.select(params)
            starts = self._grads.match(grads, given.select)
        if starts is None or self._params.match(params, given.select) is None:
            return None
        given.arrays = {"param": list(params), "grad": list(grads)}
        if self._revisions is not None and not self.gather_state(inputs, given):
            return None
        if self.store:
            self._unpack_sums(given, self.store)
        else:
            self._separate_gradients(inputs, given, starts, written)
        return given

    def gather_state(self, inputs: StepInputs, given: BucketInputs) -> bool:
        """Add the state's arrays and step counts to `given`. Returns False if the state has changed."""
        assert self._revisions is not None
        states = given.states = given.select(self._pick(inputs.states))
        try:
            if list(map(_REVISION, states)) != given.select(self._revisions):
                return False
        except AttributeError:  # A state has been removed.
            return False
        memory = self._state_memory
        for name in self.spec.state.buffers:
            arrays = given.arrays[name] = list(map(operator.itemgetter(name), states))
            if memory and memory.moves and not self.sparse:
                addresses = given.select(self._state_addresses[name])
                if list(map(memory.address, arrays)) != addresses:
                    return False
        if self.table.counters is None:
            given.steps = list(map(operator.add, map(_STEP, states), _ONE))
        return True

    def _unpack_sums(self, given: BucketInputs, store: GradientEncoding) -> None:
        """Replace each `GradientSum` by its arrays."""
        sums = given.sums = given.arrays["grad"]
        arrays = [it.arrays_for(store.block) for it in sums]
        addresses = [it.addresses for it in sums]
        if elsewhere := [it for it in sums if it.device is not self.device]:
            wait_for_writers(x for it in elsewhere for x in it.arrays.values())
        for name in store.buffers:
            given.arrays[name] = list(map(operator.itemgetter(name), arrays))
            if all(addresses):
                given.addresses[name] = list(map(operator.itemgetter(name), addresses))

    def writes_nothing(self, given: BucketInputs) -> bool:
        """Whether the step only returns new arrays, as for a library with immutable ones."""
        arrays = (x for name in ("param", *self._state_names(given)) for x in given.arrays[name])
        return not (self.direct or self.offload or any(map(self.device.writable, arrays)))

    def _state_names(self, given: BucketInputs) -> list[str]:
        others = ("param", "grad", *(self.store.buffers if self.store else ()))
        return [name for name in given.arrays if name not in others]

    def _separate_gradients(
        self, inputs: StepInputs, given: BucketInputs, starts: list[int], written: WrittenMemory
    ) -> None:
        """Note the gradients' addresses, and copy any gradient that the step would overwrite."""
        device, memory, grads = self.device, self.device.backend.memory, given.arrays["grad"]
        if memory is None:
            weights = set(map(id, inputs.params))
            shared = [at for at, g in enumerate(grads) if id(g) in weights and device.writable(g)]
        elif self.has_direct_gradients:
            given.addresses["grad"] = starts
            shared = written.touching(device.id, starts, given.select(self._grad_bytes))
        else:
            spans = (None if device.entries(grad) else extent(device, grad) for grad in grads)
            shared = [
                at
                for at, it in enumerate(spans)
                if it and written.touching(device.id, [it.start], [it.stop - it.start])
            ]
        given.has_copies = bool(shared)
        for at in shared:
            grads[at] = device.copy(grads[at])
            if memory and self.has_direct_gradients:
                given.addresses["grad"][at] = memory.address(grads[at])

    def write_back(self, inputs: StepInputs, given: BucketInputs) -> None:
        """Give the front end the new arrays that replace immutable weights and states."""
        names = self._state_names(given)
        for at, index in enumerate(given.select(self.indices)):
            state: ParamState = given.states[at]
            inputs.params[index] = given.arrays["param"][at]
            arrays = {name: given.arrays[name][at] for name in names}
            if self._state_addresses and any(state[name] is not x for name, x in arrays.items()):
                # This raises the state's revision, as the arrays have new addresses.
                state.update(arrays)
            else:
                state.replace_arrays(arrays)
