"""optax's optimizers, with its names, arguments and defaults, and with compressed state.

The state is int8 unless `state=` says otherwise, and is sharded like the parameters.
"""

from .aliases import (
    adadelta,
    adagrad,
    adam,
    adamax,
    adamaxw,
    adamw,
    ademamix,
    amsgrad,
    lamb,
    lars,
    lion,
    nadam,
    nadamw,
    radam,
    rmsprop,
    sgd,
)
from .conversion import from_optax_state
from .factored import adafactor
from .orthogonal import muon
from .rules import from_rule
from .schedule_free import schedule_free_adamw, schedule_free_eval_params
from .states import CompressedMoments, OptimizerState, ScheduleFreeState

__all__ = [
    "CompressedMoments", "OptimizerState", "ScheduleFreeState", "adadelta", "adafactor", "adagrad",
    "adam", "adamax", "adamaxw", "adamw", "ademamix", "amsgrad", "from_optax_state", "from_rule",
    "lamb", "lars", "lion", "muon", "nadam", "nadamw", "radam", "rmsprop", "schedule_free_adamw",
    "schedule_free_eval_params", "sgd",
]  # fmt: skip
