"""The arrays that store one parameter's moments: their format, their blocks, and conversions."""

import functools
import itertools

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Scalar, dtype_name
from ..core.kernels.kernel import Buffer
from ..core.quantization.formats import DENSE, describe_formats, parse_states
from ..core.quantization.state_encoding import StateEncoding
from ..core.rules.rule import Moments
from ..core.state.convert import codec_kernel
from . import launch
from .kernels import EXACT, has_blocks, with_one_offset
from .portable import Arrays
from .sharding import zeros_beside
from .tiling import Shape, Tiling, array_shape, choose_tiling

#: Stands in for an array that a parameter's format lacks. Every tree in the state then has the
#: parameters' structure, and every leaf can take its parameter's sharding.
UNUSED = Buffer("int8", "block")


def stored_buffers(encoding: StateEncoding) -> dict[str, Buffer]:
    """Return the encoding's buffers without the offset, which is stored once for the whole stage."""
    offsets = encoding.offsets.values()
    return {name: it for name, it in encoding.buffers.items() if name not in offsets}


@functools.cache
def _encodings_with(description: str, dtypes: tuple[tuple[str, str], ...]) -> list[StateEncoding]:
    """Return the encodings of these states whose arrays have these names and dtypes."""
    states, given = parse_states(description), dict(dtypes)

    def fits(encoding: StateEncoding, names: list[str]) -> bool:
        buffers = stored_buffers(encoding)
        return all(given.get(name) == buffers.get(name, UNUSED).held_as for name in names)

    def formats_of(state: str) -> list[str]:
        names = [name for name in given if name.partition("_")[0] == state]
        literal = [it for it in DENSE if it != "int2" or not states[state].is_square]
        return [
            it for it in literal if fits(StateEncoding(f"fp32,{state}={it}", description), names)
        ]

    names = [name for name, it in states.items() if it.is_elementwise]
    choices = [dict(zip(names, it)) for it in itertools.product(*map(formats_of, names)) if it]
    formats = [*EXACT, *(describe_formats(it, states) for it in choices)]
    encodings = [StateEncoding(it, description) for it in formats]
    return [it for it in encodings if fits(it, [*given, *stored_buffers(it)])]


def _tiling_of(encoding: StateEncoding, arrays: Arrays, shape: Shape) -> Tiling | None:
    """Return the blocks that the arrays have. Raise ValueError unless they fit this shape."""
    buffers, tiling = stored_buffers(encoding), None
    if has_blocks(encoding) and shape and all(shape):
        grids = [arrays[name].shape for name, it in buffers.items() if it.per == "block"]
        has_grid = grids and len(grids[0]) == len(shape)
        tiling = Tiling.of(shape, grids[0]) if has_grid else choose_tiling(shape, encoding.block, 1)
    for name, buffer in buffers.items():
        if arrays[name].shape != array_shape(buffer, tiling, shape):
            raise ValueError(f"has shape {arrays[name].shape}; the gradient has shape {shape}")
    if tiling and not tiling.is_whole:
        raise ValueError(
            f"has scales of shape {tiling.grid}, which do not fit shape {shape}; expected them to "
            "be sharded like the parameter"
        )
    return tiling


def read_layout(
    description: str, arrays: Arrays, shape: Shape
) -> tuple[StateEncoding, Tiling | None]:
    """Return the encoding of the arrays, which hold the described states, and their blocks.

    Only the arrays can tell: within `shard_map`, `shape` is that of a shard.
    """
    dtypes = {name: dtype_name(x) for name, x in arrays.items()}
    error = ValueError(f"has the arrays {dtypes}, which are another optimizer's")
    for encoding in _encodings_with(description, tuple(dtypes.items())):
        try:
            return encoding, _tiling_of(encoding, arrays, shape)
        except ValueError as misfit:
            error = misfit
    raise error


def encode(description: str, arrays: Arrays, values: Moments, shape: Shape) -> dict[str, Array]:
    """Return arrays like the zero `arrays` that hold the values, rounded to nearest, with no offset."""
    encoding, tiling = read_layout(description, arrays, shape)

    def beside(name: str) -> Array:
        x, zeros = jnp.asarray(values[name], encoding.dtype), arrays[name]
        if name in encoding.scalars and tiling:
            return zeros + x[(0,) * x.ndim]
        if not isinstance(x, jax.core.Tracer) and not isinstance(zeros, jax.core.Tracer):
            x = jax.device_put(x, zeros.sharding)  # The old state may be on other devices.
        return x + zeros.astype(x.dtype) if x.shape == zeros.shape else x

    if tiling is None:
        return {**arrays, **{name: beside(name) for name in values}}
    kernel = with_one_offset(codec_kernel(encoding.moments_only, True), encoding)
    given = {**arrays, **{f"{name}_value": beside(name) for name in encoding.states}}
    codes = launch.run(kernel, tiling, given, 0, {"old_offset": 0.0}, may_fuse=False)
    return {**arrays, **codes, **{name: beside(name) for name in encoding.factors}}


def decode(description: str, arrays: Arrays, offset: Scalar, like: Array) -> dict[str, Array]:
    """Return the moments of a parameter, with the shape and the sharding of `like`."""
    encoding, tiling = read_layout(description, arrays, like.shape)
    factors = {name: arrays[name] for name in encoding.factors}
    if tiling is None:
        return {name: arrays[name] for name in encoding.states} | factors
    (zeros,) = zeros_beside(like, None, (Buffer(encoding.dtype),))
    kernel = with_one_offset(codec_kernel(encoding.moments_only, False), encoding)
    given = {**arrays, **dict.fromkeys(kernel.written, zeros)}
    values = launch.run(kernel, tiling, given, 0, {"old_offset": offset}, may_fuse=False)
    return {name: values[f"{name}_value"] for name in encoding.states} | factors
