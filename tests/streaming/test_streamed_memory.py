"""What is on the device, how often it is fetched, and that it is never stale."""

import contextlib
import functools
import gc

import pytest
import second_device
import streamed_models as models
import torch
from second_device import DEVICE, counts
from streamed_models import TOKENS, Stack, loss_of, pair

import slimstep.optim as so
from slimstep.optim.streaming.blocks import size_of
from slimstep.optim.streaming.plan import MemoryPlan

pytestmark = pytest.mark.second_device
#: More than the activations of `wide`, and less than half of one of its layers.
ACTIVATIONS = 400_000


def wide(**options):
    return Stack(**{"width": 384, "depth": 8} | options)


def wide_llama():
    return models.llama(hidden_size=192, intermediate_size=512, num_hidden_layers=8)


def measured(model, context=contextlib.nullcontext):
    """The counters after a micro-batch of two tokens, with the peak taken from what is live."""
    second_device.reset_counts()
    tokens = TOKENS[:1, :2].to(DEVICE)
    with context():
        loss = model(tokens) if isinstance(model, Stack) else model(tokens, labels=tokens).loss
    loss.backward()
    return counts()


@pytest.fixture(autouse=True)
def floor():
    """The device's bytes that earlier tests have left."""
    gc.collect()
    gc.freeze()  # The next collection need not look at all of torch and transformers again.
    return counts().live


def checkpointed(model, reentrant):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


CASES = {
    "plain": wide,
    "checkpoints outside": lambda: wide(reentrant=False),
    "reentrant checkpoints outside": lambda: wide(reentrant=True),
    "another order": lambda: wide(order=[5, 1, 7, 0, 2, 3]),
    "frozen": lambda: (
        wide().requires_grad_(False).apply(lambda it: unfreeze(it, torch.nn.Embedding))
    ),
    "llama": wide_llama,
    "checkpoints inside": lambda: checkpointed(wide_llama(), False),
    "reentrant checkpoints inside": lambda: checkpointed(wide_llama(), True),
}


def unfreeze(module, kind):
    if isinstance(module, kind):
        module.requires_grad_()


@pytest.mark.parametrize("case", CASES)
def test_three_blocks_and_two_fetches(case, floor):
    so.stream(model := CASES[case](), DEVICE)
    params = list(model.parameters())
    layer = size_of(getattr(model, "model", model).layers[0].parameters())
    used = size_of(params) - 2 * layer * (case == "another order")
    for is_first in True, False:
        it = measured(model)
        assert it.peak - floor <= 3 * layer + max(p.nbytes for p in params) + ACTIVATIONS
        assert used < it.uploaded <= 2 * used + TOKENS.nbytes
        assert counts().live - floor < layer / 20, "only buffers are left"
        if not is_first:
            assert it.downloaded == size_of(p for p in params if p.grad is not None) + (
                model.embedding.weight.nbytes if isinstance(model, Stack) else 0
            )
            assert it.blocking_copies == 1, "the tokens"
    assert counts().pinned >= MemoryPlan(model).host_bytes


def test_a_weight_that_is_read_from_outside_its_layer_comes_alone():
    so.stream(model := wide(depth=4), DEVICE)
    measured(model)
    before = measured(model).uploaded
    model.register_forward_hook(lambda it, _, loss: loss + it.layers[0].gain.square().sum())
    assert measured(model).uploaded - before < size_of(model.layers[0].parameters()) / 2


@pytest.mark.parametrize("frozen", [False, True])
def test_autocast_keeps_no_casts(frozen, floor):
    model = models.llama(hidden_size=192, intermediate_size=512, num_hidden_layers=16)
    model.model.layers.requires_grad_(not frozen)
    so.stream(model, DEVICE)
    it = measured(model, functools.partial(torch.autocast, DEVICE, torch.bfloat16))
    assert it.peak - floor <= MemoryPlan(model).working_bytes + 2 * ACTIVATIONS


def test_the_next_block_is_on_its_way_in_forward_and_in_backward(floor):
    so.stream(model := wide(order=[5, 1, 7, 0]), DEVICE)
    layer, live = size_of(model.layers[0].parameters()), []
    model.layers[1].norm.register_forward_hook(lambda *_: live.append(counts().live - floor))
    model.layers[7].norm.register_full_backward_hook(lambda *_: live.append(counts().live - floor))
    measured(model)
    assert live[0] < 1.5 * layer, "the order is not known yet"
    measured(model)
    assert min(live[2:]) > 2 * layer


@pytest.mark.parametrize("extra_layers", [0, 2.5, 100])
def test_what_fits_the_budget_stays_until_the_step(extra_layers, floor):
    model = wide()
    layer, total = size_of(model.layers[0].parameters()), size_of(model.parameters())
    budget = MemoryPlan(model).working_bytes + extra_layers * layer
    so.stream(model, DEVICE, budget=budget)
    optimizer = so.SGD(model.parameters(), 0.01)
    with second_device.capped(floor + int(budget) + ACTIVATIONS):
        first, second = measured(model).uploaded, measured(model).uploaded
        optimizer.step()
        assert measured(model).uploaded == first
    assert second <= 2 * max(total - int(extra_layers) * layer, 0) + TOKENS.nbytes


def swap_rows(param):
    param.detach().numpy()[[0, 1]] = param.detach().numpy()[[1, 0]]


def fused_step(model):
    loss_of(model).backward()
    options = {"fused": True} if model.embedding.weight.is_cpu else {"foreach": False}
    torch.optim.SGD(model.parameters(), 0.1, **options).step()


EDITS = {
    "data in place": lambda it: it.layers[1].down.weight.data.mul_(2),
    "data replaced": lambda it: setattr(p := it.layers[1].gain, "data", p.data + 1),
    "new parameter": lambda it: setattr(
        it.layers[1], "gain", torch.nn.Parameter(it.layers[0].gain * 2)
    ),
    "load": lambda it: it.load_state_dict({k: v * 2 for k, v in it.state_dict().items()}),
    "assign": lambda it: it.load_state_dict(
        {k: v * 2 for k, v in it.state_dict().items()}, assign=True
    ),
    "dtype": lambda it: it.to(DEVICE, torch.float64),
    "fused step": fused_step,
}


@pytest.mark.parametrize("budget", [None, 1e9])
@pytest.mark.parametrize("edit", EDITS)
def test_no_copy_is_stale(edit, budget):
    both = pair(Stack, budget=budget)
    graphs = [loss_of(it) for it in both]  # They keep the pass open.
    for model in both:
        EDITS[edit](model)
    torch.testing.assert_close(*(losses := [loss_of(it) for it in both]))
    assert losses[0].item() != graphs[0].item()
    assert all(it.is_cpu for it in both[1].parameters())


def test_a_write_through_numpy_that_keeps_every_value_shows():
    resident, streamed = pair(Stack, budget=1e9)
    before = loss_of(streamed).item()
    swap_rows(streamed.layers[1].up.weight)
    resident.load_state_dict(streamed.state_dict())
    assert loss_of(streamed).item() == pytest.approx(loss_of(resident).item()) != before


@pytest.mark.parametrize("kind", ["schedule-free", "ema"])
def test_averaged_weights_reach_resident_blocks(kind):
    resident, streamed = pair(Stack, budget=1e9)
    if kind == "ema":
        optimizer = so.AdamW(streamed.parameters(), 0.05, ema=0.5)
    else:
        optimizer = so.ScheduleFreeAdamW(streamed.parameters(), 0.05)
    models.train(streamed, optimizer)
    before = loss_of(streamed).item()
    with optimizer.ema_weights() if kind == "ema" else contextlib.nullcontext(optimizer.eval()):
        resident.load_state_dict(streamed.state_dict())
        assert loss_of(streamed).item() == pytest.approx(loss_of(resident).item()) != before


@pytest.mark.parametrize("how", ["remove", "drop"])
def test_everything_is_freed(how, floor):
    pinned, model = counts().pinned, wide(depth=3)
    gc.disable()
    try:
        streaming = so.stream(model, DEVICE, budget=1e9)
        measured(model)
        assert counts().live - floor > size_of(model.parameters())
        if how == "remove":
            streaming.remove()
            assert type(model) is Stack and loss_of(model, "cpu").isfinite()
        else:
            del model
        assert (counts().live, counts().pinned) == (floor, pinned)
    finally:
        gc.enable()
    streaming.remove()
