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
    AdamW,
    AdamW8bit,
    AdamW4bit,
    Adam,
    Adam8bit,
    Adam4bit,
    SGD,
    SGD8bit,
    RMSprop,
    RMSprop8bit,
    Adagrad,
    Adagrad8bit,
    Lion,
    Lion8bit,
    AdEMAMix,
    AdEMAMix8bit,
    LAMB,
    LAMB8bit,
    LARS,
    LARS8bit,
    Muon,
    Muon8bit,
    Optimizer,
)

__version__ = "0.1.0"
__all__ = [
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
    "LAMB",
    "LAMB8bit",
    "LARS",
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
    "SGD",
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
