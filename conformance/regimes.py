"""Replays synthetic gradients into an optimizer, and compares its updates with the oracle's.

Each regime has blocks of its own in one array, so that a single run covers them all.
"""

from typing import NamedTuple

import numpy as np

from slimstep.conformance import oracle
from slimstep.core.rules.hyperparameters import default_hyperparameters

#: Elements for each regime: two int8 blocks.
WIDTH = 512
#: Elements in a row of the matrix that Muon orthogonalises.
ROW = 32
#: Figures are reported for each of this many equal parts of a run.
WINDOWS = 6

_TINY = 1e-300
_INDEX = np.arange(WIDTH)
_FEW, _HALF = _INDEX % 128 == 7, _INDEX % 2 == 0
_FIXED = np.random.default_rng(0)
_LOG_NORMAL = np.exp(2 * _FIXED.normal(size=WIDTH))
_LOG_UNIFORM = 10 ** _FIXED.uniform(-6, 0, WIDTH)
_CONSTANT = _FIXED.normal(size=WIDTH)
_CYCLE = _FIXED.normal(size=(377, WIDTH))


class Draw(NamedTuple):
    """What a regime makes one step's gradient from."""

    step: int
    #: The fraction of the run that is done.
    done: float
    #: A fresh sample of N(0.3, 1) for each element, and one of U(0, 1).
    noisy: np.ndarray
    chance: np.ndarray


REGIMES = {
    "steady": lambda at: at.noisy,
    "zero mean": lambda at: at.noisy - 0.3,
    "a few die": lambda at: at.noisy * ~(_FEW & (at.step > 200)),
    "half die": lambda at: at.noisy * ~(_HALF & (at.step > 200)),
    "half wake": lambda at: at.noisy * ~(_HALF & (at.done < 0.5)),
    "rare rows": lambda at: at.noisy * (at.chance[_INDEX // 256] < 0.01),
    "rare elements": lambda at: at.noisy * (at.chance < 0.01),
    "spike": lambda at: at.noisy * np.where(_FEW & (at.step == 1000), 1e4, 1),
    "log-normal": lambda at: at.noisy * _LOG_NORMAL,
    "spread": lambda at: at.noisy * _LOG_UNIFORM,
    "growing": lambda at: at.noisy * 1e6 ** (at.done - 1),
    "growing log-normal": lambda at: at.noisy * _LOG_NORMAL * 1e6 ** (at.done - 1),
    "shrinking": lambda at: at.noisy * 1e6**-at.done,
    "falls by 10": lambda at: at.noisy * _LOG_NORMAL * (0.1 if at.done > 0.3 else 1),
    "constant": lambda at: _CONSTANT,
    "a few constant": lambda at: np.where(_FEW, 1.0, at.noisy),
    "periodic": lambda at: 0.3 + _CYCLE[at.step % len(_CYCLE)],
}
#: Elements left out of the error and the length. Where an average outlives √v, their steps in
#: float64 grow to thousands of times the learning rate, and would hide any error in the others.
DEAD = {"a few die": _FEW, "half die": _HALF}


class Figures(NamedTuple):
    """For one regime and format. The arrays have an entry for each window."""

    #: The relative L2 error of the window's updates.
    error: np.ndarray
    #: The summed sizes of those updates, over float64's.
    length: np.ndarray
    #: The largest step of any element in the run, over float64's largest.
    largest: float
    #: The relative L2 error of the sum of the window's updates.
    sum_error: np.ndarray
    #: That sum's component along float64's, over the length of float64's.
    travel: np.ndarray


def well_posed(options):
    """The regimes in which the rule's steps in float64 are bounded, for all but `DEAD` elements."""
    beta1, beta2 = options.get("betas", (0, 1))[:2]
    excluded = {"rare rows", "rare elements"} if beta1**2 > beta2 else set()
    if options.get("centered"):  # It divides by a variance of zero.
        excluded = {"constant", "a few constant"}
    return [name for name in REGIMES if name not in excluded]


def missed_targets(figures, format):
    """A description of each target that the figures miss. int4 and int2 are judged by their sums."""
    length, travel = (max(it, key=lambda x: abs(x - 1)) for it in (figures.length, figures.travel))
    checks = {
        f"error {figures.error.max():.3f}": figures.error.max() < 0.1,
        f"length {length:.2f}": abs(length - 1) < 0.05,
        f"largest step {figures.largest:.2f}": figures.largest < 2,
    }
    if format in ("int4", "int2"):
        checks = {
            f"sum's error {figures.sum_error.max():.3f}": figures.sum_error.max() < 0.8,
            f"travel {travel:.2f}": abs(travel - 1) < 0.15,
        }
    return [text for text, met in checks.items() if not met]


def gradients(regimes, steps, seed):
    """For each step, a float32 array with a row for each regime."""
    rng = np.random.default_rng(seed)
    for step in range(1, steps + 1):
        at = Draw(step, step / steps, rng.normal(0.3, 1, WIDTH), rng.random(WIDTH))
        yield np.array([REGIMES[name](at) for name in regimes], np.float32)


def _zeroed(subject, param):
    """Zeros, in the same array if it can be written, which lets the optimizer reuse its plan."""
    try:
        param[...] = 0.0
    except TypeError:
        return subject.put(np.zeros(param.shape))
    return param


def replay(subject, kind, options, formats, regimes, steps, seed=0):
    """The figures by format and regime.

    Weights are zero before every step, so that the new weights are the update, to the last bit.
    """
    options = {**options, "lr": 1.0, "weight_decay": 0.0}
    optimizer = subject.optimizer(kind, state=lambda name, _: name, seed=seed, **options)
    h = default_hyperparameters(kind.rule) | options
    zeros = np.zeros((len(regimes) * WIDTH // ROW, ROW))
    state = oracle.initial_state(h)
    params = {format: subject.put(zeros) for format in formats}
    tally = Tally(formats, regimes, steps)
    for step, grad in enumerate(gradients(regimes, steps, seed), 1):
        grad = grad.reshape(zeros.shape)
        expected, state = oracle.step(kind.rule.name, zeros, np.float64(grad), state, step, h)
        params = {format: _zeroed(subject, param) for format, param in params.items()}
        params = optimizer.step(params, dict.fromkeys(formats, subject.put(grad)))
        tally.add(step, [subject.backend.to_host(params[format]) for format in formats], expected)
    return tally.figures()


class Tally:
    """Accumulates the figures of a run."""

    def __init__(self, formats, regimes, steps):
        self.formats, self.regimes, self.steps = formats, regimes, steps
        self.alive = np.array([~DEAD.get(name, _INDEX < 0) for name in regimes], float)
        shape = (WINDOWS, len(formats) + 1, len(regimes))  # float64 follows the formats.
        self.squares, self.sizes, self.largest = np.zeros((3, *shape))
        self.sums = np.zeros((*shape, WIDTH))

    def add(self, step, got, expected):
        """`got` has the updates of every format."""
        window = (step - 1) * WINDOWS // self.steps
        updates = np.array([*got, expected], dtype=np.float32).reshape(-1, *self.alive.shape)
        self.sums[window] += updates
        sizes = np.abs(updates)
        np.maximum(self.largest[window], sizes.max(axis=-1), out=self.largest[window])
        if step % 7:  # Errors last for many steps, and no regime's period is a multiple of this.
            return
        updates = np.float64(updates)
        self.sizes[window] += np.einsum("fri,ri->fr", sizes, self.alive)
        updates[:-1] -= expected.reshape(self.alive.shape)
        self.squares[window] += np.einsum("fri,ri->fr", updates * updates, self.alive)

    def figures(self):
        # In a short run, a window may have no update at all.
        errors, sizes, peaks = np.sqrt(self.squares), self.sizes + _TINY, self.largest.max(axis=0)
        error, length, largest = (
            x[..., :-1, :] / np.maximum(x[..., -1:, :], _TINY) for x in (errors, sizes, peaks)
        )
        sums = self.sums * self.alive
        got, exact = sums[:, :-1], sums[:, -1:]
        square = np.maximum((exact * exact).sum(axis=-1), _TINY)
        sum_error = np.sqrt(((got - exact) ** 2).sum(axis=-1) / square)
        travel = 1 + ((got - exact) * exact).sum(axis=-1) / square
        figures = error, length, largest, sum_error, travel
        return {
            format: {
                regime: Figures(*(x[..., f, r] for x in figures))
                for r, regime in enumerate(self.regimes)
            }
            for f, format in enumerate(self.formats)
        }
