"""The trainers, options and combinations of them that `configure` refuses."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import Trainer, TrainingArguments
from transformers.utils.versions import require_version

from .. import optim
from ..core.gradients.store import GradientFormat, GradientStore
from ..core.quantization.formats import Sparse
from ..core.rules.hyperparameters import split_hyperparameters
from ..core.rules.rule import needs_whole_tensors
from ..optim.distributed.sharding import any_dtensor


def require_versions() -> None:
    """Raise ImportError for a version of transformers or Accelerate that is too old."""
    require_version("transformers>=5.3", "An older Trainer takes no optimizer factory.")
    require_version("accelerate>=1.11", "slimstep is not tested with an older one.")


def flattening_wrapper(trainer: Trainer) -> str | None:
    """The name of the wrapper that gives the optimizer flat slices of the model, if there is one."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    return "FSDP1" if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2 else None


def optimizer_class(name: object) -> type[optim.Optimizer]:
    """The class of `slimstep.optim` that has this name. A class stands for itself."""
    names = sorted(it for it in optim.__all__ if hasattr(getattr(optim, it), "rule"))
    cls = getattr(optim, str(name)) if name in names else name
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer) and hasattr(cls, "rule")):
        raise ValueError(
            f"unknown optimizer {name!r}; expected a subclass of slimstep.optim.Optimizer, or one "
            f"of {', '.join(names)}"
        )
    return cls


def refuse_other_optimizer(trainer: Trainer, replaceable: type | tuple[()] = ()) -> None:
    """Raise if the trainer has an optimizer, or a factory of one that is not `replaceable`."""
    factory, _ = trainer.optimizer_cls_and_kwargs or (None, None)
    if factory is not None and not isinstance(factory, replaceable):
        raise ValueError("the trainer already has optimizer_cls_and_kwargs; leave that out")
    # With `model_init`, each `train()` begins by dropping both.
    if trainer.model_init is None and (trainer.optimizer, trainer.lr_scheduler) != (None, None):
        raise ValueError(
            "the trainer already has an optimizer or its scheduler; leave out optimizers=, or "
            "discard them with trainer.optimizer = trainer.lr_scheduler = None"
        )
    if trainer.is_deepspeed_enabled and (
        "optimizer" in trainer.accelerator.state.deepspeed_plugin.deepspeed_config
    ):
        raise ValueError('the DeepSpeed config names an optimizer; remove its "optimizer" entry')


def _has_whole_tensor_rule(optimizer: optim.Optimizer) -> bool:
    groups = optimizer.param_groups
    return any(
        needs_whole_tensors(rule, split_hyperparameters(rule, group).static)
        for rule, group in zip(map(optimizer._rules.of, groups), groups)
    )


def check_flat_slices(
    trainer: Trainer, optimizer: optim.Optimizer, options: Mapping[str, Any]
) -> None:
    """Under FSDP1 and DeepSpeed, raise for what needs whole tensors, their names or all of them."""
    if not (wrapper := flattening_wrapper(trainer)):
        return
    state = options.get("state")
    conflicts = {
        "cautious=True": options.get("cautious"),
        # A schedule-free `eval()` would move the slices, which need not be the model's weights.
        type(optimizer).__name__: _has_whole_tensor_rule(optimizer) or hasattr(optimizer, "eval"),
        "gradients=": options["gradients"] is not None,
        "max_grad_norm= (set it in the TrainingArguments)": "max_grad_norm" in options,
        "nonfinite=": optimizer.nonfinite != "mask",
        "a function or Sparse as state=": callable(state) or isinstance(state, Sparse),
    }
    for conflict, present in conflicts.items():
        if present:
            raise ValueError(
                f"{wrapper} gives the optimizer flat slices of the model, so it cannot be combined "
                f"with {conflict}; use FSDP2"
            )


def check_store(trainer: Trainer, format: GradientFormat, options: Mapping[str, Any]) -> None:
    """Raise now for what would keep the gradient store from starting in `train()`."""
    GradientStore(format, None, None)
    if isinstance(options.get("state"), Sparse):
        raise ValueError("gradients= cannot be combined with Sparse state")
    is_sharded = trainer.is_fsdp_enabled or any_dtensor(list(trainer.model.parameters()))
    if trainer.args.world_size > 1 and not is_sharded:
        raise ValueError(
            "gradients= cannot be combined with DDP, which keeps its own copy of all gradients; "
            "use FSDP2"
        )


def check_streaming(args: TrainingArguments, device: torch.device) -> None:
    """Raise unless a trainer with these arguments can train a model that streams to this device."""
    if args.world_size > 1 or args.fsdp or args.deepspeed:
        raise ValueError(
            "a streamed model trains in one process, without DDP, FSDP or DeepSpeed; for several "
            "GPUs, use FSDP2's CPUOffloadPolicy in place of streaming"
        )
    if args.n_gpu > 1:
        raise ValueError(
            f"Trainer would copy a streamed model to {args.n_gpu} GPUs with DataParallel; choose "
            "one GPU with CUDA_VISIBLE_DEVICES"
        )
    if (device.type, device.index or 0) != (args.device.type, args.device.index or 0):
        cure = "set use_cpu=True" if device.type == "cpu" else "stream to args.device"
        raise ValueError(
            f"the model streams to {device}, but Trainer puts its inputs on {args.device}; {cure}"
        )
