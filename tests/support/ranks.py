"""Models and helpers for the scenarios that run on each rank, and those of plain steps."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import slimstep.optim as slim
from slimstep import Sparse
from slimstep.optim.distributed.sharding import join_shards, shard_like
from slimstep.optim.hooks.placeholder import Source, blank_like, placeholder_for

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


def ddp_replicas_stay_equal():
    model = nn.parallel.DistributedDataParallel(Model().bfloat16())
    torch.manual_seed(dist.get_rank())
    moved = torch.cat(
        [
            x.flatten()
            for x in train(
                model, slim.AdamW8bit(model.parameters()), [dist.get_rank(), 5 + dist.get_rank()]
            )
        ]
    )
    dist.all_gather_object(both := [None, None], moved)
    assert torch.equal(*both) and moved.any()


def zero_redundancy():
    def make():
        model = nn.parallel.DistributedDataParallel(Model())
        return model, ZeroRedundancyOptimizer(model.parameters(), slim.AdamW8bit, lr=0.1)

    (model, optimizer), (twin, resumed), plain = make(), make(), Model()
    assert_near(
        train(model, optimizer, range(3)),
        train(plain, slim.AdamW(plain.parameters(), 0.1), range(3)),
        0.02,
    )
    optimizer.consolidate_state_dict(0)
    dist.broadcast_object_list(state := [optimizer.state_dict() if dist.get_rank() == 0 else None])
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(state[0]))
    assert_near(train(twin, resumed, [7, 8]), train(model, optimizer, [7, 8]), 0)
    with pytest.raises(ValueError, match="max_grad_norm"):
        ZeroRedundancyOptimizer(model.parameters(), slim.AdamW8bit, max_grad_norm=1.0)


def shards_step_like_the_whole(name):
    options = {"max_grad_norm": 1.0, "eps": 0.1} if name == "AdamW" else {}
    models = sharded(), Model()
    optimizers = [getattr(slim, name)(model.parameters(), lr=0.5, **options) for model in models]
    assert_near(*(train(*pair, range(3)) for pair in zip(models, optimizers)), 1e-3)
    assert optimizers[0].last_step.fused
    assert optimizers[0].last_step.grad_norm == pytest.approx(optimizers[1].last_step.grad_norm)


def every_rank_skips():
    model = sharded()
    optimizer = slim.AdamW8bit(model.parameters(), nonfinite="skip")
    model(0).backward()
    if dist.get_rank() == 1:
        next(model.parameters()).grad.to_local()[0, 0] = torch.inf
    optimizer.step()
    assert optimizer.last_step.skipped and not optimizer.state


def what_cannot_be_sharded_is_refused():
    model = sharded([(6, 8)])
    with pytest.raises(ValueError, match="sharded parameter cannot use Sparse"):
        train(model, slim.AdamW(model.parameters(), state=Sparse(), min_size=0), [0])
    model = nn.parallel.DistributedDataParallel(Model())
    optimizer = slim.AdamW(model.parameters())
    for start in (optimizer.step_in_backward, lambda: optimizer.accumulate_in_backward("int8")):
        with start(), pytest.raises(ValueError, match=r"(?s)DistributedDataParallel.*fully_shard"):
            model(0)


def shards_step_during_backward(name):
    model, twin = sharded(), sharded()
    optimizer, ordinary = (getattr(slim, name)(it.parameters(), lr=0.5) for it in (model, twin))
    with optimizer.step_in_backward():
        assert_near(train(model, optimizer, range(3)), train(twin, ordinary, range(3)), 0)
        model(0).backward()
        with pytest.raises(RuntimeError, match="already been applied"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def shards_accumulate_during_backward(format):
    """Each rank has micro-batches of its own, and a GradScaler whose first step overflows."""
    model, reference = sharded(), Model()
    options = {"lr": 0.5, "eps": 0.1, "max_grad_norm": 1.0}
    optimizer, ordinary = (slim.AdamW(it.parameters(), **options) for it in (model, reference))
    scaler, start = torch.amp.GradScaler("cpu", init_scale=4.0), whole(model)
    with optimizer.accumulate_in_backward(format, offload="disk" if format == "int8" else None):
        for step in range(3):
            for batch in range(3):
                factor = torch.inf if (step, batch, dist.get_rank()) == (0, 0, 1) else 1.0
                scaler.scale(model(10 * step + 2 * batch + dist.get_rank()) * factor).backward()
            scaler.step(optimizer), scaler.update()
    for step in (1, 2):
        sum(reference(10 * step + batch) / 2 for batch in range(6)).backward()
        ordinary.step(), ordinary.zero_grad()
    moved = ([a - b for a, b in zip(whole(it), start)] for it in (model, reference))
    assert_near(*moved, {"fp32": 1e-3, "int8": 0.03}[format])
    assert optimizer.step_count == 2
    assert optimizer.last_step.grad_norm == pytest.approx(ordinary.last_step.grad_norm, rel=1e-3)


def offloaded_master_weights_resume():
    """Through DCP, which loads into the optimizer's own scratch files."""

    def make():
        model = fully_shard(Model().bfloat16(), mesh=mesh())
        return model, slim.AdamW8bit(model.parameters(), 0.01, offload="disk", master_bits=24)

    (model, optimizer), (twin, resumed) = make(), make()
    train(model, optimizer, range(3))
    assert optimizer.estimate_memory().offloaded == optimizer.memory_usage()
    dcp.save(checkpoint(model, optimizer), checkpoint_id="offloaded")
    dcp.load(state := checkpoint(twin, resumed), checkpoint_id="offloaded")
    address = resumed.state[first := next(twin.parameters())]["m"].data_ptr()
    restore(twin, resumed, state)
    assert resumed.state[first]["m"].data_ptr() == address
    assert_near(train(twin, resumed, [7, 8]), train(model, optimizer, [7, 8]), 0)


def host_shards_stay_on_the_host():
    """As offloaded state does beside a mesh of GPUs."""
    param, part = next(sharded([(4, 3)]).parameters()), torch.ones(2, 3)
    with mock.patch.object(type(mesh()), "device_type", "cuda"):
        joined = join_shards(part, param, (4, 3))
        placeholder = placeholder_for(param, Source(blank_like(part)))
    assert joined.to_local().data_ptr() == part.data_ptr() and joined.shape == (4, 3)
    assert placeholder.is_cpu and placeholder.shape == (4, 3)


def other_placements(name):
    """The format goes by the global size, and columns may be split as in tensor parallelism."""
    placement = {"replicated": Replicate(), "rows": Shard(0), "columns": Shard(1)}[name]
    weight, grad = torch.ones(6, 1024), torch.arange(6144.0).sin().view(6, 1024)
    param = nn.Parameter(distribute_tensor(weight.half(), mesh(), [placement]))
    param.grad = distribute_tensor(grad.half(), mesh(), [placement])
    first, second = (slim.AdamW8bit([param], max_grad_norm=1e3, master_bits=24) for _ in "ab")
    first.step()
    assert first.state[param]["format"] == "int8"
    assert first.last_step.grad_norm == pytest.approx(3072**0.5, rel=1e-3)
    second.load_state_dict(first.state_dict())
    assert_near(second.moments(param).values(), first.moments(param).values(), 0.02)
    residuals = [it.state[param]["param_residual"] for it in (first, second)]
    assert torch.equal(*residuals) and residuals[0].any()
