"""Gives an optimizer class the arguments of its rule, followed by the front end's options."""

import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, Unpack

from .options import declared_options
from .rules.rule import Rule


def hyperparameters_of(rule: Rule) -> list[Parameter]:
    """The rule's hyperparameters, with their defaults and types."""
    types = rule.doc.types if rule.doc else {}
    return [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default, annotation=kind)
        for name, default in rule.defaults.items()
        for kind in [types.get(name) or _type_of(default)]
    ]


def _type_of(default: object) -> Any:
    if isinstance(default, tuple):
        return tuple[*map(_type_of, default)]  # type: ignore[misc]
    return Any if default is None else type(default)


def _default_options(cls: Any) -> dict[str, Any]:
    """Return a class's options with their defaults. A hyperparameter hides an option of its name."""
    declared = declared_options(cls._option_types).items()
    defaults = {name: it.default for name, (_, it) in declared if name not in cls.rule.defaults}
    return defaults | {"state": cls.default_state}


def declare_signature(cls: Any, base: Any, arguments: Sequence[Parameter]) -> None:
    """Declare that a class takes `arguments` and its options, unless it has its own constructor.

    `inspect` and Sphinx read the class's signature, which lists each option. jsonargparse, and so
    LightningCLI, reads only that of `__init__`.
    """
    is_generic = cls.__init__ is base.__init__ or hasattr(cls.__init__, "is_declared")
    if "__init__" in vars(cls) or not is_generic:
        cls.__signature__ = None
        return

    def __init__(self: Any, *args: Any, **options: Any) -> None:
        super(cls, self).__init__(*args, **options)

    this = Parameter("self", Parameter.POSITIONAL_OR_KEYWORD)
    rest = Parameter("options", Parameter.VAR_KEYWORD, annotation=Unpack[cls._option_types])
    __init__.__qualname__ = f"{cls.__qualname__}.__init__"
    vars(__init__).update(
        is_declared=True, __signature__=inspect.Signature([this, *arguments, rest])
    )
    cls.__init__, types = __init__, declared_options(cls._option_types)
    keywords = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=types[name][0])
        for name, default in _default_options(cls).items()
    ]
    positional = [it for it in arguments if it.kind is Parameter.POSITIONAL_OR_KEYWORD]
    cls.__signature__ = inspect.Signature(positional + keywords)


def name_arguments(
    optimizer: Any, args: Sequence[Any], options: Mapping[str, Any], as_torch: bool = False
) -> dict[str, Any]:
    """Return the given arguments by name. torch's optimizers take a few options by position too."""
    owner = type(optimizer).__name__
    if not hasattr(optimizer, "rule"):
        raise TypeError(f"{owner} has no rule; subclass it and set `rule`")
    more = optimizer.rule.foreign.torch_positional if as_torch else ()
    named = dict(zip([*optimizer.rule.defaults, *more], args))
    if len(named) < len(args):
        raise TypeError(f"{owner}() got too many positional arguments; it takes {', '.join(named)}")
    if twice := named.keys() & options.keys():
        raise TypeError(f"{owner}() got multiple values for argument {min(twice)!r}")
    return {**named, **options}


def with_defaults(optimizer: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return every hyperparameter and option, with defaults filled in. Raises for unknown names."""
    defaults = {**optimizer.rule.defaults, **_default_options(optimizer)}
    if unknown := given.keys() - defaults.keys():
        owner = type(optimizer).__name__
        raise TypeError(f"{owner}() got an unexpected keyword argument {min(unknown)!r}")
    return {**defaults, **given}
