"""The weights' average and the gradient store, through sharded checkpoints."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ranks import Model, assert_near, checkpoint, cut, ranks, restore, step, train, whole

import slimstep.optim as slim

SHAPES = [(5, 300), (1, 512), (31, 15), (601,), (3,)]


def averaged(model, optimizer):
    """The average minus the weights."""
    weights = whole(model)
    with optimizer.ema_weights():
        return [average - weight for average, weight in zip(whole(model), weights)]


@ranks(2)
@pytest.mark.parametrize(
    ("saved", "loaded", "form"),
    [
        ("fsdp", "fsdp", "sharded"),
        ("fsdp", "whole", "flattened"),
        ("whole", "fsdp", "sharded"),
        ("columns", "columns", "sharded"),
        ("columns", "fsdp", "full"),
    ],
)
def test_the_average_resumes(saved, loaded, form):
    def make(how, ema):
        model = cut(Model(SHAPES), how)
        return model, slim.AdamW8bit(model.parameters(), 0.1, ema=ema, min_size=100)

    source, (model, optimizer) = make(saved, 0.75), make(loaded, 0.5)
    step(*source, range(4))
    if form == "full":
        optimizer.load_state_dict(checkpoint(*source, full_state_dict=True)["optimizer"])
    else:
        options, folder = (
            {"flatten_optimizer_state_dict": form == "flattened"},
            f"ema-{saved}-{form}",
        )
        dcp.save(checkpoint(*source, **options), checkpoint_id=folder)
        dcp.load(state := checkpoint(model, optimizer, **options), checkpoint_id=folder)
        restore(model, optimizer, state, **options)
    assert optimizer.param_groups[0]["ema"] == 0.75
    assert_near(averaged(model, optimizer), averaged(*source), 0 if saved == loaded else 2e-3)


@ranks(2)
def test_an_optimizer_with_a_store_resumes_to_the_bit():
    """`get_state_dict` first takes a step of its own, with gradients that it assigns."""

    def make():
        model = cut(Model(SHAPES), "fsdp")
        return model, slim.AdamW8bit(model.parameters(), 0.1, gradients="int8", min_size=100)

    source, target = make(), make()
    train(*source, range(3)), source[1].zero_grad()
    dcp.save(checkpoint(*source), checkpoint_id="store")
    dcp.load(state := checkpoint(*target), checkpoint_id="store")
    restore(*target, state)
    assert target[1].step_count == 3
    assert_near(train(*target, [7, 8]), train(*source, [7, 8]), 0)
    assert all(map(torch.equal, whole(target[0]), whole(source[0])))
