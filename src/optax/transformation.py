"""A rule as an optax transformation, whose state is a tree of compressed arrays."""

import dataclasses
import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import optax

from ..core.arrays import Array, dtype_name
from ..core.checks import float_dtype
from ..core.errors import warn_once
from ..core.kernels.norms import compute_dtype
from ..core.kernels.ops import Ops
from ..core.options import DEFAULT_OPTIONS, StateConfig
from ..core.quantization.formats import StateOption
from ..core.quantization.rounding import noise_key
from ..core.rules import RULES
from ..core.rules.hyperparameters import default_hyperparameters, split_hyperparameters
from ..core.rules.kernels import StepSpec, update_kernel
from ..core.rules.rule import Rule, check_elementwise
from ..core.rules.safety import unsafe_format_warnings
from ..core.runtime.executor import Executor, Operands, Scalars, TensorTable
from ..core.state.layout import state_layout
from ..core.step.context import StepContext
from ..core.step.stages import norm_stages, update_stages
from ..jax.flat_state import CompressedState, Stored, named_leaves, stored_name
from ..jax.options import may_fuse, refuse_sparse
from ..jax.portable import split_scalars
from ..jax.sharding import as_auto
from .evaluation import TracingExecutor

# Pickles have this name.
_Stored = Stored
_Stored.__module__ = __name__

if importlib.util.find_spec("flax"):
    from flax import serialization

    serialization.register_serialization_state(  # type: ignore[no-untyped-call]
        Stored,
        lambda it: it.arrays,
        lambda it, arrays: dataclasses.replace(
            it, arrays=serialization.from_state_dict(it.arrays, arrays)
        ),
    )


@dataclasses.dataclass(eq=False)
class _Tensors:
    """One traced parameter, in the form in which the stages take a bucket."""

    executor: Executor
    spec: StepSpec
    table: TensorTable
    names: list[str]
    shapes: list[tuple[int, ...]]
    store: Any = None


def _step(
    name: str,
    spec: StepSpec,
    key: int,
    executor: TracingExecutor,
    numbers: Scalars,
    traced: Scalars,
    stored: Stored,
    param: Array,
    grad: Array,
) -> tuple[Array, Stored]:
    """One parameter's update and new state, from the stages of the core's step."""
    if param.size == 0:
        return jnp.zeros_like(param), stored
    scalars = {**numbers, **traced}
    table = TensorTable(update_kernel(spec), True, [param.size], [key], [0], advances=True)
    tensors = _Tensors(executor, spec, table, [name], [param.shape])
    arrays = {**stored.arrays, "param": param, "grad": grad}
    given = Operands(range(1), {part: [x] for part, x in arrays.items()}, {}, [scalars["step"]])
    context = StepContext(None, {tensors: given}, [scalars])
    for stage in (*norm_stages([tensors]), *update_stages([tensors])):
        stage(context)
    results = {part: given.arrays[part][0] for part in stored.arrays}
    return given.arrays["grad"][0], dataclasses.replace(stored, arrays=results)


def _is_placeholder(params: Any) -> bool:
    """Whether this is the empty node with which `optax.tree_map_params` finds the parameters' state."""
    placeholders: list[Any] = []
    optax.tree_map_params(placeholders.append, None, None)
    return isinstance(params, type(placeholders[0]))


def from_rule(
    rule: Rule,
    learning_rate: float | Callable[[Array], Array],
    *,
    state: StateOption = DEFAULT_OPTIONS["state"],
    min_size: int = DEFAULT_OPTIONS["min_size"],
    backend: str | None = DEFAULT_OPTIONS["backend"],
    seed: int = DEFAULT_OPTIONS["seed"],
    **options: Any,
) -> optax.GradientTransformation:
    """A transformation for any rule. Its `update` needs the parameters.

    A float hyperparameter may be a schedule, or an array from `optax.inject_hyperparams`.
    """
    if unknown := options.keys() - (default_hyperparameters(rule).keys() - {"lr"}):
        raise TypeError(
            f"{rule.name} has no option {min(unknown)!r}; it has {', '.join(rule.defaults)}"
        )
    if rule.factors:
        raise ValueError(
            f"{rule.name} has factored state, which from_rule cannot step; see slimstep.jax.adafactor"
        )
    executor = TracingExecutor(may_fuse(backend))
    given = {"lr": learning_rate, **options}
    moving = {
        name: value
        for name, value in given.items()
        if isinstance(rule.defaults.get(name), float)
        and (callable(value) or isinstance(value, jax.Array))
    }
    # A stand-in that is not zero, so that a scheduled momentum has its state.
    hyper = split_hyperparameters(
        rule, default_hyperparameters(rule) | given | dict.fromkeys(moving, 0.5)
    )
    config = StateConfig(state, min_size)
    warned: set[str] = set()
    if rule not in RULES.values():
        with jax.ensure_compile_time_eval():
            check_elementwise(rule, hyper, Ops(jnp))

    def start(name: str, param: Array) -> Stored:
        dtype = float_dtype(param, f"parameter {name!r}")
        layout = state_layout(
            rule, hyper.static, param.shape, dtype, config, name=name, param=param
        )
        refuse_sparse(layout.format, f"parameter {name!r}")
        arrays = {part: jnp.zeros(*form) for part, form in layout.arrays.items()}
        return Stored(arrays, str(layout.format), layout.states, layout.shape)

    def init(params: Any) -> CompressedState:
        if _is_placeholder(params):
            return CompressedState(jnp.zeros((), jnp.int32), params)
        stored = {name: start(name, param) for name, param in named_leaves(params).items()}
        formats = {it.format for it in stored.values()}
        warn_once(unsafe_format_warnings(rule, hyper, formats), warned)
        return CompressedState(jnp.zeros((), jnp.int32), stored)

    def update(
        grads: Any, state: CompressedState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, CompressedState]:
        if params is None:
            raise ValueError(
                f"slimstep.optax.{rule.name} needs the parameters: update(grads, state, params)"
            )
        weights, step = named_leaves(params), optax.safe_increment(state.step)
        scalars = {**hyper.scalars, "step": step}
        scalars |= {name: x(state.step) if callable(x) else x for name, x in moving.items()}
        numbers, traced = split_scalars(scalars)
        updates, stored = [], dict(state.stored)
        for name, grad in named_leaves(grads).items():
            key = stored_name(state, name)
            if name not in weights or key is None:
                raise ValueError(f"gradient {name!r} has no parameter of that name")
            param, old = weights[name], stored[key]
            if not grad.shape == param.shape == old.shape:
                raise ValueError(
                    f"the gradient of {name!r} has shape {grad.shape}; expected {old.shape}"
                )
            dtype, wide = dtype_name(param), compute_dtype(dtype_name(param))
            spec = StepSpec(rule, hyper.static, old.format, dtype, wide)
            run = functools.partial(_step, name, spec, noise_key(seed, name), executor, numbers)
            change, stored[key] = as_auto(run, (grad, old), traced, old, param, grad.astype(wide))
            updates.append(change)
        return jax.tree.unflatten(jax.tree.structure(grads), updates), CompressedState(step, stored)

    return optax.GradientTransformationExtraArgs(init, update)
