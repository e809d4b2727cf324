"""An unsafe format warns once per optimizer and cause, and only if some parameter is stored in it."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import slimstep as ss
import slimstep.jax
import slimstep.optim

SHAPE = (64, 64)
INT4 = {"state": "int4", "backend": "portable"}  # It compiles nothing.
UNSAFE = [
    ("Lion", {}),
    ("AdEMAMix", {}),
    ("Muon", {}),
    ("SGD", {"momentum": 0.99}),
    ("RMSprop", {"momentum": 0.99}),
    ("AdamW", {"betas": (0.99, 0.999)}),
    ("LAMB", {"betas": (0.9, 0.8)}),
]
SAFE = [
    ("Lion", {"state": "int8"}),
    ("Lion", {"min_size": 4097}),
    ("Lion", {"state": lambda name, param: "bf16"}),
    ("SGD", {"momentum": 0.9}),
    ("AdamW", {"betas": (0.95, 0.95)}),
]


@contextlib.contextmanager
def expect_warnings(count):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(it.message) for it in caught if it.category is ss.SlimstepWarning]
    assert len(messages) == count
    assert all("int4 state is unsafe" in it and 'Use state="int8"' in it for it in messages)


def step(optimizer, names="ab"):
    params = {name: np.ones(SHAPE, "float32") for name in names}
    optimizer.step(params, {name: np.ones(SHAPE, "float32") for name in names})


def run_plain(name, options):
    optimizer = getattr(ss, name)(**options)
    step(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    step(optimizer, "abc")


def run_torch(name, options, in_backward=False):
    params = [torch.ones(SHAPE, requires_grad=True) for _ in range(2)]
    optimizer = getattr(slimstep.optim, name)([{"params": [it]} for it in params], **options)
    with optimizer.step_in_backward() if in_backward else contextlib.nullcontext():
        for _ in range(2):
            sum(it.sum() for it in params).backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())


def run_in_backward(name, options):
    run_torch(name, options, in_backward=True)


def run_optax(name, options):
    transformation = slimstep.jax.from_rule(getattr(ss, name).rule, 1e-3, **options)
    for _ in range(2):
        transformation.init({"a": jnp.ones(SHAPE), "b": jnp.ones(SHAPE)})


front_ends = pytest.mark.parametrize("run", [run_plain, run_torch, run_in_backward, run_optax])


@front_ends
@pytest.mark.parametrize(("name", "options"), UNSAFE)
def test_an_unsafe_format_warns_once(run, name, options):
    with expect_warnings(1):
        run(name, {**INT4, **options})


@front_ends
@pytest.mark.parametrize(("name", "options"), SAFE)
def test_a_safe_or_unused_format_does_not_warn(run, name, options):
    with expect_warnings(0):
        run(name, {**INT4, **options})


def test_each_optimizer_warns():
    with expect_warnings(2):
        for _ in range(2):
            step(ss.Lion(state="int4"))


def test_a_later_change_warns_once_for_each_cause():
    optimizer, param = ss.AdamW4bit(), np.ones(SHAPE, "float32")
    for betas, count in ((0.9, 0.99), 0), ((0.98, 0.99), 1), ((0.9, 0.5), 1), ((0.99, 0.99), 0):
        optimizer.betas = betas
        with expect_warnings(count):
            optimizer.step(param, np.ones_like(param))


def test_an_injected_learning_rate_does_not_repeat_the_warning():
    inject = optax.inject_hyperparams(slimstep.jax.lion, static_args=("state",))
    transformation, param = inject(1e-4, state="int4"), jnp.ones(SHAPE)
    with expect_warnings(1):
        jax.eval_shape(transformation.update, param, transformation.init(param), param)


@pytest.mark.parametrize(
    ("name", "options", "count"),
    [
        ("Adamax", {}, 1),
        ("Adadelta", {}, 1),
        ("NAdam", {"betas": (0.99, 0.999)}, 1),
        ("Adafactor", {"momentum": 0.99}, 1),
        ("Adafactor", {"momentum": 0.9}, 0),
        ("ScheduleFreeAdamW", {}, 0),
    ],
)
def test_the_other_rules(name, options, count):
    with expect_warnings(count):
        getattr(ss, name)(**INT4, **options).step(*np.ones((2, *SHAPE), "f"))
