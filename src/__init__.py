"""Fused optimizers with 8-bit and 4-bit state, for any array-API array."""

from .backends import registry as _registry
from .core import site as _site
from .core.accumulator import GradientAccumulator
from .core.backend import DeviceId
from .core.errors import CheckpointError, NonFiniteError, SlimstepWarning
from .core.formats import Sparse, State
from .core.gradients import clip_by_norm, clip_by_value, global_norm, is_finite, scale_gradient
from .core.low_precision import LowPrecisionState
from .core.multi import MultiGradients
from .core.rule import Rule
from .core.scaler import LossScaler
from .optimizers import (
    LAMB,
    LARS,
    SGD,
    Adagrad,
    Adagrad8bit,
    Adam,
    Adam4bit,
    Adam8bit,
    AdamW,
    AdamW4bit,
    AdamW8bit,
    AdEMAMix,
    AdEMAMix8bit,
    LAMB8bit,
    LARS8bit,
    Lion,
    Lion8bit,
    Muon,
    Muon8bit,
    Optimizer,
    RMSprop,
    RMSprop8bit,
    SGD8bit,
)

__version__ = "0.1.0"
__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "AdEMAMix",
    "AdEMAMix8bit",
    "Adagrad",
    "Adagrad8bit",
    "Adam",
    "Adam4bit",
    "Adam8bit",
    "AdamW",
    "AdamW4bit",
    "AdamW8bit",
    "CheckpointError",
    "DeviceId",
    "GradientAccumulator",
    "LAMB8bit",
    "LARS8bit",
    "Lion",
    "Lion8bit",
    "LossScaler",
    "LowPrecisionState",
    "MultiGradients",
    "Muon",
    "Muon8bit",
    "NonFiniteError",
    "Optimizer",
    "RMSprop",
    "RMSprop8bit",
    "Rule",
    "SGD8bit",
    "SlimstepWarning",
    "Sparse",
    "State",
    "clip_by_norm",
    "clip_by_value",
    "global_norm",
    "is_finite",
    "scale_gradient",
]

_site.find_backend = _registry.for_array
