"""Checks each parameter and its gradient once, and chooses its kernel."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..arrays import Array, dtype_name, size_of
from ..checks import float_dtype
from ..gradients.store import GradientSum
from ..quantization.formats import Sparse
from ..quantization.gradients import ArrayGradient
from ..quantization.weights import weight_encoding
from ..rules.rule import static_for
from ..runtime.backend import Scan
from ..runtime.device import Device, device_of
from ..runtime.memory import Extent, Fingerprint, written_extent
from ..runtime.placement import Offload, Place
from ..runtime.sharding import ProcessGroup
from ..runtime.sparse import dense
from ..state.layout import StateLayout, state_layout
from ..state.param_state import ParamState
from ..state.state_dict import check_arrays
from .inputs import GroupConfig, StepInputs
from .kernels import StepSpec


class BucketKey(NamedTuple):
    """The properties that parameters must share to be stepped by one kernel launch."""

    device: Device
    spec: StepSpec
    #: Whether the weight and the gradient are contiguous and aligned, as a fused kernel needs.
    direct: bool
    empty: bool
    sparse: Sparse | None
    process_group: ProcessGroup | None
    offload: Offload | None
    #: The Python types of the weight and the gradient.
    types: tuple[type, type]


@dataclass(slots=True)
class CheckedParam:
    """The result of checking a parameter: its layout, kernel and fingerprints. It holds no array."""

    config: GroupConfig
    key: BucketKey
    layout: StateLayout
    extent: Extent | None
    #: The index of this process's shard, which seeds its rounding noise.
    part: int
    #: Whether the gradient needs `convert_gradient`.
    converts: bool
    param: Fingerprint
    grad: Fingerprint
    #: The revision and the addresses of the state, once that has been prepared.
    state: tuple[int, tuple[int, ...]] | None = None

    @property
    def place(self) -> Place:
        return Place(self.key.device, self.key.offload)

    def describes(self, inputs: StepInputs, index: int, grad: Array) -> bool:
        """Whether the parameter, its gradient and its group's config are still as they were checked."""
        if self.config != inputs.configs[inputs.groups[index]]:
            return False
        if not self.param.matches(inputs.params[index]):
            return False
        return grad is None or (not self.converts and self.grad.matches(grad))

    def state_identity(self, state: ParamState) -> tuple[int, tuple[int, ...]]:
        memory = self.place.home.backend.memory
        if memory is None or self.key.sparse:
            return state.revision, ()
        arrays = map(state.__getitem__, self.key.spec.state.buffers)
        return state.revision, tuple(map(memory.address, arrays))

    def is_prepared(self, state: ParamState | None) -> bool:
        """Whether `state` is unchanged since the last plan prepared it."""
        if not (state and self.state and state.revision == self.state[0]):
            return False
        return self.state_identity(state) == self.state


def _check_memory(device: Device, array: Array, what: str) -> None:
    """Raise, with the array's name, if its backend cannot read its layout."""
    try:
        device.direct(array)
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from None


def check_pair(
    name: str, param: Array, grad: Array, backend: str | None, may_move: bool = False
) -> Device:
    """Raise unless `grad` can be a gradient of `param`, and return the parameter's device.

    With `may_move`, the weight may have left the device that its gradient was computed on.
    """
    device, what = device_of(param, backend, f"parameter {name!r}"), f"the gradient of {name!r}"
    if device.entries(param):
        raise TypeError(f"parameter {name!r} is sparse; expected a dense array")
    _check_memory(device, param, f"parameter {name!r}")
    dtype, is_sum = float_dtype(param, f"parameter {name!r}"), isinstance(grad, GradientSum)
    other = grad.device if is_sum else device_of(grad, backend, what)
    if other.backend is not device.backend:
        raise TypeError(
            f"{what} is a {other.backend.name} array; expected a {device.backend.name} one"
        )
    if other.id != device.id and not (may_move and (not is_sum or other.host.id == device.id)):
        raise ValueError(f"{what} is on {other.id}; expected {device.id}, like the parameter")
    if not is_sum:
        _check_memory(other, grad, what)
    if tuple(grad.shape) != tuple(param.shape):
        raise ValueError(f"{what} has shape {tuple(grad.shape)}; expected {tuple(param.shape)}")
    mixed = {dtype, dtype_name(grad)} in ({"float32", "float16"}, {"float32", "bfloat16"})
    if dtype_name(grad) != dtype and not mixed:
        raise TypeError(
            f"{what} has dtype {dtype_name(grad)}; expected {dtype}, like the parameter"
        )
    return device


def convert_gradient(place: Place, grad: Array, keep_sparse: bool) -> Array:
    """Make a sparse gradient dense, and bring one to the weight's device if the state is offloaded.

    Anything else is returned as it is.
    """
    device = place.device
    if not device.backend.accepts(grad):
        return grad
    if place.offload and not device.holds(grad):
        grad = device.to_device(dense(device_of(grad), grad))
    return grad if keep_sparse or not device.holds(grad) else dense(device, grad)


def _scan_sums(sums: Sequence[GradientSum]) -> Scan:
    forms = [(it.device, it.layout, it.offload) for it in sums]
    return Scan([forms], [0] * len(sums))


def gradient_fingerprint(device: Device, grad: Array, direct: bool) -> Fingerprint:
    if isinstance(grad, GradientSum):
        return Fingerprint(_scan_sums, GradientSum, _scan_sums([grad]).columns, None)
    return Fingerprint.of(device, grad, direct, located=False)


def check_param(
    inputs: StepInputs, index: int, grad: Array, backend: str | None, scaled: bool
) -> CheckedParam:
    """Check a parameter that has a gradient, and choose its layout and its kernel."""
    name, param = inputs.names[index], inputs.params[index]
    config, shard = inputs.configs[inputs.groups[index]], inputs.shards and inputs.shards[index]
    offload, shard = config.state.placement, shard or None
    device = check_pair(name, param, grad, backend, may_move=offload is not None)
    shape, dtype = tuple(param.shape), dtype_name(param)
    layout = state_layout(
        config.rule, config.static, shape, dtype, config.state, name=name, param=param, shard=shard
    )
    sparse = layout.format if isinstance(layout.format, Sparse) else None
    store, empty = None, size_of(param) == 0
    if isinstance(grad, GradientSum):
        if sparse:
            raise ValueError(f"parameter {name!r}: Sparse state cannot take stored gradients")
        store = dataclasses.replace(grad.encoding, block=layout.encoding.block)
    given, grad = grad, convert_gradient(Place(device, offload), grad, bool(sparse))
    if not store:
        is_grad_direct = device.direct(grad)
    else:  # If the weight has moved to the host, an offloaded sum is within its reach there.
        is_grad_direct = grad.is_direct if grad.device.id == device.id else bool(grad.offload)
    direct = device.direct(param, written=True) and is_grad_direct and not (sparse or empty)
    spec = StepSpec(
        config.rule,
        static_for(config.rule, config.static, tuple((shard.whole if shard else param).shape)),
        layout.encoding,
        weight_encoding(dtype, layout.encoding.has_residual),
        store or ArrayGradient(dtype_name(grad)),
        scaled,
    )
    process_group, types = shard.process_group if shard else None, (type(param), type(grad))
    return CheckedParam(
        config,
        BucketKey(device, spec, direct, empty, sparse, process_group, offload, types),
        layout,
        written_extent(device, param, f"parameter {name!r}"),
        shard.part if shard else 0,
        grad is not given,
        Fingerprint.of(device, param, direct, located=True),
        gradient_fingerprint(device, grad, direct),
    )


def check_state(name: str, checked: CheckedParam, state: ParamState | None) -> None:
    """Raise if a parameter's present state cannot be converted for it."""
    if not state:
        return
    if state.shape != checked.layout.shape:
        raise ValueError(
            f"parameter {name!r} has shape {checked.layout.shape}; expected {state.shape}, "
            "the shape that its state is for"
        )
    check_arrays(name, state)
    if (factors := checked.layout.encoding.factors) != state.encoding.factors:
        raise ValueError(
            f"parameter {name!r} has the factored states {list(state.encoding.factors)}; expected "
            f"{list(factors)}. How it is factored cannot change once it has been stepped"
        )
    for added, initial in checked.key.spec.static.initial:
        if added not in state.encoding.states:
            raise ValueError(
                f"parameter {name!r} has been stepped without the state {added!r}, which starts at "
                f"{initial!r} and so cannot be added later"
            )
