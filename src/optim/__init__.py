"""The optimizers as subclasses of torch.optim.Optimizer."""

from . import presets
from .muon_adamw import MuonAdamW
from .optimizer import Optimizer
from .presets import *  # noqa: F403

__all__ = ["MuonAdamW", "Optimizer"]
__all__ += presets.__all__
