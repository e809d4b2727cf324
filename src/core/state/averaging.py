"""Moves a schedule-free optimizer's weights between the point that it trains and their average."""

import dataclasses
import functools
from collections.abc import Mapping

from ..arrays import Array, Scalar, dtype_name
from ..kernels.kernel import Kernel
from ..kernels.norms import compute_dtype
from ..kernels.ops import Ops
from ..quantization.state_encoding import StateEncoding
from ..quantization.weights import weight_encoding
from ..rules.schedule_free import lead_to_average
from ..runtime.batches import run_one
from ..runtime.device import device_of
from .param_state import ParamState

NOT_TRAINING = "the weights are at their average, for evaluation; call train() before a step"


@functools.cache
def _shift_kernel(encoding: StateEncoding, dtype: str) -> Kernel:
    weights = weight_encoding(dtype, encoding.has_residual)
    lead = StateEncoding(encoding.format, f"lead:{encoding.states['lead'].describe()}")

    def function(
        ops: Ops, inputs: Mapping[str, Array], scalars: Mapping[str, Scalar]
    ) -> dict[str, Array]:
        shift = ops.convert(lead.decode(ops, inputs)["lead"], weights.compute_dtype)
        return weights.encode(ops, weights.decode(ops, inputs) + shift * scalars["factor"], None)

    buffers = {name: dataclasses.replace(it, access="read") for name, it in lead.buffers.items()}
    buffers |= weights.buffers
    return Kernel(f"the average of {dtype} weights", function, buffers, encoding.block)


def check_movable(name: str, param: Array, state: ParamState) -> None:
    """Raise unless the state is this parameter's, so that no weight moves unless all can."""
    is_narrow = compute_dtype(dtype_name(param)) != dtype_name(param)
    if tuple(param.shape) != state.shape or (state.encoding.has_residual and not is_narrow):
        raise ValueError(
            f"parameter {name!r} has shape {tuple(param.shape)} and dtype {dtype_name(param)}, "
            "which its state is not for"
        )


def move_weight(
    param: Array, state: ParamState, beta1: float, to_average: bool, backend: str | None
) -> Array:
    """The weight at its average or back from there: in place, if it can be written."""
    kernel = _shift_kernel(state.encoding, dtype_name(param))
    factor = lead_to_average(beta1) * (1 if to_average else -1)
    arrays = state.arrays | {"param": param}
    run_one(device_of(param, backend), kernel, arrays, state.size, {"factor": factor})
    state.replace_arrays({name: arrays[name] for name in kernel.written if name != "param"})
    return arrays["param"]
