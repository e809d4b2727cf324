"""Knows which modules DDP and `torch.compile` have wrapped. Neither leaves a mark on a parameter.

torch calls a hook whenever a module becomes the child of another, from this module's import on.
"""

import weakref
from collections.abc import Callable

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

#: The attribute under which `torch.compile`'s wrapper has its module, as its state dict shows.
_COMPILED_CHILD = "_orig_mod"

ddp_wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
#: Each is called with the module that DDP is about to wrap, and may raise.
before_ddp_wraps: list[Callable[[nn.Module], None]] = []
#: The modules that `torch.compile` has wrapped, by the wrapper.
compiled_modules: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()


def _note_wrapper(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if child is None:
        return
    if isinstance(parent, DistributedDataParallel) and name == "module":
        for check in before_ddp_wraps:
            check(child)
        ddp_wrappers.add(parent)
    elif name == _COMPILED_CHILD:
        compiled_modules[parent] = child


register_module_module_registration_hook(_note_wrapper)
