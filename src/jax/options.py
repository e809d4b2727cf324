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
from ..core.quantization.formats import (
    DENSE,
    FormatChoice,
    Sparse,
    State,
    StateOption,
    check_choice,
    check_state_names,
    parse_states,
)
from ..core.quantization.rounding import int32, noise_key
from ..core.quantization.state_encoding import StateEncoding
from ..core.rules.hyperparameters import StaticConfig
from ..core.runtime.device import PORTABLE, chosen_backend

Function = TypeVar("Function", bound=Callable[..., Any])


class Options(TypedDict, total=False):
    """The keywords of every optimizer, besides optax's."""

    state: StateOption
    min_size: int | None
    shards: int | None
    backend: str | None
    seed: int | None


#: The core's defaults, except that the state is compressed.
DEFAULTS: Mapping[str, Any] = {
    **{name: it for name, it in DEFAULT_OPTIONS.items() if name in Options.__annotations__},
    "state": "int8",
    "shards": 8,
}
_DOCUMENTATION = """
Args:
    state: The format: {formats}. Or a dict with a format for each state, or a function that gives
        either from a parameter's dotted name and array.
    min_size: Smaller parameters have float32 state. None means {min_size}.
    shards: The state can be split along each axis in any number of ways that divides this, with
        no communication in a step. It decides the state's shapes. None means {shards}.
    backend: "portable" never calls the fused CPU kernel.
    seed: For stochastic rounding. None means {seed}.
""".format(formats=", ".join(f'"{it}"' for it in DENSE), **DEFAULTS)


def document_options(function: Function) -> Function:
    """Add the options to a function's docstring."""
    function.__doc__ = f"{inspect.cleandoc(function.__doc__ or '')}\n{_DOCUMENTATION}"
    return function


def with_options(function: Function) -> Function:
    """Show each option in a function's docstring, and in its signature in place of `**options`.

    A number's default is None there: `optax.inject_hyperparams` would trace any that it found.
    """
    signature, keyword = inspect.signature(function), inspect.Parameter.KEYWORD_ONLY
    *named, _ = signature.parameters.values()
    for name, kind in Options.__annotations__.items():
        default = None if is_count(DEFAULTS[name]) else DEFAULTS[name]
        named.append(inspect.Parameter(name, keyword, default=default, annotation=kind))
    function.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return document_options(function)


def _may_fuse(backend: str | None) -> bool:
    """Whether the option `backend` allows the fused CPU kernel."""
    if backend not in (None, PORTABLE):
        raise ValueError(f"backend must be None or {PORTABLE!r} for JAX, got {backend!r}")
    return chosen_backend(backend) != PORTABLE


def _refuse_sparse(format: object, what: str) -> None:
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
    """The checked options of one optimizer. The numbers may be traced, except for `init`."""

    state: StateOption
    min_size: Any
    shards: Any
    may_fuse: bool
    seed: Scalar
    #: The states that a dict of formats may name. Each stage adds its own.
    state_names: set[str] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, options: Options) -> "StageConfig":
        if unknown := options.keys() - DEFAULTS.keys():
            raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
        given = {name: x for name, x in options.items() if x is not None or name == "state"}
        values = {**DEFAULTS, **given}
        if isinstance(values["state"], jax.Array):
            raise TypeError("a function for state= belongs in inject_hyperparams' static_args")
        _refuse_sparse(StateConfig(values["state"], 0).state, "state")
        for name, least in ("min_size", 0), ("shards", 1), ("seed", 0):
            if not isinstance(values[name], jax.core.Tracer):
                values[name] = _count(values[name], name, least)
        return cls(may_fuse=_may_fuse(values.pop("backend")), **values)

    def _core_config(self, choice: FormatChoice, min_size: int = 0) -> StateConfig:
        return StateConfig(choice, min_size, default_format=DEFAULTS["state"])

    def format(self, name: str, param: Array, static: StaticConfig) -> str:
        """Return the format of one parameter's states. A scalar is never compressed."""
        choice, what = self.state, f"state for parameter {name!r}"
        if callable(choice):
            choice = check_choice(choice(name, param), what)
            check_state_names(choice, self.state_names, what)
            _refuse_sparse(choice, what)
        config = self._core_config(choice, max(_count(self.min_size, "min_size"), 2))
        is_double, needs = param.dtype == "float64", _needs(static)
        return str(config.format(name, param, param.size, is_double, *needs))

    def encodings(self, static: StaticConfig) -> list[StateEncoding]:
        """Return the encodings that `state` may give a rule's states, apart from mixtures."""
        if callable(self.state):
            return [StateEncoding(it, static.states) for it in DENSE]
        configs = map(self._core_config, [self.state, "fp32"])
        formats = [it.format("", None, 1, False, *_needs(static)) for it in configs]
        return [StateEncoding(str(it), static.states) for it in formats]

    def allows(self, encoding: StateEncoding, static: StaticConfig) -> bool:
        """Whether `state` can mean this encoding, with these hyperparameters or with others."""
        if callable(self.state) or encoding.format in ("fp64", self.state):
            return True
        return any(it.formats == encoding.formats for it in self.encodings(static))

    @property
    def shard_count(self) -> int:
        return _count(self.shards, "shards", 1)

    def noise_key(self, purpose: str, position: int) -> Scalar:
        """Return the key of the rounding noise for the tree's leaf at `position`."""
        seed = int32(self.seed) if isinstance(self.seed, int) else self.seed
        key = seed * int32(0x9E3779B1) + noise_key(position, purpose)
        return int32(key) if isinstance(key, int) else key


def _needs(static: StaticConfig) -> tuple[Mapping[str, State], dict[str, int]]:
    """Return a rule's states, and the bits that each needs."""
    return parse_states(static.states), dict(static.least_bits)


def refuse_dtypes(**arguments: Any) -> None:
    """Raise if any of optax's arguments for the state's dtype is set."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f'{name} is not supported; expected the format in state=, as "bf16"')


def number(value: Any, name: str, least: float = 0.0) -> Scalar:
    """Return a hyperparameter as a checked float or, if it is a JAX array, in at least float32."""
    if not isinstance(value, jax.Array):
        return as_float(value, name, least)
    if value.shape:
        raise ValueError(f"{name} must be a scalar, got shape {value.shape}")
    return value.astype(jnp.promote_types(value.dtype, jnp.float32))


def decay_rate(
    value: Any, name: str, default: float, most: float = math.nextafter(1.0, 0.0)
) -> Scalar:
    """Return a decay rate as `number` does, and check that it is at most `most`.

    `optax.inject_hyperparams` gives hyperparameters the weights' dtype. bfloat16 rounds 0.999 to
    1, which would stop every update, so a 16-bit value that is the default's rounding is the default.
    """
    rate = number(value, name)
    if isinstance(value, jax.Array):
        return jnp.where(value == default, default, rate) if value.dtype.itemsize == 2 else rate
    if rate > most:
        raise ValueError(f"{name} must be in [0, 1{']' if most == 1 else ')'}, got {value!r}")
    return rate
