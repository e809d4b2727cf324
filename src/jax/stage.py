"""A stateful stage of an optimizer, such as `optax.scale_by_adam`, with compressed moments."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..core.arrays import Array, Scalar
from ..core.checks import float_dtype
from ..core.errors import warn_once
from ..core.kernels.norms import compute_dtype
from ..core.kernels.ops import Ops, is_number
from ..core.quantization.formats import parse_states
from ..core.quantization.state_encoding import StateEncoding
from ..core.rules.hyperparameters import Hyperparameters, hyper_view
from ..core.rules.rule import Rule, matrix_shape, static_for
from ..core.step.kernels import StepSpec
from .conversion import MomentOrigin, OldMoments
from .kernels import has_blocks
from .options import StageConfig
from .portable import Scalars
from .sharding import shard_counts, zeros_beside
from .states import CompressedMoments, dotted_name
from .step import ParameterStep
from .storage import UNUSED, encode, read_layout, stored_buffers
from .tiling import Shape, choose_tiling


def is_zero(x: Scalar) -> bool:
    """Whether a scalar is known to be zero while a step is traced."""
    return is_number(x) and x == 0


def flat_scalars(hyperparameters: Mapping[str, Any]) -> dict[str, Scalar]:
    """Return the values by the names that kernels use: a tuple's items are "betas.0", "betas.1"."""
    return {dotted_name(path): x for path, x in jax.tree.leaves_with_path(dict(hyperparameters))}


def _as_array(x: Any) -> Array:
    """Return a leaf as a JAX array. It may be a number, a NumPy array or only a shape."""
    return jnp.zeros_like(x) if isinstance(x, jax.ShapeDtypeStruct) else jnp.asarray(x)


@dataclasses.dataclass
class Stage:
    """Steps each leaf of a tree with a rule, and returns the rule's change of the weights."""

    rule: Rule
    #: The rule's checked hyperparameters, with a stand-in for each that is traced or scheduled.
    hyper: Hyperparameters
    config: StageConfig
    #: Gives the scalars that replace those of `hyper`, from the step's number, counted from 1.
    scalars: Callable[[Array], Scalars]
    source: MomentOrigin
    #: Gives the rule that the kernel runs, from the names of the scalars. It steps from zero weights.
    #: If it is None, the kernel runs `rule` on the real weights.
    direction_rule: Callable[[tuple[str, ...]], Rule] | None = None

    def __post_init__(self) -> None:
        self._warned: set[str] = set()
        statics = list(filter(None, (self.hyper.static, self.hyper.static.unfactored)))
        descriptions = [it.states for it in statics]
        self.config.state_names.update(
            name for it in descriptions for name, x in parse_states(it).items() if x.is_elementwise
        )
        encodings = [x for it in statics for x in self.config.encodings(it)]
        self._array_names = sorted({name for it in encodings for name in stored_buffers(it)})

    def transformation(self) -> optax.GradientTransformation:
        return optax.GradientTransformation(self.init, self.update)

    def _description(self, shape: Shape) -> str:
        return static_for(self.rule, self.hyper.static, shape).states

    def _zero_arrays(self, name: str, param: Array) -> dict[str, Array]:
        """Return one parameter's arrays before the first step, sharded like the parameter."""
        if jnp.iscomplexobj(param):
            float_dtype(param, f"parameter {name!r}")
        # Equinox passes integer buffers along with the weights, and gives them no gradient.
        is_trained = jnp.issubdtype(param.dtype, jnp.floating)
        static = static_for(self.rule, self.hyper.static, param.shape)
        if is_trained and self.rule.matrix and not self.direction_rule:
            matrix_shape(self.rule, self.hyper.static, param.shape, name)
        format = self.config.format(name, param, static) if is_trained else "fp32"
        encoding, tiling = StateEncoding(format, static.states), None
        if param.ndim and param.size:
            tiling = choose_tiling(param.shape, encoding.block, self.config.shard_count)
        counts = shard_counts(param)
        if tiling and has_blocks(encoding) and any(map(int.__mod__, tiling.grid, counts)):
            message = (
                f"a parameter is split {max(counts)} ways, which cuts its blocks, so each step has "
                f"to communicate. Use shards={max(counts)}"
            )
            warn_once({message}, self._warned)
        buffers = tuple(stored_buffers(encoding).get(it, UNUSED) for it in self._array_names)
        with jax.disable_jit(False):  # `from_optax_state` turns jit off, and sharding needs it.
            return dict(zip(self._array_names, zeros_beside(param, tiling, buffers)))

    def init(self, params: Any) -> CompressedMoments:
        paths, structure = jax.tree.flatten_with_path(params)
        leaves = [self._zero_arrays(dotted_name(path), _as_array(x)) for path, x in paths]
        state = _assemble(0, 0.0, self._array_names, structure, leaves)
        shapes = [(path, jnp.shape(x)) for path, x in paths]
        state.convert = functools.partial(self._convert, structure, shapes)
        return state

    def _convert(
        self, structure: Any, shapes: list[tuple[Any, Shape]], zeros: Any, old: OldMoments
    ) -> CompressedMoments:
        """Return a state like `zeros`, the result of `init`, that holds the old moments."""
        leaves = []
        old.check_count(len(shapes))
        for (path, shape), arrays in zip(shapes, zeros.by_parameter()):
            states = self._description(shape)
            leaves.append(encode(states, arrays, old.read(self.source, states, path, shape), shape))
        return _assemble(old.count, 0.0, self._array_names, structure, leaves)

    def update(self, grads: Any, state: Any, params: Any = None) -> tuple[Any, CompressedMoments]:
        if not isinstance(state, CompressedMoments):
            raise ValueError(f"the state is another optimizer's; {_EXPECTED}")
        if params is None and not self.direction_rule:
            raise ValueError(f"{self.rule.name} needs the parameters: update(grads, state, params)")
        count = optax.safe_increment(state.count)
        scalars = {**self.hyper.scalars, **self.scalars(count)}
        rule = self.direction_rule(tuple(scalars)) if self.direction_rule else self.rule
        scalars |= {"step": count, "old_offset": state.offset}
        constants = tuple((n, x) for n, x in scalars.items() if isinstance(x, bool) or is_zero(x))

        @functools.cache
        def scalars_in(dtype: str) -> Scalars:
            return {n: x if is_number(x) else jnp.asarray(x, dtype) for n, x in scalars.items()}

        structure: Any
        paths, structure = jax.tree.flatten_with_path(next(iter(state.arrays.values()), grads))
        updates = structure.flatten_up_to(grads)
        weights = [None] * len(paths) if self.direction_rule else structure.flatten_up_to(params)
        leaves = [dict(it) for it in state.by_parameter() or [{}] * len(paths)]
        for at, ((path, _), grad, param) in enumerate(zip(paths, updates, weights)):
            if grad is None:
                continue
            name, arrays = dotted_name(path), {**leaves[at], "grad": jnp.asarray(grad)}
            if param is not None:
                arrays["param"] = jnp.asarray(param)
            step = self._step_for(name, rule, constants, arrays)
            key = self.config.noise_key(self.rule.name, at)
            updates[at], new = step(arrays, key, scalars_in(step.spec.state.dtype))
            leaves[at].update(new)
        offset = 0.0
        if rule.offset:
            offset = hyper_view(Ops(jnp), rule, self.hyper.static, scalars_in("float32")).offset
        return structure.unflatten(updates), _assemble(
            count, offset, state.arrays, structure, leaves
        )

    def _step_for(
        self, name: str, rule: Rule, constants: Any, arrays: Mapping[str, Array]
    ) -> ParameterStep:
        """Check one parameter's arrays, and return the step that takes them."""
        stored = dict(arrays)
        grad, param = stored.pop("grad"), stored.pop("param", None)
        float_dtype(grad, f"the gradient of {name!r}")
        if param is not None and param.shape != grad.shape:
            raise ValueError(
                f"the gradient of {name!r} has shape {grad.shape}; expected {param.shape}"
            )
        static = static_for(self.rule, self.hyper.static, grad.shape)
        try:
            encoding, tiling = read_layout(static.states, stored, grad.shape)
        except ValueError as error:
            raise ValueError(f"the state of {name!r} {error}") from None
        if not self.config.allows(encoding, static):
            raise ValueError(f"the state of {name!r} has another format; {_EXPECTED}")
        dtype = encoding.dtype
        if param is not None:
            dtype = compute_dtype(float_dtype(param, f"parameter {name!r}"))
        spec = StepSpec.for_arrays(rule, static, encoding.format, dtype)
        return ParameterStep(spec, constants, tiling, self.config.may_fuse)


_EXPECTED = "expected that of this optimizer's init, or of from_optax_state"


def _assemble(
    count: Scalar, offset: Scalar, names: Any, structure: Any, leaves: list[Any]
) -> CompressedMoments:
    """Return the state with these arrays for each parameter."""
    arrays = {name: structure.unflatten([it[name] for it in leaves]) for name in names}
    return CompressedMoments(jnp.array(count, jnp.int32), jnp.asarray(offset, jnp.float32), arrays)
