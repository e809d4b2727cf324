"""Gives new arrays the sharding of others, whatever the types of the mesh's axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from ..core.arrays import Array
from ..core.kernels.kernel import Buffer
from ..core.quantization.formats import FACTOR_AXES
from .tiling import Shape, Tiling, array_shape


def as_auto(function: Callable[..., Any], like: Any, *arguments: Any) -> Any:
    """Call a function with any Explicit mesh axes made Auto, so that it need not shard its results.

    `like` has the structure of its result. Each leaf is an array whose sharding that result takes,
    or a sharding.
    """
    types = map(jax.typeof, jax.tree.leaves(arguments))
    mesh = next((it.sharding.mesh for it in types if it.sharding.mesh.explicit_axes), None)
    if mesh is None:
        return function(*arguments)
    specs = jax.tree.map(
        lambda x: (x if isinstance(x, NamedSharding) else jax.typeof(x).sharding).spec, like
    )
    with jax.sharding.use_abstract_mesh(mesh):
        auto = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)
        return jax.jit(auto)(*arguments)


def shard_counts(x: Array) -> Shape:
    """Return the number of shards along each axis. Under `jit`, JAX does not tell those of Auto axes."""
    if not isinstance(x, jax.core.Tracer):
        return tuple(a // b if b else 1 for a, b in zip(x.shape, x.sharding.shard_shape(x.shape)))
    sharding = jax.typeof(x).sharding
    return tuple(
        math.prod(sharding.mesh.shape[name] for name in jax.tree.leaves(names))
        for names in sharding.spec
    )


def _sharding_for(shape: Shape, param: Array) -> NamedSharding:
    """Return the parameter's Explicit sharding, along those axes of `shape` that it divides."""
    sharding: NamedSharding = jax.typeof(param).sharding
    axes = zip(sharding.spec, shape, shard_counts(param))
    spec = [None if length % count else names for names, length, count in axes]
    return sharding.update(spec=jax.P(*spec))


@functools.partial(jax.jit, static_argnums=(1, 2))
def zeros_beside(param: Array, tiling: Tiling | None, buffers: tuple[Buffer, ...]) -> list[Array]:
    """Return a zero array for each buffer, sharded like the parameter.

    Under `jit`, an Auto sharding carries over only to what is computed from the parameter. A barrier
    keeps XLA from simplifying that computation away too early.
    """

    def part(zero: Array, buffer: Buffer) -> Array:
        if buffer.factored:
            return zero.sum([a for a in FACTOR_AXES[buffer.per] if -a <= zero.ndim], keepdims=True)
        if tiling is None:
            return zero
        corner = [it for length in tiling.box_of(buffer) for it in (slice(None), slice(length))]
        return tiling.from_blocks(tiling.to_blocks(zero, Buffer("int8"))[tuple(corner)], buffer)

    def zeros(param: Array) -> list[Array]:
        zero = (param != param).astype(jnp.int8) * jax.lax.optimization_barrier(jnp.int8(0))
        return [part(zero, it).astype(it.held_as) for it in buffers]

    like = [_sharding_for(array_shape(it, tiling, param.shape), param) for it in buffers]
    return list(as_auto(zeros, like, param))
