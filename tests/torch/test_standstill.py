"""Training does not stand still in silence under a scheduler that writes lr=0."""

import copy

import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import LambdaLR

import slimstep as ss
import slimstep.optim as slim


def train(optimizer, scheduler, steps):
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = 1e-5 * torch.randn(param.shape, generator=generator)
        optimizer.step(), scheduler.step()


@pytest.mark.parametrize("lr", [0.1, torch.tensor(0.1)])
@pytest.mark.parametrize("schedule", [lambda step: 0.0, lambda step: max(0, 1 - step / 3)])
def test_a_learning_rate_that_stays_zero_is_reported_once(schedule, lr):
    optimizer = slim.SGD([torch.ones(2)], copy.copy(lr))
    with pytest.warns(ss.SlimstepWarning, match="stands still") as caught:
        train(optimizer, LambdaLR(optimizer, schedule), 30)
    assert len(caught) == 1


def test_so_it_is_for_plain_arrays():
    optimizer, weights = ss.SGD(0.0), np.ones(2, "f")
    with pytest.warns(ss.SlimstepWarning, match="stands still"):
        for _ in range(10):
            optimizer.step(weights, weights)


def test_a_warm_up_from_zero_beside_a_frozen_group_is_not():
    frozen, trained = torch.ones(2), torch.ones(2)
    optimizer = slim.SGD([{"params": [frozen], "lr": 0.0}, {"params": [trained]}], 1e3)
    train(optimizer, LambdaLR(optimizer, lambda step: step / 30), 30)
    assert (frozen == 1).all() and (trained != 1).all()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.5, "warmup_init": True, "beta1": 0.5}])
def test_adafactor_under_transformers_schedule_takes_its_steps(options):
    from transformers.optimization import Adafactor, AdafactorSchedule

    torch.manual_seed(0)
    start, results = [torch.randn(6, 8), torch.randn(8)], []
    for kind in (slim.Adafactor, Adafactor):
        optimizer = kind(params := copy.deepcopy(start), lr=None, **options)
        train(optimizer, scheduler := AdafactorSchedule(optimizer), 12)
        moved = torch.cat([(a - b).flatten() for a, b in zip(params, start)])
        results.append((moved, float(scheduler.get_last_lr()[0])))
    (got, logged), (expected, their_logged) = results
    assert (got - expected).norm() < 0.01 * expected.norm()
    assert logged == pytest.approx(their_logged, rel=0.02)


@pytest.mark.slow
def test_that_schedule_refuses_an_adafactor_that_needs_its_lr():
    from transformers.optimization import AdafactorSchedule

    optimizer = slim.Adafactor([torch.ones(2)], lr=1e-3)
    with pytest.raises(ValueError, match="pass lr=None"):
        train(optimizer, AdafactorSchedule(optimizer), 1)
