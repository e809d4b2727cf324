"""A stateful stage of an optimizer, such as `optax.scale_by_adam`, with compressed moments."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import optax

from ..core.arrays import Array, Scalar
from ..core.checks import float_dtype
from ..core.errors import warn_once
from ..core.kernels.ops import Ops, is_number
from ..core.quantization.formats import DENSE, parse_states
from ..core.quantization.rounding import TICKS
from ..core.quantization.state_encoding import StateEncoding
from ..core.rules.hyperparameters import default_hyperparameters, split_plain_values
from ..core.rules.safety import unsafe_format_warnings
from .conversion import Conversion, Pending, Source, is_converting
from .kernels import Program, Scaling, is_zero
from .options import StageConfig
from .portable import Scalars
from .sharding import shard_counts
from .step import CompressedStep
from .storage import EXACT, encode, read_layout, stored_buffers, zero_arrays
from .tiling import choose_tiling


class CompressedMoments(NamedTuple):
    """The state of one stage. The arrays' dtypes and shapes tell their format and their blocks."""

    count: Array
    #: What was added to a root before an average was divided by it and stored.
    offset: Array
    #: Codes and scales by name, each a tree like the parameters'.
    arrays: dict[str, Any]


def _dotted_name(path: Any) -> str:
    """Flax keeps a parameter in the attribute `value` of a box, which is no part of its name."""
    path = path[:-1] if path[-1:] == (jax.tree_util.GetAttrKey("value"),) else path
    return jax.tree_util.keystr(path, simple=True, separator=".") or "param"


def _as_array(x: Any) -> Array:
    """A leaf as JAX's array, be it a number, NumPy's or only a shape."""
    return jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else jnp.asarray(x)


@dataclasses.dataclass
class _Stage:
    scaling: Scaling
    config: StageConfig
    hyper: Mapping[str, Any]
    scalars: Callable[[Array], Scalars]
    source: Source
    warned: set[str] = dataclasses.field(default_factory=set)

    def __post_init__(self) -> None:
        # The rule's default stands in for a traced value, where the layout of the state is decided.
        defaults = default_hyperparameters(self.scaling.rule)
        plain = {
            name: jax.tree.map(lambda x, default: x if is_number(x) else default, x, defaults[name])
            for name, x in self.hyper.items()
        }
        self._plain = split_plain_values(self.scaling.rule, defaults | plain)
        self._given = dict(self._plain.scalars) | {
            f"{name}.{path[0].idx}" if path else name: x
            for name, value in self.hyper.items()
            for path, x in jax.tree.leaves_with_path(value)
            if not isinstance(x, bool)
        }
        formats = DENSE if callable(self.config.state) else (str(self.config.state),)
        self._encodings = [
            StateEncoding(it, self._plain.static.states) for it in (*formats, *EXACT)
        ]
        self._names = sorted({name for it in self._encodings for name in stored_buffers(it)})

    def _start(self, name: str, param: Array) -> dict[str, Array]:
        """One parameter's arrays."""
        if jnp.iscomplexobj(param):
            float_dtype(param, f"parameter {name!r}")
        # Equinox passes integer buffers along with the weights, and gives them no gradient.
        trains = jnp.issubdtype(param.dtype, jnp.floating)
        format = (
            self.config.format(name, param, parse_states(self._plain.static.states))
            if trains
            else "fp32"
        )
        encoding, tiling = StateEncoding(format, self._plain.static.states), None
        if param.ndim and param.size:
            tiling = choose_tiling(param.shape, encoding.block, self.config.shard_count)
        messages = unsafe_format_warnings(self.scaling.rule, self._plain, [format])
        counts = shard_counts(param)
        if tiling and encoding.format not in EXACT and any(map(int.__mod__, tiling.grid, counts)):
            messages.add(
                f"a parameter is split {max(counts)} ways, which cuts its blocks, so each step has "
                f"to communicate. Use shards={max(counts)}"
            )
        warn_once(messages, self.warned)
        return zero_arrays(encoding, self._names, param, tiling)

    def _assemble(
        self, count: Array, offset: Scalar, structure: Any, leaves: list[Any]
    ) -> CompressedMoments:
        arrays = {name: structure.unflatten([it[name] for it in leaves]) for name in self._names}
        return CompressedMoments(count, jnp.asarray(offset, jnp.float32), arrays)

    def init(self, params: Any) -> Any:
        paths, structure = jax.tree.flatten_with_path(params)
        if is_converting():
            return Pending(functools.partial(self._convert, params))
        leaves = [self._start(_dotted_name(path), _as_array(x)) for path, x in paths]
        return self._assemble(jnp.zeros((), jnp.int32), 0.0, structure, leaves)

    def _convert(self, params: Any, old: Conversion) -> CompressedMoments:
        count, moments = old.moments(self.source, self._encodings[0].states, params)
        (paths, structure), leaves = jax.tree.flatten_with_path(params), []
        for (path, param), values in zip(paths, moments):
            arrays = self._start(_dotted_name(path), _as_array(param))
            encoding, tiling = read_layout(self._encodings, arrays, jnp.shape(param))
            leaves.append(arrays | encode(encoding, tiling, arrays, values, _as_array(param)))
        return self._assemble(count, 0.0, structure, leaves)

    def update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, CompressedMoments]:
        if not isinstance(state, CompressedMoments) or sorted(state.arrays) != self._names:
            raise ValueError(
                "the state is another optimizer's, or has another format; expected that of this "
                "one's init, or of from_optax_state"
            )
        count = optax.safe_increment(state.count)
        scalars = {**self._given, "step": count.astype(jnp.float32), **self.scalars(count)}
        constants = {n: x for n, x in scalars.items() if isinstance(x, bool) or is_zero(x)}
        variables = tuple(name for name in scalars if name not in constants)
        program = Program(self.scaling, self._plain.static, tuple(constants.items()), variables)
        scalars = {name: scalars[name] for name in variables}
        narrow = {n: x if is_number(x) else x.astype(jnp.float32) for n, x in scalars.items()}
        narrow |= {"tick": count % TICKS, "old_offset": state.offset}

        structure: Any
        paths, structure = jax.tree.flatten_with_path(state.arrays[self._names[0]])
        columns = [structure.flatten_up_to(state.arrays[name]) for name in self._names]
        leaves = [dict(zip(self._names, row)) for row in zip(*columns)]
        directions = structure.flatten_up_to(grads)
        for at, ((path, _), grad, arrays) in enumerate(zip(paths, directions, leaves)):
            if grad is None:
                continue
            name, grad = _dotted_name(path), jnp.asarray(grad)
            float_dtype(grad, f"the gradient of {name!r}")
            try:
                encoding, tiling = read_layout(self._encodings, arrays, grad.shape)
            except ValueError as error:
                raise ValueError(f"the state of {name!r} {error}") from None
            if tiling:
                key = self.config.noise_key(self.scaling.rule.name, at)
                step = CompressedStep(program, encoding, tiling, self.config.may_fuse)
                directions[at], new = step(grad, arrays, key, narrow)
            else:
                given = scalars if encoding.format == "fp64" else narrow
                old, ops = {name: arrays[name] for name in encoding.states}, Ops(jnp)
                grad = grad.astype(encoding.dtype)
                directions[at], new = program.step(ops, grad, old, program.hyper(ops, given))
            arrays.update(new)
        offset = program.hyper(Ops(jnp), narrow).offset if self.scaling.rule.offset else 0.0
        return structure.unflatten(directions), self._assemble(count, offset, structure, leaves)


def compressed(
    scaling: Scaling,
    config: StageConfig,
    hyper: Mapping[str, Any],
    source: Source,
    scalars: Callable[[Array], Scalars] = lambda count: {},
) -> optax.GradientTransformation:
    """A stage that turns gradients into directions of at least float32.

    `hyper` has hyperparameters of the scaling's rule, which may be traced. `scalars` gives others,
    or replaces those, for the step's number, counted from 1.
    """
    stage = _Stage(scaling, config, hyper, scalars, source)
    return optax.GradientTransformation(stage.init, stage.update)
