"""What a configured `Trainer` sets up for one call of `train()`, and takes down when that ends."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ..optim import Optimizer
from ..optim.streaming import streaming_of
from .graph_breaks import graph_breaks_between_blocks
from .trainer_optimizer import OptimizerFactory
from .trainer_resume import load_optimizer_and_scheduler

#: Among a checkpoint's states of callbacks, this key says that its optimizer is slimstep's.
_MARK = "slimstep"


class TrainerMixin:
    """`configure` puts this before the trainer's own class."""

    optimizer_cls_and_kwargs: Any
    optimizer: Any
    is_in_train: bool
    _slimstep_run: "_Run | None" = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """However it ends, no hook, store or changed argument of this run is left behind."""
        with contextlib.ExitStack() as cleanup:
            if (factory := factory_of(self)) and not self._slimstep_run:
                cleanup.callback(vars(self).update, _slimstep_run=None, is_in_train=False)
                self._slimstep_run = _Run(self, factory, cleanup)
            return super().train(*args, **kwargs)  # type: ignore[misc]

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)  # type: ignore[misc]
        if self._slimstep_run and is_new:
            self._slimstep_run.prepare_to_resume()
        return optimizer

    def training_step(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        run = self._slimstep_run
        if not run and self.is_in_train and factory_of(self):
            raise RuntimeError(
                "this run began in a train method that was looked up before configure; call "
                "configure first, and then trainer.train()"
            )
        with run.micro_batch(model) if run else contextlib.nullcontext():
            return super().training_step(model, *args, **kwargs)  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """The one private method here: no public one chooses where a resume loads the state."""
        if not (
            self._slimstep_run and checkpoint and load_optimizer_and_scheduler(self, checkpoint)
        ):
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]

    def save_model(self, *args: Any, **kwargs: Any) -> Any:
        """Every checkpoint begins here, on every rank."""
        _set_train_mode(self, False)
        return super().save_model(*args, **kwargs)  # type: ignore[misc]


def attach(trainer: Trainer, factory: OptimizerFactory) -> None:
    """Give the trainer this factory, and a subclass of its class, of the same name, with the mixin."""
    trainer.optimizer_cls_and_kwargs = factory, {}
    if not isinstance(trainer, TrainerMixin):
        cls = type(trainer)
        trainer.__class__ = type(cls.__name__, (TrainerMixin, cls), {"__module__": cls.__module__})


def factory_of(trainer: Trainer) -> OptimizerFactory | None:
    """The trainer's optimizer factory, if it is slimstep's."""
    factory, _ = trainer.optimizer_cls_and_kwargs or (None, None)
    return factory if isinstance(factory, OptimizerFactory) else None


def _set_train_mode(trainer: Trainer, training: bool) -> None:
    """Under a schedule-free optimizer, give the model its training weights, or their average."""
    optimizer: Any = (factory := factory_of(trainer)) and factory.find_optimizer()
    if hasattr(optimizer, "eval") and optimizer.param_groups[0]["train_mode"] != training:
        # FSDP2 keeps some weights whole after a forward pass, and those copies would go stale.
        for module in trainer.model.modules():
            if hasattr(module, "reshard"):
                module.reshard()
        optimizer.train() if training else optimizer.eval()


class _Run(TrainerCallback):  # type: ignore[misc]
    """One call of `train()`. It registers the undoing of each change with `cleanup`."""

    def __init__(
        self, trainer: Trainer, factory: OptimizerFactory, cleanup: contextlib.ExitStack
    ) -> None:
        self._trainer, self._factory = trainer, factory
        # `auto_find_batch_size` begins training again within one `train()`.
        self._hooks = cleanup.enter_context(contextlib.ExitStack())
        self._has_store = self._in_micro_batch = False
        # It goes first, so that other callbacks see the averaged weights when training ends.
        trainer.callback_handler.callbacks.insert(0, self)
        cleanup.callback(trainer.remove_callback, self)
        if "max_grad_norm" in factory.options:
            cleanup.callback(setattr, trainer.args, "max_grad_norm", trainer.args.max_grad_norm)
            trainer.args.max_grad_norm = factory.options["max_grad_norm"] or 0.0

    def prepare_to_resume(self) -> None:
        """Let a new optimizer load a sharded checkpoint that torch's optimizer wrote."""
        state, optimizer = self._trainer.state, self._factory.find_optimizer()
        resumes_other = state.global_step and _MARK not in state.stateful_callbacks
        if optimizer and resumes_other and _saves_shards(self._trainer):
            self._hooks.enter_context(_exporting_as_torch(optimizer))

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        factory, hooks = self._factory, self._hooks
        hooks.close()
        if (optimizer := factory.find_optimizer()) is None:
            raise RuntimeError(
                f"the trainer did not build the {factory.cls.__name__} that slimstep asked for: it "
                "has been given another optimizer, or its create_optimizer does not call Trainer's"
            )
        state.stateful_callbacks[_MARK] = {}
        if hasattr(optimizer, "eval"):
            self._keep_checkpoints_averaged(model, optimizer)
        self._has_store = (gradients := factory.gradients) is not None
        if gradients is not None:
            offload = factory.options.get("offload")
            hooks.enter_context(optimizer.accumulate_in_backward(gradients, offload=offload))
            # Removing the store would otherwise decode an unfinished step's gradients, all at once.
            hooks.callback(optimizer.zero_grad)
            if not streaming_of(model):  # Streaming breaks the graph itself.
                hooks.enter_context(graph_breaks_between_blocks(model))

    def _keep_checkpoints_averaged(self, model: torch.nn.Module, optimizer: Optimizer) -> None:
        """Whoever saves or loads the model's weights, they are the schedule-free average."""
        trainer, hooks = self._trainer, self._hooks

        def use_average(*_: object) -> None:
            if not self._in_micro_batch:
                _set_train_mode(trainer, False)

        hooks.callback(use_average)
        for module in model.modules():  # Trainer and PEFT unwrap the model before they save it.
            hooks.enter_context(module.register_state_dict_pre_hook(use_average))
            hooks.enter_context(module.register_load_state_dict_pre_hook(use_average))
        # A callback may save between backward and the step, as a just-in-time checkpoint does.
        use_training_weights = optimizer.register_step_pre_hook(
            lambda *_: _set_train_mode(trainer, True)
        )
        hooks.enter_context(use_training_weights)

    @contextlib.contextmanager
    def micro_batch(self, model: Any) -> Iterator[None]:
        """The scope of one forward and backward pass."""
        _set_train_mode(self._trainer, True)
        if self._has_store and hasattr(model, "set_requires_gradient_sync"):
            # Until a step's last micro-batch, Trainer would have FSDP2 keep whole gradients.
            model.set_requires_gradient_sync(True)
        self._in_micro_batch = True
        try:
            yield
        finally:
            self._in_micro_batch = False

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._hooks.close()


def _saves_shards(trainer: Trainer) -> bool:
    state = trainer.accelerator.state
    return bool(state.is_fsdp2 and state.fsdp_plugin.state_dict_type.name == "SHARDED_STATE_DICT")


@contextlib.contextmanager
def _exporting_as_torch(optimizer: Optimizer) -> Iterator[None]:
    """Make `state_dict()` give torch's state, for a sharded checkpoint of torch's to be read into.

    torch.distributed.checkpoint takes a step to make the state, and then reads into its dict, which
    must have the very keys that were saved.
    """
    exported: list[dict[str, Any]] = []

    def export(*_: object) -> None:
        exported.append(state := optimizer.torch_state_dict())
        for group in state["param_groups"]:
            group.pop("param_names", None)

    with (
        optimizer.register_step_post_hook(export),
        optimizer.register_state_dict_post_hook(lambda *_: exported.pop() if exported else None),
    ):
        yield
