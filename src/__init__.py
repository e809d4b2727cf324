"""Fused optimizers with state of 8, 4 or 2 bits, for any array-API array.

The optimizers here step arrays, or trees of them. `slimstep.optim` has them as subclasses of
`torch.optim.Optimizer`, and `slimstep.jax` as gradient transformations.

Example:
    >>> import numpy as np, slimstep
    >>> params = {"w": np.ones((256, 256), "float32")}
    >>> optimizer = slimstep.AdamW8bit(lr=0.01, max_grad_norm=1.0)
    >>> for _ in range(10):
    ...     params = optimizer.step(params, {"w": 2 * params["w"]})  # The gradient of Σ w².
    >>> optimizer.step_count, round(optimizer.memory_savings_vs_fp32(), 2)
    (10, 0.74)
"""

from . import optimizers
from .backends import registry as _registry
from .core.errors import CheckpointError, NonFiniteError, SlimstepWarning
from .core.gradients.accumulator import GradientAccumulator
from .core.gradients.replicas import MultiGradients
from .core.gradients.scaler import LossScaler
from .core.gradients.transforms import (
    clip_by_norm,
    clip_by_value,
    global_norm,
    is_finite,
    scale_gradient,
)
from .core.quantization.formats import Sparse, State
from .core.rules.rule import Rule
from .core.runtime.backend import DeviceId
from .core.runtime.device import set_backend_finder as _set_backend_finder
from .core.state.low_precision import LowPrecisionState
from .migrations.pickles import register_old_paths as _register_old_paths
from .optimizer import Optimizer
from .optimizers import *  # noqa: F403

__version__ = "0.3.0"
__all__ = [
    "CheckpointError", "DeviceId", "GradientAccumulator", "LossScaler", "LowPrecisionState",
    "MultiGradients", "NonFiniteError", "Optimizer", "Rule", "SlimstepWarning", "Sparse", "State",
    "clip_by_norm", "clip_by_value", "global_norm", "is_finite", "scale_gradient",
]  # fmt: skip
__all__ += optimizers.__all__

_set_backend_finder(_registry.for_array)
_register_old_paths()
