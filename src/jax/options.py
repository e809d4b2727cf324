"""The options that slimstep adds to optax's arguments, and the checks of both."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, TypeVar

import jax
import jax.numpy as jnp

from ..core.arrays import Array, Scalar
from ..core.checks import as_float, is_count
from ..core.options import DEFAULT_OPTIONS, StateConfig
from ..core.quantization.formats import Sparse, State, StateOption
from ..core.quantization.rounding import int32, noise_key
from ..core.runtime.device import PORTABLE, chosen_backend

Function = TypeVar("Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    """The keywords of every optimizer, besides optax's."""

    state: StateOption
    min_size: int | None
    shards: int | None
    backend: str | None
    seed: int | None


_DEFAULTS: Mapping[str, Any] = {
    "state": "int8",
    "min_size": DEFAULT_OPTIONS["min_size"],
    "shards": 8,
    "backend": None,
    "seed": DEFAULT_OPTIONS["seed"],
}
_DOCUMENTATION = """
Args:
    state: The format: "int8", "int4", "bf16", "fp16" or "fp32". Or a function that gives one for
        a parameter's dotted name and array.
    min_size: Smaller parameters have float32 state. None means {min_size}.
    shards: The state can be split along each axis in any number of ways that divides this, with
        no communication in a step. It decides the state's shapes. None means {shards}.
    backend: "portable" never calls the fused CPU kernel.
    seed: For stochastic rounding. None means {seed}.
""".format_map(_DEFAULTS)


def spell_out_keywords(function: Any, options: type, **defaults: Any) -> None:
    """Replace `**options` in a function's signature by the keys of a TypedDict.

    A default is None unless given: `optax.inject_hyperparams` would trace any number that it found.
    """
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    *named, _ = signature.parameters.values()
    named += [
        inspect.Parameter(name, keyword, default=defaults.get(name), annotation=kind)
        for name, kind in options.__annotations__.items()
    ]
    function.__signature__ = signature.replace(parameters=named)


def with_options(function: Function) -> Function:
    """Show each option in a function's signature and docstring."""
    spell_out_keywords(function, Options, state=_DEFAULTS["state"])
    function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n{_DOCUMENTATION}"
    return function


def may_fuse(backend: str | None) -> bool:
    """Whether the option `backend` allows the fused CPU kernel."""
    if backend not in (None, PORTABLE):
        raise ValueError(f"backend must be None or {PORTABLE!r} for JAX, got {backend!r}")
    return chosen_backend(backend) != PORTABLE


def refuse_sparse(format: object, what: str) -> None:
    if isinstance(format, Sparse):
        raise ValueError(f"{what}: Sparse state changes size, which jit cannot do")


def _count(value: Any, name: str, least: int = 0) -> int:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} cannot be traced; name it in inject_hyperparams' static_args")
    number = value.item() if getattr(value, "shape", None) == () else value
    if not is_count(number) or number < least:
        raise ValueError(f"{name} must be an integer >= {least}, got {value!r}")
    return int(number)


@dataclasses.dataclass(frozen=True)
class StageConfig:
    """The options, checked. An update needs none of the numbers to be concrete."""

    state: StateOption
    min_size: Any
    shards: Any
    may_fuse: bool
    seed: Scalar

    @classmethod
    def of(cls, options: Options) -> "StageConfig":
        if unknown := options.keys() - _DEFAULTS.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given = {name: x for name, x in options.items() if x is not None or name == "state"}
        values = {**_DEFAULTS, **given}
        if isinstance(values["state"], jax.Array):
            raise TypeError("a function for state= belongs in inject_hyperparams' static_args")
        refuse_sparse(StateConfig(values["state"], 0).state, "state")
        for name, least in ("min_size", 0), ("shards", 1), ("seed", 0):
            if not isinstance(values[name], jax.core.Tracer):
                values[name] = _count(values[name], name, least)
        return cls(may_fuse=may_fuse(values.pop("backend")), **values)

    def format(self, name: str, param: Array, states: Mapping[str, State]) -> str:
        """The format of one parameter's state. A scalar has no blocks, so it is never compressed."""
        least = max(_count(self.min_size, "min_size"), 2)
        config = StateConfig(self.state, least, default_format=_DEFAULTS["state"])
        format = config.format(name, param, param.size, param.dtype == "float64", states)
        refuse_sparse(format, f"parameter {name!r}")
        return str(format)

    @property
    def shard_count(self) -> int:
        return _count(self.shards, "shards", 1)

    def noise_key(self, purpose: str, position: int) -> Scalar:
        """The identity for rounding noise of the tree's leaf at `position`."""
        seed = int32(self.seed) if isinstance(self.seed, int) else self.seed
        key = seed * int32(0x9E3779B1) + noise_key(position, purpose)
        return int32(key) if isinstance(key, int) else key


def refuse_dtypes(**arguments: Any) -> None:
    """Raise if any of optax's arguments for the state's dtype is set."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f'{name} is not supported; expected the format in state=, as "bf16"')


def number(value: Any, name: str, least: float = 0.0) -> Scalar:
    """A hyperparameter as a checked float, or as a scalar of at least float32 if it is JAX's."""
    if not isinstance(value, jax.Array):
        return as_float(value, name, least)
    if value.shape:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}")
    return value.astype(jnp.promote_types(value.dtype, jnp.float32))


def decay_rate(
    value: Any, name: str, default: float, most: float = math.nextafter(1.0, 0.0)
) -> Scalar:
    """A decay rate, likewise.

    `optax.inject_hyperparams` gives hyperparameters the weights' dtype. bfloat16 rounds 0.999 to
    1, which would stop every update, so a 16-bit value that is the default's rounding is the default.
    """
    rate = number(value, name)
    if isinstance(value, jax.Array):
        return jnp.where(value == default, default, rate) if value.dtype.itemsize == 2 else rate
    if rate > most:
        raise ValueError(f"{name} must be in [0, 1{']' if most == 1 else ')'}, got {value!r}")
    return rate
