"""Validates a rule's hyperparameters, and splits them into compiled flags and run-time scalars."""

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

from ..arrays import Namespace, Scalar
from ..checks import as_flag, as_float, as_items, unwrap
from ..kernels.ops import Ops
from ..quantization.corrections import find_slow_averages
from ..quantization.formats import EMA, State, describe_states
from ..quantization.rounding import MAX_STREAMS
from .precision import LeastBits, bits_by_state

#: The hyperparameters as attributes, with `step`, which counts from 1.
Hyper = Any


_NEVER_NEGATIVE = {"lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay"}
_RESERVED_STATES = {
    "step", "format", "shape", "states", "key", "home", "indices", "param", "grad", EMA,
}  # fmt: skip


class RuleDeclaration(Protocol):
    """The attributes of a `Rule` that this module reads. `Rule` imports it, to validate its defaults."""

    @property
    def name(self) -> str: ...
    @property
    def defaults(self) -> Mapping[str, Any]: ...
    @property
    def states(self) -> Mapping[str, State] | Callable[[Hyper], Mapping[str, State]]: ...
    @property
    def factors(self) -> Mapping[str, Any]: ...
    @property
    def check(self) -> Callable[[Hyper], None] | None: ...
    @property
    def offset(self) -> Callable[[Namespace, Hyper], Scalar] | None: ...
    @property
    def decays(self) -> Callable[[Hyper], Mapping[str, Scalar]] | None: ...
    @property
    def linear_in(self) -> Mapping[str, Any] | Callable[[Hyper], Mapping[str, Any]]: ...
    @property
    def least_bits(self) -> LeastBits | None: ...


class StaticConfig(NamedTuple):
    """What a kernel is compiled for: everything about the hyperparameters but their floats."""

    flags: tuple[tuple[str, Any], ...]
    states: str
    #: The averages that may decay more slowly than the root that they are stored relative to.
    slow_averages: tuple[str, ...] = ()
    #: The starting value of each state that does not start at zero.
    initial: tuple[tuple[str, float | str], ...] = ()
    #: For a rule with factors: the `StaticConfig` of the parameters that it does not factor.
    unfactored: Any = None
    #: Whether the option `ema` is on.
    has_ema: bool = False
    #: The averages that the rule is linear in.
    linear: tuple[str, ...] = ()
    #: The fewest bits that a format's name gives each state.
    least_bits: tuple[tuple[str, int], ...] = ()


class Hyperparameters(NamedTuple):
    """Checked hyperparameters."""

    static: StaticConfig
    #: Floats by name; the items of a tuple are "betas.0", "betas.1".
    scalars: Mapping[str, Scalar]


def default_hyperparameters(rule: RuleDeclaration) -> dict[str, Any]:
    """The rule's defaults, with those that every rule has."""
    return {**rule.defaults, "maximize": False} | ({"ema": None} if takes_ema(rule) else {})


def takes_ema(rule: RuleDeclaration) -> bool:
    """Whether `ema` is the option, as opposed to a hyperparameter of the rule's own."""
    return "ema" not in rule.defaults


def _as_any_float(value: Any, name: str, least: float) -> float:
    """As `as_float`, but the number may be below `least`, or not finite."""
    try:
        return as_float(value, name, least)
    except TypeError:
        raise
    except ValueError:
        return float(unwrap(value))


def _to_plain_values(
    rule: RuleDeclaration, values: Mapping[str, Any], to_float: Callable[[Any, str, float], float]
) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for name, default in default_hyperparameters(rule).items():
        value = values.get(name, default)  # What an earlier release stored may lack a newer one.
        if isinstance(default, float):
            plain[name] = to_float(value, name, 0 if name in _NEVER_NEGATIVE else -math.inf)
        elif isinstance(default, tuple):
            if (items := as_items(value)) is None or len(items) != len(default):
                raise ValueError(f"{name} must be {len(default)} numbers, got {value!r}")
            plain[name] = tuple(
                None if item is None and usual is None else to_float(item, name, -math.inf)
                for item, usual in zip(items, default)
            )
        elif name == "ema" and takes_ema(rule):
            # With none there is no entry, so a checkpoint never turns an optimizer's average off.
            plain |= {} if value is None else {name: to_float(value, name, 0)}
        elif isinstance(default, bool):
            plain[name] = as_flag(value, name)
        elif not isinstance(value := unwrap(value), (int, float, str, type(None))):
            raise TypeError(f"{name} must be a number, a string or None, got {value!r}")
        else:
            plain[name] = value
    return plain


def validate_hyperparameters(rule: RuleDeclaration, values: Mapping[str, Any]) -> dict[str, Any]:
    """The rule's hyperparameters out of `values`, as plain Python values that a step can use."""
    plain = _to_plain_values(rule, values, as_float)
    if isinstance(betas := plain.get("betas"), tuple) and not all(0 <= b < 1 for b in betas):
        raise ValueError(f"betas must each be in [0, 1), got {betas}")
    if takes_ema(rule) and plain.get("ema", 0) >= 1:
        raise ValueError(f"ema must be in [0, 1), or None for no average; got {plain['ema']}")
    if rule.check:
        rule.check(SimpleNamespace(**plain))
    return plain


def export_hyperparameters(rule: RuleDeclaration, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the hyperparameters for a checkpoint: of the right types, but perhaps out of range.

    A scheduler can leave a value that no step will use, as OneCycleLR leaves lr below zero.
    """
    plain = _to_plain_values(rule, values, _as_any_float)
    try:
        validate_hyperparameters(rule, plain)
    except ValueError:
        # Only the rule's `check` knows the types of its flags. It raises ValueError for a wrong
        # type or value alike.
        for name, default in rule.defaults.items():
            if type(default) in (int, str) and not isinstance(plain[name], type(default)):
                raise
    return plain


def split_plain_values(rule: RuleDeclaration, plain: Mapping[str, Any]) -> Hyperparameters:
    """Split plain hyperparameters into what is compiled in and what is passed."""
    if not rule.factors:
        return _split(rule, plain)
    (static, scalars), other = (_split(rule, {**plain, "factored": it}) for it in (True, False))
    return Hyperparameters(static._replace(unfactored=other.static), scalars)


def _split(rule: RuleDeclaration, plain: Mapping[str, Any]) -> Hyperparameters:
    states = rule.states(SimpleNamespace(**plain)) if callable(rule.states) else rule.states
    if missing := [
        name for name, it in states.items() if it.is_factored and name not in rule.factors
    ]:
        raise ValueError(f"rule {rule.name!r}: the state {missing[0]!r} has no entry in `factors`")
    if taken := sorted(_RESERVED_STATES & states.keys()):
        raise ValueError(f"rule {rule.name!r}: the state name {taken[0]!r} is reserved")
    if len(states) >= MAX_STREAMS:
        raise ValueError(f"rule {rule.name!r} has more than {MAX_STREAMS - 1} states")
    flags, scalars = [], {}
    for name, default in default_hyperparameters(rule).items():
        if isinstance(default, float):
            scalars[name] = plain[name]
        elif isinstance(default, tuple):
            items = {f"{name}.{index}": item for index, item in enumerate(plain[name])}
            scalars |= {key: item for key, item in items.items() if item is not None}
            flags += [(key, None) for key, item in items.items() if item is None]
        elif name == "ema" and takes_ema(rule):
            scalars |= {} if plain.get(name) is None else {name: plain[name]}
        else:
            flags.append((name, plain[name]))
    h = SimpleNamespace(**plain)
    decays = rule.decays(h) if rule.decays else {}
    linear = {name: decays.get(name) for name in linear_terms(rule, h) if name in states}
    for name, decay in linear.items():
        if decay is None or states[name].kind != "average" or states[name].is_factored:
            raise ValueError(
                f"rule {rule.name!r}: `linear_in` has {name!r}; expected an elementwise average "
                "with an entry in `decays`"
            )
    initial = tuple((name, state.initial) for name, state in states.items() if state.initial)
    slow_averages = find_slow_averages(states, decays)
    static = StaticConfig(tuple(flags), describe_states(states), slow_averages, initial)
    static = static._replace(
        has_ema=takes_ema(rule) and "ema" in scalars,
        linear=tuple(linear),
        least_bits=bits_by_state(states, linear, rule.least_bits(h) if rule.least_bits else {}),
    )
    return Hyperparameters(static, scalars)


def linear_terms(rule: RuleDeclaration, h: Hyper) -> Mapping[str, Any]:
    """The rule's `linear_in` under these hyperparameters."""
    return rule.linear_in(h) if callable(rule.linear_in) else rule.linear_in


def split_hyperparameters(rule: RuleDeclaration, values: Mapping[str, Any]) -> Hyperparameters:
    """Check hyperparameters for a step, and split them."""
    return split_plain_values(rule, validate_hyperparameters(rule, values))


def plain_view(rule: RuleDeclaration, static: StaticConfig, scalars: Mapping[str, Scalar]) -> Hyper:
    """The flags and scalars joined again, as attributes under the hyperparameters' names."""
    flags = dict(static.flags)
    h = SimpleNamespace(**flags)
    for name, default in rule.defaults.items():
        if isinstance(default, float):
            setattr(h, name, scalars[name])
        elif isinstance(default, tuple):
            keys = (f"{name}.{index}" for index in range(len(default)))
            setattr(h, name, tuple(None if key in flags else scalars[key] for key in keys))
    return h


def hyper_view(
    ops: Ops, rule: RuleDeclaration, static: StaticConfig, scalars: Mapping[str, Scalar]
) -> Hyper:
    """The `h` that a rule's update takes: the hyperparameters, `step` and `offset`."""
    h = plain_view(rule, static, scalars)
    h.step = scalars["step"]
    offset = rule.offset(ops, h) if rule.offset else 0.0
    h.offset = ops.where(offset > 2.0**-90, ops.minimum(offset, 2.0**64), 2.0**-90)
    return h
