"""Errors in the middle of a pass, and what `stream` refuses."""

import contextlib
import copy
import errno
import os

import pytest
import second_device
import torch
from second_device import DEVICE, counts
from streamed_models import Stack, assert_same_state, assert_trains_alike, loss_of, pair
from torch import nn

import slimstep.optim as so
from slimstep.optim.streaming import host, is_streamed, streaming_of

on_device = pytest.mark.second_device


def fail(kind):
    def hook(*_):
        raise kind("planted")

    return hook


FAULTS = {
    "forward": lambda it, hook: it.up.register_forward_hook(hook),
    "backward on the device": lambda it, hook: it.norm.register_full_backward_hook(hook),
    "backward on the host": lambda it, hook: it.up.weight.register_post_accumulate_grad_hook(hook),
}


def assert_recovers(resident, streamed):
    """Running means move in a pass that fails, so only the weights must be as they were."""
    weights = [dict(it.named_parameters()) for it in (streamed, resident)]
    torch.testing.assert_close(*weights, check_device=False, rtol=0, atol=0)
    assert streamed.layers[3].up.weight is weights[0]["layers.3.up.weight"]
    resident.load_state_dict(streamed.state_dict())
    streamed.zero_grad()
    assert_trains_alike(resident, streamed)


@on_device
@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", FAULTS)
def test_an_exception_leaves_the_weights_whole_and_the_next_step_right(where, kind, reentrant):
    resident, streamed = pair(lambda: Stack(depth=4, reentrant=reentrant))
    loss_of(streamed).backward()
    with FAULTS[where](streamed.layers[2], fail(kind)), pytest.raises(kind, match="planted"):
        loss_of(streamed).backward()
    assert_recovers(resident, streamed)


@on_device
@pytest.mark.parametrize("reentrant", [None, False])
def test_so_does_a_lack_of_memory_at_any_point(reentrant):
    resident, streamed = pair(lambda: Stack(width=96, depth=4, reentrant=reentrant))
    loss_of(streamed).backward()
    floor, phases = counts().live, []
    for room in range(0, 1_000_000, 25_000):
        phases.append("forward")
        with second_device.capped(floor + room), contextlib.suppress(torch.OutOfMemoryError):
            loss, phases[-1] = loss_of(streamed), "backward"
            loss.backward()
            break
        loss = None
    else:
        pytest.fail("the failed passes have kept memory")
    assert {"forward", "backward"} == set(phases[:-1])
    assert_recovers(resident, streamed)


@on_device
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.detach().mul_(2),
        lambda weight: weight.data.clamp_(-0.01, 0.01),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
)
@pytest.mark.parametrize("budget", [None, 1e9])
@pytest.mark.parametrize("layer", [1, -1])
def test_a_write_to_a_weight_in_forward_is_refused_and_not_lost(write, budget, layer):
    resident, streamed = pair(lambda: Stack(depth=4), budget=budget)
    hook = streamed.layers[layer].up.register_forward_pre_hook(
        lambda it, _: (write(it.weight), None)[1]
    )
    with hook, pytest.raises(RuntimeError, match="wrote to a parameter of shape"):
        loss_of(streamed)
    assert_recovers(resident, streamed)


def with_part(part):
    model = Stack(depth=2)
    model.part = part
    return model


def sharing_memory():
    model = Stack(depth=2)
    model.layers[1].gain.data = model.layers[0].gain.data
    return model


class Packed(nn.Parameter):
    pass


REFUSED = {
    "meta device": lambda: (with_part(nn.Linear(2, 2, device="meta")), {}),
    "'part.weight'.*no shape yet": lambda: (with_part(nn.LazyLinear(2)), {}),
    "it is a Packed": lambda: (with_part(nn.ParameterList([Packed(torch.ones(2))])), {}),
    "sparse": lambda: (with_part(nn.ParameterList([torch.ones(2).to_sparse()])), {}),
    "module 'part'.*max_norm": lambda: (with_part(nn.Embedding(2, 2, max_norm=1.0)), {}),
    "recurrent": lambda: (with_part(nn.LSTM(2, 2)), {}),
    "CPUOffloadPolicy": lambda: (nn.DataParallel(Stack()), {}),
    "no parameters": lambda: (nn.ReLU(), {}),
    "share memory": lambda: (sharing_memory(), {"offload": "disk"}),
    r"too small.*need [\d,]+ bytes": lambda: (Stack(), {"budget": 1000}),
    "not negative": lambda: (Stack(), {"budget": float("nan")}),
    "number of bytes": lambda: (Stack(), {"budget": "a lot"}),
    "offload must be": lambda: (Stack(), {"offload": "nvme"}),
    "offload_dir needs": lambda: (Stack(), {"offload_dir": "."}),
    "not part of the model": lambda: (Stack(), {"blocks": Stack().layers}),
    "list of the model's modules": lambda: (Stack(), {"blocks": ["layers.0"]}),
    "no module with parameters": lambda: (Stack(), {"blocks": []}),
    "never called": lambda: (it := Stack(), {"blocks": [it.layers]}),
    "inside it": lambda: (it := Stack(), {"blocks": [it.layers[0], it.layers[0].up]}),
    "no such device": lambda: (Stack(), {"device": "cuda"}),
    "only 1 such": lambda: (Stack(), {"device": f"{DEVICE}:1"}),
}


@on_device
@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_work_is_refused_at_the_call(cause):
    model, options = REFUSED[cause]()
    devices = [it.device for it in model.buffers()]
    with pytest.raises((ValueError, TypeError), match=cause):
        so.stream(model, **{"device": DEVICE} | options)
    assert streaming_of(model) is None
    assert [it.device for it in model.buffers()] == devices


def test_a_model_is_streamed_once_at_a_time():
    first = so.stream(model := Stack(), "cpu")
    with first, pytest.raises(ValueError, match="module '0': it is already streamed"):
        so.stream(nn.Sequential(model), "cpu")
    assert not is_streamed(model.embedding.weight)
    so.stream(model, "cpu")
    first.remove()
    assert is_streamed(model.embedding.weight)
    assert streaming_of(nn.Sequential(model)).device == torch.device("cpu")


@on_device
def test_too_little_host_memory_is_an_error_at_the_call(monkeypatch):
    model = Stack(width=256).to(DEVICE)
    monkeypatch.setattr(host, "memory_for_this_process", lambda: (4_000_000, 0))
    with pytest.raises(MemoryError, match=r"needs 0.01 GB more.*offload=\"disk\""):
        so.stream(model, DEVICE)
    assert streaming_of(model) is None and not model.embedding.weight.is_cpu
    so.stream(model, DEVICE, offload="disk")
    assert model.embedding.weight.is_cpu


def test_a_mapped_model_larger_than_memory_is_an_error_at_the_call(tmp_path):
    import psutil

    count = psutil.virtual_memory().total // 2
    with open(tmp_path / "hollow", "wb") as file:
        file.truncate(4 * count)
    weight = torch.from_file(str(tmp_path / "hollow"), shared=True, size=count)
    with pytest.raises(MemoryError, match="GB is available"):
        so.stream(nn.ParameterList([weight]), "cpu")


@on_device
def test_float16_autocast_needs_the_store():
    so.stream(model := Stack(), DEVICE)
    with torch.autocast(DEVICE, torch.float16):
        with pytest.raises(RuntimeError, match="GradScaler"):
            loss_of(model)
        _optimizer = so.AdamW(model.parameters(), gradients="fp32")
        assert loss_of(model).isfinite()


def test_a_forked_process_cannot_train_its_parents_weights(monkeypatch):
    so.stream(model := Stack(), "cpu", offload="disk")
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(RuntimeError, match="a forked process shares"):
        loss_of(model, "cpu")


def test_a_full_disk_changes_nothing(monkeypatch, tmp_path):
    def no_room(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = copy.deepcopy(model := Stack())
    monkeypatch.setattr(os, "posix_fallocate", no_room, raising=False)
    with pytest.raises(OSError, match="could not reserve"):
        so.stream(model, "cpu", offload="disk", offload_dir=tmp_path)
    assert streaming_of(model) is None
    assert_same_state(model, before, rtol=0, atol=0)
