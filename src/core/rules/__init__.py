"""The built-in update rules, one file each."""

from .adadelta import ADADELTA as ADADELTA
from .adafactor import ADAFACTOR as ADAFACTOR
from .adagrad import ADAGRAD as ADAGRAD
from .adam import ADAM as ADAM
from .adam import ADAMW as ADAMW
from .adamax import ADAMAX as ADAMAX
from .ademamix import ADEMAMIX as ADEMAMIX
from .lamb import LAMB as LAMB
from .lars import LARS as LARS
from .lion import LION as LION
from .muon import MUON as MUON
from .nadam import NADAM as NADAM
from .radam import RADAM as RADAM
from .rmsprop import RMSPROP as RMSPROP
from .rule import Rule
from .schedule_free import SCHEDULE_FREE_ADAMW as SCHEDULE_FREE_ADAMW
from .sgd import SGD as SGD

RULES = {
    rule.name: rule
    for rule in (
        ADAMW, ADAM, SGD, RMSPROP, ADAGRAD, LION, ADEMAMIX, LAMB, LARS, MUON, NADAM, RADAM, ADAMAX,
        ADADELTA, ADAFACTOR, SCHEDULE_FREE_ADAMW,
    )
}  # fmt: skip


def is_builtin(rule: Rule) -> bool:
    """Whether it is one of `RULES`, and not a user's rule or a changed copy."""
    return RULES.get(rule.name) is rule
