"""Makes `torch.compile` of a whole model compile each of its blocks on its own.

A compiled graph returns all of its gradients at once, before any hook can free one.
"""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def graph_breaks_between_blocks(model: torch.nn.Module) -> Iterator[None]:
    """Give each block a graph of its own. Blocks are the members of the outermost module lists."""
    with contextlib.ExitStack() as hooks:
        for parent, blocks in _find_blocks(model):
            breaker = _GraphBreaker()
            hooks.enter_context(parent.register_forward_pre_hook(breaker.before_parent))
            for block in blocks:
                hooks.enter_context(block.register_forward_pre_hook(breaker.before_block))
        yield


def _find_blocks(
    module: torch.nn.Module,
) -> Iterator[tuple[torch.nn.Module, list[torch.nn.Module]]]:
    """Each outermost list of modules, after the module that runs it."""
    if isinstance(module, torch.nn.Sequential):
        yield module, list(module)
        return
    for child in module.children():
        if isinstance(child, torch.nn.ModuleList):
            yield module, list(child.children())
        else:
            yield from _find_blocks(child)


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


@torch.compiler.disable
def _the_gradient_store_needs_a_graph_for_each_block() -> None:
    """Under `fullgraph=True`, torch's error shows this name."""
