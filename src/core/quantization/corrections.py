"""Corrections to a step's new state, for the errors that unbiased rounding does not average out.

They change what is stored for later steps, and never the update of the step that applies them.
Plain Adam needs none. The constants are fitted to the runs of benchmarks/regimes.py.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..arrays import Array, Scalar
from ..kernels.ops import Ops
from .formats import State
from .momentum import settled
from .rounding import Dither
from .state_encoding import SlowAverage, StateEncoding

Values = Mapping[str, Array]

#: The decay assumed for an average whose rule declares none.
_SLOW_DECAY = 0.9999
#: The limit on the ratio of an element with no gradient, in a block with none to compare it to.
_IDLE_RATIO = 64.0


def find_slow_averages(states: Mapping[str, State], decays: Mapping[str, float]) -> tuple[str, ...]:
    """The relative averages that may decay more slowly than the root of their magnitude."""
    return tuple(
        name
        for name, state in states.items()
        if state.relative_to
        and (decay := decays.get(name, 1.0)) * decay > decays.get(state.relative_to, 0.0)
    )


@dataclass(frozen=True)
class StateUpdate:
    """Encodes one step's new state, given what the step started from."""

    ops: Ops
    encoding: StateEncoding
    #: The state before the step: its arrays, and its decoded values.
    stored: Values
    old: Values
    grad: Array
    step: Scalar
    #: The factor by which each state decays in a step, as far as the rule declares it.
    decays: Mapping[str, Scalar]
    #: What the rule adds to a root before it divides by it, or None.
    offset: Scalar
    #: The momenta for whose rounding errors the step corrects the weights.
    corrected: Sequence[str]

    def encode(
        self, new: Values, slow_averages: Sequence[str], dithers: Sequence[Dither]
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return the arrays to store, and the rounding error of each corrected momentum.

        `slow_averages` is the result of `find_slow_averages`.
        """
        ops, encoding = self.ops, self.encoding
        values, slow = dict(new), {}
        for name in self.corrected:
            values[name] = settled(ops, self.old[name], new[name], self.decays[name], self.step)
        for name in slow_averages:
            if name not in self.corrected and (reference := encoding.reference_state(name)):
                values[reference] = self._clamp_magnitude(name, reference, values)
                if name in self.decays and reference in self.decays:
                    values[name] = self._smooth_average(name, new)
                    slow[name] = self._slow_average(name, reference)
        for name in self.decays:
            if f"{name}max" in new:
                values[f"{name}max"] = self._discount_maximum(name, new)
        stored = encoding.encode(
            ops, values, dithers, self.offset, slow, self.stored, self.corrected
        )
        return stored, {
            name: encoding.as_stored(ops, name, stored, values, self.offset) - new[name]
            for name in self.corrected
        }

    def _rate(self, name: str) -> Scalar:
        """1 − the state's decay, clamped so that it can be divided by."""
        return self.ops.maximum(1 - self.decays.get(name, _SLOW_DECAY), 2.0**-30)

    def _clamp_magnitude(self, name: str, reference: str, new: Values) -> Array:
        """The magnitude, stopped from decaying where that would make the average an outlier.

        Once an element's gradient stops, the ratio of a slow average to the root grows without
        bound, and would set the scale of its whole block. It is limited to the largest ratio among
        the elements whose gradients go on. The average is preserved, for when the gradient returns.
        """
        ops, offset = self.ops, 0.0 if self.offset is None else self.offset
        root, old_root = ops.sqrt(new[reference]), ops.sqrt(self.old[reference])
        size, grad = ops.abs(new[name]), ops.abs(self.grad)
        typical = (grad > 0.75 * root) & (grad < 1.5 * root)
        ratio = size / ops.where(typical, root + offset, math.inf)
        peak = ops.from_bits(ops.block_max(ops.bits(ratio)))
        # Noise alone gives a ratio of up to four standard deviations.
        rate = self._rate(name)
        limit = ops.maximum(1.1 * peak, 4 * ops.sqrt(rate / (2 - rate)))
        # The more gradient an element has left, the likelier that its large ratio is genuine.
        staleness = root / (root + 64.0 * grad + 2.0**-100)
        idle = ops.where(grad > 0.0, 0.0, 1 / _IDLE_RATIO)
        needed = size * ops.where(peak > 0.0, staleness * (1.0 / limit), idle) - offset
        floor = ops.minimum(needed, old_root)
        growing = size * old_root > ops.abs(self.old[name]) * root
        return ops.where(growing & (floor > root), floor * floor, new[reference])

    def _smooth_average(self, name: str, new: Values) -> Array:
        """The average, moved by a much faster average of the gradient if the rule has one.

        Rounding adds variance in proportion to how far a value moves in a step, and a slow average
        sums that over thousands of steps. Less a multiple of the fast average's change, it moves by
        that average and not by the noisier gradient. Those changes cancel over time.
        """
        ops, states = self.ops, self.encoding.states
        others = [it for it in self.decays if it != name and states.get(it) == states[name]]
        if not others or others[0] in self.corrected:  # Its changes would not cancel.
            return new[name]
        fast, rate = others[0], self._rate(name)
        lag = rate / self._rate(fast)
        # It applies only as far as the delay is short, beside the run and the average's memory.
        weight = ops.minimum(10 * rate * self.step, 1.0) * ops.maximum(1 - 50 * lag, 0.0)
        return new[name] - weight * lag * self.decays[fast] * (new[fast] - self.old[fast])

    def _slow_average(self, name: str, reference: str) -> SlowAverage:
        """How to round an average that sums errors from which its root has long recovered."""
        ops, rate = self.ops, self._rate(name)
        own, other = (ops.maximum(self._rate(it), 1 / self.step) for it in (name, reference))
        # This coupling gives the ratio of the two the least variance. A coarser root costs
        # accuracy at once and repays it over the average's memory, so it comes in gradually.
        return SlowAverage(2 * own / (own + other), 4 * ops.minimum(rate * self.step, 1.0))

    def _discount_maximum(self, name: str, new: Values) -> Array:
        """The running maximum of a magnitude, less the part that only rounding noise adds.

        Dither makes the root wander about its true value, and a maximum would keep its highest
        excursion. The expected size of that is taken off the part that has been rounded before.
        """
        ops, rate, maximum = self.ops, self._rate(name), f"{name}max"
        spacing, own_spacing = (self.encoding.spacing(ops, x, self.stored) for x in (name, maximum))
        if spacing is None:
            return new[maximum]
        # The relative variance of the root: from normal gradients, and from rounding.
        natural = rate / 4
        rounding = spacing * ops.minimum(spacing * (1 / (6 * rate * (2 - rate))), 0.25)
        # The largest of n normal samples is about √(2 ln n). Coarse levels give a longer tail.
        memories = self.step * rate
        log_n = ops.log1p(memories)
        deviations = ops.sqrt(2 * log_n) * (1.03 + 0.7 * spacing) + 0.5 * log_n * spacing
        excess = deviations * (ops.sqrt(rounding + natural) - ops.sqrt(natural))
        # Rounded again at every step, the maximum itself ends up on the level above.
        if own_spacing is not None:
            excess = excess + own_spacing * (0.5 + 0.25 * own_spacing)
        # While the magnitude is still rising from zero, it soon overtakes a small excursion.
        excess = excess * excess / (excess + (0.4 * ops.exp(-memories) + 2.0**-30))
        factor = 1.0 / (1.0 + excess * (1.0 + 0.5 * excess))  # Near exp(−excess).
        discounted = new[name] - self.old[name] * ((1.0 - factor * factor) * (1 - rate))
        return ops.maximum(self.old[maximum], discounted)
