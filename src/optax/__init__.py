"""The optimizers as optax's gradient transformations, with compressed state.

Each takes a learning rate or a schedule, then by name the options of the slimstep optimizer, and
`state` and `min_size`. Defaults are slimstep's, which follow torch's. `slimstep.jax` has optax's.
"""

from ..jax.flat_state import CompressedState, moments
from .aliases import adagrad, adam, adamw, ademamix, lamb, lars, lion, muon, rmsprop, sgd
from .transformation import from_rule

__all__ = [
    "CompressedState", "adagrad", "adam", "adamw", "ademamix", "from_rule", "lamb", "lars", "lion",
    "moments", "muon", "rmsprop", "sgd",
]  # fmt: skip
