"""Find the installed backends, and the one for an array."""

import functools
import importlib
import importlib.metadata
import importlib.util
from typing import NamedTuple

import pluggy
from array_api_compat import array_namespace

from ..core.arrays import Array
from ..core.errors import Unavailable, warn
from ..core.runtime.backend import Backend
from ..core.runtime.device import PORTABLE
from . import hookspec


class Installed(NamedTuple):
    backends: dict[str, Backend]
    #: Why each plugin that did not load did not.
    failures: dict[str, str]


def _load(point: importlib.metadata.EntryPoint) -> Backend:
    manager = pluggy.PluginManager(hookspec.PROJECT)
    manager.add_hookspecs(hookspec)
    manager.register(point.load(), point.name)
    results = manager.hook.slimstep_backend()
    if len(results) != 1 or not isinstance(results[0], Backend):
        raise TypeError("its slimstep_backend hook did not return a Backend")
    return results[0]


@functools.cache
def installed() -> Installed:
    backends: dict[str, Backend] = {}
    providers, failures = {PORTABLE: "slimstep's core"}, {}
    for point in sorted(set(importlib.metadata.entry_points(group=hookspec.PROJECT)), key=str):
        try:
            backend = _load(point)
        except Exception as error:  # A broken plugin must not take the others with it.
            failures[point.name] = f"{type(error).__name__}: {error}"
            warn(f"the plugin {point.name!r} did not load: {failures[point.name]}")
            continue
        if backend.name in providers:
            raise ValueError(
                f"both {providers[backend.name]} and {point.value} provide the backend {backend.name!r}"
            )
        backends[backend.name], providers[backend.name] = backend, point.value
    ranked = sorted(backends.values(), key=lambda backend: (-backend.priority, backend.name))
    return Installed({backend.name: backend for backend in ranked}, failures)


def by_name(name: str) -> Backend:
    """A plugin, or else the backend of the array-API library that imports under this name."""
    backends, failures = installed()
    if name in backends:
        return backends[name]
    if name in failures:
        raise Unavailable(f"the plugin {name!r} did not load: {failures[name]}")
    if name.isidentifier() and importlib.util.find_spec(name):
        library = importlib.import_module(name)
        library = getattr(library, "numpy", library)
        if hasattr(library, "__array_namespace_info__"):
            return for_array(library.zeros(1), None)
    raise ValueError(f"unknown backend {name!r}; there are {', '.join([*backends, PORTABLE])}")


_chosen: dict[tuple[type, str | None], Backend] = {}


def for_array(array: Array, name: str | None) -> Backend:
    key = (type(array), name)
    if key not in _chosen:
        _chosen[key] = _choose(array, name)
    return _chosen[key]


def _choose(array: Array, name: str | None) -> Backend:
    kind = f"{type(array).__module__}.{type(array).__qualname__}".removeprefix("builtins.")
    if name is not None:
        if not (backend := by_name(name)).accepts(array):
            raise TypeError(f"the backend {name!r} does not take a {kind}")
        return backend
    for backend in installed().backends.values():
        if backend.accepts(array):
            return backend
    try:
        xp = array_namespace(array)
    except TypeError:
        raise TypeError(f"got a {kind}; expected an array") from None
    library = xp.__name__.removeprefix("array_api_compat.").partition(".")[0]
    if library in installed().backends:
        raise TypeError(f"got a {kind}, which the backend {library!r} does not take")
    from .generic import check_library, generic_backend

    check_library(library, xp, array)
    return generic_backend(library, xp)
