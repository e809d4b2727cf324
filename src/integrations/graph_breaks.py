"""Makes `torch.compile` of a whole model compile each of its blocks on its own.

A compiled graph returns all of its gradients at once, before any hook can free one.
"""

import contextlib
from collections.abc import Iterator

import torch

from ..optim.hooks.obstacles import compiled_by_block
from ..optim.streaming.blocks import find_layers


@contextlib.contextmanager
def graph_breaks_between_blocks(model: torch.nn.Module) -> Iterator[None]:
    """Give each of the model's repeated layers a graph of its own, if one graph would span them."""
    blocks, breaker = set(find_layers(model)), _GraphBreaker()
    with contextlib.ExitStack() as hooks:
        compiled_by_block.update(blocks)
        hooks.callback(compiled_by_block.difference_update, blocks)
        for module in model.modules():
            if module in blocks:
                hooks.enter_context(module.register_forward_pre_hook(breaker.before_block))
            elif not blocks.isdisjoint(module.modules()):
                hooks.enter_context(module.register_forward_pre_hook(breaker.before_parent))
        yield


class _GraphBreaker:
    """Breaks only a graph that spans the blocks, as each may be compiled with `fullgraph=True`."""

    def __init__(self) -> None:
        self._parent_is_compiled = False

    def before_parent(self, *_: object) -> None:
        if torch.compiler.is_compiling():
            self._parent_is_compiled = True

    def before_block(self, *_: object) -> None:
        if self._parent_is_compiled:
            _the_gradient_store_needs_a_graph_for_each_block()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _the_gradient_store_needs_a_graph_for_each_block() -> None:
    """Under `fullgraph=True`, torch's error shows this name."""
