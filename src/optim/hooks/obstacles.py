"""What keeps gradients from being freed one by one: DDP, and a model compiled as one graph.

Neither leaves a mark on a parameter, so both are looked for among the process's live objects.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from ...core.errors import warn
from ..distributed.sharding import is_distributed

#: The name of the autograd function that `torch.compile` defines for each graph.
_COMPILED = "CompiledFunction"
_UNDER_DDP = """\
{action} cannot be combined with DistributedDataParallel, which keeps its own copy of all gradients \
and averages them later. FSDP2 on a mesh that only replicates does DDP's work without that copy. \
Before making the optimizer, and in place of DDP:

    from torch.distributed.fsdp import fully_shard

    shape, names = (torch.distributed.get_world_size(), 1), ("replicate", "shard")
    mesh = torch.distributed.init_device_mesh("cuda", shape, mesh_dim_names=names)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)"""


def _live_instances(cls: type) -> list[Any]:
    return [it for it in gc.get_objects() if issubclass(type(it), cls)]


def _has_peers() -> bool:
    return is_distributed() and torch.distributed.get_world_size() > 1


def modules_under_ddp() -> list[torch.nn.Module]:
    """The modules whose gradients a DDP wrapper averages over several processes."""
    if not (_has_peers() and _live_instances(DistributedDataParallel)):
        return []
    gc.collect()  # A wrapper that has been dropped does not count.
    return [it.module for it in _live_instances(DistributedDataParallel) if hasattr(it, "module")]


def before_ddp_wraps(check: Callable[[torch.nn.Module], None]) -> None:
    """Have each later DDP wrapper over several processes call `check` with its module."""

    def on_submodule(parent: torch.nn.Module, name: str, module: torch.nn.Module) -> None:
        if isinstance(parent, DistributedDataParallel) and name == "module" and _has_peers():
            check(module)

    torch.nn.modules.module.register_module_module_registration_hook(on_submodule)


def ddp_error(action: str) -> ValueError:
    """The refusal of DDP, with the recipe that replaces it."""
    return ValueError(_UNDER_DDP.format(action=action))


class CompiledGraphWatch:
    """Warns, once, if one compiled graph returns most of the gradients."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[type] = weakref.WeakSet()
        self._has_warned = False

    def has_new_graphs(self) -> bool:
        """Whether `torch.compile` has made a backward graph since the last call."""
        functions = torch.autograd.Function.__subclasses__()
        new = [it for it in functions if it.__name__ == _COMPILED and it not in self._seen]
        self._seen.update(new)
        return bool(new) and not self._has_warned

    def check(self, action: str, sizes: Mapping[int, int]) -> None:
        """Call it during backward, with each hooked parameter's elements by its id."""
        total = sum(sizes.values())
        for node in _live_instances(torch.autograd.function.BackwardCFunction):
            made = [sizes.get(it, 0) for it in _parameters_of(node)]
            # The largest gradient has to exist whole in any case.
            if 2 * sum(made) > total and 4 * (sum(made) - max(made)) > total:
                self._has_warned = True
                return warn(
                    f"{action} saves little memory here: torch.compile has made one graph that "
                    f"returns {sum(made) / total:.0%} of the gradients at once. Compile each block "
                    "instead of the whole model: for block in model.blocks: block.compile()"
                )
        return None


def _parameters_of(node: Any) -> set[int]:
    """The ids of the tensors whose gradients a compiled node of the autograd graph returns."""
    if type(node).__name__ == f"{_COMPILED}Backward":
        with contextlib.suppress(RuntimeError):  # Its graph has been freed.
            return {id(it.variable) for it, _ in node.next_functions if hasattr(it, "variable")}
    return set()
