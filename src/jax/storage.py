"""The arrays in which one parameter's moments are stored."""

import functools
from collections.abc import Iterable, Mapping, Sequence

from ..core.arrays import Array, dtype_name
from ..core.kernels.kernel import Buffer, Kernel
from ..core.kernels.ops import Ops
from ..core.quantization.state_encoding import StateEncoding
from ..core.rules.rule import Moments
from . import launch
from .portable import Arrays, Scalars
from .sharding import zeros_beside
from .tiling import Shape, Tiling, choose_tiling

#: The formats that store each moment as it is, and so have no blocks.
EXACT = ("fp32", "fp64")
#: Stands in for an array that a parameter's format lacks. Every tree in the state then has the
#: parameters' structure, and every leaf can take its parameter's sharding.
_UNUSED = Buffer("int8", "block")


def stored_buffers(encoding: StateEncoding) -> dict[str, Buffer]:
    """The encoding's arrays, but for the offset: that is the same in every block of a step."""
    offsets = encoding.offsets.values()
    return {name: it for name, it in encoding.buffers.items() if name not in offsets}


def zero_arrays(
    encoding: StateEncoding, names: Sequence[str], param: Array, tiling: Tiling | None
) -> dict[str, Array]:
    """An array for each name, sharded like the parameter."""
    buffers = stored_buffers(encoding)
    return dict(
        zip(names, zeros_beside(param, tiling, tuple(buffers.get(it, _UNUSED) for it in names)))
    )


def read_layout(
    encodings: Iterable[StateEncoding], arrays: Arrays, shape: Shape
) -> tuple[StateEncoding, Tiling | None]:
    """Which of the encodings the arrays have, and their blocks if any.

    Only the arrays can tell: within `shard_map`, `shape` is that of a shard.
    """
    used = {name: dtype_name(x) for name, x in arrays.items()}
    for encoding in encodings:
        buffers = stored_buffers(encoding)
        if used == {name: buffers.get(name, _UNUSED).held_as for name in {*used, *buffers}}:
            break
    else:
        raise ValueError(f"has the arrays {used}, which are those of another format")
    tiling = None
    if encoding.format not in EXACT:
        grids = [arrays[name].shape for name, it in buffers.items() if it.per == "block"]
        fits = grids and len(grids[0]) == len(shape)
        tiling = (
            Tiling.of(shape, grids[0]) if fits else choose_tiling(shape or (1,), encoding.block, 1)
        )
    for name, buffer in buffers.items():
        if arrays[name].shape != (tiling.shape_of(buffer) if tiling else shape):
            raise ValueError(f"has shape {arrays[name].shape}; the gradient has shape {shape}")
    if tiling and not tiling.is_whole:
        raise ValueError(
            f"has scales of shape {tiling.grid}, which do not fit shape {shape}; expected them to "
            "be sharded like the parameter"
        )
    return encoding, tiling


@functools.cache
def _codec_kernel(encoding: StateEncoding, encodes: bool) -> Kernel:
    """Converts between the stored arrays, with no offset, and each moment's buffer "NAME_value"."""

    def function(ops: Ops, inputs: Arrays, _: Scalars) -> Mapping[str, Array]:
        if encodes:
            return encoding.encode(ops, {name: inputs[f"{name}_value"] for name in encoding.states})
        return {**inputs, **{f"{n}_value": x for n, x in encoding.decode(ops, inputs).items()}}

    value = Buffer("float32", access="read" if encodes else "update")
    buffers = {f"{name}_value": value for name in encoding.states} | stored_buffers(encoding)
    return Kernel(f"converting {encoding.format}", function, buffers, encoding.block)


def _like(param: Array, dtype: str) -> Array:
    return zeros_beside(param, None, (Buffer(dtype),))[0]


def encode(
    encoding: StateEncoding, tiling: Tiling | None, arrays: Arrays, values: Moments, param: Array
) -> dict[str, Array]:
    """Arrays like `arrays` that hold the values, rounded to nearest."""
    zeros = _like(param, encoding.dtype)
    values = {name: zeros + x.astype(zeros.dtype) for name, x in values.items()}
    if tiling is None:
        return values
    given = {**arrays, **{f"{name}_value": x for name, x in values.items()}}
    return launch.run(_codec_kernel(encoding, True), tiling, given, 0, {}, may_fuse=False)


def decode(encoding: StateEncoding, tiling: Tiling | None, arrays: Arrays, param: Array) -> Moments:
    """The moments, for an encoding in which none is relative to another."""
    if tiling is None:
        return {name: arrays[name] for name in encoding.states}
    given = {**arrays, **{f"{name}_value": _like(param, "float32") for name in encoding.states}}
    values = launch.run(_codec_kernel(encoding, False), tiling, given, 0, {}, may_fuse=False)
    return {name: values[f"{name}_value"] for name in encoding.states}
