"""The option `ema`: an exponential moving average of the weights, which every rule can keep.

It is stored as the average minus the weights. That is small beside the weights, so 16 bits keep
each step's share of it, where a 16-bit copy of the average would round that share away.
"""

from ..arrays import Array, Scalar


def update_ema(lag: Array, change: Array, decay: Scalar) -> Array:
    """Return the average minus the weights, after a step that has added `change` to the weights."""
    difference = lag - change
    # 1 − decay keeps its digits in float32, where a decay of 0.99999 itself would not.
    return difference - (1 - decay) * difference
