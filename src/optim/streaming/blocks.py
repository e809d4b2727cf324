"""Dividing a model into blocks: the groups of parameters that visit the device together."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

_LISTS = (nn.ModuleList, nn.Sequential)


@dataclass(eq=False)
class Block:
    """Parameters that are copied to the device together. It does not keep its module alive."""

    params: Sequence[torch.Tensor]
    #: The `id` of the module whose call needs them all. None if they wait until one is read.
    module: int | None
    #: False for what lies outside the model's repeated layers, such as an embedding.
    is_layer: bool

    def __post_init__(self) -> None:
        self.size = size_of(self.params)
        self.ids = set(map(id, self.params))


def size_of(params: Iterable[torch.Tensor]) -> int:
    """The bytes that these tensors take."""
    return sum(it.nbytes for it in params)


def find_layers(model: nn.Module) -> list[nn.Module]:
    """The model's repeated layers.

    They are the innermost modules that `_no_split_modules` names. Elsewhere they are the children
    of the outermost `ModuleList`s and `Sequential`s, unless such a child is most of the model.
    """
    names = {
        name for it in model.modules() for name in getattr(it, "_no_split_modules", None) or ()
    }
    total = size_of(model.parameters())

    def is_layer(module: nn.Module, parent: nn.Module) -> bool:
        size, inner = size_of(module.parameters()), list(module.modules())
        named = [it for it in inner if type(it).__name__ in names]
        if named:  # A wrapper around a named module, such as torch.compile's, stands for it.
            return is_callable(module) and all(size_of(it.parameters()) == size for it in named)
        is_stack = size > total / 2 and any(isinstance(it, _LISTS) for it in inner)
        return isinstance(parent, _LISTS) and is_callable(module) and not is_stack

    return list(dict.fromkeys(_outermost(model, is_layer)))


def _outermost(
    parent: nn.Module, matches: Callable[[nn.Module, nn.Module], bool]
) -> Iterator[nn.Module]:
    for child in filter(has_parameters, parent.children()):
        yield from [child] if matches(child, parent) else _outermost(child, matches)


def has_parameters(module: nn.Module) -> bool:
    """Whether the module, or any module in it, has a parameter."""
    return next(module.parameters(), None) is not None


def is_callable(module: nn.Module) -> bool:
    """Whether the module has a `forward`, which a `ModuleList` has not."""
    return "forward" in vars(module) or type(module).forward is not nn.Module.forward


def divide(model: nn.Module, layers: Collection[nn.Module]) -> list[Block]:
    """A block for each of `layers`, and blocks for all other parameters, in the model's order."""
    largest = max((size_of(it.parameters()) for it in layers), default=0)
    return list(_blocks_in(model, set(layers), largest, seen=set()))


def _blocks_in(
    module: nn.Module, layers: set[nn.Module], largest: int, seen: set[nn.Module]
) -> Iterator[Block]:
    if module in seen or not (params := list(module.parameters())):
        return
    seen.add(module)
    own = list(module.parameters(recurse=False))
    is_small = size_of(params) <= largest and layers.isdisjoint(module.modules())
    if module in layers or ((is_small or len(own) == len(params)) and is_callable(module)):
        yield Block(params, id(module), module in layers)
        return
    yield from (Block([it], None, False) for it in own)
    for child in module.children():
        yield from _blocks_in(child, layers, largest, seen)
