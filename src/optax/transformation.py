"""The core's step kernel, evaluated on JAX's tracers, so that XLA compiles it with the caller."""

import dataclasses
from collections.abc import Callable, Mapping
from inspect import Parameter, Signature
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import optax

from ..core import portable, records
from ..core.arrays import Array, dtype_name
from ..core.elementwise import check_elementwise
from ..core.formats import Sparse
from ..core.kernel import Kernel
from ..core.norms import norm_from, real_dtype, square_names
from ..core.ops import Ops
from ..core.rounding import noise_key
from ..core.rule import Rule, hyper_view, hyperparameters, settle
from ..core.site import float_dtype
from ..core.step_kernel import StepSpec, step_kernel, terms_kernel
from ..core.work import StateOption, Storage


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stored:
    """One parameter's arrays, with what is needed to decode them kept out of the traced values."""

    arrays: dict[str, Array]
    format: str = dataclasses.field(metadata={"static": True})
    states: str = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})


class CompressedState(NamedTuple):
    """The number of steps taken, and each parameter's state by dotted name."""

    step: Array
    stored: dict[str, _Stored]


def _named(tree: Any) -> dict[str, Array]:
    leaves = jax.tree.leaves_with_path(tree)
    named = {
        jax.tree_util.keystr(path, simple=True, separator=".") or "param": x for path, x in leaves
    }
    if len(named) < len(leaves):
        raise ValueError("two leaves of the tree have the same dotted name")
    return named


def _evaluate(
    kernel: Kernel, vectors: Mapping[str, Array], size: int, key: Any, scalars: Mapping[str, Any]
) -> tuple[dict[str, Array], list[Array]]:
    return portable.evaluate(
        Ops(jnp, jax.lax.bitcast_convert_type), kernel, vectors, size, key, scalars
    )


def _in_pieces(
    kernel: Kernel, vectors: Mapping[str, Array], size: int, key: int, scalars: Mapping[str, Any]
) -> dict[str, Array]:
    """The written buffers. XLA keeps a kernel's intermediate values, so this bounds their size."""
    piece = 1 << 17 if jax.default_backend() == "cpu" else 1 << 24

    def run(number: Any, written: dict[str, Array], count: int = piece) -> dict[str, Array]:
        starts, given = {}, {}
        for name, buffer in kernel.buffers.items():
            starts[name] = number * buffer.length(piece, kernel.block)
            length = buffer.length(count, kernel.block)
            given[name] = jax.lax.dynamic_slice_in_dim(vectors[name], starts[name], length)
        first_key = key + jnp.int32(number) * (piece // kernel.block)
        outputs, _ = _evaluate(kernel, given, count, first_key, scalars)
        return {
            name: jax.lax.dynamic_update_slice_in_dim(written[name], x, starts[name], 0)
            for name, x in outputs.items()
        }

    if size <= piece:
        return _evaluate(kernel, vectors, size, key, scalars)[0]
    # New arrays: a loop that reads what it writes makes XLA copy the whole of it at each turn.
    written = {name: jnp.zeros_like(vectors[name]) for name in kernel.written}
    written = jax.lax.fori_loop(0, size // piece, run, written)
    return run(size // piece, written, size % piece) if size % piece else dict(written)


def _step(
    spec: StepSpec, stored: _Stored, param: Array, grad: Array, key: int, scalars: dict[str, Any]
) -> tuple[Array, _Stored]:
    """One parameter's update and new state."""
    rule, size, real = spec.rule, param.size, getattr(jnp, spec.real)
    if size == 0:
        return jnp.zeros_like(param), stored
    vectors = {**stored.arrays, "param": param.reshape(-1), "grad": grad.reshape(-1)}
    vectors["matrix"] = jnp.zeros(size, real)
    if rule.norms or rule.matrix:
        kernel = terms_kernel(spec)
        terms, totals = _evaluate(kernel, vectors, size, key, scalars)
        sums = dict(zip(kernel.totals, totals))
        for name in rule.norms:
            norm = norm_from([sums[total] for total in square_names(name)], spec.real)
            scalars = {**scalars, f"norms.{name}": norm}
        if rule.matrix:
            h = hyper_view(rule, spec.variant, scalars)
            vectors["matrix"] = rule.matrix[1](
                Ops(jnp), terms["matrix"].reshape(param.shape), h
            ).reshape(-1)
    outputs = _in_pieces(step_kernel(spec), vectors, size, key, scalars)
    # In float32 the difference of two 16-bit weights is exact, so adding it back keeps the rounding.
    update = outputs.pop("param").reshape(param.shape).astype(real) - param.astype(real)
    return jnp.where(jnp.isfinite(param), update, 0), dataclasses.replace(stored, arrays=outputs)


def from_rule(
    rule: Rule,
    learning_rate: float | Callable[[Array], Array],
    *,
    state: StateOption = "fp32",
    min_size: int = 4096,
    seed: int = 0,
    **options: Any,
) -> optax.GradientTransformation:
    """A transformation for any rule. Its `update` needs the parameters.

    A float hyperparameter may be a schedule, or an array from `optax.inject_hyperparams`.
    """
    if unknown := options.keys() - (hyperparameters(rule).keys() - {"lr"}):
        raise TypeError(
            f"{rule.name} has no option {min(unknown)!r}; it has {', '.join(rule.defaults)}"
        )
    given = {"lr": learning_rate, **options}
    moving = {
        name: value
        for name, value in given.items()
        if isinstance(rule.defaults.get(name), float)
        and (callable(value) or isinstance(value, jax.Array))
    }
    # A stand-in that is not zero, so that a scheduled momentum has its state.
    settings = settle(rule, hyperparameters(rule) | given | dict.fromkeys(moving, 0.5))
    storage = Storage(state, min_size)
    with jax.ensure_compile_time_eval():
        check_elementwise(rule, settings, Ops(jnp))

    def start(name: str, param: Array) -> _Stored:
        dtype = float_dtype(param, f"parameter {name!r}")
        format = storage.format(name, param, param.size, dtype == "float64")
        if isinstance(format, Sparse):
            raise ValueError(f"parameter {name!r}: Sparse state changes size, which jit cannot do")
        if rule.matrix and param.ndim != 2:
            raise ValueError(
                f"parameter {name!r} has shape {param.shape}; {rule.name} wants a matrix"
            )
        forms = records.expected_arrays(format, settings.variant.states, param.size)
        arrays = {part: jnp.zeros(length, dtype) for part, (length, dtype) in forms.items()}
        return _Stored(arrays, format, settings.variant.states, param.shape)

    def init(params: Any) -> CompressedState:
        stored = {name: start(name, param) for name, param in _named(params).items()}
        return CompressedState(jnp.zeros((), jnp.int32), stored)

    def update(
        grads: Any, state: CompressedState, params: Any = None
    ) -> tuple[Any, CompressedState]:
        if params is None:
            raise ValueError(
                f"slimstep.optax.{rule.name} needs the parameters: update(grads, state, params)"
            )
        weights, step = _named(params), optax.safe_increment(state.step)
        scalars = {**settings.scalars, "step": step}
        scalars |= {name: x(state.step) if callable(x) else x for name, x in moving.items()}
        updates, stored = [], dict(state.stored)
        for name, grad in _named(grads).items():
            if name not in weights or name not in stored:
                raise ValueError(f"gradient {name!r} has no parameter of that name")
            if not grad.shape == weights[name].shape == stored[name].shape:
                raise ValueError(
                    f"the gradient of {name!r} has shape {grad.shape}; wanted {stored[name].shape}"
                )
            param = weights[name]
            dtype, real = dtype_name(param), real_dtype(dtype_name(param))
            spec, grad = (
                StepSpec(rule, settings.variant, stored[name].format, dtype, real),
                grad.astype(real),
            )
            change, stored[name] = _step(
                spec, stored[name], param, grad, noise_key(seed, name), scalars
            )
            updates.append(change)
        return jax.tree.unflatten(jax.tree.structure(grads), updates), CompressedState(step, stored)

    return optax.GradientTransformation(init, update)


def for_rule(rule: Rule) -> Callable[..., optax.GradientTransformation]:
    def transformation(learning_rate: Any, **options: Any) -> optax.GradientTransformation:
        given = {name: value for name, value in options.items() if value is not None}
        return from_rule(rule, learning_rate, **given)

    # optax.inject_hyperparams reads the signature, and would trace any number that it found there.
    names = [name for name in (*hyperparameters(rule), "state", "min_size", "seed") if name != "lr"]
    transformation.__signature__ = Signature(  # type: ignore[attr-defined]
        [Parameter("learning_rate", Parameter.POSITIONAL_OR_KEYWORD)]
        + [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in names]
    )
    transformation.__name__ = transformation.__qualname__ = rule.name
    transformation.__doc__ = (
        f"`from_rule` for {rule.name}, whose options are {dict(rule.defaults)}."
    )
    return transformation


def moments(state: CompressedState, name: str = "param") -> dict[str, Array]:
    """One parameter's state by name ("m", "v"), decoded."""
    it = state.stored[name]
    return records.decoded(
        {"format": it.format, "states": it.states, "shape": it.shape, **it.arrays}
    )
