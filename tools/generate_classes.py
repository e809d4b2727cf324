"""Writes the optimizer classes of both front ends from their rules. Run it with `make classes`.

Editors and type checkers run no code, so they need each class and its signature spelled out.
"""

import inspect
import pathlib
import textwrap

import slimstep.optim
from slimstep.core import rules

#: Each class, with its rule and the bits of its presets, such as AdamW8bit.
CLASSES = {
    "AdamW": ("ADAMW", 8, 4, 2),
    "Adam": ("ADAM", 8, 4),
    "SGD": ("SGD", 8),
    "RMSprop": ("RMSPROP", 8),
    "Adagrad": ("ADAGRAD", 8),
    "Lion": ("LION", 8),
    "AdEMAMix": ("ADEMAMIX", 8),
    "LAMB": ("LAMB", 8),
    "LARS": ("LARS", 8),
    "Muon": ("MUON", 8),
    "NAdam": ("NADAM",),
    "RAdam": ("RADAM",),
    "Adamax": ("ADAMAX",),
    "Adadelta": ("ADADELTA",),
    "Adafactor": ("ADAFACTOR",),
    "ScheduleFreeAdamW": ("SCHEDULE_FREE_ADAMW",),
}
#: The bases of the classes that have more methods than `Optimizer`.
PLAIN_BASES = {"ScheduleFreeAdamW": "ScheduleFreeOptimizer, Optimizer"}
TORCH_BASES = {
    "Adafactor": "ReportsStepSize",
    "Adagrad": "SharedState",
    "ScheduleFreeAdamW": "ScheduleFreeOptimizer",
}
#: Further names of torch classes, which trainers look for.
TORCH_ALIASES = {"AdamWScheduleFree": "ScheduleFreeAdamW"}

PLAIN_IMPORTS = """\
from .core import rules
from .core.options import PlainOptions
from .core.schedule_free import ScheduleFreeOptimizer
from .docstrings import PLAIN_EXAMPLE, complete_docstrings
from .optimizer import Optimizer"""
TORCH_IMPORTS = """\
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ..core import rules
from ..docstrings import TORCH_EXAMPLE, complete_docstrings
from .adafactor import ReportsStepSize
from .optimizer import Optimizer
from .options import TorchOptions
from .schedule_free import ScheduleFreeOptimizer
from .shared_state import SharedState"""

MODULE = '''\
"""The optimizers by name. Each is a rule and a default format.

`make classes` generates this file from core/rules, so do not edit it. The constructors here are for
editors and type checkers: at run time each class takes the same arguments from its rule.
"""

from typing import TYPE_CHECKING, Unpack

{imports}

# fmt: off
# ruff: noqa: RUF022
__all__ = [
{names}
]
{classes}
complete_docstrings(map(globals().get, __all__), {example})
'''
CLASS = '''
class {name}({bases}):
    """{summary}"""
    rule = rules.{rule}
    if TYPE_CHECKING:
        def __init__(
{arguments}
        ) -> None: ...
'''
PRESET = '''
class {name}{bits}bit({name}):
    """`{name}` whose state has {bits} bits an element by default."""
    default_state = "int{bits}"
'''
ALIAS = '''
class {alias}({name}):
    """`{name}` under the name that trainers look for."""
'''


def fill(items, indent):
    """The items with commas, on as few lines as hold them. No item is split."""
    words = " ".join(f"{item},".replace(" ", "\0") for item in items)
    lines = textwrap.wrap(words, 100 - indent, break_on_hyphens=False)
    return textwrap.indent("\n".join(lines), " " * indent).replace("\0", " ")


def arguments(base, rule):
    """The constructor's arguments, as source."""
    signature = inspect.signature(type("Scratch", (base,), {"rule": rule}).__init__)
    *named, options = signature.parameters.values()
    for before, it in zip([options, *named], named):
        if it.kind is it.KEYWORD_ONLY and before.kind is it.POSITIONAL_OR_KEYWORD:
            yield "*"
        yield "params: ParamsT" if it.name == "params" else str(it).replace("torch.", "")
    yield f"**options: Unpack[{base._option_types.__name__}]"


def module(base, imports, bases, aliases, example):
    names, classes = [], []
    for name, (constant, *presets) in CLASSES.items():
        rule = getattr(rules, constant)
        names += [name, *(f"{name}{bits}bit" for bits in presets)]
        parts = {"name": name, "bases": bases.get(name, "Optimizer"), "summary": rule.doc.summary}
        classes += [CLASS.format(**parts, rule=constant, arguments=fill(arguments(base, rule), 12))]
        classes += [PRESET.format(name=name, bits=bits) for bits in presets]
    names += aliases
    classes += [ALIAS.format(alias=alias, name=name) for alias, name in aliases.items()]
    listed = fill((f'"{name}"' for name in names), 4)
    return MODULE.format(imports=imports, names=listed, classes="".join(classes), example=example)


def sources():
    """The text of each generated file, by its path."""
    src = pathlib.Path(__file__).parents[1] / "src"
    return {
        src / "optimizers.py": module(
            slimstep.Optimizer, PLAIN_IMPORTS, PLAIN_BASES, {}, "PLAIN_EXAMPLE"
        ),
        src / "optim" / "presets.py": module(
            slimstep.optim.Optimizer, TORCH_IMPORTS, TORCH_BASES, TORCH_ALIASES, "TORCH_EXAMPLE"
        ),
    }


if __name__ == "__main__":
    for path, text in sources().items():
        path.write_text(text, encoding="utf-8", newline="\n")
