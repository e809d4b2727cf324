"""Moves weights to an average of themselves, which a state holds as its difference from them."""

import dataclasses
import functools
from collections.abc import Mapping

from ..arrays import Array, Scalar, dtype_name
from ..kernels.kernel import Kernel
from ..kernels.norms import compute_dtype
from ..kernels.ops import Ops
from ..quantization.state_encoding import StateEncoding
from ..quantization.weights import WeightEncoding, weight_encoding
from ..runtime.batches import run_one
from ..runtime.device import Device
from .param_state import ParamState

NOT_TRAINING = "the weights are at their average, for evaluation; call train() before a step"


@functools.cache
def _shift_kernel(encoding: StateEncoding, name: str, dtype: str, keeps_state: bool) -> Kernel:
    """Return the kernel that adds "factor" times the state `name` to the weights."""
    old = weight_encoding(dtype, encoding.has_residual)
    new = WeightEncoding(dtype) if keeps_state else old
    state = StateEncoding(encoding.format, f"{name}:{encoding.states[name].describe()}")

    def function(
        ops: Ops, inputs: Mapping[str, Array], scalars: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        shift = ops.convert(state.decode(ops, inputs)[name], old.compute_dtype) * scalars["factor"]
        weights = old.decode(ops, inputs)
        moved, is_finite = new.encode(ops, weights + shift, None), ops.all_finite(inputs["param"])
        return {part: ops.where(is_finite, x, inputs[part]) for part, x in moved.items()}

    read = {
        it: dataclasses.replace(b, access="read") for it, b in (state.buffers | old.buffers).items()
    }
    return Kernel(f"the average of {dtype} weights", function, read | new.buffers, encoding.block)


def check_movable(name: str, param: Array, state: ParamState) -> None:
    """Raise unless the state fits this parameter. Call it for all before moving any weight."""
    is_narrow = compute_dtype(dtype_name(param)) != dtype_name(param)
    if tuple(param.shape) != state.shape or (state.encoding.has_residual and not is_narrow):
        raise ValueError(
            f"parameter {name!r} has shape {tuple(param.shape)} and dtype {dtype_name(param)}, "
            "which its state is not for"
        )


def shift_weights(
    device: Device,
    param: Array,
    state: ParamState,
    name: str,
    factor: float,
    keeps_state: bool = False,
) -> Array:
    """Add `factor` times the state `name` to the weights, in place if they can be written.

    With `keeps_state`, the extra byte of 24-bit weights is read but not written.
    """
    kernel = _shift_kernel(state.encoding, name, dtype_name(param), keeps_state)
    arrays = state.arrays | {"param": param}
    run_one(device, kernel, arrays, state.size, {"factor": factor})
    state.replace_arrays({part: arrays[part] for part in kernel.written if part != "param"})
    return arrays["param"]
