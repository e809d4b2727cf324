"""What `configure` puts into a Hugging Face `Trainer`: an optimizer factory and a callback."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from ..core.gradients.store import GradientFormat
from ..optim import MuonAdamW, Optimizer
from ..optim.hooks.base import hooks_on
from ..optim.parameters import Group
from .training_arguments import optimizer_arguments, original_arguments, without_clipping

#: Among a checkpoint's states of callbacks, this key says that its optimizer is slimstep's.
_MARK = "slimstep"


def flattening_wrapper(trainer: Trainer) -> str | None:
    """The name of any wrapper that gives the optimizer flat slices, and clips by itself."""
    if trainer.is_deepspeed_enabled:
        return "DeepSpeed"
    return "FSDP1" if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2 else None


class SlimstepCallback(TrainerCallback):  # type: ignore[misc]
    """Builds one trainer's optimizer, hands it the clipping, and keeps its gradient store."""

    def __init__(
        self,
        trainer: Trainer,
        cls: type[Optimizer],
        gradients: GradientFormat | None,
        options: Mapping[str, Any],
    ) -> None:
        self._trainer, self._cls, self._gradients, self._options = trainer, cls, gradients, options
        self._fuses_clip = flattening_wrapper(trainer) is None
        self._optimizer: Any = None
        #: Removes the hooks of the present run.
        self._hooks = contextlib.ExitStack()
        #: What `trainer.args` is from a step's beginning until just before its update.
        self._unclipped: Any = None

    def build_optimizer(self, model: torch.nn.Module) -> Optimizer:
        """From the training arguments as they are now. It allocates and changes nothing."""
        args = original_arguments(self._trainer.args)
        arguments = optimizer_arguments(self._cls, args, self._options)
        if not self._fuses_clip:
            arguments["max_grad_norm"] = None
        named = [(name, it) for name, it in model.named_parameters() if it.requires_grad]
        params: Any = model if issubclass(self._cls, MuonAdamW) else named
        optimizer = self._cls(params, **arguments)
        decayed = set(self._trainer.get_decay_parameter_names(model))
        optimizer.param_groups[:] = _split_by_decay(optimizer.param_groups, decayed)
        return optimizer

    def create_optimizer(self, model: torch.nn.Module) -> Optimizer:
        """For `Trainer`, which calls it when `train()` finds no optimizer."""
        self.release()
        self._optimizer = optimizer = self.build_optimizer(model)
        trainer = self._trainer
        resumes_other = trainer.state.global_step and _MARK not in trainer.state.stateful_callbacks
        if resumes_other and _saves_shards(trainer):
            self._hooks.enter_context(_exporting_as_torch(optimizer))
        return optimizer

    def release(self) -> None:
        """Undo what a run has set up. No callback hears of an exception, so this may come late."""
        self._restore_arguments()
        self._hooks.close()

    def _restore_arguments(self) -> None:
        self._trainer.args = original_arguments(self._trainer.args)

    def on_train_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.release()
        if not _wraps(objects["optimizer"], self._optimizer):
            raise RuntimeError(
                f"the trainer did not build the {self._cls.__name__} that configure asked for: it "
                "has been given another optimizer, or its create_optimizer does not call Trainer's"
            )
        state.stateful_callbacks[_MARK] = {}
        self._unclipped, model = without_clipping(self._trainer.args), objects["model"]
        for param in model.parameters():  # An exception may have left another trainer's store.
            if (hooks := hooks_on(param)) and hooks.optimizer != self._optimizer:
                hooks.remove()
        if self._gradients is not None:
            offload = self._options.get("offload")
            store = self._optimizer.accumulate_in_backward(self._gradients, offload=offload)
            self._hooks.enter_context(store)
            if hasattr(model, "set_requires_gradient_sync"):
                self._hooks.enter_context(model.register_forward_pre_hook(_reduce_gradients))

    def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if self._fuses_clip:  # Trainer then only measures the norm, for its log.
            self._trainer.args = self._unclipped

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._restore_arguments()
        if self._fuses_clip and "max_grad_norm" not in self._options:
            limit = self._trainer.args.max_grad_norm
            self._optimizer.max_grad_norm = limit if limit > 0 else None

    def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if control.should_save or control.should_training_stop:
            self._use_averaged_weights()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self._restore_arguments()  # A callback may have stopped a step halfway.
        self.on_step_end(args, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        if hasattr(self._optimizer, "eval"):
            # FSDP2 keeps some weights whole after a forward pass, and would miss their way back.
            for module in objects["model"].modules():
                if hasattr(module, "reshard"):
                    module.reshard()

    def on_train_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
        self.release()
        if not (args.load_best_model_at_end and state.best_model_checkpoint):
            self._use_averaged_weights()

    def _use_averaged_weights(self) -> None:
        """A schedule-free optimizer trains at other weights than it yields.

        `Trainer` switches between them around evaluation, but not to save or to finish.
        """
        if hasattr(self._optimizer, "eval"):
            self._optimizer.eval()


class OptimizerFactory:
    """`Trainer` calls a factory with no arguments, and then calls the result with the model."""

    def __init__(self, callback: SlimstepCallback) -> None:
        self.callback = callback

    def __call__(self) -> Callable[[torch.nn.Module], Optimizer]:
        return self.callback.create_optimizer


def _split_by_decay(groups: list[Group], decayed: set[str]) -> Iterator[Group]:
    """One group becomes Trainer's own two, even if one is empty, so that its checkpoints fit."""
    for group in groups:
        for decays, settings in (True, {}), (False, {"weight_decay": 0.0}):
            members = zip(group["param_names"], group["params"])
            part = {name: it for name, it in members if (name in decayed) == decays}
            if part or len(groups) == 1:
                yield group | settings | {"params": list(part.values()), "param_names": list(part)}


def _wraps(wrapper: object, optimizer: object) -> bool:
    """Accelerate's and DeepSpeed's wrappers keep what they wrap as `optimizer`."""
    if wrapper is None:
        return False
    return wrapper is optimizer or _wraps(getattr(wrapper, "optimizer", None), optimizer)


def _reduce_gradients(model: Any, _: object) -> None:
    """Until a step's last micro-batch, `Trainer` would have FSDP2 keep whole gradients."""
    model.set_requires_gradient_sync(True)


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
