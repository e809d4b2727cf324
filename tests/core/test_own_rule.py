"""Rules that users write."""

import math

import numpy as np
import pytest

import slimstep as ss


def optimizer_for(direction, **options):
    def update(xp, param, grad, state, h):
        return param - direction(xp, grad, h), {"m": grad}

    rule = ss.Rule(
        "mine", update, states={"m": ss.State("average")}, defaults={"lr": 0.5, "flag": True}
    )
    return type("Mine", (ss.Optimizer,), {"rule": rule})(min_size=0, **options)


@pytest.mark.parametrize("backend", ["numpy", "portable"])
@pytest.mark.parametrize("offset", [0.25, 0.0, -1.0, math.nan, math.inf])
def test_an_offset_reaches_the_rule_and_cannot_spoil_its_state(offset, backend, grad):
    def update(xp, param, grad, state, h):
        return param - grad / (xp.sqrt(grad * grad) + h.offset), {"m": grad, "v": grad * grad}

    states = {"m": ss.State("average", relative_to="v"), "v": ss.State("magnitude")}
    rule = ss.Rule("mine", update, states=states, defaults={}, offset=lambda xp, h: offset)
    optimizer = type("Mine", (ss.Optimizer,), {"rule": rule})(
        state="int8", min_size=0, backend=backend
    )
    got = optimizer.step(np.zeros_like(grad), grad)
    added = min(offset, 2.0**64) if offset > 0 else 2.0**-90
    np.testing.assert_allclose(got, -grad / (abs(grad) + added), rtol=1e-6, atol=1e-30)
    error = optimizer.moments()["m"] - grad
    assert np.linalg.norm(error) < 0.05 * np.linalg.norm(grad)


@pytest.fixture
def grad(rng):
    return np.r_[0, rng.standard_normal(1500)].astype("f")


FUSED = {
    "powers": lambda xp, g, h: (
        g**2 + abs(g) ** 0.5 + (1 + g * g) ** -1 + xp.pow(g, 3) + xp.square(g)
    ),
    "selection": lambda xp, g, h: xp.where(
        (g > 0.5) | ~(g >= -1) & (g != 0), xp.sign(g), xp.clip(g, -h.lr, 0.2)
    ),
    "masks": lambda xp, g, h: xp.astype(xp.logical_not(xp.less(g, 0)), g.dtype) * xp.ones_like(g),
    "scalars": lambda xp, g, h: (
        g * xp.exp(-h.lr) / xp.maximum(h.step, 2) + 2**-h.lr + np.float32(2) * g
    ),
    "flags": lambda xp, g, h: xp.where(h.step > 0, g, -g) if h.flag else g * 0,
    "extremes": lambda xp, g, h: (
        xp.minimum(g, 0.1) - xp.maximum(-g, xp.zeros_like(g)) + 1 / (2 - xp.sign(g))
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_what_is_fused_equals_the_portable_path(name, grad):
    fused, portable = optimizer_for(FUSED[name]), optimizer_for(FUSED[name], backend="portable")
    got, expected = (it.step(np.zeros_like(grad), grad) for it in (fused, portable))
    assert fused.last_step.fused
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("direction", "expected", "reason"),
    [
        (lambda xp, g, h: xp.tanh(g), np.tanh, "operation tanh"),
        (lambda xp, g, h: abs(g) ** 0.3, lambda g: abs(g) ** 0.3, "operation pow"),
        (lambda xp, g, h: g if h.lr > 0 else -g, np.array, "branches on a float"),
        (lambda xp, g, h: g * math.sqrt(2 * h.lr), np.array, "`math`"),
    ],
)
def test_what_cannot_be_fused_is_named_once(direction, expected, reason, grad):
    optimizer, param = optimizer_for(direction, state="int8"), np.zeros_like(grad)
    with pytest.warns(ss.SlimstepWarning, match=reason) as caught:
        optimizer.step(param, grad), optimizer.step(param, grad)
    assert len(caught) == 1 and not optimizer.last_step.fused
    np.testing.assert_allclose(param, -2 * expected(grad), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::slimstep.SlimstepWarning")
@pytest.mark.parametrize(
    "direction",
    [
        lambda xp, g, h: g - xp.mean(g),
        lambda xp, g, h: g / g.max(),
        lambda xp, g, h: g / xp.linalg.vector_norm(g),
    ],
)
def test_a_reduction_is_refused_since_it_would_see_only_a_piece(direction, grad):
    with pytest.raises(ValueError, match="elementwise"):
        optimizer_for(direction).step(np.zeros_like(grad), grad)


def test_a_nan_of_the_rules_own_is_masked(grad):
    optimizer = optimizer_for(lambda xp, g, h: g / abs(g))
    with pytest.warns(ss.SlimstepWarning, match="'param' was not finite"):
        got = optimizer.step(np.zeros_like(grad), grad)
    np.testing.assert_array_equal(got, -np.sign(grad))


@pytest.mark.parametrize(
    ("states", "defaults", "message"),
    [
        ({"m": ss.State("average", "v")}, {}, "relative to no magnitude"),
        ({"a b": ss.State("sum")}, {}, "letters and digits"),
        ({"step": ss.State("sum")}, {}, "'step' is reserved"),
        ({}, {"state": 1.0}, "'state' is reserved"),
    ],
)
def test_a_bad_rule_is_refused(states, defaults, message):
    with pytest.raises(ValueError, match=message):
        ss.Rule("bad", print, states=states, defaults=defaults)
