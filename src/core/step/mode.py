"""The facts that choose a plan's stages: the step's options, and what its devices can do."""

from collections.abc import Sequence
from typing import NamedTuple

from ..runtime.device import Device, chosen_backend, device_of
from ..runtime.executor import Executor, executor_for
from .buckets import Bucket
from .inputs import StepInputs


class Mode(NamedTuple):
    """The options that a plan is compiled for."""

    backend: str | None
    clips: bool
    scales: bool
    nonfinite: str
    capturable: bool
    sharded: bool
    #: Whether the gradients come from a store.
    stored: bool

    @classmethod
    def of(cls, inputs: StepInputs) -> "Mode":
        options = inputs.options
        return cls(
            chosen_backend(options.backend),
            options.max_grad_norm is not None,
            inputs.scaler is not None,
            options.nonfinite,
            options.capturable,
            inputs.shards is not None,
            inputs.divisor is not None,
        )

    @property
    def scales_gradients(self) -> bool:
        """Whether the update multiplies the gradients by a factor."""
        return self.clips or self.scales or self.stored

    @property
    def decides(self) -> bool:
        """Whether the step reads all gradients first, and then decides whether to go ahead."""
        return self.scales_gradients or self.nonfinite != "mask"


class Control(NamedTuple):
    """The decisions and counts that stay on a device, so that the host need not wait for it."""

    devices: list[Device]
    #: The step's only device, if it runs ahead of the host and all its kernels are fused and dense.
    async_device: Device | None
    #: That device's executor, if it decides whether to skip the step, and by how much to clip.
    decider: Executor | None
    #: That device's executor, if it keeps the optimizer's `step_count`.
    counter: Executor | None
    #: The devices that count their own tensors' steps.
    counting_devices: set[Device]


def choose_control(inputs: StepInputs, mode: Mode, buckets: Sequence[Bucket]) -> Control:
    """Leave to the devices all that their executors can do."""
    devices = list(dict.fromkeys(it.device for it in buckets))
    if mode.capturable and not buckets and inputs.params:
        # After stepping in backward no gradient is left, yet a graph's replay must count the step.
        devices = [device_of(inputs.params[0], mode.backend)]
    waited_for = {it.device for it in buckets if it.sparse or not it.fused}
    ahead = [device for device in devices if device.runs_ahead and device not in waited_for]
    counting = {it.device: it.executor for it in buckets if it.executor.counts_steps}
    if len(devices) != 1 or not ahead:
        return Control(devices, None, None, None, counting.keys() & ahead)
    (device,) = devices
    executor = counting.get(device) or executor_for(device, None)
    decider = executor if mode.decides and mode.nonfinite != "raise" else None
    counter = executor if decider or mode.capturable else None
    return Control(devices, device, decider, counter, {device} if decider else set(counting))
