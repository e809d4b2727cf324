"""Runs a kernel as plain XLA operations, on any platform and under any sharding."""

import functools
import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Scalar, ceil_div
from ..core.kernels import reference
from ..core.kernels.kernel import Buffer, Kernel
from ..core.kernels.ops import Ops, is_number
from .tiling import Shape, Tiling, largest_divisor, resized

Arrays = Mapping[str, Array]
Scalars = Mapping[str, Scalar]

#: The names under which `Ops.block_key` and `Ops.valid` go along with a kernel's arrays.
_KEYS, _VALID = "block keys", "valid elements"
#: The longest axis that XLA reduces with vector instructions on a CPU.
_SHORT_AXIS = 32
#: These floats are stored as int16, and XLA can reinterpret that for nothing.
_HELD_AS_BITS = ("float16", "bfloat16")


def split_scalars(scalars: Scalars) -> tuple[dict[str, float], dict[str, Array]]:
    """Return the Python numbers, which keep their precision, and the arrays, which are traced."""
    numbers = {name: x for name, x in scalars.items() if is_number(x)}
    return numbers, {name: x for name, x in scalars.items() if name not in numbers}


class BlockOps(Ops):
    """Operations on arrays in the form that `Tiling.to_blocks` gives, for blocks of shape `box`."""

    def __init__(self, box: Shape) -> None:
        super().__init__(jnp, jax.lax.bitcast_convert_type)
        self._box, self._axes = box, tuple(range(1, 2 * len(box), 2))

    def _reduce(
        self, x: Array, pairwise: Callable[..., Array], reduce: Callable[..., Array]
    ) -> Array:
        width = x.shape[-1]
        starts = [min(at, width - _SHORT_AXIS) for at in range(0, width, _SHORT_AXIS)]
        if width > _SHORT_AXIS:
            x = functools.reduce(pairwise, [x[..., at : at + _SHORT_AXIS] for at in starts])
        return reduce(x, axis=self._axes, keepdims=True)

    def block_max(self, x: Array) -> Array:
        return self._reduce(x, jnp.maximum, jnp.max)

    def block_min(self, x: Array) -> Array:
        return self._reduce(x, jnp.minimum, jnp.min)

    def block_sum(self, x: Array) -> Array:
        return jnp.sum(x, axis=self._axes, keepdims=True, dtype=jnp.int32)

    def position(self, window: Array, length: int) -> Array:
        places = jnp.arange(math.prod(self._box), dtype=jnp.int32).reshape(self._box)
        return window + jnp.expand_dims(places, [axis - 1 for axis in self._axes])


def _widen(ops: Ops, x: Array, buffer: Buffer, width: int) -> Array:
    if buffer.element in _HELD_AS_BITS:
        x = jax.lax.bitcast_convert_type(x, jnp.dtype(buffer.element))
    x = reference.widen(ops, x, buffer)
    return x[..., :width] if buffer.packed else x


def _narrow(ops: Ops, x: Array, buffer: Buffer, like: Array) -> Array:
    if buffer.element in _HELD_AS_BITS:
        return jax.lax.bitcast_convert_type(x.astype(buffer.element), like.dtype)
    if buffer.packed:
        x = resized(x, buffer.per_byte * like.shape[-1])
    return reference.narrow(ops, x, buffer, like)


def flat_index(shape: Shape) -> Array:
    """Return each element's row-major index, computed on the device that has the element."""
    index = jnp.zeros((), jnp.int32)
    for axis, length in enumerate(shape):
        index = index * length + jax.lax.broadcasted_iota(jnp.int32, shape, axis)
    return index


def _to_blocks(kernel: Kernel, tiling: Tiling, arrays: Arrays, key: Scalar) -> dict[str, Array]:
    blocks = {name: tiling.to_blocks(arrays[name], it) for name, it in kernel.buffers.items()}
    blocks[_KEYS] = tiling.to_blocks(flat_index(tiling.grid) + key, Buffer("int32", "block"))
    if tiling.padded:
        blocks[_VALID] = tiling.to_blocks(jnp.ones(tiling.shape, bool), Buffer("int8"))
    return blocks


def _on_blocks(kernel: Kernel, box: Shape, blocks: Arrays, scalars: Scalars) -> dict[str, Array]:
    ops = BlockOps(box)
    ops.block_key, ops.valid = blocks[_KEYS], blocks.get(_VALID, True)
    inputs = {name: _widen(ops, blocks[name], it, box[-1]) for name, it in kernel.buffers.items()}
    results = kernel.function(ops, inputs, scalars)
    outputs = {name: jnp.sum(results[name]) for name in kernel.totals}
    for name in kernel.written:
        wide = jnp.broadcast_to(results[name], inputs[name].shape)
        outputs[name] = _narrow(ops, wide, kernel.buffers[name], blocks[name])
    return outputs


def _from_blocks(kernel: Kernel, tiling: Tiling, outputs: Arrays) -> dict[str, Array]:
    return {
        name: tiling.from_blocks(x, kernel.buffers[name]) if name in kernel.buffers else x
        for name, x in outputs.items()
    }


def evaluate(
    kernel: Kernel, tiling: Tiling | None, arrays: Arrays, key: Scalar, scalars: Scalars
) -> dict[str, Array]:
    """Return the written buffers and the totals, computed for the whole tensor at once.

    With no tiling, the kernel must be elementwise and must round nothing.
    """
    if tiling is None:
        return _on_blocks(kernel, (1,), {**arrays, _KEYS: jnp.zeros((1, 1), jnp.int32)}, scalars)
    blocks = _to_blocks(kernel, tiling, arrays, key)
    return _from_blocks(kernel, tiling, _on_blocks(kernel, tiling.box, blocks, scalars))


def evaluate_in_pieces(
    kernel: Kernel,
    tiling: Tiling,
    arrays: Arrays,
    key: Scalar,
    scalars: Scalars,
    pieces: int,
    devices: int,
) -> dict[str, Array]:
    """Return the written buffers, from a loop of about `pieces` iterations that works in place.

    XLA keeps a kernel's intermediate values in memory, so this bounds their size. A piece takes
    the same blocks from every part into which `devices` could divide the tensor, so each device
    has its share of each piece.
    """
    parts = [math.gcd(count, devices) for count in tiling.grid]
    counts = [count // it for count, it in zip(tiling.grid, parts)]
    longest = max(range(len(counts)), key=lambda it: min(counts[it], pieces))
    count, axis = counts[longest], 2 * longest + 1
    if min(count, pieces) < 2:
        return evaluate(kernel, tiling, arrays, key, scalars)
    limit = max(1, count // pieces)
    length = exact if 2 * (exact := largest_divisor(count, limit)) > limit else limit
    iterations = ceil_div(count, length)

    def split(x: Array) -> Array:
        return x.reshape(*x.shape[: axis - 1], parts[longest], -1, *x.shape[axis:])

    def joined(x: Array) -> Array:
        return x.reshape(*x.shape[: axis - 1], -1, *x.shape[axis + 1 :])

    def in_parts() -> Arrays:
        return {name: split(x) for name, x in _to_blocks(kernel, tiling, arrays, key).items()}

    def start(number: Scalar) -> Array:
        return jnp.clip(number * length, 0, count - length)

    def read(x: Array, number: Scalar) -> Array:
        return jax.lax.dynamic_slice_in_dim(
            x, start(number), length, axis, allow_negative_indices=False
        )

    # Each iteration writes the results of the previous one. If it wrote its own, XLA could not tell
    # that all reads come first, and would copy the whole array in every iteration.
    def iterate(number: Array, carried: tuple[Arrays, Arrays]) -> tuple[Arrays, Arrays]:
        written = {
            name: jax.lax.dynamic_update_slice_in_dim(
                x, carried[1][name], start(number - 1), axis, allow_negative_indices=False
            )
            for name, x in carried[0].items()
        }
        # Read-only arrays are reshaped here: outside the loop, XLA would copy them.
        old = {name: read(x, number) for name, x in {**in_parts(), **written}.items()}
        new = _on_blocks(kernel, tiling.box, jax.tree.map(joined, old), scalars)
        new = {name: split(new[name]) for name in written}
        if count % length:  # The last piece overlaps the one before it.
            places = start(number) + jax.lax.broadcasted_iota(jnp.int32, old[_KEYS].shape, axis)
            new = {name: jnp.where(places < number * length, old[name], new[name]) for name in new}
        return written, new

    written = {name: x for name, x in in_parts().items() if name in kernel.written}
    unchanged = {name: read(x, 0) for name, x in written.items()}
    written, _ = jax.lax.fori_loop(0, iterations + 1, iterate, (written, unchanged))
    return _from_blocks(kernel, tiling, jax.tree.map(joined, written))
