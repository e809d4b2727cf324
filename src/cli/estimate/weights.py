"""A model's weights, as names, shapes and dtypes, and how to tell them from a file's other tensors."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from ...core.arrays import ITEM_BYTES
from ...core.elements import ELEMENTS

#: The dtype that a model stored in 8 bits or fewer is trained in.
DEFAULT_DTYPE = "bfloat16"
_FLOATS = {it.safetensors: name for name, it in ELEMENTS.items() if it.is_float}
#: Ends of the names of statistics, constants and quantization scales.
_BUFFER = re.compile(
    r"(^|\.)(running_(mean|var)|inv_freq|masked_bias|(cos|sin)_cached|causal_mask|attn_mask|SCB"
    r"|\w*(weight|input|activation|[kv])_scale(_inv|_2)?|scale_(weight|input))$"
)


@dataclass(frozen=True)
class Tensor:
    """A shape and a dtype: torch's name for a parameter, and safetensors' code for a stored tensor."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass
class Weights:
    """The parameters to train, and the bytes of all else that the model holds."""

    parameters: dict[str, Tensor]
    frozen_bytes: int = 0
    #: What the user should know about how they were counted.
    notes: list[str] = field(default_factory=list)

    @property
    def count(self) -> int:
        return sum(it.size for it in self.parameters.values())

    @property
    def nbytes(self) -> int:
        return sum(it.size * ITEM_BYTES[it.dtype] for it in self.parameters.values())

    @property
    def largest_bytes(self) -> int:
        return max(it.size * ITEM_BYTES[it.dtype] for it in self.parameters.values())


def stored_bytes(tensor: Tensor) -> int:
    """The size of a stored tensor. A code such as I64 or F8_E4M3 names its bits, and BOOL has 8."""
    bits = re.search(r"\d+", tensor.dtype)
    return tensor.size * (int(bits[0]) if bits else 8) // 8


def _is_parameter(name: str, tensor: Tensor) -> bool:
    is_causal_mask = (
        len(tensor.shape) == 4
        and tensor.shape == (1, 1, tensor.shape[2], tensor.shape[2])
        and name.endswith(("bias", "mask"))
    )
    if is_causal_mask or _BUFFER.search(name):
        return False
    return tensor.dtype.startswith(("F", "BF")) or (tensor.dtype == "I8" and len(tensor.shape) > 1)


def from_stored(tensors: Mapping[str, Tensor], dtype: str | None) -> Weights:
    """The weights in safetensors files, for training in `dtype`, or else in their own."""
    parameters = {
        name: Tensor(it.shape, dtype or _FLOATS.get(it.dtype, DEFAULT_DTYPE))
        for name, it in tensors.items()
        if _is_parameter(name, it)
    }
    others = [it for name, it in tensors.items() if name not in parameters]
    weights = Weights(parameters, sum(map(stored_bytes, others)))
    if weights.frozen_bytes:
        weights.notes.append(f"{weights.frozen_bytes:,} bytes of other tensors count as frozen.")
    packed = [it for it in others if it.dtype in ("U8", "I32") and len(it.shape) > 1]
    if sum(map(stored_bytes, packed)) > weights.count:
        weights.notes.append(
            "Most of them look like packed, quantized weights. To count those as trained, name "
            "the model's config.json."
        )
    return weights
