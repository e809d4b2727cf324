"""Runs a kernel on one CPU device, by a call from XLA into its fused form."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..core.arrays import Array, Scalar
from ..core.kernels.kernel import Batch, Buffer, Kernel, Launcher
from ..core.runtime.device import device_of
from .portable import Arrays, Scalars, split_scalars
from .tiling import FUSED_BLOCKS, Tiling, resized


@functools.cache
def _with_block(kernel: Kernel, block: int) -> Kernel:
    return kernel if kernel.block == block else dataclasses.replace(kernel, block=block)


def _call(
    launcher: Launcher, kernel: Kernel, size: int, arrays: Arrays, key: Scalar, scalars: Scalars
) -> dict[str, Array]:
    """Launch on arrays whose blocks are consecutive. XLA lets it write in place where it can."""
    # It is experimental, so only this path depends on it, and backend="portable" does not.
    from jax.experimental.buffer_callback import buffer_callback

    numbers, given_scalars = split_scalars(scalars)
    names, results = list(kernel.buffers), sorted(kernel.written)  # As JAX flattens a dict.

    def launch(_: object, written: Mapping[str, Any], *given: Any, **traced: Any) -> None:
        *buffers, first_key = map(np.asarray, given)
        columns = {name: [np.asarray(written.get(name, x))] for name, x in zip(names, buffers)}
        row = numbers | {name: np.asarray(x).item() for name, x in traced.items()}
        launcher(Batch([size], columns, [row], [0], [first_key.item()]))

    callback = buffer_callback(
        launch,
        {name: jax.ShapeDtypeStruct(arrays[name].shape, arrays[name].dtype) for name in results},
        input_output_aliases={names.index(name): at for at, name in enumerate(results)},
    )
    return dict(callback(*(arrays[name] for name in names), key, **given_scalars))


def evaluate(
    kernel: Kernel, tiling: Tiling, arrays: Arrays, key: Scalar, scalars: Scalars
) -> dict[str, Array] | None:
    """Return the written buffers, or None if there is no fused kernel for them."""
    has_padded_bytes = any(tiling.width % buffer.per_byte for buffer in kernel.buffers.values())
    if has_padded_bytes or tiling.block > max(FUSED_BLOCKS):
        return None
    block = min(it for it in FUSED_BLOCKS if it >= tiling.block)
    kernel = _with_block(kernel, block)
    launcher = device_of(np.zeros(1), "numpy").launcher(kernel)
    if launcher is None:
        return None
    if tiling.width == block and (not tiling.padded or tiling == Tiling.flat(tiling.size, block)):
        return _call(launcher, kernel, tiling.size, arrays, key, scalars)

    # Otherwise each block is copied to a row of its own, and padded with zeros.
    rank = len(tiling.grid)
    order = np.arange(2 * rank).reshape(rank, 2).T.ravel().tolist()

    def to_rows(x: Array, buffer: Buffer) -> Array:
        x = tiling.to_blocks(x, buffer).transpose(order).reshape(*tiling.grid, -1)
        return resized(x, buffer.length(block, block))

    def from_rows(x: Array, buffer: Buffer) -> Array:
        x = resized(x, buffer.length(tiling.block, block))
        x = x.reshape(*tiling.grid, *tiling.box_of(buffer)).transpose(np.argsort(order))
        return tiling.from_blocks(x, buffer)

    rows = {name: to_rows(arrays[name], buffer) for name, buffer in kernel.buffers.items()}
    written = _call(launcher, kernel, block * int(np.prod(tiling.grid)), rows, key, scalars)
    return {name: from_rows(x, kernel.buffers[name]) for name, x in written.items()}
