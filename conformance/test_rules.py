"""Every rule, in every format, on every weight dtype."""

import types
from typing import NamedTuple

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance import oracle
from slimstep.conformance.subject import (
    DTYPES,
    FORMATS,
    SPACING,
    numpy_dtype,
    relative_error,
    rounded,
)
from slimstep.core.kernels.ops import Ops
from slimstep.core.quantization.formats import FACTOR_AXES, parse_states
from slimstep.core.rules import RULES
from slimstep.core.rules.hyperparameters import default_hyperparameters, split_hyperparameters
from slimstep.core.rules.rule import norm_terms
from slimstep.core.state.layout import allows_sparse

_STRONG = {"lr": 0.05, "weight_decay": 0.3}
# Where decay is added to the gradient the two can cancel, and a tiny eps would magnify the rest.
_COUPLED = {**_STRONG, "eps": 0.01}
CASES = {
    "adamw": (ss.AdamW, _STRONG),
    "adam": (ss.Adam, _COUPLED),
    "amsgrad": (ss.AdamW, {**_STRONG, "amsgrad": True, "maximize": True, "betas": (0.8, 0.5)}),
    "sgd": (ss.SGD, {**_STRONG, "momentum": 0.9, "dampening": 0.2}),
    "nesterov": (ss.SGD, {**_STRONG, "momentum": 0.9, "nesterov": True}),
    "rmsprop": (ss.RMSprop, _COUPLED),
    "centered": (ss.RMSprop, {**_COUPLED, "momentum": 0.5, "centered": True, "alpha": 0.8}),
    "adagrad": (ss.Adagrad, {**_STRONG, "lr_decay": 0.1, "initial_accumulator_value": 0.01}),
    # With β₁ = 0.9, 16-bit values of g = −9 m cancel exactly, and rounding then decides the sign.
    "lion": (ss.Lion, {**_STRONG, "betas": (0.9137, 0.99)}),
    "ademamix": (ss.AdEMAMix, {**_STRONG, "betas": (0.9, 0.999, 0.99), "t_alpha": 2, "t_beta3": 5}),
    "lamb": (ss.LAMB, _STRONG),
    "lars": (ss.LARS, {**_STRONG, "trust_coefficient": 0.5}),
    "muon": (ss.Muon, _STRONG),
    "nadam": (ss.NAdam, {**_COUPLED, "momentum_decay": 2.0}),
    # With this β₂ it starts to divide by √v at step 6.
    "radam": (ss.RAdam, {**_STRONG, "betas": (0.9, 0.9), "decoupled_weight_decay": True}),
    "adamax": (ss.Adamax, _COUPLED),
    "adadelta": (ss.Adadelta, _COUPLED),
    "adafactor": (ss.Adafactor, {**_STRONG, "momentum": 0.8, "eps": (1e-9, 1e-3), "d": 0.9}),
    "cautious": (ss.AdamW, {**_STRONG, "betas": (0.9137, 0.99), "cautious": True}),
    "schedule_free": (ss.ScheduleFreeAdamW, {**_STRONG, "warmup_steps": 2, "r": 0.5}),
}
#: More than one GPU chunk with a ragged tail, and less than one block.
SHAPES = {"wide": (37, 117), "tiny": (3, 5)}
STEPS = {"radam": 7}
#: The relative error that one rounding may leave in any 64 neighbouring elements of a state, or
#: of its root if it is a magnitude: a whole level of the format at its coarsest.
ROUNDING = {
    "fp32": 1e-5, "sparse": 1e-5, "fp16": 1e-3, "bf16": 8e-3, "int8": 0.06, "int4": 0.75, "int2": 1.0,
}  # fmt: skip
#: Where the weights are corrected for the momentum's rounding: the steps that are summed, and the
#: relative error of that sum.
SUMMED_STEPS, SUM_ERROR = 60, 0.2


class Cell(NamedTuple):
    case: str
    kind: type
    options: dict
    format: str
    dtype: str

    def __str__(self):
        return f"{self.case}-{self.format}-{self.dtype}"


def cells(rule, quick):
    cases = CASES
    if rule:
        cases = {rule.name: (type("Custom", (ss.Optimizer,), {"rule": rule}), {})}
    return [
        Cell(case, kind, options, format, dtype)
        for row, (case, (kind, options)) in enumerate(cases.items())
        for column, format in enumerate([*FORMATS, "sparse"])
        if format != "sparse"
        or allows_sparse(kind.rule, split_hyperparameters(kind.rule, options).static)
        for dtype in ([DTYPES[(row + column) % len(DTYPES)]] if quick else DTYPES)
    ]


def reference(optimizer, p, g, state, t):
    """The oracle's step; for a user's rule, the rule's own function in float64."""
    rule = optimizer.rule
    h = {name: getattr(optimizer, name) for name in default_hyperparameters(rule)}
    if rule in RULES.values():
        return oracle.step(rule.name, p, g, state, t, h)
    xp, h = Ops(np), types.SimpleNamespace(**h, step=t)
    h.offset = rule.offset(xp, h) if rule.offset else 0.0
    static = split_hyperparameters(rule, vars(h)).static
    for name, initial in static.initial if t == 1 else ():
        state = state | {name: p if initial == "param" else state[name] + initial}
    factors = {}
    for name, it in parse_states(static.states).items():
        if it.is_factored:
            term, update = rule.factors[name]
            mean = np.mean(term(xp, p, g, state, h), FACTOR_AXES[it.per], keepdims=True)
            factors[name] = update(xp, state[name], mean, h)
    state, terms = state | factors, norm_terms(rule, static)
    h.norms = {name: np.linalg.norm(term(xp, p, g, state, h)) for name, term in terms.items()}
    if rule.matrix:
        term, h.device = rule.matrix[0](xp, p, g, state, h), "cpu"
        h.matrix = rule.matrix[1](xp, term[None] if rule.as_matrices else term, h).reshape(p.shape)
    param, state = rule.update(xp, p, g, state, h)
    return param, {name: np.broadcast_to(x, p.shape) for name, x in state.items()} | factors


def worst_window(got, expected):
    """The largest relative error in a window of about 64 elements, so that none can hide."""
    windows = (np.array_split(np.ravel(x), max(1, x.size // 64)) for x in (got, expected))
    return max(map(relative_error, *windows))


def has_corrected_momentum(cell):
    rule = cell.kind.rule
    static = split_hyperparameters(rule, default_hyperparameters(rule) | cell.options).static
    has_few_bits = any(dict(static.least_bits)[name] <= 4 for name in static.linear)
    return has_few_bits and cell.format in ("int4", "int2")


def summed_options(cell):
    """Without weight decay, which would hide errors. A user's rule keeps its defaults."""
    return cell.options | {"lr": 0.005, "weight_decay": 0.0} if cell.options else {}


def assert_sum_follows_the_oracle(subject, cell, rng, step, shape):
    """`step(param, grad)` is a new optimizer's. The weights start small, so that they round finely."""
    start = expected = rounded(0.01 * rng.normal(size=shape), cell.dtype)
    param, optimizer = subject.put(start, cell.dtype), cell.kind(**summed_options(cell))
    rule = cell.kind.rule
    static = split_hyperparameters(rule, default_hyperparameters(rule) | cell.options).static
    state = dict.fromkeys(parse_states(static.states), 0.0)
    for t in range(1, SUMMED_STEPS + 1):
        grad = rounded(rng.normal(1, 1, shape), cell.dtype)
        param = step(param, subject.put(grad, cell.dtype))
        expected, state = reference(optimizer, expected, grad, state, t)
    assert relative_error(subject.get(param) - start, expected - start) < SUM_ERROR


def test_step(subject, cell, rng):
    """Each step, from the state that the optimizer reports, is the oracle's and the portable one.

    Where the weights are corrected for rounding, the oracle judges their sum over many steps.
    """
    subject.need(cell.dtype)
    options = {**cell.options, "state": ss.Sparse() if cell.format == "sparse" else cell.format}
    if cell.kind is ss.Muon and cell.dtype != "float64":
        options["ns_dtype"] = "float32"  # A GPU's default, bfloat16, has a test of its own.
    optimizer = subject.optimizer(cell.kind, **options)
    portable = cell.kind(**options, backend="portable", min_size=0)
    params = {
        name: subject.put(rng.normal(size=shape), cell.dtype) for name, shape in SHAPES.items()
    }
    # Arithmetic is in float32 but for float64 weights; Muon's matrix products add to its error.
    # Factors are read as they have just been stored, which is in float32 beside a narrow format.
    is_double = cell.dtype == "float64" and (cell.format == "fp32" or not cell.kind.rule.factors)
    slack = 1e-11 if is_double else 1e-3 if cell.kind.rule.matrix else 2e-5

    can_factor = subject.backend.compile_factored is not None
    must_fuse = subject.fused and (can_factor or not cell.kind.rule.factors)

    is_corrected = has_corrected_momentum(cell)
    if is_corrected:
        fresh = subject.optimizer(cell.kind, state=cell.format, **summed_options(cell))
        assert_sum_follows_the_oracle(subject, cell, rng, fresh.step, (8, 128))

    def moments(of, name, get=subject.get):
        return {part: get(x) for part, x in of.moments(name).items()}

    for t in range(1, STEPS.get(cell.case, 3) + 1):
        grads = {
            name: rounded(rng.normal(size=shape), cell.dtype) for name, shape in SHAPES.items()
        }
        before = {name: subject.get(param) for name, param in params.items()}
        old = {name: moments(optimizer, name) for name in SHAPES if t > 1}
        portable.load_state_dict(optimizer.state_dict())
        params = optimizer.step(
            params, {name: subject.put(g, cell.dtype) for name, g in grads.items()}
        )
        on_host = (
            {name: x.astype(numpy_dtype(cell.dtype)) for name, x in d.items()}
            for d in (before, grads)
        )
        twin = portable.step(*on_host)
        assert optimizer.last_step.fused == must_fuse, "the step fell back to the portable path"
        assert not portable.last_step.fused

        for name in SHAPES:
            got, state = subject.get(params[name]), moments(optimizer, name)
            start = old.get(name) or {part: np.zeros_like(x) for part, x in state.items()}
            expected, expected_state = reference(optimizer, before[name], grads[name], start, t)
            change = np.abs(expected - before[name])
            allowed = slack * (change + change.mean()) + 1e-7 * (cell.dtype == "float16")
            allowed += (
                SPACING[cell.dtype] * np.maximum(np.abs(expected), np.abs(before[name])) * 1.5
            )
            if is_corrected:  # The correction is about ten times the rounding error of a step.
                allowed += 30 * max(slack, 2e-5) * change.mean()
            else:
                assert np.all(np.abs(got - expected) <= allowed), f"{name} after step {t}"
            for part, x in state.items():
                scale = (
                    np.sqrt if np.all(expected_state[part] >= 0) and np.all(x >= 0) else np.array
                )
                error = worst_window(scale(x), scale(expected_state[part]))
                assert error <= ROUNDING[cell.format], f"{part} of {name}"

            # Both round with the same noise, so they differ only where a rounding was a near tie.
            assert np.mean(np.abs(got - np.float64(twin[name])) > 0.5 * allowed) < 0.1
            for part, x in moments(portable, name, np.float64).items():
                assert np.mean(~np.isclose(state[part], x, rtol=1e-3, atol=1e-7)) < 0.1, (
                    f"{part} of {name}"
                )


def test_muons_default_iteration_is_near_the_oracles(subject, rng):
    """In bfloat16, as on a GPU, it is off by about 0.02. Two tensors make a batch."""
    optimizer, grads = subject.optimizer(ss.Muon, lr=1.0), rng.normal(size=(2, 48, 130))
    params = [subject.put(np.zeros_like(grad)) for grad in grads]
    for got, grad in zip(optimizer.step(params, list(map(subject.put, grads))), grads):
        expected, _ = reference(optimizer, 0 * grad, grad, {"m": 0}, 1)
        limit = 1e-4 if subject.device.kind == "cpu" else 0.05
        assert relative_error(subject.get(got), expected) < limit


@pytest.mark.basic(format="int4")
@pytest.mark.parametrize("format", FORMATS)
def test_decay_comes_before_the_update(subject, format):
    _, got = subject.train(
        np.full(300, 2.0), [np.ones(300)], lr=0.1, weight_decay=0.5, state=format
    )
    np.testing.assert_allclose(got, 2.0 * (1 - 0.1 * 0.5) - 0.1, rtol=1e-6)


def test_a_skipped_parameter_has_its_own_bias_correction(subject, rng):
    optimizer, grads = subject.optimizer(), rng.normal(size=(6, 300))
    params = {"always": subject.put(np.zeros(300)), "half": subject.put(np.zeros(300))}
    for t, grad in enumerate(grads):
        given = {"always": subject.put(grad), "half": subject.put(grad) if t % 2 else None}
        params = optimizer.step(params, given)
    assert relative_error(subject.get(params["always"]), oracle.trained(0, grads)) < 1e-5
    assert relative_error(subject.get(params["half"]), oracle.trained(0, grads[1::2])) < 1e-5


@pytest.mark.parametrize("format", FORMATS)
def test_a_resumed_run_is_equal_to_the_bit(subject, format, rng, tmp_path):
    grads = rng.normal(size=(4, 700))
    _, expected = subject.train(np.ones(700), grads, state=format)
    first, halfway = subject.train(np.ones(700), grads[:2], state=format)
    first.save(tmp_path / "state.safetensors")
    second, param = subject.optimizer(state=format), subject.put(halfway)
    second.load(tmp_path / "state.safetensors")
    for grad in grads[2:]:
        param = second.step(param, subject.put(grad))
    np.testing.assert_array_equal(subject.get(param), expected)
