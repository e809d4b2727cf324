"""Converts another optimizer's state, by walking it together with a new state.

The old state is first made nested dicts. It then looks the same whether it is live, unpickled, or
restored without a template by Flax or Orbax.
"""

import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from ..core.arrays import Array
from ..core.errors import NonFiniteError
from ..core.quantization.formats import factor_shape, parse_states
from ..core.rules.rule import Moments
from ..migrations.optax_state import FlatState
from .options import Options
from .states import CompressedMoments, OptimizerState, ScheduleFreeState, dotted_name
from .storage import decode
from .tiling import Shape

#: `(moments, count)` gives the moments as a stage keeps them.
Translation = Callable[[Moments, Array], Moments]
#: Fields of optax's states that hold no moment.
_BOOKKEEPING = {"count", "count_m2", "ns_coeffs"}


class MomentOrigin(NamedTuple):
    """Where other optimizers keep a stage's moments, and how they differ there."""

    #: For each moment, the field of optax's state.
    fields: Mapping[str, str]
    from_optax: Translation = lambda moments, count: moments
    #: From the moments as the core's rule keeps them.
    from_rule: Translation = lambda moments, count: moments


def _mismatch(detail: object) -> ValueError:
    return ValueError(
        f"the old state does not fit: {detail}. Expected the state of the same optimizer, made with "
        "the same arguments and parameters"
    )


def _children(node: Any) -> tuple[dict[str, Any] | None, Any]:
    """Return a node's children by name, or None for a leaf, and the structure that rebuilds it."""
    paths, structure = jax.tree.flatten_with_path(node, is_leaf=lambda x: x is not node)
    if paths and not paths[0][0]:
        return None, structure
    return {jax.tree_util.keystr(path, simple=True): x for path, x in paths}, structure


def _as_dicts(node: Any) -> Any:
    """Return the tree with a dict for each container, and without Flax's boxes around arrays."""
    children, _ = _children(node)
    if children is None:
        return node
    children = {name: _as_dicts(x) for name, x in children.items()}
    is_box = children.keys() == {"value"} and hasattr(children["value"], "shape")
    return children["value"] if is_box else children


def _key(path: Any) -> tuple[str, ...]:
    """Return what identifies a parameter's path, whatever the containers are."""
    names = tuple(jax.tree_util.keystr((it,), simple=True) for it in path)
    return names[:-1] if names[-1:] == ("value",) else names


def _by_key(tree: Any) -> dict[tuple[str, ...], Array]:
    return {_key(path): x for path, x in jax.tree.leaves_with_path(tree)}


def _widened(x: Array) -> Array:
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


class OldMoments(abc.ABC):
    """What another optimizer stored for one stage."""

    #: The number of steps taken.
    count: Array

    def check_count(self, parameters: int) -> None:  # noqa: B027
        """Raise if it is for another number of parameters."""

    @abc.abstractmethod
    def _read(self, source: MomentOrigin, states: str, path: Any, shape: Shape) -> Moments: ...

    def read(self, source: MomentOrigin, states: str, path: Any, shape: Shape) -> Moments:
        """Return the described states of the parameter at `path`, as the stage keeps them."""
        moments, what = (
            self._read(source, states, path, shape),
            f"a moment of {dotted_name(path)!r}",
        )
        for name, state in parse_states(states).items():
            expected = factor_shape(state.per, shape) if state.is_factored else shape
            if (x := moments[name]).shape != expected:
                raise _mismatch(f"{what} has shape {x.shape}, not {expected}")
            if not isinstance(x, jax.core.Tracer) and not jnp.isfinite(x).all():
                raise NonFiniteError(f"{what} holds a NaN or an infinity")
        return moments


class _Trees(OldMoments):
    """A state with a tree like the parameters for each of its arrays."""

    def __init__(self, count: Array, trees: Mapping[str, Any]) -> None:
        self.count, self._trees = count, {name: _by_key(it) for name, it in trees.items()}

    def check_count(self, parameters: int) -> None:
        for tree in self._trees.values():
            if len(tree) != parameters:
                raise _mismatch(f"it is for {len(tree)} parameters, not {parameters}")

    def _arrays_at(self, path: Any) -> dict[str, Array]:
        if any(_key(path) not in tree for tree in self._trees.values()):
            raise _mismatch(f"it lacks the parameter {dotted_name(path)!r}")
        return {name: jnp.asarray(tree[_key(path)]) for name, tree in self._trees.items()}


class _OptaxMoments(_Trees):
    def __init__(self, old: Mapping[str, Any]) -> None:
        # Where optax counts no steps, it matters only that the next is not the first.
        super().__init__(
            old.get("count", 1), {n: x for n, x in old.items() if n not in _BOOKKEEPING}
        )

    def _read(self, source: MomentOrigin, states: str, path: Any, shape: Shape) -> Moments:
        fields = source.fields
        if (
            self._trees.keys() != set(fields.values())
            or fields.keys() != parse_states(states).keys()
        ):
            found, expected = (", ".join(it) or "nothing" for it in (self._trees, fields.values()))
            raise _mismatch(f"it has {found} in place of {expected}")
        arrays = self._arrays_at(path)
        moments = {name: _widened(arrays[field]) for name, field in fields.items()}
        return source.from_optax(moments, jnp.asarray(self.count))


class _OwnMoments(_Trees):
    """A `CompressedMoments` in another format, or with other blocks."""

    def __init__(self, old: Mapping[str, Any]) -> None:
        super().__init__(old["count"], old["arrays"])
        self._offset = old["offset"]

    def _read(self, source: MomentOrigin, states: str, path: Any, shape: Shape) -> Moments:
        arrays = self._arrays_at(path)
        like = next((x for x in arrays.values() if x.shape == shape), None)
        try:
            return decode(states, arrays, self._offset, jnp.zeros(shape) if like is None else like)
        except ValueError as error:
            raise _mismatch(f"the state of {dotted_name(path)!r} {error}") from None


class _FlatMoments(OldMoments):
    def __init__(self, flat: FlatState) -> None:
        self.count, self._flat = flat.step, flat

    def _read(self, source: MomentOrigin, states: str, path: Any, shape: Shape) -> Moments:
        try:
            moments = self._flat.read(dotted_name(path), states, shape)
        except ValueError as error:
            raise _mismatch(error) from None
        return source.from_rule(jax.tree.map(_widened, moments), jnp.asarray(self.count))


def _is_moments(node: object) -> bool:
    return isinstance(node, CompressedMoments)


def _converted(new: CompressedMoments, old: OldMoments) -> CompressedMoments:
    if new.convert is None:
        raise ValueError("expected a transformation whose init returns slimstep's state unchanged")
    return new.convert(new, old)


def _fill_moments(new: CompressedMoments, old: Any, params: Any) -> Any:
    if not isinstance(old, dict):
        raise _mismatch("it has an array in place of a state")
    if "arrays" not in old:
        return _converted(new, _OptaxMoments(old))
    forms = (
        {key: (x.shape, x.dtype) for key, x in _by_key(it).items()}
        for it in (new.arrays, old["arrays"])
    )
    if next(forms) == next(forms):  # The codes are kept, and not rounded again.
        return _fill_children(new, old, params)
    return _converted(new, _OwnMoments(old))


def _fill_from_flat(new: Any, flat: FlatState) -> Any:
    def fill(leaf: Any) -> Any:
        if _is_moments(leaf):
            return _converted(leaf, _FlatMoments(flat))
        if leaf.shape or leaf.dtype != jnp.int32:
            raise _mismatch("slimstep.optax had no such optimizer; use from_rule")
        return jnp.array(flat.step, jnp.int32)  # A schedule's count.

    converted = jax.tree.map(fill, new, is_leaf=_is_moments)
    for name, moment in flat.unread():
        raise _mismatch(f"nothing would use the moment {moment!r} of {name!r}")
    return converted


def _fill_optimizer(new: OptimizerState, old: Any, params: Any) -> Any:
    if isinstance(old, dict) and "inner" in old:
        return _fill_children(new, old, params)
    if flat := FlatState.within(old):
        return _fill_from_flat(new, flat)
    inner = _fill(new.inner, old, params)
    counts = optax.tree.get_all_with_path(inner, "count")
    return OptimizerState(jnp.array(counts[0][1] if counts else 0, jnp.int32), inner)


def _with_lead(old: dict[str, Any], params: Any) -> dict[str, Any]:
    """Return optax's schedule-free state with z − y in place of z."""
    old, weights = dict(old), _by_key(params)

    def lead(path: Any, z: Array) -> Array:
        if jnp.shape(y := weights.get(_key(path), ())) != jnp.shape(z):
            raise _mismatch(f"it has a z for {dotted_name(path)!r}, and no such parameter")
        return _widened(z) - _widened(y)

    leads = jax.tree.map_with_path(lead, old.pop("z"))
    old["lead"] = {"count": old.pop("step_count") - 1, "lead": leads}
    return old


def _partitioned(new: optax.PartitionState, old: Mapping[str, Any]) -> dict[str, Any]:
    """Return optax's `FactoredState` split into the factored parameters and the others."""
    factored = _by_key(new.inner_states["factored"].inner_state.v)

    def only(tree: Any, is_factored: bool) -> Any:
        return jax.tree.map_with_path(
            lambda path, x: x if (_key(path) in factored) == is_factored else {}, tree
        )

    parts = {
        "factored": {name: only(old[name], True) for name in ("v_row", "v_col", "v")},
        "whole": {"nu": only(old["v"], False)},
    }
    return {
        "inner_states": {n: {"inner_state": {"count": old["count"], **x}} for n, x in parts.items()}
    }


def _fill_children(new: Any, old: Any, params: Any, optional: bool = False) -> Any:
    """Fill each child of a container. If they are `optional`, one that `old` lacks stays as it is."""
    children, structure = _children(new)
    assert children is not None
    if children.keys() == {"value"} and not isinstance(old, dict):
        old = {"value": old}
    if not isinstance(old, dict):
        raise _mismatch(f"it has an array in place of a {type(new).__name__}")
    if (
        extra := old.keys()
        - children.keys()
        - (Options.__annotations__.keys() if optional else set())
    ):
        raise _mismatch(f"it has {', '.join(sorted(extra))}, which a {type(new).__name__} lacks")

    def fill(name: str, child: Any) -> Any:
        if name not in old and (optional or not jax.tree.leaves(child)):
            return child
        if name not in old:
            raise _mismatch(f"it lacks the {name} of a {type(new).__name__}")
        if name == "hyperparams":  # Injected ones, which may include slimstep's options.
            return _fill_children(child, old[name], params, optional=True)
        return _fill(child, old[name], params)

    return structure.unflatten(fill(*it) for it in children.items())


def _fill(new: Any, old: Any, params: Any) -> Any:
    """Return a state like `new` that has the values of `old`."""
    fields = old if isinstance(old, dict) else {}
    if isinstance(new, OptimizerState):
        return _fill_optimizer(new, old, params)
    if isinstance(new, CompressedMoments):
        return _fill_moments(new, old, params)
    if isinstance(new, ScheduleFreeState) and "z" in fields:
        old = _with_lead(old, params)
    if "v_row" in fields and "factored" in getattr(new, "inner_states", ()):
        old = _partitioned(new, old)
    if _children(new)[0] is not None:
        return _fill_children(new, old, params)
    if isinstance(old, dict) or jnp.shape(old) != jnp.shape(new):
        raise _mismatch(f"it has something else in place of an array of shape {jnp.shape(new)}")
    array = jnp.array(old, jnp.result_type(new))
    is_placed = isinstance(new, jax.Array) and not isinstance(new, jax.core.Tracer) and new.ndim
    return jax.device_put(array, new.sharding) if is_placed else array


def from_optax_state(tx: optax.GradientTransformation, state: Any, params: Any) -> Any:
    """Return the state with which `tx` continues another optimizer's run.

    Args:
        tx: A transformation that is, or contains, one of `slimstep.jax`.
        state: The state of the same transformation made with optax, with `slimstep.optax`, or with
            this module in any format. It may be the plain dicts that Flax and Orbax restore without
            a template. It is not changed.
        params: The parameters, whose sharding the new state takes.

    Example:
        >>> import jax.numpy as jnp, optax, slimstep.jax
        >>> params = {"w": jnp.ones((8, 8))}
        >>> old = optax.adamw(1e-3).init(params)
        >>> tx = slimstep.jax.adamw(1e-3)
        >>> updates, state = tx.update(params, slimstep.jax.from_optax_state(tx, old, params), params)
    """
    with jax.disable_jit():  # A jitted `init` would return copies, which lack `convert`.
        new = tx.init(params)
    nodes = jax.tree.leaves(new, is_leaf=lambda x: isinstance(x, OptimizerState))
    if not any(isinstance(it, OptimizerState) for it in nodes):
        raise ValueError("expected a transformation that has one of slimstep.jax within it")
    return _fill(new, _as_dicts(state), params)
