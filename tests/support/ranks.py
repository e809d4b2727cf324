"""Models and helpers for the tests that run on several ranks."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from slimstep.optim.distributed.sharding import join_shards, shard_like

#: A test with this mark runs on each of that many gloo ranks.
ranks = pytest.mark.ranks
#: The ranks for each way to cut a model.
WORLDS = {"whole": 2, "fsdp": 2, "columns": 2, "hsdp": 4, "fsdp+tp": 4}
#: Uneven shards, empty shards, whole blocks, odd narrow rows, a vector, and float32 state.
SHAPES = [(5, 1300), (1, 8192), (6, 1024), (301, 15), (4099,), (3,)]


class Model(nn.Module):
    def __init__(self, shapes=SHAPES):
        torch.manual_seed(0)
        super().__init__()
        self.count = len(shapes)
        for number, shape in enumerate(shapes):
            self.register_parameter(str(number), nn.Parameter(torch.randn(shape)))

    def forward(self, seed):
        """A loss whose gradient is the same on any number of ranks, and at any weights."""
        generator = torch.Generator().manual_seed(seed)
        return sum(
            (p * torch.randn(p.shape, generator=generator).to(p.dtype)).sum()
            for p in (getattr(self, str(number)) for number in range(self.count))
        )


@functools.cache
def mesh(dimensions=1):
    if dimensions == 1:
        return dist.init_device_mesh("cpu", (dist.get_world_size(),))
    return dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))


def sharded(shapes=SHAPES):
    return fully_shard(Model(shapes), mesh=mesh())


def cut(model, how):
    """The model as it is ("whole"), or under "fsdp", "hsdp", "columns" or "fsdp+tp".

    For the last two, tensor parallelism cuts matrices: all along their last axis, or every other.
    """
    if how in ("columns", "fsdp+tp"):
        devices = mesh() if how == "columns" else mesh(2)["tp"]
        for number, (name, param) in enumerate(list(model.named_parameters())):
            axis = 0 if how == "fsdp+tp" and number % 2 else param.ndim - 1
            placement = Shard(axis) if param.ndim > 1 else Replicate()
            setattr(model, name, nn.Parameter(distribute_tensor(param, devices, [placement])))
    if how in ("whole", "columns"):
        return model
    return fully_shard(
        model, mesh=mesh() if how == "fsdp" else mesh(2) if how == "hsdp" else mesh(2)["dp"]
    )


def whole(model):
    return [
        (p.full_tensor() if isinstance(p, DTensor) else p).detach().clone()
        for p in model.parameters()
    ]


def train(model, optimizer, seeds):
    """How far each parameter moved."""
    before = whole(model)
    for seed in seeds:
        optimizer.zero_grad()
        model(seed).backward()
        optimizer.step()
    return [after - start for after, start in zip(whole(model), before)]


def step(model, optimizer, seeds):
    """As `train`, with the gradients set directly, so that any sharding will do."""
    before = whole(model)
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for p in model.parameters():
            grad = torch.randn(p.shape, generator=generator).to(p.dtype)
            p.grad = join_shards(shard_like(grad, p).contiguous(), p, p.shape)
        optimizer.step()
    optimizer.zero_grad()
    return [after - start for after, start in zip(whole(model), before)]


def assert_near(got, expected, error):
    for a, b in zip(got, expected, strict=True):
        assert (a - b).norm() <= error * b.norm(), (a.shape, (a - b).norm() / b.norm())


def checkpoint(model, optimizer, **options):
    return dict(
        zip(
            ("model", "optimizer"),
            get_state_dict(model, optimizer, options=StateDictOptions(**options)),
        )
    )


def restore(model, optimizer, state, **options):
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"],
        options=StateDictOptions(**options),
    )  # fmt: skip
