"""Saved-tensor hooks, by which backward fetches a weight again rather than keep it on the device.

They only save memory: a copy that they do not see, or do not recognise, stays alive and correct.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode

from .blocks import Block
from .cache import Cache, version_of


class _View(NamedTuple):
    """The arguments of `as_strided` that give a tensor from another on the same storage."""

    shape: torch.Size
    stride: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "_View":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()))


class _SavedWeight(NamedTuple):
    """How to make a saved tensor again from a parameter."""

    param: torch.Tensor
    version: int
    block: Block
    #: The view of the copy that was cast, and the dtype that it was cast to, if any.
    cast: tuple[_View, torch.dtype] | None
    view: _View


class _SavedActivation(NamedTuple):
    tensor: torch.Tensor
    version: int


def are_hooks_in_use() -> bool:
    """Whether saved-tensor hooks are set, such as a checkpoint's. Ours would replace them."""
    try:
        with disable_saved_tensors_hooks("a check for other hooks"):
            return False
    except RuntimeError:
        return True


class SavedTensors:
    """The hooks of one call of the model. Its graph keeps them alive, until backward has run."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        #: For the storage of each cast of a weight, how to make it again.
        self._casts: weakref.WeakKeyDictionary[torch.UntypedStorage, _SavedWeight]
        self._casts = weakref.WeakKeyDictionary()

    def hooks(self) -> saved_tensors_hooks:
        """A context in which autograd uses these hooks."""
        return saved_tensors_hooks(self._pack, self._unpack)

    def note_cast(self, source: torch.Tensor, result: torch.Tensor) -> None:
        """Remember a cast, if it is of a weight's copy."""
        weight = self._recognise(source)
        if weight and not weight.cast and _View.of(result) == _View.of(_meta_like(source)):
            cast = weight.view, result.dtype
            self._casts[result.untyped_storage()] = weight._replace(cast=cast)

    def _recognise(self, tensor: torch.Tensor) -> _SavedWeight | None:
        if type(tensor) is not torch.Tensor or tensor.layout is not torch.strided:
            return None
        if tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            return None
        storage = tensor.untyped_storage()
        if (cast := self._casts.get(storage)) and cast.cast and cast.cast[1] == tensor.dtype:
            return None if version_of(tensor) else cast._replace(view=_View.of(tensor))
        param = self._cache.sources.get(storage)
        if param is None or param.dtype != tensor.dtype:
            return None
        block = self._cache.block_of(param)
        return _SavedWeight(param, version_of(param), block, None, _View.of(tensor))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pack(self, tensor: torch.Tensor) -> _SavedWeight | _SavedActivation:
        return self._recognise(tensor) or _SavedActivation(tensor.detach(), version_of(tensor))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _unpack(self, saved: _SavedWeight | _SavedActivation) -> torch.Tensor:
        # Autograd leaves this check to the hooks.
        if version_of(saved[0]) != saved.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {tuple(saved[0].shape)} is at version "
                f"{version_of(saved[0])}; expected version {saved.version} instead"
            )
        if isinstance(saved, _SavedActivation):
            return saved.tensor
        values = self._cache.copy_of(saved.param, saved.block)
        if saved.cast:
            values = values.as_strided(*saved.cast[0]).to(saved.cast[1])
        return values.as_strided(*saved.view)


def _meta_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor, device="meta")


class WatchCasts(TorchDispatchMode):
    """Shows autocast's casts to the hooks. Autograd saves a weight's cast, not the weight."""

    def __init__(self, saved: SavedTensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved = saved

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._to_copy.default and result.device == args[0].device:
            self._saved.note_cast(args[0], result)
        return result
