"""A rule is an optimizer's mathematics, apart from storage and devices."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from types import SimpleNamespace
from typing import Any

from ..arrays import Array, Namespace, Scalar
from ..kernels.ops import Ops
from ..pickling import upgrade_fields
from ..quantization.formats import State, parse_states
from .description import Description
from .foreign import Foreign
from .hyperparameters import (
    Hyper,
    Hyperparameters,
    StaticConfig,
    default_hyperparameters,
    hyper_view,
    split_hyperparameters,
)
from .precision import LeastBits

Moments = Mapping[str, Array]
UpdateFunction = Callable[[Namespace, Array, Array, Moments, Hyper], tuple[Array, Moments]]
Term = Callable[[Namespace, Array, Array, Moments, Hyper], Array]
FactorFunction = Callable[[Namespace, Array, Array, Hyper], Array]

_RESERVED = {
    "step", "state", "min_size", "max_grad_norm", "nonfinite", "backend", "seed", "params",
    "norms", "matrix", "rule", "version", "factor", "maximize", "offset",
}  # fmt: skip


@dataclass(frozen=True, eq=False)
class Rule:
    """An update rule: `update(xp, param, grad, state, h)` returns the new parameter and state.

    `update` is a pure, elementwise function in the array API. `state` maps the names in `states`
    to float arrays. `h` has an attribute for each of `defaults`, and `h.step`.
    A hyperparameter whose default is a float or a tuple of floats can change freely, but Python
    cannot branch on it; any other is a flag, and each of its values gets a kernel.

    `states` may be a function of `h`. `check(h)` may raise ValueError. `norms` names elementwise
    terms whose norms over the whole tensor reach `update` as `h.norms[name]`; it may be a function
    of the flags in `h`.

    `matrix` is a term and a function `(xp, term, h)` of the whole 2-D term, whose result is
    `h.matrix`. With `as_matrices(shape, h)`, which gives the (rows, columns) of the matrices that a
    tensor consists of or None, the function takes a 3-D stack of matrices from several tensors.
    Its `h` then has no `step`, and has the kind of `device`, such as "cuda".

    `factors` maps each factored state to a term and a function `(xp, old, mean, h)`, which gives its
    new value from the term's mean over its row, column or matrix. `update` gets the new values, and
    does not return them. `states(h)` then has `h.factored`, which is `should_factor(shape, h)`, or
    by default whether the parameter has two dimensions or more.

    `offset(xp, h)` is the number that `update` adds to a root before it divides an average by it,
    as `h.offset`. `decays(h)` maps states to the factors by which they decay in a step. With it,
    low-bit formats correct the long-run errors of slow averages, and of a running maximum ("vmax"
    for a state "v").

    `linear_in` declares that the step is linear in an average that `decays` has, such as momentum.
    It maps the state's name to a term of the new states: the part of the step that is proportional
    to that one, such as `h.lr * state["m"]`. The state can then have 2 bits, as the weights are
    corrected for its rounding errors. It may be a function of the flags in `h`.

    `lead_state`, `least_bits`, `foreign` and `doc` serve the built-in rules, and may change in any
    release.
    """

    name: str
    update: UpdateFunction
    _: KW_ONLY
    states: Mapping[str, State] | Callable[[Hyper], Mapping[str, State]]
    defaults: Mapping[str, Any]
    check: Callable[[Hyper], None] | None = None
    norms: Mapping[str, Term] | Callable[[Hyper], Mapping[str, Term]] = field(default_factory=dict)
    matrix: tuple[Term, Callable[[Namespace, Array, Hyper], Array]] | None = None
    offset: Callable[[Namespace, Hyper], Scalar] | None = None
    decays: Callable[[Hyper], Mapping[str, Scalar]] | None = None
    linear_in: Mapping[str, Term] | Callable[[Hyper], Mapping[str, Term]] = field(
        default_factory=dict
    )
    as_matrices: Callable[[tuple[int, ...], Hyper], tuple[int, int] | None] | None = None
    factors: Mapping[str, tuple[Term, FactorFunction]] = field(default_factory=dict)
    should_factor: Callable[[tuple[int, ...], Hyper], bool] | None = None
    #: For a schedule-free rule: the state that leads from the weights to their average.
    lead_state: str | None = None
    least_bits: LeastBits | None = None
    foreign: Foreign = Foreign()  # noqa: RUF009
    doc: Description | None = None

    def __post_init__(self) -> None:
        if taken := sorted(
            (_RESERVED | ({"factored"} if self.factors else set())) & self.defaults.keys()
        ):
            raise ValueError(
                f"rule {self.name!r}: the hyperparameter name {taken[0]!r} is reserved"
            )
        split_hyperparameters(self, default_hyperparameters(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(upgrade_fields(self, state))


def ones(xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper) -> Array:
    """Return ones: the norm of this term counts a tensor's elements, over all of its shards."""
    return xp.ones_like(param)


def _flags(static: StaticConfig) -> Hyper:
    """Return an `h` with only the flags, for a function that may not read the scalars."""
    return SimpleNamespace(**dict(static.flags))


def norm_terms(rule: Rule, static: StaticConfig) -> Mapping[str, Term]:
    """The rule's `norms` under these flags."""
    return rule.norms(_flags(static)) if callable(rule.norms) else rule.norms


def needs_whole_tensors(rule: Rule, static: StaticConfig) -> bool:
    """Whether an element's update depends on other elements of its tensor."""
    return bool(rule.matrix or rule.factors or norm_terms(rule, static))


def static_for(rule: Rule, static: StaticConfig, shape: tuple[int, ...]) -> StaticConfig:
    """What kernels are compiled for, for a parameter of this shape."""
    if static.unfactored is None:
        return static
    is_factored = (
        rule.should_factor(shape, _flags(static)) if rule.should_factor else len(shape) > 1
    )
    return static if is_factored else static.unfactored


def matrix_shape(
    rule: Rule, static: StaticConfig, shape: tuple[int, ...], name: str
) -> tuple[int, int]:
    """The rows and columns of the matrices in a parameter. Raises if the rule finds none."""
    found = (shape[0], shape[1]) if len(shape) == 2 else None
    if rule.as_matrices:
        found = rule.as_matrices(shape, _flags(static))
    if found is None:
        raise ValueError(
            f"parameter {name!r} has shape {shape}; {rule.name} expects a matrix. Put it in a "
            'parameter group with another rule, such as "adamw"'
        )
    return found


def check_elementwise(rule: Rule, hyper: Hyperparameters, ops: Ops, device: Any = None) -> None:
    """Raise unless the rule is elementwise, for use where no tracer has shown that it is.

    A rule runs on pieces of a tensor, padded to whole blocks, so a mean or a norm inside one would
    be silently wrong.
    """
    h = hyper_view(ops, rule, hyper.static, {**hyper.scalars, "step": 2})
    h.norms = dict.fromkeys(norm_terms(rule, hyper.static), 1.0)
    states = parse_states(hyper.static.states)

    def first_elements(neighbours: list[float]) -> list[Any]:
        x = h.matrix = ops.asarray([[0.5, *neighbours]], dtype=ops.float32, device=device)
        scalars = [name for name, it in states.items() if it.kind == "scalar"]
        state = dict.fromkeys(states, x * x) | dict.fromkeys(scalars, x[:, :1])
        param, new = rule.update(ops, x * 2.0**-20, -x, state, h)
        for name in scalars:
            if getattr(new.get(name), "shape", ()) == x.shape:
                raise ValueError(
                    f"rule {rule.name!r}: the scalar state {name!r} depends on the elements; "
                    "expected only hyperparameters and other scalars"
                )
        return [repr(float(ops.broadcast_to(y, x.shape)[0, 0])) for y in (param, *new.values())]

    if first_elements([0.25, 1.0]) != first_elements([-70.0, 9.0]):
        raise ValueError(
            f"rule {rule.name!r} is not elementwise: one element's update depends on the others. "
            "Use the rule's `norms` or `matrix` for what needs a whole tensor"
        )
