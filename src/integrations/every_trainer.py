"""Configures each `Trainer` that a program makes, for `slimstep run`.

transformers has no hook for a trainer's construction, so this wraps `__init__`.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from ..optim import MuonAdamW
from ..optim.streaming import stream, streaming_of
from .trainer_checks import (
    check_streaming,
    optimizer_class,
    refuse_other_optimizer,
    require_versions,
)
from .trainer_mixin import attach, factory_of
from .trainer_optimizer import STREAMED_FORMAT, OptimizerFactory
from .trl_loading import load_on_host

_OWN_OPTIMIZER = "the program brings an optimizer of its own, which slimstep run does not replace"


class EveryTrainer:
    """A context manager within which each new `Trainer` is configured.

    Args:
        name: A class of `slimstep.optim`.
        options: The keyword arguments of `configure`.
        streams: Whether to stream each trainer's model.
    """

    def __init__(self, name: str, options: Mapping[str, Any], streams: bool) -> None:
        require_versions()
        self._cls, self._options, self._streams = optimizer_class(name), dict(options), streams
        self._gradients = self._options.pop("gradients", None)
        self._undo = contextlib.ExitStack()
        #: Whether a trainer has begun to train with the optimizer.
        self.has_trained = False

    def __enter__(self) -> Self:
        original = Trainer.__init__

        @functools.wraps(original)
        def __init__(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
            call = inspect.signature(original).bind(trainer, *args, **kwargs)
            if self._streams:
                _stream_model(call.arguments)
            original(*call.args, **call.kwargs)
            self._configure(trainer)

        self._replace_init(Trainer, __init__)
        if self._streams:
            for cls in set(_subclasses(Trainer)):
                self._have_load_on_host(cls)
            Trainer.__init_subclass__ = classmethod(self._on_new_subclass)
            self._undo.callback(delattr, Trainer, "__init_subclass__")
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _replace_init(self, cls: type[Trainer], replacement: Callable[..., None]) -> None:
        self._undo.callback(setattr, cls, "__init__", cls.__init__)
        cls.__init__ = replacement

    def _on_new_subclass(self, cls: type[Trainer], /, **kwargs: Any) -> None:
        super(Trainer, cls).__init_subclass__(**kwargs)
        self._have_load_on_host(cls)

    def _have_load_on_host(self, cls: type[Trainer]) -> None:
        """Wrap a subclass's `__init__` too: TRL's load a model before they call Trainer's."""
        if (original := vars(cls).get("__init__")) is None:
            return

        @functools.wraps(original)
        def __init__(*args: Any, **kwargs: Any) -> None:
            if any(isinstance(it, str) for it in (*args[1:2], kwargs.get("model"))):
                call = inspect.signature(original).bind(*args, **kwargs)
                load_on_host(call, self._host_bytes)
                args, kwargs = call.args, call.kwargs
            original(*args, **kwargs)

        self._replace_init(cls, __init__)

    def _host_bytes(self, model: torch.nn.Module) -> int:
        """The memory that a full fine-tune of a streamed model takes, less activations."""
        params: Any = model if issubclass(self._cls, MuonAdamW) else model.named_parameters()
        optimizer = self._cls(params, gradients=self._gradients or STREAMED_FORMAT, **self._options)
        estimate = optimizer.estimate_memory()
        offloaded = 0 if self._options.get("offload") == "disk" else estimate.offloaded
        return estimate.weights + estimate.gradients + estimate.state + offloaded

    def _configure(self, trainer: Trainer) -> None:
        """As `configure`, but options are checked in `train()`: this trainer may only evaluate."""
        try:
            refuse_other_optimizer(trainer)
        except ValueError as error:
            raise ValueError(f"{_OWN_OPTIMIZER}: {error}") from None
        factory = OptimizerFactory(trainer, self._cls, self._gradients, self._options)
        attach(trainer, factory)

        def announce() -> None:
            if factory_of(trainer) is not factory:
                raise ValueError(f"{_OWN_OPTIMIZER}: it has set optimizer_cls_and_kwargs")
            if trainer.is_world_process_zero():
                name, streamed = type(trainer).__name__, streaming_of(trainer.model)
                where = f", streaming its model to {streamed.device}" if streamed else ""
                print(f"slimstep: {name} trains with {factory}{where}", file=sys.stderr, flush=True)
            self.has_trained = True

        # It goes first, so that its line comes before the progress bar.
        trainer.callback_handler.callbacks.insert(0, _OnTrainBegin(announce))


class _OnTrainBegin(TrainerCallback):  # type: ignore[misc]
    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._function()


def _subclasses(cls: type) -> Iterator[type]:
    children: list[type] = cls.__subclasses__()
    for subclass in children:
        yield subclass
        yield from _subclasses(subclass)


def _stream_model(arguments: dict[str, Any]) -> None:
    """Stream the `model` among Trainer's arguments, or each model that its `model_init` makes."""
    args = arguments.get("args") or TrainingArguments()

    def streamed(model: torch.nn.Module) -> torch.nn.Module:
        check_streaming(args, args.device)
        if not streaming_of(model):
            stream(model, args.device)
        return model

    if (model := arguments.get("model")) is not None:
        streamed(model)
    elif make := arguments.get("model_init"):
        arguments["model_init"] = functools.wraps(make)(lambda *trial: streamed(make(*trial)))
