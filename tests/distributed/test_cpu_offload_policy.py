"""For several devices: FSDP2's `CPUOffloadPolicy` keeps the shards on the host, with the store."""

import pytest
import torch
import torch.distributed as dist
from ranks import assert_near, mesh, ranks, whole
from second_device import DEVICE
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import slimstep.optim as so
from slimstep.optim.hooks.placeholder import Placeholder

#: For each step, micro-batch and rank.
BATCHES = torch.randn(3, 2, 2, 4, 65, generator=torch.Generator().manual_seed(0))
#: eps is large enough for the size of the gradients, and so the clip, to matter.
OPTIONS = {"lr": 0.1, "eps": 0.01}


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(65, 131), nn.Tanh(), nn.Linear(131, 67))


def assert_trains_as_torch_does(devices, gradients, error, policy):
    model, plain = make_model(), make_model()
    start = whole(plain)
    for module in model[0], model[2], model:
        fully_shard(module, mesh=devices, offload_policy=policy)
    ours = so.AdamW(
        model.parameters(), **OPTIONS, state="fp32", gradients=gradients, max_grad_norm=0.1
    )
    theirs = torch.optim.AdamW(plain.parameters(), **OPTIONS)
    for step in BATCHES:
        for batch in step:
            model(batch.chunk(devices.size())[dist.get_rank()]).square().mean().backward()
            plain(batch).square().mean().backward()
        stored = [it.grad.to_local() for it in model.parameters()]
        assert all(type(it) is Placeholder and it.is_cpu for it in stored)
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
        for optimizer in ours, theirs:
            optimizer.step()
            optimizer.zero_grad()
        assert ours.last_step.fused and norm > 0.1
        assert ours.last_step.grad_norm == pytest.approx(norm.item(), rel=error)
    weights = whole(model) if devices.size() > 1 else [it.to_local() for it in model.parameters()]
    assert_near(*([a - b for a, b in zip(it, start)] for it in (weights, whole(plain))), error)


FORMATS = pytest.mark.parametrize(("gradients", "error"), [("fp32", 1e-4), ("int8", 0.03)])


@ranks(2)
@FORMATS
def test_on_two_ranks(gradients, error):
    assert_trains_as_torch_does(mesh(), gradients, error, CPUOffloadPolicy(pin_memory=False))


@pytest.mark.second_device
@FORMATS
def test_with_a_device_that_is_not_the_host(gradients, error, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        devices = dist.DeviceMesh.from_group(dist.group.WORLD, DEVICE)
        assert_trains_as_torch_does(devices, gradients, error, CPUOffloadPolicy())
    finally:
        dist.destroy_process_group()
