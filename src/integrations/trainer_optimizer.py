"""Builds a slimstep optimizer for a Hugging Face `Trainer`."""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import Trainer

from ..core.gradients.store import GradientFormat
from ..optim import MuonAdamW, Optimizer
from ..optim.parameters import Group
from ..optim.streaming import streaming_of
from .trainer_checks import check_flat_slices, check_store, check_streaming, flattening_wrapper
from .training_arguments import optimizer_arguments

#: The format of a streamed model's gradient store, unless another is given.
STREAMED_FORMAT: GradientFormat = "int8"


class OptimizerFactory:
    """What `configure` was asked for, in the form that `optimizer_cls_and_kwargs` takes."""

    def __init__(
        self,
        trainer: Trainer,
        cls: type[Optimizer],
        gradients: GradientFormat | None,
        options: Mapping[str, Any],
    ) -> None:
        self._trainer, self.cls, self.options = trainer, cls, options
        self._gradients = gradients
        self._built: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @property
    def gradients(self) -> GradientFormat | None:
        """The format of the gradient store. A streamed model always has one."""
        if self._gradients is None and streaming_of(self._trainer.model):
            return STREAMED_FORMAT
        return self._gradients

    def __str__(self) -> str:
        given = {"gradients": gradients} if (gradients := self.gradients) else {}
        options = ", ".join(f"{key}={value!r}" for key, value in {**given, **self.options}.items())
        return f"{self.cls.__name__}({options})"

    def __call__(self) -> Callable[..., Optimizer]:
        """`Trainer` calls a factory with no arguments, and then calls the result with the model."""
        return lambda model, *_: self.build(model)  # axolotl passes its training arguments too.

    def build(self, model: torch.nn.Module) -> Optimizer:
        """Make an optimizer for the present training arguments, or raise. It allocates nothing."""
        trainer, gradients = self._trainer, self.gradients
        if streaming := streaming_of(model):
            check_streaming(trainer.args, streaming.device)
        arguments = optimizer_arguments(self.cls, trainer.args, self.options)
        if arguments.pop("max_grad_norm") is not None and not flattening_wrapper(trainer):
            # Trainer clips, and so one non-finite gradient spoils all the others. A step with a
            # limit, even one that is never reached, is then skipped with a warning.
            arguments["max_grad_norm"] = math.inf
        named = [(name, it) for name, it in model.named_parameters() if it.requires_grad]
        params: Any = model if issubclass(self.cls, MuonAdamW) else named
        optimizer = self.cls(params, **arguments)
        decayed = set(trainer.get_decay_parameter_names(model))
        optimizer.param_groups[:] = _split_by_decay(optimizer.param_groups, decayed)
        check_flat_slices(trainer, optimizer, {**self.options, "gradients": gradients})
        optimizer.estimate_memory()  # It raises for a parameter that the rule cannot step.
        if gradients is not None:
            check_store(trainer, gradients, self.options)
        self._built.add(optimizer)
        return optimizer

    def find_optimizer(self) -> Optimizer | None:
        """The trainer's optimizer, out of Accelerate's or DeepSpeed's wrappers, if we built it."""
        optimizer: Optimizer | None = self._trainer.optimizer
        while optimizer is not None and optimizer not in self._built:
            optimizer = getattr(optimizer, "optimizer", None)
        return optimizer


def _split_by_decay(groups: list[Group], decayed: set[str]) -> Iterator[Group]:
    """Split each group into the parameters that decay and those that do not.

    A single group always becomes two, even if one is empty, so that Trainer's own checkpoints fit.
    """
    for group in groups:
        for decays, settings in (True, {}), (False, {"weight_decay": 0.0}):
            members = zip(group["param_names"], group["params"])
            part = {name: it for name, it in members if (name in decayed) == decays}
            if part or len(groups) == 1:
                yield group | settings | {"params": list(part.values()), "param_names": list(part)}
