"""Hugging Face's `Trainer`, and its subclasses, with a slimstep optimizer."""

from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from .. import optim
from ..core.gradients.store import GradientFormat, GradientStore
from ..core.quantization.formats import Sparse
from ..core.rules.hyperparameters import split_hyperparameters
from ..core.rules.rule import needs_whole_tensors
from ..optim.distributed.sharding import any_dtensor
from .trainer_callback import OptimizerFactory, SlimstepCallback, flattening_wrapper

__all__ = ["configure"]


def configure(
    trainer: Trainer,
    name: str | type[optim.Optimizer],
    *,
    gradients: GradientFormat | None = None,
    **options: Any,
) -> None:
    """Make `trainer.train()` use a slimstep optimizer, in place of the one that `optim` names.

    The learning rate, betas, eps, weight decay and clipping come from the `TrainingArguments`.
    On an error the trainer is unchanged.

    Args:
        trainer: A `Trainer` that has no optimizer yet.
        name: A class of `slimstep.optim` or its name, such as "AdamW8bit".
        gradients: Sums the gradients in a store of this format, "fp32", "bf16" or "int8", and
            frees each during backward.
        options: For the optimizer's constructor. `offload` moves the store as well as the state.
    """
    cls = _optimizer_class(name)
    old, _ = trainer.optimizer_cls_and_kwargs or (None, None)
    _refuse_other_optimizer(trainer, old)
    callback = SlimstepCallback(trainer, cls, gradients, options)
    trial = callback.build_optimizer(trainer.model)
    _check_flat_slices(trainer, trial, {**options, "gradients": gradients})
    trial.estimate_memory()  # It raises for a parameter that the rule cannot step.
    if gradients is not None:
        _check_store(trainer, gradients, options)
    if isinstance(old, OptimizerFactory):
        old.callback.release()
        trainer.remove_callback(old.callback)
    trainer.optimizer_cls_and_kwargs = OptimizerFactory(callback), {}
    trainer.add_callback(callback)


def _optimizer_class(name: object) -> type[optim.Optimizer]:
    names = sorted({*optim.__all__} - {"Optimizer"})
    cls = getattr(optim, str(name)) if name in names else name
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer) and hasattr(cls, "rule")):
        raise ValueError(
            f"unknown optimizer {name!r}; expected a subclass of slimstep.optim.Optimizer, or one "
            f"of {', '.join(names)}"
        )
    return cls


def _refuse_other_optimizer(trainer: Trainer, factory: object) -> None:
    if factory is not None and not isinstance(factory, OptimizerFactory):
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


def _check_flat_slices(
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


def _check_store(trainer: Trainer, format: GradientFormat, options: Mapping[str, Any]) -> None:
    GradientStore(format, None, None)
    if isinstance(options.get("state"), Sparse):
        raise ValueError("gradients= cannot be combined with Sparse state")
    is_sharded = trainer.is_fsdp_enabled or any_dtensor(list(trainer.model.parameters()))
    if trainer.args.world_size > 1 and not is_sharded:
        raise ValueError(
            "gradients= cannot be combined with DDP, which keeps its own copy of all gradients; "
            "use FSDP2"
        )
