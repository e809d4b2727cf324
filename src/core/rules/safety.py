"""Which combinations of a rule, its hyperparameters and a format do not train like float32."""

from collections.abc import Collection

from . import (
    ADADELTA,
    ADAFACTOR,
    ADAM,
    ADAMAX,
    ADAMW,
    ADEMAMIX,
    LAMB,
    LARS,
    LION,
    MUON,
    NADAM,
    RADAM,
    RMSPROP,
    SGD,
)
from .hyperparameters import Hyperparameters
from .rule import Rule

#: The formats that some rule or setting makes unsafe.
MAYBE_UNSAFE = ("int4",)
#: Rules that magnify the error of 4-bit state, whatever their hyperparameters.
_NEVER_INT4 = {
    LION: "rounding flips the signs of many steps",
    ADEMAMIX: "rounding errors swamp the slow momentum",
    MUON: "orthogonalisation magnifies the rounding error",
    ADAMAX: "its maximum keeps upward roundings, which shortens steps by up to a quarter",
    ADADELTA: "rounding errors feed back into the length of its steps, which can diverge",
}
#: The largest decay of a momentum in int4: plain, and stored relative to √v.
_MOMENTUM_LIMIT, _BETA1_LIMIT = 0.9, 0.97


def _int4_cause(rule: Rule, hyper: Hyperparameters) -> str | None:
    """Why 4-bit state is unsafe for the rule, if it is."""
    if rule in (SGD, LARS, RMSPROP, ADAFACTOR) and hyper.scalars["momentum"] > _MOMENTUM_LIMIT:
        return f"rounding errors add up in a momentum above {_MOMENTUM_LIMIT}"
    if rule in (ADAM, ADAMW, LAMB, NADAM, RADAM):
        if hyper.scalars["betas.0"] > _BETA1_LIMIT:
            return f"rounding errors add up in a momentum with betas[0] above {_BETA1_LIMIT}"
        if hyper.static.slow_averages:
            return "with betas[0]**2 above betas[1], the momentum outlives its scale"
    return _NEVER_INT4.get(rule)


def unsafe_format_warnings(
    rule: Rule, hyper: Hyperparameters, formats: Collection[str]
) -> set[str]:
    """A message for each of `formats` that is unsafe with these hyperparameters."""
    if "int4" in formats and (cause := _int4_cause(rule, hyper)):
        return {f'int4 state is unsafe for {rule.name}: {cause}. Use state="int8"'}
    return set()
