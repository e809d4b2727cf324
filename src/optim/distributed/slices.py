"""FSDP1 and DeepSpeed, which hand an optimizer flat slices of the model as if they were parameters."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...core.options import StepOptions
from ...core.rules.hyperparameters import StaticConfig
from ...core.rules.rule import Rule, needs_whole_tensors
from .sharding import is_distributed


def is_fsdp1(param: Any) -> bool:
    """Whether it is a vector that FSDP1 manages.

    Under `use_orig_params` a slice looks like any parameter, but for this mark of FSDP1's own.
    """
    return bool(getattr(param, "_fsdp_flattened", False)) and param.ndim == 1


def _is_flat_parameter(param: Any) -> bool:
    return is_fsdp1(param) and isinstance(param, torch.distributed.fsdp.FlatParameter)


def _is_sharded_by_fsdp1(params: Sequence[Any]) -> bool:
    """Under NO_SHARD, the original parameters keep their shapes, and a flat one holds them whole."""
    if flat := list(filter(_is_flat_parameter, params)):
        return any(it.numel() < sum(map(math.prod, it._shapes)) for it in flat)
    return any(map(is_fsdp1, params)) and all(
        it.ndim == 1 for it in params if getattr(it, "_fsdp_flattened", False)
    )


def _is_deepspeed(params: Sequence[Any], had_parameters: bool) -> bool:
    """DeepSpeed's ZeRO replaces all of an optimizer's parameters with plain vectors."""
    is_vector = (it.ndim == 1 and not isinstance(it, torch.nn.Parameter) for it in params)
    return had_parameters and bool(params) and all(is_vector)


def _name_of_choice(rule: Rule, static: StaticConfig) -> str:
    """Name the rule or option that needs whole tensors."""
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
        # Without sharding all gradients are here, though tensors may still be joined.
        if not (_is_sharded_by_fsdp1(params) or (rule and any(map(_is_flat_parameter, params)))):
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
