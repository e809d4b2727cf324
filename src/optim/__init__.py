"""The optimizers as subclasses of torch.optim.Optimizer."""

from . import presets
from .muon_adamw import MuonAdamW
from .optimizer import Optimizer
from .presets import *  # noqa: F403
from .streaming import Streaming, stream

__all__ = ["MuonAdamW", "Optimizer", "Streaming", "stream"]
__all__ += presets.__all__
