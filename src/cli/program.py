"""Runs a user's script or module in this process, as the `python` command would."""

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import os
import runpy
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any


def find_program(command: Sequence[str], is_module: bool) -> Callable[[], object]:
    """Set `sys.argv` and `sys.path` for a program and its arguments. Returns what runs it."""
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        raise ValueError("expected a script, or -m and a module, after the options")
    name, sys.argv = command[0], list(command)
    if not sys.flags.safe_path:
        sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(name))
    if is_module:
        if not _is_installed(name):
            raise ValueError(f"no module named {name!r}")
        return functools.partial(runpy.run_module, name, run_name="__main__", alter_sys=True)
    if not os.path.exists(name):
        raise ValueError(f"no script named {name!r}; for a module, write -m before it")
    if os.path.isdir(name) or name.endswith((".pyc", ".pyz", ".zip")):
        return functools.partial(runpy.run_path, name, run_name="__main__")
    return functools.partial(_run_script, os.path.abspath(name))


def _is_installed(module: str) -> bool:
    """Whether a module's top package can be found. Finding the module itself would import that."""
    package = module.partition(".")[0]
    return package.isidentifier() and importlib.util.find_spec(package) is not None


def _run_script(path: str) -> None:
    """Unlike `runpy.run_path`, this makes `__file__` absolute and leaves `sys.argv[0]` as typed."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = path
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec")
    exec(code, vars(main))


@contextlib.contextmanager
def after_import(module: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` once this module has been imported, which may be at once."""
    if module in sys.modules:
        callback()
    finder = _ImportWatcher(module, callback)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


class _ImportWatcher(importlib.abc.MetaPathFinder):
    """Finds one module as Python would, and gives it a loader that calls back after running it."""

    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module, self._callback = module, callback

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._module:
            return None
        callback = self._callback

        class Loader(importlib.machinery.SourceFileLoader):
            def exec_module(self, module: types.ModuleType) -> None:
                super().exec_module(module)
                callback()

        if (spec := importlib.machinery.PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = Loader(name, spec.origin)
        return spec
