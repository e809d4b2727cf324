"""Runs a kernel on JAX arrays: fused in a program for one CPU device, and otherwise through XLA.

While a function is traced, nothing tells its platform, its number of devices or whether it is
being exported. A kernel is therefore a primitive, and the choice is made when that is lowered.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from ..core.arrays import Array, Scalar, ceil_div
from ..core.kernels.kernel import Kernel
from . import fused, portable
from .portable import Arrays, Scalars, split_scalars
from .sharding import as_auto
from .tiling import Tiling

#: XLA steps a smaller tensor in less time than a call into Python takes.
_LEAST_FUSED_SIZE = 1 << 14
#: On a CPU, a piece's intermediate values take some 16 bytes an element. With this many pieces
#: that is half a byte a parameter. A piece of these sizes is large enough to amortize an iteration of
#: the loop, and small enough for the cache.
_CPU_PIECES, _LEAST_CPU_PIECE, _LARGEST_CPU_PIECE = 32, 1 << 11, 1 << 15
#: Elsewhere, a piece has to amortize the launch of each of its operations.
_ACCELERATOR_PIECE = 1 << 24


@dataclasses.dataclass(frozen=True)
class _Launch:
    """What is fixed about a launch. Its operands are the buffers, the key and the traced scalars."""

    kernel: Kernel
    tiling: Tiling
    numbers: tuple[tuple[str, float], ...]
    traced: tuple[str, ...]
    may_fuse: bool

    def arguments(self, operands: Sequence[Array]) -> tuple[Kernel, Tiling, Arrays, Array, Scalars]:
        count = len(self.kernel.buffers)
        scalars = dict(self.numbers) | dict(zip(self.traced, operands[count + 1 :]))
        arrays = dict(zip(self.kernel.buffers, operands))
        return self.kernel, self.tiling, arrays, operands[count], scalars

    def results(self, written: Arrays) -> list[Array]:
        return [written[name] for name in self.kernel.written]

    def evaluate_whole(self, *operands: Array) -> list[Array]:
        return self.results(portable.evaluate(*self.arguments(operands)))

    def written_operands(self, *operands: Any) -> list[Any]:
        return self.results(dict(zip(self.kernel.buffers, operands)))


def _lower(context: mlir.LoweringRuleContext, *operands: Any, launch: _Launch) -> Any:
    module, axes = context.module_context, context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        devices = 1
        for name, length in axes.mesh.shape.items():
            devices *= 1 if name in axes.manual_axes else length
    else:
        devices = axes.num_devices
    on_cpu, size = tuple(module.platforms) == ("cpu",), launch.tiling.size // devices
    # An exported program cannot hold a call into Python, and XLA cannot partition one.
    is_one_device = devices == 1 and not isinstance(axes, mlir.SPMDAxisContext)
    may_call = on_cpu and is_one_device and not module.lowering_parameters.for_export
    piece = min(max(size // _CPU_PIECES, _LEAST_CPU_PIECE), _LARGEST_CPU_PIECE)
    pieces = (
        ceil_div(size, piece if on_cpu else _ACCELERATOR_PIECE) if size >= _LEAST_FUSED_SIZE else 1
    )

    def run(*operands: Array) -> list[Array]:
        arguments = launch.arguments(operands)
        is_fused = may_call and launch.may_fuse and size >= _LEAST_FUSED_SIZE
        written = fused.evaluate(*arguments) if is_fused else None
        return launch.results(written or portable.evaluate_in_pieces(*arguments, pieces, devices))

    return mlir.lower_fun(run, multiple_results=True)(context, *operands)


def _batch(operands: Sequence[Array], axes: Sequence[int | None], *, launch: _Launch) -> Any:
    results = jax.vmap(launch.evaluate_whole, tuple(axes))(*operands)
    return results, [0] * len(results)


_primitive = Primitive("slimstep_kernel")
_primitive.multiple_results = True
_primitive.def_impl(lambda *operands, launch: launch.evaluate_whole(*operands))
_primitive.def_abstract_eval(lambda *types, launch: launch.written_operands(*types))
batching.primitive_batchers[_primitive] = _batch
mlir.register_lowering(_primitive, _lower)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _bind(launch: _Launch, *operands: Array) -> list[Array]:
    return list(_primitive.bind(*operands, launch=launch))


@_bind.defjvp
def _differentiate(launch: _Launch, primals: Any, tangents: Any) -> Any:
    return jax.jvp(launch.evaluate_whole, primals, tangents)


@functools.partial(jax.jit, static_argnums=0)
def _run(launch: _Launch, *operands: Array) -> list[Array]:
    # Inside shard_map, every result varies along each axis along which any operand does.
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    operands = tuple(
        jax.lax.pcast(x, tuple(frozenset().union(*varying) - own), to="varying")
        for x, own in zip(operands, varying)
    )
    like = launch.written_operands(*operands)
    return list(as_auto(functools.partial(_bind, launch), like, *operands))


def run(
    kernel: Kernel, tiling: Tiling, arrays: Arrays, key: Scalar, scalars: Scalars, may_fuse: bool
) -> dict[str, Array]:
    """Return the buffers that a kernel writes, each sharded like the array that it replaces."""
    numbers, traced = split_scalars(scalars)
    launch = _Launch(kernel, tiling, tuple(numbers.items()), tuple(traced), may_fuse)
    buffers = (arrays[name] for name in kernel.buffers)
    return dict(zip(kernel.written, _run(launch, *buffers, jnp.int32(key), *traced.values())))
