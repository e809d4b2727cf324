"""With float32 state, each optimizer equals torch's or optax's to rounding."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import slimstep as ss
import slimstep.optim

pytestmark = pytest.mark.slow

DECAY = {"weight_decay": 0.1}


@pytest.fixture
def problem(rng):
    return rng.standard_normal((20, 30), "f"), rng.standard_normal((25, 20, 30), "f")


def in_torch(kind, start, grads, **options):
    param = torch.nn.Parameter(torch.tensor(start))
    optimizer = kind([param], **options)
    for grad in grads:
        param.grad = torch.tensor(grad)
        optimizer.step()
    return param.detach().numpy()


def in_numpy(kind, start, grads, **options):
    param, optimizer = start.copy(), kind(**options)
    for grad in grads:
        optimizer.step(param, grad)
    return param


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {}),
        (
            "AdamW",
            {
                "lr": 0.1,
                "weight_decay": 0.5,
                "amsgrad": True,
                "maximize": True,
                "betas": (0.0, 0.9),
            },
        ),
        ("Adam", {}),
        ("Adam", DECAY),
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, **DECAY}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("RMSprop", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5, **DECAY}),
        ("Adagrad", {}),
        ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 2.0, **DECAY}),
    ],
    ids=str,
)
def test_against_torch(problem, name, options):
    expected = in_torch(getattr(torch.optim, name), *problem, **options)
    for got in (
        in_torch(getattr(slimstep.optim, name), *problem, **options),
        in_numpy(getattr(ss, name), *problem, **options),
        in_numpy(getattr(ss, name), *problem, **options, backend="portable"),
    ):
        np.testing.assert_allclose(got, expected, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon_against_torch(problem, options):
    """torch orthogonalises in bfloat16, which has under three digits."""
    start = problem[0]
    got, expected = (
        in_torch(kind, *problem, **options) for kind in (slimstep.optim.Muon, torch.optim.Muon)
    )
    assert np.linalg.norm(got - expected) < 0.02 * np.linalg.norm(expected - start)


@pytest.mark.parametrize(
    ("kind", "options", "tx"),
    [
        (ss.Lion, DECAY, optax.lion(1e-4, **DECAY)),
        (ss.LAMB, DECAY, optax.lamb(1e-3, **DECAY)),
        (ss.LARS, DECAY, optax.lars(1.0, **DECAY)),
        (ss.AdEMAMix, DECAY, optax.contrib.ademamix(1e-3, alpha=5.0, **DECAY)),
        # optax corrects Muon's momentum for bias. Without Nesterov that only changes its size.
        (ss.Muon, {"nesterov": False}, optax.contrib.muon(1e-3, nesterov=False, **DECAY)),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_against_optax(problem, kind, options, tx):
    start, grads = problem[0][:, :20].copy(), problem[1][:, :, :20]  # Their shape rules differ.
    expected = jnp.asarray(start)
    state = tx.init(expected)
    for grad in grads:
        update, state = tx.update(jnp.asarray(grad), state, expected)
        expected += update
    np.testing.assert_allclose(
        in_numpy(kind, start, grads, **options), expected, rtol=2e-6, atol=1e-6
    )


def test_clipping_against_torch(problem):
    start, grads = problem
    clipped = [torch.nn.Parameter(torch.tensor(grad)) for grad in grads]
    for param in clipped:
        param.grad = param.data
        torch.nn.utils.clip_grad_norm_(param, 2.0)
    expected = in_torch(torch.optim.SGD, start, [p.grad.numpy() for p in clipped], lr=1.0)
    np.testing.assert_allclose(
        in_numpy(ss.SGD, *problem, lr=1.0, max_grad_norm=2.0), expected, atol=2e-6
    )
