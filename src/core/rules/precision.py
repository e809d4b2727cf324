"""The fewest bits with which each of a rule's states trains like float32."""

from collections.abc import Callable, Collection, Mapping

from ..arrays import Scalar

#: From the hyperparameters, gives the bits that states need. It may leave out those that can have 4.
LeastBits = Callable[..., Mapping[str, int]]


def momentum_bits(decay: Scalar) -> int:
    """Return the bits for a momentum whose rounding errors are corrected for.

    The longer its memory, the less a step changes it, and too coarse a code would never change.
    """
    return 2 if decay < 0.96 else 4 if decay <= 0.97 else 8


def bits_by_state(
    names: Collection[str], linear_decays: Mapping[str, Scalar], declared: Mapping[str, int]
) -> tuple[tuple[str, int], ...]:
    """Return the bits that each named state needs. Only one that a rule is linear in can have 2."""
    usual = dict.fromkeys(names, 4) | {n: momentum_bits(x) for n, x in linear_decays.items()}
    return tuple((name, max(usual[name], declared.get(name, 0))) for name in names)
