"""slimstep.jax.from_rule. The conformance suite checks each rule's step against the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from quick_xla import quick_compilation  # noqa: F401

import slimstep as ss
from slimstep.jax import from_rule

pytestmark = pytest.mark.slow


def run(tx, params, grads):
    def step(params, state, grad):
        updates, state = tx.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    step, state = jax.jit(step, donate_argnums=(0, 1)), tx.init(params)
    for grad in grads:
        params, state = step(jax.tree.map(jnp.array, params), state, grad)
    return params, state


def error(got, expected, start=1):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected - start)


def test_schedules_and_injected_hyperparameters_give_optaxs_adamw(rng):
    schedule, start = optax.linear_schedule(0.1, 0.0, 4), {"w": jnp.ones(70), "none": jnp.ones(0)}
    grads = [{"w": it, "none": jnp.ones(0)} for it in rng.standard_normal((3, 70), "f")]
    ours = optax.inject_hyperparams(
        lambda b1: from_rule(ss.AdamW.rule, schedule, betas=(b1, 0.99), weight_decay=schedule)
    )(0.8)
    theirs = optax.adamw(schedule, 0.8, 0.99, weight_decay=schedule)
    assert error(*(run(it, start, grads)[0]["w"] for it in (ours, theirs))) < 1e-5


@pytest.mark.parametrize(("kind", "options"), [(ss.LAMB, {}), (ss.Adafactor, {"momentum": 0.5})])
def test_the_fused_kernel_is_called_and_agrees_with_the_core(rng, kind, options):
    grads, start = rng.standard_normal((3, 130, 131), "f"), jnp.ones((130, 131))
    tx = from_rule(kind.rule, 0.1, **options)
    assert "callback" in jax.jit(tx.update).lower(start, tx.init(start), start).as_text()
    optimizer, expected = kind(0.1, **options, backend="portable"), np.ones((130, 131), "f")
    for grad in grads:
        optimizer.step(expected, grad)
    assert 1e-5 < error(run(tx, start, grads)[0], expected) < 0.02


def test_a_rule_with_no_state_rounds_bfloat16_weights_without_bias():
    ones = jnp.ones(4096, "bfloat16")
    got, _ = run(from_rule(ss.SGD.rule, 1e-4), ones, [ones] * 100)
    assert got.dtype == "bfloat16" and np.float32(got).mean() == pytest.approx(0.99, abs=2e-4)


def test_a_non_finite_gradient_shows_and_an_infinite_weight_stays():
    tx = optax.inject_hyperparams(from_rule)(ss.Adam.rule, 0.5, eps=1.0)
    params, grads = jnp.array([1, 1, 1, -jnp.inf]), jnp.array([1, jnp.nan, 1e30, 1])
    updates, state = jax.jit(tx.update)(grads, tx.init(params), params)
    np.testing.assert_allclose(updates, [-0.25, np.nan, 0, 0], atol=1e-6)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(state))


def test_bad_input():
    tx, params = from_rule(ss.AdamW.rule, 0.1), np.ones(5, "f")
    state = tx.init(params)
    mean = ss.Rule("mean", lambda xp, p, g, s, h: (p - xp.mean(g), {}), states={}, defaults={})
    for call, message in [
        (lambda: tx.update(params, state), "needs the parameters"),
        (lambda: tx.update(params[:3], state, params), r"has shape \(3,\); expected \(5,\)"),
        (lambda: from_rule(ss.AdamW.rule, 0.1, b1=0.9), "no option 'b1'"),
        (lambda: from_rule(ss.AdamW.rule, 0.1, lr=0.9), "the argument learning_rate"),
        (lambda: from_rule(ss.AdamW.rule, 0.1, betas=(0.9, 1.0)), "betas must"),
        (lambda: from_rule(ss.AdamW, 0.1), "must be a slimstep.Rule"),
        (lambda: from_rule(mean, 0.1), "no option 'lr'"),
        (lambda: from_rule(mean, None), "not elementwise"),
        (lambda: from_rule(ss.Muon.rule, 0.1).init(params), "expects a matrix"),
        (lambda: jax.jit(ss.AdamW().step)(params, params), r"use slimstep\.jax"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
