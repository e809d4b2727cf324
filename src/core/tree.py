"""Nested dicts, lists and tuples of arrays, seen as leaves with dotted names."""

import functools
import operator
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from .arrays import Array

Tree: TypeAlias = Any

#: The name of an array that is passed alone.
ROOT = "param"
MAX_DEPTH = 100


def _is_branch(kind: type) -> bool:
    return issubclass(kind, (Mapping, list, tuple))


@functools.lru_cache(8)
def _numbers(count: int) -> list[str]:
    return list(map(str, range(count)))


def flatten(tree: Tree) -> dict[str, Array]:
    """Return the leaves by name, including those that are None."""
    leaves: dict[str, Array] = {}
    if isinstance(tree, (list, tuple)) and not any(map(_is_branch, set(map(type, tree)))):
        return dict(zip(_numbers(len(tree)), tree))
    if _is_branch(type(tree)):
        _collect(tree, "", leaves, [])
    else:
        leaves[ROOT] = tree
    return leaves


def _collect(node: Tree, prefix: str, leaves: dict[str, Array], above: list[int]) -> None:
    if id(node) in above:
        raise ValueError(f"the tree is cyclic: {prefix[:-1]!r} contains itself")
    if len(above) == MAX_DEPTH:
        raise ValueError(f"the tree is nested more than {MAX_DEPTH} deep at {prefix[:40]!r}")
    above.append(id(node))
    leaf_type = None  # Most leaves are of one type, and the test for a Mapping is slow.
    for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
        name = f"{prefix}{key}"
        if type(child) is not leaf_type and _is_branch(type(child)):
            _collect(child, name + ".", leaves, above)
        elif name in leaves:
            raise ValueError(f"two leaves of the tree are both named {name!r}")
        else:
            leaves[name] = child
            leaf_type = type(child)
    above.pop()


def rebuild(tree: Tree, leaves: Iterator[Array]) -> Tree:
    """Return a tree like this one that holds `leaves`, given in the order of `flatten`."""
    if isinstance(tree, Mapping):
        return {key: rebuild(child, leaves) for key, child in tree.items()}
    if isinstance(tree, (list, tuple)):
        children = [rebuild(child, leaves) for child in tree]
        return type(tree)(*children) if hasattr(tree, "_fields") else type(tree)(children)
    return next(leaves)


def updated(tree: Tree, old: list[Array], new: list[Array]) -> Tree:
    """Return the tree itself if its leaves were changed in place, or else one with the new leaves."""
    return tree if all(map(operator.is_, old, new)) else rebuild(tree, iter(new))


def match(params: Mapping[str, Array], grads: Mapping[str, Array]) -> list[Array]:
    """Return each parameter's gradient. A None stands for every parameter below it."""
    if params.keys() == grads.keys():
        return list(map(grads.__getitem__, params))
    absent = tuple(f"{name}." for name, grad in grads.items() if grad is None)
    for name in params:
        if name not in grads and not name.startswith(absent):
            raise ValueError(f"parameter {name!r} has no gradient; pass None to skip it")
    for name, grad in grads.items():
        if name in params:
            continue
        if grad is not None or not any(other.startswith(f"{name}.") for other in params):
            raise ValueError(f"gradient {name!r} has no parameter of that name")
    return [grads.get(name) for name in params]
