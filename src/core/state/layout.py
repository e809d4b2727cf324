"""Which arrays a parameter's state has. Nothing here allocates, and every front end uses it."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ..arrays import Array
from ..options import StateConfig
from ..quantization.formats import Sparse, factor_shape, parse_states, with_ema, with_residual
from ..quantization.state_encoding import StateEncoding
from ..rules.hyperparameters import StaticConfig
from ..rules.rule import Rule, matrix_shape, needs_whole_tensors, static_for
from ..runtime.sharding import Shard
from ..runtime.sparse import index_dtype

SPARSE = "sparse"


def format_name(format: str | Sparse) -> str:
    """The name that a checkpoint gives the format."""
    return SPARSE if isinstance(format, Sparse) else format


@functools.lru_cache(256)
def encoding(format: str, states: str) -> StateEncoding:
    """The encoding of a state's arrays. The values of sparse state are plain float32."""
    return StateEncoding("fp32" if format == SPARSE else format, states)


def array_specs(
    format: str, states: str, shape: Sequence[int], entries: int = 0
) -> dict[str, tuple[int, str]]:
    """The length and dtype of each array of a state. Sparse state has `entries` of each."""
    coded, size = encoding(format, states), math.prod(shape)
    if format == SPARSE:
        values = dict.fromkeys(coded.states, (entries, "float32"))
        return {"indices": (entries, index_dtype(size))} | values
    return {
        name: (
            math.prod(factor_shape(buffer.per, shape))
            if buffer.factored
            else buffer.length(size, coded.block),
            buffer.held_as,
        )
        for name, buffer in coded.buffers.items()
    }


class StateLayout(NamedTuple):
    """How one parameter's state is stored."""

    format: str | Sparse
    #: The rule's states, as a checkpoint names them.
    states: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The parameter's number of elements."""
        return int(math.prod(self.shape))

    @property
    def encoding(self) -> StateEncoding:
        """How the arrays encode the moments."""
        return encoding(format_name(self.format), self.states)

    @property
    def arrays(self) -> dict[str, tuple[int, str]]:
        """The length and dtype of each array, before the first step."""
        return array_specs(format_name(self.format), self.states, self.shape)

    @property
    def header(self) -> dict[str, object]:
        """The entries of a `ParamState` that describe this layout."""
        return {
            "format": format_name(self.format),
            "shape": list(self.shape),
            "states": self.states,
        }


def allows_sparse(rule: Rule, static: StaticConfig) -> bool:
    """Whether the rule can step any subset of elements, taking a missing state as zero."""
    has_scalars = encoding(SPARSE, static.states).scalars
    return not (needs_whole_tensors(rule, static) or static.initial or has_scalars)


def state_layout(
    rule: Rule,
    static: StaticConfig,
    shape: tuple[int, ...],
    dtype: str,
    config: StateConfig,
    *,
    name: str,
    param: Array = None,
    shard: Shard | None = None,
) -> StateLayout:
    """Return the state's layout for a parameter of this shape and dtype, or raise if there is none.

    `param` is only passed on to a `state=` function. A shard is judged by its whole tensor.
    """
    whole, size = (shard.whole, shard.size) if shard else (param, math.prod(shape))
    whole_shape = tuple(shard.whole.shape) if shard else shape
    own = static_for(rule, static, whole_shape)
    description = with_ema(own.states) if static.has_ema else own.states
    states, least_bits = parse_states(description), dict(own.least_bits)
    format = config.format(name, whole, size, dtype == "float64", states, least_bits)
    sharded = shard is not None and shard.process_group is not None
    if isinstance(format, Sparse) and (sharded or not allows_sparse(rule, static)):
        subject = "a sharded parameter" if sharded else rule.name
        raise ValueError(f"parameter {name!r}: {subject} cannot use Sparse state")
    has_master = config.master_bits is not None and dtype in ("bfloat16", "float16")
    for option, is_on in (
        ("offload", config.offload),
        ("master_bits", has_master),
        ("ema", static.has_ema),
    ):
        if is_on and isinstance(format, Sparse):
            raise ValueError(f"parameter {name!r}: Sparse state cannot be combined with {option}")
    if rule.matrix:
        matrix_shape(rule, static, whole_shape, name)
    return StateLayout(format, with_residual(description) if has_master else description, shape)
