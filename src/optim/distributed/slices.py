"""FSDP1 and DeepSpeed, which hand an optimizer flat slices of the model as if they were parameters."""

import gc
import sys
from collections.abc import Iterable, Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch

from ...core.options import StepOptions
from ...core.rules.hyperparameters import StaticConfig
from ...core.rules.rule import Rule, needs_whole_tensors
from .sharding import is_distributed

#: The parameters of FSDP1's modules by id, and those of them whose module is sharded.
_wrapped: WeakValueDictionary[int, Any] = WeakValueDictionary()
_sharded: WeakValueDictionary[int, Any] = WeakValueDictionary()


def find_fsdp1() -> None:
    """Note the parameters of this process's FSDP1 modules. It takes as long as a garbage collection.

    Under `use_orig_params` nothing public leads from a parameter to its module.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not is_distributed():
        return
    kind = fsdp.FullyShardedDataParallel
    for module in gc.get_referrers(kind, *kind.__subclasses__()):
        if issubclass(type(module), kind) and hasattr(module, "sharding_strategy"):
            _wrapped.update(params := {id(it): it for it in module.parameters()})
            if module.sharding_strategy != fsdp.ShardingStrategy.NO_SHARD:
                _sharded.update(params)


def _is_flat_parameter(param: Any) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(param, fsdp.FlatParameter)


def is_fsdp1(param: Any) -> bool:
    """Whether it is a vector of FSDP1's, as far as `find_fsdp1` has seen."""
    return id(param) in _wrapped and param.ndim == 1


def _is_deepspeed(params: Sequence[Any], had_parameters: bool) -> bool:
    """It replaces all of an optimizer's parameters with plain vectors."""
    is_vector = (it.ndim == 1 and not isinstance(it, torch.nn.Parameter) for it in params)
    return had_parameters and bool(params) and all(is_vector)


def _name_of_choice(rule: Rule, static: StaticConfig) -> str:
    """What the user chose that needs whole tensors."""
    return "cautious=True" if dict(static.flags).get("cautious") else rule.name


def refuse_slices(
    params: Sequence[Any],
    had_parameters: bool,
    rules: Iterable[tuple[Rule, StaticConfig]],
    options: StepOptions,
) -> None:
    """Raise if these parameters are slices, and a step needs more than a slice.

    `had_parameters` says that the optimizer was made with a model's own parameters.
    """
    if not is_distributed():
        return
    rule = next((_name_of_choice(*it) for it in rules if needs_whole_tensors(*it)), None)
    clips, skips = options.max_grad_norm is not None, options.nonfinite != "mask"
    if not (rule or clips or skips):
        return
    if _is_deepspeed(params, had_parameters):
        wrapper, clip = "DeepSpeed", 'set "gradient_clipping" in its config'
    else:
        wrapper, clip = "FSDP1", "call the FSDP module's clip_grad_norm_"
        is_cut = bool(_sharded) and any(id(it) in _sharded for it in params)
        # Without sharding all gradients are here, though tensors may still be joined.
        if not (is_cut or (rule and any(map(_is_flat_parameter, params)))):
            return
    if rule:
        need, remedy = f"{rule} needs whole tensors", "choose an elementwise rule such as AdamW"
    elif clips:
        need, remedy = "max_grad_norm needs all gradients", clip
    else:
        need, remedy = f"nonfinite={options.nonfinite!r} needs all gradients", "leave it at 'mask'"
    raise ValueError(
        f"{need}, and {wrapper} gives the optimizer flat slices: {remedy}, or shard with "
        "torch.distributed.fsdp.fully_shard (FSDP2)"
    )
