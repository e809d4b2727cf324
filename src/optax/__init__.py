"""The optimizers as `optax.GradientTransformation`s with compressed state.

Each takes a learning rate or a schedule, then by name the options of the slimstep optimizer, and
`state` and `min_size`. Defaults are slimstep's, which follow torch's.
"""

from ..core import rules
from .transformation import CompressedState, for_rule, from_rule, moments

adagrad = for_rule(rules.ADAGRAD)
adam = for_rule(rules.ADAM)
adamw = for_rule(rules.ADAMW)
ademamix = for_rule(rules.ADEMAMIX)
lamb = for_rule(rules.LAMB)
lars = for_rule(rules.LARS)
lion = for_rule(rules.LION)
muon = for_rule(rules.MUON)
rmsprop = for_rule(rules.RMSPROP)
sgd = for_rule(rules.SGD)

__all__ = [
    "CompressedState", "adagrad", "adam", "adamw", "ademamix", "from_rule", "lamb", "lars", "lion",
    "moments", "muon", "rmsprop", "sgd",
]  # fmt: skip
