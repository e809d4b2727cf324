"""A format's name gives each state that format, or the next wider one that it needs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.jax
import slimstep.optim
from slimstep.conformance.subject import relative_error

SHAPE = (64, 256)
PORTABLE = {"backend": "portable"}  # It compiles nothing.
#: The bits of all states together, under "int4" and under "int2".
BITS = [
    ("AdamW", {}, 8, 6),
    ("AdamW", {"betas": (0.95, 0.95)}, 8, 6),
    ("AdamW", {"betas": (0.97, 0.999)}, 8, 8),
    ("AdamW", {"betas": (0.99, 0.999)}, 12, 12),
    ("AdamW", {"betas": (0.9, 0.8)}, 16, 16),
    ("AdamW", {"cautious": True}, 8, 8),
    ("AdamW", {"amsgrad": True}, 20, 18),
    ("NAdam", {}, 8, 8),
    ("RAdam", {}, 8, 6),
    ("LAMB", {}, 8, 8),
    ("Adamax", {}, 12, 10),
    ("AdEMAMix", {}, 20, 18),
    ("SGD", {"momentum": 0.9}, 4, 2),
    ("SGD", {"momentum": 0.99}, 8, 8),
    ("LARS", {}, 4, 2),
    ("RMSprop", {"momentum": 0.9, "centered": True}, 12, 10),
    ("Adafactor", {"momentum": 0.9}, 4, 2),
    ("Adagrad", {}, 4, 4),
    ("Adadelta", {}, 24, 24),
    ("Lion", {}, 8, 8),
    ("Muon", {}, 8, 8),
    ("ScheduleFreeAdamW", {}, 20, 20),
]


def step(optimizer):
    optimizer.step(np.ones(SHAPE, "float32"), np.ones(SHAPE, "float32"))
    return optimizer


def bits(nbytes):
    """For each parameter, less the scales, which take under two bits."""
    return 8 * nbytes // np.prod(SHAPE) // 2 * 2


@pytest.mark.parametrize(("name", "options", "int4", "int2"), BITS)
def test_each_state_gets_the_bits_that_it_needs(name, options, int4, int2):
    for state, expected in ("int4", int4), ("int2", int2):
        optimizer = getattr(ss, name)(state=state, **options, **PORTABLE)
        estimate = optimizer.estimate_memory(np.ones(SHAPE, "float32"))
        assert bits(step(optimizer).memory_usage()) == expected
        assert estimate.state == optimizer.memory_usage()
        tx = slimstep.jax.from_rule(optimizer.rule, 1e-3, state=state, **options)
        leaves = jax.tree.leaves(jax.eval_shape(tx.init, jnp.ones(SHAPE)))
        assert bits(sum(x.size * x.dtype.itemsize for x in leaves)) == expected


def test_adamw2bit_takes_under_085_bytes_a_parameter():
    param = torch.ones(SHAPE, requires_grad=True)
    param.grad = torch.ones(SHAPE)
    optimizer = slimstep.optim.AdamW2bit([param], **PORTABLE)
    optimizer.step()
    assert optimizer.memory_usage() == step(ss.AdamW2bit(**PORTABLE)).memory_usage()
    assert optimizer.memory_usage() / param.numel() == 0.84375


def test_a_dict_is_obeyed_literally_and_the_states_that_it_leaves_out_are_not():
    assert bits(step(ss.Lion(state={"m": "int4"}, **PORTABLE)).memory_usage()) == 4
    optimizer = ss.AdamW2bit(state={"v": "int8"}, betas=(0.99, 0.999), **PORTABLE)
    assert bits(step(optimizer).memory_usage()) == 16
    with pytest.raises(ValueError, match="'v': 'int2', but a magnitude needs at least int4"):
        step(ss.AdamW(state={"v": "int2"}))


def test_the_format_follows_a_changed_hyperparameter():
    optimizer = ss.AdamW2bit(**PORTABLE)
    for beta1, expected in (0.9, 6), (0.99, 12), (0.97, 8), (0.85, 6):
        optimizer.betas = beta1, 0.999
        assert bits(step(optimizer).memory_usage()) == expected


def test_stored_int4_state_is_widened_where_the_name_now_means_more():
    old = step(ss.Lion(state={"m": "int4"}, **PORTABLE))
    new = ss.Lion(state="int4", **PORTABLE)
    new.load_state_dict(old.state_dict())
    np.testing.assert_allclose(step(new).moments()["m"], step(old).moments()["m"], rtol=0.02)
    assert bits(new.memory_usage()) == 8


def test_a_resume_keeps_the_format_that_the_checkpoints_hyperparameters_need():
    """It must not pass through the narrower one that the constructor's would have."""
    grad = np.random.default_rng(0).standard_normal(SHAPE, "float32")
    param = torch.zeros(SHAPE, requires_grad=True)
    param.grad = torch.from_numpy(grad)
    for kind, arguments, operands in (
        (ss.AdamW2bit, (), (0 * grad, grad)),
        (slimstep.optim.AdamW2bit, ([param],), ()),
    ):
        old, new = kind(*arguments, betas=(0.99, 0.999), **PORTABLE), kind(*arguments, **PORTABLE)
        old.step(*operands), old.step(*operands)
        new.load_state_dict(old.state_dict())
        assert new.memory_usage() == old.memory_usage()
        moments = [it.moments(*arguments and [param])["m"] for it in (old, new)]
        np.testing.assert_array_equal(*moments)


def heavy_ball(xp, param, grad, state, h):
    m = h.beta * state["m"] + grad
    return param - h.lr * m, {"m": m}


HEAVY_BALL = ss.Rule(
    "heavy_ball",
    heavy_ball,
    states={"m": ss.State("average")},
    defaults={"lr": 0.1, "beta": 0.8},
    decays=lambda h: {"m": h.beta},
    linear_in={"m": lambda xp, param, grad, state, h: h.lr * state["m"]},
)


def test_a_rule_of_ones_own_gets_two_bits_if_it_declares_that_it_is_linear():
    grads = np.random.default_rng(0).standard_normal((10, *SHAPE), "float32")
    optimizer = type("HeavyBall", (ss.Optimizer,), {"rule": HEAVY_BALL})(state="int2")
    param = np.zeros(SHAPE, "float32")
    for grad in [*grads, *[0 * grads[0]] * 22]:
        param = optimizer.step(param, grad)
    assert bits(optimizer.memory_usage()) == 2 and optimizer.last_step.fused
    assert relative_error(param, -0.5 * grads.sum(axis=0)) < 1e-5

    undeclared = {"rule": dataclasses.replace(HEAVY_BALL, linear_in={})}
    optimizer = type("Undeclared", (ss.Optimizer,), undeclared)(state="int2", **PORTABLE)
    assert bits(step(optimizer).memory_usage()) == 4
    with pytest.raises(ValueError, match=r"`linear_in` has 'm'; expected .* an entry in `decays`"):
        dataclasses.replace(HEAVY_BALL, decays=None)


def test_the_average_of_the_weights_sees_their_corrections():
    optimizer, param = ss.AdamW2bit(ema=0.9), np.zeros(SHAPE, "float32")
    expected = param.copy()
    for grad in np.random.default_rng(0).standard_normal((5, *SHAPE), "float32"):
        param = optimizer.step(param, grad)
        expected += 0.1 * (param - expected)
    assert relative_error(param + optimizer.moments()["param_ema"], expected) < 0.01
