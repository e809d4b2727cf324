"""The subclass that each module of a streamed model has, in place of its own class.

It has the same name, and adds only what hooks cannot do: it sees a read of `module.weight`, ends a
call on any exception, and keeps `to(device)` from moving the parameters.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_RUNNER = "_slimstep_runner"


def runner_of(module: nn.Module) -> Any:
    """The `Runner` that streams this very module, or None."""
    return vars(module).get(_RUNNER)


def adopt(module: nn.Module, runner: object, is_block: bool, is_root: bool) -> None:
    """Have a module report to a runner."""
    subclass = _subclass(_plain_class(module), is_block, is_root)
    object.__setattr__(module, "__class__", subclass)  # torch.compile's wrapper would pass it on.
    vars(module)[_RUNNER] = runner


def release(module: nn.Module) -> None:
    """Give a module its own class back."""
    object.__setattr__(module, "__class__", _plain_class(module))
    vars(module).pop(_RUNNER, None)


def _plain_class(module: nn.Module) -> Any:
    return vars(type(module)).get("_slimstep_plain_class", type(module))


def _in_scope(plain: type[nn.Module], name: str, enter: str) -> Callable[..., Any]:
    """A class's method, run inside a scope of the runner's. torch.compile takes only its inside."""

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(plain, name)
        if (runner := vars(module).get(_RUNNER)) is None:
            return method(module, *args, **kwargs)
        scope = getattr(runner, enter)(module)
        try:
            result = method(module, *args, **kwargs)
        except BaseException as error:
            runner.leave(scope, error)
            raise
        runner.leave(scope, None)
        return result

    untraced: Callable[..., Any] = torch.compiler.disable(call, recursive=False)
    return functools.wraps(getattr(plain, name))(untraced)


@functools.cache
def _subclass(plain: Any, is_block: bool, is_root: bool) -> type[nn.Module]:
    call_in_scope = _in_scope(plain, "__call__", "enter_call")

    def call_unless_compiled(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The block around it has put the weights in place.
            return super(subclass, self).__call__(*args, **kwargs)
        return call_in_scope(self, *args, **kwargs)

    def __getattr__(self: nn.Module, name: str) -> Any:
        value = plain.__getattr__(self, name)
        # `functional_call` puts plain tensors in the parameters' place.
        kind = nn.Parameter if torch.compiler.is_compiling() else torch.Tensor
        if isinstance(value, kind) and (runner := runner_of(self)):
            return runner.read(value)
        return value

    def _apply(self: nn.Module, convert: Any, *args: Any, **kwargs: Any) -> Any:
        if runner := runner_of(self):
            convert = runner.keeping_parameters_home(self, convert)
        return plain._apply(self, convert, *args, **kwargs)

    def __reduce_ex__(self: nn.Module, _: int) -> Any:
        """A copy or a pickle is an ordinary module."""
        state = {name: it for name, it in self.__getstate__().items() if name != _RUNNER}
        return object.__new__, (plain,), state

    def device(self: nn.Module) -> Any:
        """Where the model computes, and so where its inputs belong."""
        return runner.device if (runner := runner_of(self)) else plain.device.fget(self)

    members = {
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
        "__doc__": plain.__doc__,
        "_slimstep_plain_class": plain,
        "__call__": call_in_scope if is_block or is_root else call_unless_compiled,
        "__getattr__": __getattr__,
        "_apply": _apply,
        "__reduce_ex__": __reduce_ex__,
    }
    if is_root:  # PEFT, for one, calls it directly.
        members["forward"] = _in_scope(plain, "forward", "enter_forward")
    if inspect.isfunction(inspect.getattr_static(plain, "generate", None)):
        members["generate"] = _in_scope(plain, "generate", "enter_generate")
    if isinstance(getattr(plain, "device", None), property):
        members["device"] = property(device, plain.device.fset)
    subclass: Any = type(plain)(plain.__name__, (plain,), members)
    return subclass  # type: ignore[no-any-return]
