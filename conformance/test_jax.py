"""`slimstep.jax` under jit, against the float64 oracle. Only `--backend jax` runs these."""

import importlib

import numpy as np
import pytest

from slimstep.conformance import oracle, test_rules
from slimstep.conformance.subject import SPACING, relative_error, rounded
from slimstep.conformance.test_rules import (
    ROUNDING,
    STEPS,
    assert_sum_follows_the_oracle,
    has_corrected_momentum,
    reference,
    summed_options,
    worst_window,
)
from slimstep.core.rules.hyperparameters import default_hyperparameters, split_hyperparameters
from slimstep.core.rules.rule import static_for

pytestmark = pytest.mark.jax

SHAPE = (37, 117)
#: optax's arguments, and the hyperparameters with which the oracle's rule of that name is the same.
_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}
FUNCTIONS = {
    "adamw": ({"weight_decay": 0.3}, _ADAM | {"weight_decay": 0.3}),
    "lamb": ({"eps": 1e-8}, _ADAM),
    "adamax": ({}, _ADAM),
    "sgd": ({"momentum": 0.9}, {"momentum": 0.9, "dampening": 0, "weight_decay": 0, "nesterov": 0}),
}


def cells(rule, quick):
    return [it for it in test_rules.cells(rule, quick) if it.format != "sparse"]


@pytest.fixture
def jax():
    return importlib.import_module("jax")


@pytest.fixture
def slim():
    return importlib.import_module("slimstep.jax")


def test_from_rule(subject, cell, rng, jax, slim):
    """Each step is the oracle's, from the moments that the state decodes to.

    Where the weights are corrected for rounding, the oracle judges their sum over many steps.
    """
    rule, options = cell.kind.rule, dict(cell.options)
    if "ns_dtype" in rule.defaults and cell.dtype != "float64":
        options["ns_dtype"] = "float32"
    is_corrected = has_corrected_momentum(cell)
    if is_corrected:
        options = summed_options(cell)
    plain = cell.kind(**options)
    hyper = split_hyperparameters(rule, default_hyperparameters(rule) | options)
    states = static_for(rule, hyper.static, SHAPE).states
    tx = slim.from_rule(rule, options.pop("lr", None), state=cell.format, min_size=0, **options)
    decode = importlib.import_module("slimstep.jax.storage").decode

    @jax.jit
    def step(param, state, grad):
        update, state = tx.update(grad, state, param)
        moments = decode(states, state.inner.arrays, state.inner.offset, param)
        return (param + update).astype(param.dtype), state, moments

    with jax.enable_x64(cell.dtype == "float64"):
        param, old = subject.put(rng.normal(size=SHAPE), cell.dtype), {}
        state = tx.init(param)
        for t in range(1, STEPS.get(cell.case, 3) + 1):
            before, grad = subject.get(param), rounded(rng.normal(size=SHAPE), cell.dtype)
            param, state, moments = step(param, state, subject.put(grad, cell.dtype))
            new = {name: subject.get(x) for name, x in moments.items()}
            old = old or {name: np.zeros_like(x) for name, x in new.items()}
            expected, expected_state = reference(plain, before, grad, old, t)
            # Under jit, arithmetic on the step count is in float32.
            change, size = np.abs(expected - before), np.maximum(np.abs(expected), np.abs(before))
            allowed = (1e-3 if rule.matrix else 1e-4) * (change + change.mean())
            allowed += 1.5 * SPACING[cell.dtype] * size + 1e-7 * (cell.dtype == "float16")
            allowed += 0.5 * SPACING[cell.dtype] * change  # The update has the gradient's dtype.
            is_near = np.all(np.abs(subject.get(param) - expected) <= allowed)
            assert is_near or is_corrected, f"after step {t}"
            for name, x in new.items():
                is_square = np.all(expected_state[name] >= 0) and np.all(x >= 0)
                pair = [np.sqrt(it) if is_square else it for it in (x, expected_state[name])]
                assert worst_window(*pair) <= ROUNDING[cell.format], f"{name} after step {t}"
            old = new
        if is_corrected:

            def advance(param, grad):
                nonlocal state
                param, state, _ = step(param, state, grad)
                return param

            state = tx.init(param)
            assert_sum_follows_the_oracle(subject, cell, rng, advance, SHAPE)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_optaxs_functions(subject, name, rng, jax, slim):
    """The first parameter has int8 state, and is large enough to be fused. The second has float32."""
    arguments, hyper = FUNCTIONS[name]
    tx, shapes = getattr(slim, name)(0.05, **arguments), [(64, 256), (3, 5)]
    weights = [rounded(rng.normal(size=it), "float32") for it in shapes]
    moments = [{"m": 0.0, "v": 0.0}] * 2
    state, update = tx.init(list(map(subject.put, weights))), jax.jit(tx.update)
    for t in range(1, 5):
        grads = [rounded(rng.normal(size=it), "float32") for it in shapes]
        updates, state = update(
            list(map(subject.put, grads)), state, list(map(subject.put, weights))
        )
        for at, limit in enumerate((0.02, 1e-4)):
            h = {"lr": 0.05, **hyper}
            new, moments[at] = oracle.step(name, weights[at], grads[at], moments[at], t, h)
            assert relative_error(subject.get(updates[at]), new - weights[at]) < limit
            weights[at] = new
