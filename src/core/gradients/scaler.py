"""Dynamic loss scaling for float16 training."""

from collections.abc import Mapping
from typing import Any

from ..arrays import Array, Scalar
from ..checks import as_float, is_count
from ..kernels.ops import SCALARS, Ops, is_number
from ..runtime.device import Device, device_of
from ..tree import Tree
from .transforms import scale_gradient

_MIN_SCALE, _MAX_SCALE = 2.0**-24, 2.0**64


class LossScaler:
    """A loss scale that shrinks when gradients overflow and grows while they do not.

    Differentiate `scaler.scale_loss(loss)` and call `optimizer.step(params, grads, scaler=scaler)`.
    That unscales as it reads, skips a step that overflowed, and updates the scale.

    Args:
        init_scale: The first scale. The scale stays between 2⁻²⁴ and 2⁶⁴.
        growth_factor: Multiplies the scale after `growth_interval` finite steps in a row.
        backoff_factor: Multiplies the scale after a step whose gradients were not finite.
        growth_interval: The number of finite steps in a row after which the scale grows.

    Example:
        >>> import numpy as np, slimstep
        >>> scaler, optimizer = slimstep.LossScaler(1024), slimstep.SGD(lr=0.5)
        >>> weight = np.float32([1, 2])
        >>> optimizer.step(weight, np.float16([1024, 1024]), scaler=scaler).tolist()
        [0.5, 1.5]
        >>> optimizer.step(weight, np.float16([np.inf, 1024]), scaler=scaler).tolist()
        [0.5, 1.5]
        >>> optimizer.last_step.skipped, scaler.scale
        (True, 512.0)
    """

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
    ) -> None:
        self._scale: Scalar = as_float(init_scale, "init_scale", _MIN_SCALE)
        self._streak: Scalar = 0
        self.growth_factor = as_float(growth_factor, "growth_factor", 1)
        self.backoff_factor = as_float(backoff_factor, "backoff_factor")
        self.growth_interval = growth_interval
        if not 0 < self.backoff_factor <= 1:
            raise ValueError(f"backoff_factor must be in (0, 1], got {backoff_factor}")
        if not is_count(growth_interval) or growth_interval == 0:
            raise ValueError(f"growth_interval must be an integer >= 1, got {growth_interval!r}")

    @property
    def scale(self) -> float:
        """The current scale. Reading it waits for a GPU that is updating it."""
        return float(self._scale)

    def scale_loss(self, loss: Array) -> Array:
        """Return `loss` times the scale. It does not wait if both are on the same GPU."""
        if is_number(self._scale) or not (device := device_of(self._scale)).holds(loss):
            return loss * self.scale
        # Autograd keeps the factor, and a step overwrites the original.
        return device.xp.astype(loss * device.copy(self._scale), loss.dtype, copy=False)

    def unscale(self, grads: Tree) -> Tree:
        """Divide `grads` by the scale, in place if possible, for a step without `scaler=`."""
        return scale_gradient(grads, 1 / self.scale)

    def update(self, finite: bool) -> None:
        """Update the scale after a step without `scaler=`, given whether its gradients were `finite`."""
        keep_scale_on(self, None)
        store_loss_scale(self, next_loss_scale(SCALARS, scaler_inputs(self), float(bool(finite))))

    def state_dict(self) -> dict[str, Any]:
        """Return the scale and the number of finite steps since it last changed."""
        return {"scale": self.scale, "streak": int(self._streak)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a `state` from `state_dict`. The factors and the interval stay as they are."""
        if state.keys() != {"scale", "streak"} or not is_count(state["streak"]):
            raise ValueError(f"not the state of a LossScaler: {state!r}")
        self._scale, self._streak = as_float(state["scale"], "scale", _MIN_SCALE), state["streak"]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_scale": self.scale, "_streak": int(self._streak)}


def keep_scale_on(scaler: LossScaler, device: Device | None) -> None:
    """Keep the scale on its device if that is `device`; otherwise read it into a number."""
    if not (is_number(scaler._scale) or (device and device.holds(scaler._scale))):
        scaler._scale, scaler._streak = scaler.scale, int(scaler._streak)


def scaler_inputs(scaler: LossScaler) -> dict[str, Scalar]:
    """Return the scaler's state and options, as `next_loss_scale` takes them."""
    names = ("growth_factor", "backoff_factor", "growth_interval")
    options = {name: getattr(scaler, name) for name in names}
    return {"loss_scale": scaler._scale, "streak": scaler._streak, **options}


def next_loss_scale(ops: Ops, inputs: Mapping[str, Scalar], finite: Scalar) -> dict[str, Scalar]:
    """Return the scale and the streak of finite steps, after a step whose `finite` is 1.0 or 0.0."""
    scale, streak = inputs["loss_scale"], (inputs["streak"] + 1) * finite
    grows = streak >= inputs["growth_interval"]
    grown = scale * (1 + (inputs["growth_factor"] - 1) * ops.where(grows, finite, 0.0))
    scale = ops.where(finite > 0, grown, scale * inputs["backoff_factor"])
    return {
        "loss_scale": ops.clip(scale, _MIN_SCALE, _MAX_SCALE),
        "streak": ops.where(grows, 0.0, streak),
    }


def store_loss_scale(scaler: LossScaler, results: Mapping[str, Scalar]) -> None:
    """Store the results of `next_loss_scale` in the scaler."""
    scaler._scale, scaler._streak = results["loss_scale"], results["streak"]
