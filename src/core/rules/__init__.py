"""The built-in update rules, one file each."""

from .adagrad import ADAGRAD
from .adam import ADAM, ADAMW
from .ademamix import ADEMAMIX
from .lamb import LAMB
from .lars import LARS
from .lion import LION
from .muon import MUON
from .rmsprop import RMSPROP
from .sgd import SGD

__all__ = [
    "ADAGRAD", "ADAM", "ADAMW", "ADEMAMIX", "LAMB", "LARS", "LION", "MUON", "RMSPROP", "RULES", "SGD",
]  # fmt: skip

RULES = {
    rule.name: rule
    for rule in (ADAMW, ADAM, SGD, RMSPROP, ADAGRAD, LION, ADEMAMIX, LAMB, LARS, MUON)
}
