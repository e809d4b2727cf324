"""A rule is an optimizer's mathematics, apart from storage and devices."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from .arrays import Array, Namespace, Scalar
from .formats import State, describe_states
from .ops import Ops
from .rounding import MAX_STREAMS

#: The hyperparameters as attributes, with `step`, which counts from 1.
Hyper = Any
Moments = Mapping[str, Array]
Update = Callable[[Namespace, Array, Array, Moments, Hyper], tuple[Array, Moments]]
Term = Callable[[Namespace, Array, Array, Moments, Hyper], Array]

_NEVER_NEGATIVE = {"lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay"}
_RESERVED = {
    "step", "state", "min_size", "max_grad_norm", "nonfinite", "backend", "seed", "params",
    "norms", "matrix", "rule", "version", "factor", "maximize", "offset",
}  # fmt: skip
_RESERVED_STATES = {"step", "format", "shape", "states", "key", "home", "indices", "param", "grad"}


class Variant(NamedTuple):
    """What a kernel is compiled for: everything about the hyperparameters but their floats."""

    flags: tuple[tuple[str, Any], ...]
    states: str


class Settings(NamedTuple):
    """Checked hyperparameters."""

    variant: Variant
    #: Floats by name; the items of a tuple are "betas.0", "betas.1".
    scalars: Mapping[str, Scalar]


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule: `update(xp, param, grad, state, h)` returns the new parameter and state.

    `update` is a pure, elementwise function in the array API. `state` maps the names in `states`
    to float arrays that start at zero. `h` has an attribute for each of `defaults`, and `h.step`.
    A hyperparameter whose default is a float or a tuple of floats can change freely, but Python
    cannot branch on it; any other is a flag, and each of its values gets a kernel.

    `states` may be a function of `h`. `check(h)` may raise ValueError. `norms` names elementwise
    terms whose norms over the whole tensor reach `update` as `h.norms[name]`. `matrix` is a term
    and a function `(xp, term, h)` of the whole 2-D term, whose result is `h.matrix`. `offset(xp, h)`
    is the number that `update` adds to a root before it divides an average by it, as `h.offset`.
    """

    name: str
    update: Update
    _: KW_ONLY
    states: Mapping[str, State] | Callable[[Hyper], Mapping[str, State]]
    defaults: Mapping[str, Any]
    check: Callable[[Hyper], None] | None = None
    norms: Mapping[str, Term] = field(default_factory=dict)
    matrix: tuple[Term, Callable[[Namespace, Array, Hyper], Array]] | None = None
    offset: Callable[[Namespace, Hyper], Scalar] | None = None

    def __post_init__(self) -> None:
        if taken := sorted(_RESERVED & self.defaults.keys()):
            raise ValueError(
                f"rule {self.name!r}: the hyperparameter name {taken[0]!r} is reserved"
            )
        settle(self, hyperparameters(self))


def hyperparameters(rule: Rule) -> dict[str, Any]:
    """The rule's defaults, with those that every rule has."""
    return {**rule.defaults, "maximize": False}


def as_float(value: Any, name: str, least: float = -math.inf) -> float:
    """A finite float from a number or a one-element array."""
    try:
        if isinstance(value, (str, bytes)):
            raise TypeError
        number = float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        raise TypeError(f"{name} must be a number, got {value!r}") from None
    if not math.isfinite(number) or number < least:
        bound = f" and at least {least:g}" if least > -math.inf else ""
        raise ValueError(f"{name} must be finite{bound}, got {number}")
    return number


def as_limit(value: Any, name: str) -> float:
    """A bound, which may be infinite."""
    return float(value) if value in (math.inf, -math.inf) else as_float(value, name)


def checked(rule: Rule, values: Mapping[str, Any]) -> dict[str, Any]:
    """The rule's hyperparameters out of `values`, as plain Python values."""
    plain: dict[str, Any] = {}
    for name, default in hyperparameters(rule).items():
        value = values[name]
        if isinstance(default, float):
            plain[name] = as_float(value, name, 0 if name in _NEVER_NEGATIVE else -math.inf)
        elif isinstance(default, tuple):
            if not isinstance(value, (tuple, list)) or len(value) != len(default):
                raise ValueError(f"{name} must be {len(default)} numbers, got {value!r}")
            plain[name] = tuple(as_float(item, name) for item in value)
        elif isinstance(default, bool) and value not in (False, True):
            raise TypeError(f"{name} must be True or False, got {value!r}")
        elif not isinstance(value, (int, float, str, type(None))):
            raise TypeError(f"{name} must be a number, a string or None, got {value!r}")
        else:
            plain[name] = value
    if isinstance(betas := plain.get("betas"), tuple) and not all(0 <= b < 1 for b in betas):
        raise ValueError(f"betas must each be in [0, 1), got {betas}")
    if rule.check:
        rule.check(SimpleNamespace(**plain))
    return plain


def settle(rule: Rule, values: Mapping[str, Any]) -> Settings:
    """Check hyperparameters, and split them into what is compiled in and what is passed."""
    plain = checked(rule, values)
    states = rule.states(SimpleNamespace(**plain)) if callable(rule.states) else rule.states
    if taken := sorted(_RESERVED_STATES & states.keys()):
        raise ValueError(f"rule {rule.name!r}: the state name {taken[0]!r} is reserved")
    if len(states) >= MAX_STREAMS:
        raise ValueError(f"rule {rule.name!r} has more than {MAX_STREAMS - 1} states")
    flags, scalars = [], {}
    for name, default in hyperparameters(rule).items():
        if isinstance(default, float):
            scalars[name] = plain[name]
        elif isinstance(default, tuple):
            scalars.update({f"{name}.{index}": item for index, item in enumerate(plain[name])})
        else:
            flags.append((name, plain[name]))
    return Settings(Variant(tuple(flags), describe_states(states)), scalars)


def hyper_view(ops: Ops, rule: Rule, variant: Variant, scalars: Mapping[str, Scalar]) -> Hyper:
    """The `h` that a rule's functions take."""
    h = SimpleNamespace(**dict(variant.flags), step=scalars["step"])
    for name, default in rule.defaults.items():
        if isinstance(default, float):
            setattr(h, name, scalars[name])
        elif isinstance(default, tuple):
            setattr(h, name, tuple(scalars[f"{name}.{index}"] for index in range(len(default))))
    offset = rule.offset(ops, h) if rule.offset else 0.0
    h.offset = ops.where(offset > 2.0**-90, ops.minimum(offset, 2.0**64), 2.0**-90)
    return h
