"""The option `cautious`: only the elements whose update agrees with their gradient move."""

import functools
from collections.abc import Callable

from ..arrays import Array, Namespace
from .hyperparameters import Hyper
from .rule import Moments, Term, ones

CAUTIOUS = (
    "Whether only the elements whose update agrees with their gradient move. The update is then "
    "divided by the share of those in its tensor."
)
#: The update is scaled up by at most the inverse of this.
_LEAST_SHARE = 1e-3


def _agrees(xp: Namespace, momentum: Array, grad: Array) -> Array:
    return xp.sign(momentum) * grad > 0  # The plain product could underflow.


def _mask(
    momentum: Term, xp: Namespace, param: Array, grad: Array, state: Moments, h: Hyper
) -> Array:
    return xp.astype(_agrees(xp, momentum(xp, param, grad, state, h), grad), param.dtype)


def _norms(momentum: Term, h: Hyper) -> dict[str, Term]:
    return (
        {"mask": functools.partial(_mask, momentum), "ones": ones}
        if getattr(h, "cautious", False)
        else {}
    )


def cautious_norms(momentum: Term) -> Callable[[Hyper], dict[str, Term]]:
    """The `norms` of a rule whose update has the signs of this term."""
    return functools.partial(_norms, momentum)


def masked(xp: Namespace, update: Array, momentum: Array, grad: Array, h: Hyper) -> Array:
    """If `h.cautious`, the update where the two agree, divided by the share of such elements."""
    if not getattr(h, "cautious", False):  # A user's rule may reuse an update without this flag.
        return update
    share = xp.square(h.norms["mask"] / xp.maximum(h.norms["ones"], 1.0))
    return xp.where(
        _agrees(xp, momentum, grad), update * (1 / xp.maximum(share, _LEAST_SHARE)), 0.0
    )
