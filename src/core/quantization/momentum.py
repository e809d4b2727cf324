"""Stores momentum in 4 or 2 bits by rounding it to nearest, and correcting the weights for the error.

If a rule is linear in a momentum that decays by β, an error in the stored momentum goes on moving
the weight: by β, β², ... times what it would move it in this step. The step takes the sum of that
series back at once. Rounding errors then do not add up in the weights, however large they are.
"""

from ..arrays import Array, Scalar
from ..kernels.ops import Ops

#: Every so many steps, the momentum of elements without a gradient is set to zero.
_SETTLING_PERIOD = 32
#: An element counts as one if its gradient is under this share of one that would keep its momentum up.
_IDLE_SHARE = 1 / 16


def _rate(ops: Ops, decay: Scalar) -> Scalar:
    """1 − decay, but not so small that the correction would be unbounded."""
    return ops.maximum(1 - decay, 2.0**-10)


def later_steps(ops: Ops, decay: Scalar) -> Scalar:
    """Return β + β² + ...: a momentum's effect on all later steps, relative to this one."""
    return decay / _rate(ops, decay)


def settled(ops: Ops, old: Array, new: Array, decay: Scalar, step: Scalar) -> Array:
    """Return the new momentum, which at times is zero for elements whose gradient has stopped.

    Rounded to nearest, β times a small code is that code again, so it would never decay. Like any
    other error, the momentum that is dropped here goes into the weight.
    """
    is_idle = ops.abs(new - decay * old) < (_IDLE_SHARE * _rate(ops, decay)) * ops.abs(new)
    return ops.where(step % _SETTLING_PERIOD == 0, ops.where(is_idle, 0.0, new), new)
