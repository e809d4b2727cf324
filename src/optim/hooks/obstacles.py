"""What keeps gradients from being freed one by one: DDP, and a model compiled as one graph."""

import gc
import weakref
from collections.abc import Collection, Mapping

import torch
from torch import nn

from ...core.errors import warn
from ..distributed.sharding import is_distributed
from ..wrappers import compiled_modules, ddp_wrappers

#: The modules of models whose blocks get a graph each, even if the model is compiled whole.
compiled_by_block: weakref.WeakSet[nn.Module] = weakref.WeakSet()
_UNDER_DDP = """\
{action} cannot be combined with DistributedDataParallel, which keeps its own copy of all gradients \
and averages them later. FSDP2 on a mesh that only replicates does DDP's work without that copy. \
Before making the optimizer, and in place of DDP:

    from torch.distributed.fsdp import fully_shard

    shape, names = (torch.distributed.get_world_size(), 1), ("replicate", "shard")
    mesh = torch.distributed.init_device_mesh("cuda", shape, mesh_dim_names=names)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)"""


def has_other_ranks() -> bool:
    """Whether this process is in a process group with others."""
    return is_distributed() and torch.distributed.get_world_size() > 1


def is_under_ddp(ids: Collection[int]) -> bool:
    """Whether DDP averages the gradient of any parameter with one of these ids."""

    def is_wrapped() -> bool:
        return any(id(it) in ids for ddp in ddp_wrappers for it in ddp.parameters())

    if not (has_other_ranks() and is_wrapped()):
        return False
    gc.collect()  # A wrapper that has been dropped does not count.
    return is_wrapped()


def ddp_error(action: str) -> ValueError:
    """The refusal of DDP, with the recipe that replaces it."""
    return ValueError(_UNDER_DDP.format(action=action))


class CompiledGraphWatch:
    """Warns, once, if `torch.compile` has wrapped a module that has most of the gradients."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._has_warned = False

    def new_modules(self) -> list[nn.Module]:
        """The modules that have been compiled since the last call."""
        new = [it for it in compiled_modules if it not in self._seen]
        self._seen.update(new)
        return [] if self._has_warned else [compiled_modules[it] for it in new]

    def check(self, action: str, modules: list[nn.Module], sizes: Mapping[int, int]) -> None:
        """`sizes` has each hooked parameter's elements by its id."""
        total = sum(sizes.values())
        for module in modules:
            made = [sizes.get(id(it), 0) for it in module.parameters()]
            # The largest gradient has to exist whole in any case.
            is_most = 2 * sum(made) > total and 4 * (sum(made) - max(made)) > total
            if is_most and not any(it in compiled_by_block for it in module.modules()):
                self._has_warned = True
                return warn(
                    f"{action} saves little memory under torch.compile(model), as one graph returns "
                    f"{sum(made) / total:.0%} of the gradients at once. Compile each block instead "
                    "of the whole model: for block in model.blocks: block.compile()"
                )
        return None
