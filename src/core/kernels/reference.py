"""Evaluate a kernel with an array library's own operations: the reference for every fused form."""

import functools
import operator
from collections.abc import Mapping
from typing import Any

from array_api_compat import device

from ..arrays import Array, Namespace, Scalar, ceil_div, dtype_name, read_run
from ..elements import ELEMENTS
from . import factored
from .kernel import Buffer, Kernel, MatrixShape
from .ops import Ops, float_from_bits, float_to_bits, is_number


def widen(ops: Ops, stored: Array, buffer: Buffer) -> Array:
    """Return stored elements as the float32, float64 or int32 that kernels compute with.

    Packed elements are unpacked along the last axis.
    """
    if buffer.element in ("float32", "float64", "int32"):
        return stored
    if ELEMENTS[dtype_name(stored)].is_float:
        return ops.astype(stored, ops.float32)
    wide = ops.astype(stored, ops.int32)
    if ELEMENTS[buffer.element].is_float:
        return float_from_bits(ops, wide, ELEMENTS[buffer.element])
    if not buffer.packed:
        return wide
    bits = ELEMENTS[buffer.element].bits
    codes = [(wide >> shift) & ((1 << bits) - 1) for shift in range(0, 8, bits)]
    wide = ops.reshape(ops.stack(codes, axis=-1), (*wide.shape[:-1], -1))
    sign = 1 << (bits - 1)
    return wide if buffer.element.startswith("uint") else (wide ^ sign) - sign


def narrow(ops: Ops, wide: Array, buffer: Buffer, like: Array) -> Array:
    """The inverse of `widen`, to the dtype of `like`. The last axis must fill whole bytes."""
    if buffer.packed:
        bits, count = ELEMENTS[buffer.element].bits, buffer.per_byte
        codes = [(wide[..., at::count] & ((1 << bits) - 1)) << (at * bits) for at in range(count)]
        wide = functools.reduce(operator.or_, codes)
    elif dtype_name(like) == "int16":
        wide = float_to_bits(ops, wide, ELEMENTS[buffer.element])
    return ops.astype(wide, like.dtype, copy=False)


def _as_blocks(xp: Namespace, vector: Array, blocks: int, length: int) -> Array:
    missing = blocks * length - vector.shape[0]
    if missing:
        padding = xp.zeros((missing,), dtype=vector.dtype, device=device(vector))
        vector = xp.concat([vector, padding])
    return xp.reshape(vector, (blocks, length))


def evaluate(
    ops: Ops,
    kernel: Kernel,
    vectors: Mapping[str, Array],
    size: int,
    key: Scalar,
    scalars: Mapping[str, Scalar],
    where: Any = None,
    matrix_shape: MatrixShape | None = None,
) -> tuple[dict[str, Array], list[Array]]:
    """The written buffers and the totals for `size` elements on device `where`. Writes nothing.

    A factored kernel takes whole matrices here. `runtime.batches` cuts them into pieces.
    """
    if kernel.factored:
        kernel.check_shapes([size], [matrix_shape] if matrix_shape else [])
        assert matrix_shape
        given = dict(vectors)
        for name, buffer in kernel.buffers.items():
            if buffer.factored:
                entries = functools.partial(read_run, ops, vectors[name])
                given[name] = factored.broadcast(ops, buffer, matrix_shape, entries, 0, size)
        values, totals = evaluate(ops, factored.expanded(kernel), given, size, key, scalars, where)
        for name in kernel.summed:
            values[name] = factored.Sums(ops, kernel.buffers[name], matrix_shape).add(values[name])
        return values, totals
    blocks = ceil_div(size, kernel.block)
    lengths = {
        name: 1 if buffer.per == "block" else kernel.block
        for name, buffer in kernel.buffers.items()
    }
    inputs = {
        name: _as_blocks(ops, widen(ops, vectors[name], buffer), blocks, lengths[name])
        for name, buffer in kernel.buffers.items()
        if buffer.access != "write"
    }
    ops.block_key = ops.arange(blocks, dtype=ops.int32, device=where)[:, None] + key
    ops.valid = True
    if size % kernel.block:
        ops.valid = _as_blocks(
            ops, ops.ones(size, dtype=ops.bool, device=where), blocks, kernel.block
        )
    results = kernel.function(ops, inputs, scalars)

    def spread(name: str, length: int) -> Array:
        value = results[name]
        if is_number(value):
            value = ops.full((), value, dtype=ops.float32, device=where)
        return ops.broadcast_to(value, (blocks, length))

    outputs = {}
    for name in kernel.written:
        like = vectors[name]
        wide = ops.reshape(spread(name, lengths[name]), (-1,))
        outputs[name] = narrow(ops, wide, kernel.buffers[name], like)[: like.shape[0]]
    totals = [ops.sum(spread(name, kernel.block)) for name in kernel.totals]
    return outputs, totals
