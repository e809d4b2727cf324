"""A streamed model's gradients reach its parameters as any others do."""

import functools
import threading

import pytest
import streamed_models as models
import torch
from second_device import DEVICE
from streamed_models import Stack, assert_same_state, assert_trains_alike, loss_of, pair
from torch import nn
from torch.utils import checkpoint

import slimstep.optim as so
from slimstep.optim.streaming.plan import MemoryPlan

pytestmark = pytest.mark.second_device


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


def gradients(model):
    return [it.grad for it in model.parameters()]


@pytest.mark.parametrize("in_backward", [False, True])
def test_our_optimizer_steps_as_it_does_for_a_model_on_the_host(in_backward):
    """The second device computes with the CPU's kernels, so the bits are the same."""
    plain, streamed = pair(lambda: Stack(width=64), resident_on="cpu")
    for model, device in (plain, "cpu"), (streamed, DEVICE):
        options = {} if in_backward else {"gradients": "int8", "max_grad_norm": 0.5}
        optimizer = so.AdamW4bit(model.named_parameters(), 0.01, min_size=1024, **options)
        if in_backward:
            optimizer.step_in_backward()
        models.train(model, optimizer, device, micro_batches=1 if in_backward else 3)
        assert optimizer.step_count == 2
    assert_same_state(streamed, plain, rtol=0, atol=0)


def test_backward_goes_on_while_the_host_takes_a_gradient_but_not_far():
    so.stream(model := Stack(depth=8), DEVICE)
    is_held, went_on, finished, seen = threading.Event(), threading.Event(), threading.Event(), []

    def hold_the_host(_):
        is_held.set()
        seen.extend([went_on.wait(10), finished.wait(0.2)])

    def go_on(*_):
        if is_held.wait(10):
            went_on.set()

    model.layers[7].gain.register_post_accumulate_grad_hook(hold_the_host)
    model.layers[6].norm.register_full_backward_hook(go_on)
    model.layers[0].norm.register_full_backward_hook(lambda *_: finished.set())
    loss_of(model).backward()
    assert seen == [True, False] and finished.is_set()


def test_hooks_see_each_gradient_once_and_may_keep_or_change_it():
    both, kept = pair(Stack), ([], [])
    for model, seen in zip(both, kept):
        for param in model.parameters():
            param.register_hook(lambda grad, seen=seen: seen.append(grad) or grad * 2)
        for _ in range(2):
            loss_of(model).backward()
    assert_close(*map(gradients, both))
    assert_close(*(sorted(it.norm().item() for it in seen) for seen in kept))


def test_grad_second_derivatives_and_a_retained_graph():
    results = []
    for model in pair(functools.partial(Stack, depth=2)):
        params, loss = list(model.parameters()), loss_of(model)
        first = torch.autograd.grad(loss, params, retain_graph=True)
        assert gradients(model) == [None] * len(params)
        again = torch.autograd.grad(loss, params, create_graph=True)
        sum(it.square().sum().cpu() for it in again).backward()
        results.append([first, gradients(model)])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-4, atol=1e-4)


def test_two_forward_passes_before_one_backward_and_a_loss_from_inside_a_block():
    both = pair(Stack)
    for model in both:
        inner = []
        model.layers[2].up.register_forward_hook(lambda *it, inner=inner: inner.append(it[2]))
        first, _ = loss_of(model), loss_of(model)
        with torch.no_grad():
            loss_of(model)
        (first + inner[1].square().mean()).backward()
    assert_close(*map(gradients, both))


@pytest.mark.parametrize("where", ["outside", "inside"])
def test_selective_checkpoints(where):
    contexts = functools.partial(
        checkpoint.create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    run = functools.partial(checkpoint.checkpoint, use_reentrant=False, context_fn=contexts)

    class Outside(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            return run(self.layer if where == "outside" else self.layer.forward, x)

    torch.manual_seed(0)
    resident, streamed = Stack(), Stack()
    streamed.load_state_dict(resident.state_dict())
    layers = list(streamed.layers)
    for model in resident, streamed:
        model.layers = nn.ModuleList(map(Outside, model.layers))
    so.stream(streamed, DEVICE, blocks=layers if where == "outside" else None)
    assert_trains_alike(resident.to(DEVICE), streamed)


@pytest.mark.parametrize(
    "context", [torch.autograd.graph.save_on_cpu, lambda: torch.autograd.set_detect_anomaly(True)]
)
def test_under_autograds_other_modes(context):
    both = pair(Stack)
    for model in both:
        with context():
            loss_of(model).backward()
    assert_close(*map(gradients, both))


def test_a_tensor_larger_than_the_pinned_buffers(monkeypatch):
    monkeypatch.setattr("slimstep.optim.streaming.plan._MOST_UPLOAD_BYTES", 512)
    monkeypatch.setattr("slimstep.optim.streaming.plan._MOST_DOWNLOAD_BYTES", 2048)
    resident, streamed = pair(lambda: Stack(width=33, depth=2))
    assert MemoryPlan(streamed).host_bytes == 4 * 512 + 2048
    assert_trains_alike(resident, streamed)


def test_parameters_of_every_layout():
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            shaped = [
                torch.randn(()),
                torch.randn(0, 3),
                torch.randn(5, 3).T,
                torch.randn(3, 10)[:, ::2],
            ]
            self.floats = nn.ParameterList([*shaped, torch.randn(3).bfloat16()])
            self.count = nn.Parameter(torch.tensor([2, 3]), requires_grad=False)
            self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)

        def forward(self, x):
            total = sum(it.sum() + (it * it).sum() for it in self.floats)
            return total * self.count.sum() + self.conv(x).square().sum()

    both = pair(Odd, budget=1e6)
    for model in both:
        model(torch.ones(1, 2, 3, 3, device=DEVICE)).backward()
    assert_close(*map(gradients, both))


@pytest.mark.parametrize("changed", ["weight", "activation"])
def test_a_change_between_forward_and_backward_is_refused_as_in_torch(changed):
    so.stream(model := Stack(), DEVICE)
    inputs = []
    model.layers[1].up.register_forward_pre_hook(lambda _, args: inputs.extend(args))
    loss = loss_of(model)
    with torch.no_grad():
        (model.layers[1].up.weight if changed == "weight" else inputs[0]).add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
