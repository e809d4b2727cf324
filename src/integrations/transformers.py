"""Hugging Face's `Trainer`, and its subclasses, with a slimstep optimizer."""

from typing import Any

from transformers import Trainer

from ..core.gradients.store import GradientFormat
from ..optim import Optimizer
from .trainer_checks import optimizer_class, refuse_other_optimizer, require_versions
from .trainer_mixin import attach
from .trainer_optimizer import OptimizerFactory

__all__ = ["configure"]


def configure(
    trainer: Trainer,
    name: str | type[Optimizer],
    *,
    gradients: GradientFormat | None = None,
    **options: Any,
) -> None:
    """Make `trainer.train()` use a slimstep optimizer, in place of the one that `optim` names.

    The learning rate, betas, eps and weight decay come from the `TrainingArguments`, as they do for
    Trainer's own optimizer of that name, and Trainer clips. On an error the trainer is unchanged.

    Args:
        trainer: A `Trainer` that has no optimizer yet.
        name: A class of `slimstep.optim` or its name, such as "AdamW8bit".
        gradients: Sums the gradients in a store of this format, "fp32", "bf16" or "int8", and
            frees each during backward. For a streamed model, None means "int8".
        options: For the optimizer's constructor. `offload` moves the store as well as the state.
    """
    require_versions()
    factory = OptimizerFactory(trainer, optimizer_class(name), gradients, options)
    refuse_other_optimizer(trainer, OptimizerFactory)
    factory.build(trainer.model)  # A trial, so that bad options raise here.
    attach(trainer, factory)
