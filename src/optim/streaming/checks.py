"""Checks of `stream`'s arguments. All of them run before the model is changed."""

import itertools
import math
from collections.abc import Iterable

import torch
from torch import nn

from ..hooks.base import hooks_on
from .blocks import has_parameters, is_callable
from .host import is_dense
from .modules import runner_of


def check_device(device: torch.device | str | int) -> torch.device:
    """The device, with its index."""
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator
    if not accelerator.is_available() or device.type != accelerator.current_stream().device.type:
        raise ValueError(f"cannot stream to {str(device)!r}: torch finds no such device here")
    index = accelerator.current_stream().device_index if device.index is None else device.index
    if index >= (count := accelerator.device_count()):
        raise ValueError(f"cannot stream to {str(device)!r}: torch finds only {count} such devices")
    return torch.device(device.type, index)


def check_budget(budget: object) -> float:
    """The budget in bytes, where 0 keeps nothing resident."""
    if budget is None:
        return 0
    if isinstance(budget, bool) or not isinstance(budget, (int, float)):
        raise TypeError(f"budget must be a number of bytes, such as 12e9, got {budget!r}")
    if budget < 0 or math.isnan(budget):
        raise ValueError(f"budget must be a number of bytes that is not negative, got {budget!r}")
    return budget


def check_blocks(model: nn.Module, blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules that `blocks=` names, less those with no parameters."""
    if isinstance(blocks, str) or not isinstance(blocks, Iterable):
        raise TypeError(f"blocks must be a list of the model's modules, got {blocks!r}")
    names = {module: name for name, module in model.named_modules()}
    for block in (blocks := list(blocks)):
        if not isinstance(block, nn.Module):
            raise TypeError(f"blocks must be a list of the model's modules, and has {block!r}")
        if block not in names:
            raise ValueError(f"blocks has a {type(block).__name__} that is not part of the model")
        if not is_callable(block):
            raise ValueError(
                f"blocks has {names[block]!r}, which is never called; list its children"
            )
    chosen = dict.fromkeys(filter(has_parameters, blocks))
    if not chosen:
        raise ValueError("blocks has no module with parameters; pass None to have them found")
    for block in chosen:
        for inner in itertools.islice(block.modules(), 1, None):
            if inner in chosen:
                raise ValueError(f"blocks has both {names[block]!r} and {names[inner]!r} inside it")
    return list(chosen)


def check_model(model: nn.Module, device: torch.device) -> None:
    """Raise for a model that cannot be streamed, and say why."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"stream() takes a torch.nn.Module, got {type(model).__name__}")
    if not has_parameters(model):
        raise ValueError("cannot stream a model that has no parameters")
    for name, module in model.named_modules():
        if cause := _module_fault(module, device):
            raise ValueError(
                f"cannot stream {f'module {name!r}' if name else 'the model'}: {cause}"
            )
    for name, param in model.named_parameters():
        if cause := _parameter_fault(param):
            raise ValueError(f"cannot stream parameter {name!r}: {cause}")
    for name, buffer in model.named_buffers():
        if buffer.is_meta:
            raise ValueError(f"cannot stream buffer {name!r}: {_META}")


_META = "it is on the meta device, which holds no values; load the weights first"
_SEVERAL = "for several devices, use FSDP2's CPUOffloadPolicy in place of stream()"


def _module_fault(module: nn.Module, device: torch.device) -> str | None:
    if runner_of(module):
        return "it is already streamed; call remove() on the first stream()'s result"
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return f"it is a {type(module).__name__}; {_SEVERAL}"
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript reads its weights without Python; stream the model before scripting"
    if "_hf_hook" in vars(module):
        return "Accelerate already moves its weights; load the model without a device_map"
    if device.type == "cpu":
        return None
    if isinstance(module, nn.RNNBase):
        return "a recurrent layer keeps its own references to its weights, and moves them for cuDNN"
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.max_norm is not None:
        return "max_norm writes to the weight in the forward pass, which sees only a copy"
    return None


def _parameter_fault(param: nn.Parameter) -> str | None:
    if nn.parameter.is_lazy(param):
        return "it has no shape yet; run the model once first"
    if param.is_meta:
        return _META
    if type(param).__name__ in ("DTensor", "FlatParameter"):
        return f"it is sharded; {_SEVERAL}"
    if type(param) is not nn.Parameter:
        return (
            f"it is a {type(param).__name__}, and only an ordinary parameter can be copied as bytes"
        )
    if param.layout is not torch.strided or param.is_quantized:
        return "it is sparse or quantized, and only a dense parameter can be copied as bytes"
    return None


def check_separate(params: dict[str, nn.Parameter]) -> None:
    """Raise if two parameters that are to be moved share memory, as they no longer would."""
    spans = sorted(
        (str(it.device), it.data_ptr(), it.data_ptr() + it.nbytes, name)
        for name, it in params.items()
        if it.numel() and is_dense(it)
    )
    for (device, _, stop, first), (other, start, _, second) in itertools.pairwise(spans):
        if device == other and start < stop:
            raise ValueError(
                f"cannot move parameters {first!r} and {second!r}, which share memory; tie them by "
                "giving both modules the same Parameter"
            )


def check_autocast(device: torch.device, params: Iterable[torch.Tensor]) -> None:
    """Raise if a `GradScaler` would unscale ordinary gradients on the host.

    It reads its factor there before the copy from the device has arrived. The store waits for it.
    """
    kind = device.type
    if kind == "cpu" or not torch.is_autocast_enabled(kind):
        return
    is_float16 = torch.get_autocast_dtype(kind) == torch.float16
    if is_float16 and any(it.requires_grad and not hooks_on(it) for it in params):
        raise RuntimeError(
            "a streamed model cannot train under float16 autocast with ordinary gradients, as torch's "
            "GradScaler does not unscale them reliably on the host; use bfloat16, or give a slimstep "
            'optimizer gradients="int8" or "fp32"'
        )
