"""Builds each optimizer's docstring from its rule's description and those of the options."""

import inspect
import textwrap
from collections.abc import Iterable
from typing import Any

from .core.options import declared_options

PLAIN_EXAMPLE = """\
>>> import numpy as np, slimstep
>>> params = {{"w": np.ones((64, 64), "float32")}}
>>> optimizer = slimstep.{name}()
>>> params = optimizer.step(params, {{"w": 2 * params["w"]}})  # The gradient of Σ w².
>>> bool((params["w"] < 1).all())
True"""
TORCH_EXAMPLE = """\
>>> import torch, slimstep.optim
>>> weight = torch.nn.Parameter(torch.ones(64, 64))
>>> optimizer = slimstep.optim.{name}([weight])
>>> weight.square().sum().backward()
>>> optimizer.step()
>>> bool((weight < 1).all())
True"""
_PARAMS = "The parameters, named or not, or dicts that describe groups of them."


def _indent(text: str) -> str:
    return textwrap.indent(inspect.cleandoc(f"\n{text}"), "    ")


def complete_docstrings(classes: Iterable[Any], example: str) -> None:
    """Add the equations, the arguments, an example and the paper to each class's summary."""
    for cls in classes:
        doc = cls.rule.doc
        texts = {name: it.text for name, (_, it) in declared_options(cls._option_types).items()}
        texts |= {"params": _PARAMS, **doc.arguments}
        arguments = "\n".join(
            textwrap.fill(f"{name}: {texts[name]}", 96, subsequent_indent="    ")
            for name in inspect.signature(cls).parameters
        )
        cls.__doc__ = (
            f"{cls.__doc__ or doc.summary}\n\n{_indent(doc.equations).rstrip()}\n\n"
            f"Args:\n{_indent(arguments)}\n\n"
            f"Example:\n{_indent(example.format(name=cls.__name__))}\n\n"
            f"References:\n{_indent(textwrap.fill(doc.paper, 96))}"
        )
