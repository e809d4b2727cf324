"""Steps under DDP, FSDP2 and tensor parallelism equal those of one process."""

import contextlib
import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import (
    WORLDS,
    Model,
    assert_near,
    checkpoint,
    cut,
    mesh,
    ranks,
    restore,
    sharded,
    step,
    train,
    whole,
)
from torch import nn
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    fully_shard,
)
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import slimstep.optim as slim
from slimstep import Sparse
from slimstep.core.rules import MUON
from slimstep.optim.distributed.sharding import join_shards
from slimstep.optim.hooks.placeholder import GradientSource, blank_like, placeholder_for

#: Uneven and empty shards, three of one shape, one alone, a convolution, and stacks of experts.
MATRICES = [(7, 10), (7, 10), (7, 10), (1, 12), (12, 4), (5, 3, 2, 2), (3, 6, 4), (1, 5, 8)]
RULES = {
    "Muon": lambda params: slim.Muon(params, 0.1),
    "Adafactor": lambda params: slim.Adafactor(params, 0.1),
    "cautious": lambda params: slim.AdamW(params, 0.1, cautious=True),
}


@ranks(2)
def test_ddp_replicas_stay_equal():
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


@ranks(2)
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "LARS"])
def test_shards_step_like_the_whole(name):
    options = {"max_grad_norm": 1.0, "eps": 0.1} if name == "AdamW" else {}
    models = sharded(), Model()
    optimizers = [getattr(slim, name)(model.parameters(), lr=0.5, **options) for model in models]
    assert_near(*(train(*pair, range(3)) for pair in zip(models, optimizers)), 1e-3)
    assert optimizers[0].last_step.fused
    assert optimizers[0].last_step.grad_norm == pytest.approx(optimizers[1].last_step.grad_norm)


@ranks(2)
def test_every_rank_skips():
    model = sharded()
    optimizer = slim.AdamW8bit(model.parameters(), nonfinite="skip")
    model(0).backward()
    if dist.get_rank() == 1:
        next(model.parameters()).grad.to_local()[0, 0] = torch.inf
    optimizer.step()
    assert optimizer.last_step.skipped and not optimizer.state


@ranks(2)
def test_what_cannot_be_sharded_is_refused():
    model = sharded([(6, 8)])
    with pytest.raises(ValueError, match="sharded parameter cannot use Sparse"):
        train(model, slim.AdamW(model.parameters(), state=Sparse(), min_size=0), [0])


@ranks(2)
@pytest.mark.parametrize("name", ["AdamW8bit", "LAMB"])
def test_shards_step_during_backward(name):
    model, twin = sharded(), sharded()
    optimizer, ordinary = (getattr(slim, name)(it.parameters(), lr=0.5) for it in (model, twin))
    with optimizer.step_in_backward():
        assert_near(train(model, optimizer, range(3)), train(twin, ordinary, range(3)), 0)
        model(0).backward()
        with pytest.raises(RuntimeError, match="already been applied"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@ranks(2)
@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_shards_accumulate_during_backward(format):
    """Each rank has micro-batches of its own, and a GradScaler whose first step overflows."""
    model, reference = sharded(), Model()
    options = {"lr": 0.5, "eps": 0.1, "max_grad_norm": 1.0}
    optimizer, ordinary = (slim.AdamW(it.parameters(), **options) for it in (model, reference))
    scaler, start = torch.amp.GradScaler("cpu", init_scale=4.0), whole(model)
    with optimizer.accumulate_in_backward(format, offload="disk" if format == "int8" else None):
        for at in range(3):
            for batch in range(3):
                factor = torch.inf if (at, batch, dist.get_rank()) == (0, 0, 1) else 1.0
                scaler.scale(model(10 * at + 2 * batch + dist.get_rank()) * factor).backward()
            scaler.step(optimizer), scaler.update()
    for at in (1, 2):
        sum(reference(10 * at + batch) / 2 for batch in range(6)).backward()
        ordinary.step(), ordinary.zero_grad()
    moved = ([a - b for a, b in zip(whole(it), start)] for it in (model, reference))
    assert_near(*moved, {"fp32": 1e-3, "int8": 0.03}[format])
    assert optimizer.step_count == 2
    assert optimizer.last_step.grad_norm == pytest.approx(ordinary.last_step.grad_norm, rel=1e-3)


@ranks(2)
def test_host_shards_stay_on_the_host():
    """As offloaded state does beside a mesh of GPUs."""
    param, part = next(sharded([(4, 3)]).parameters()), torch.ones(2, 3)
    with mock.patch.object(type(mesh()), "device_type", "cuda"):
        joined = join_shards(part, param, (4, 3))
        placeholder = placeholder_for(param, GradientSource(blank_like(part)))
    assert joined.to_local().data_ptr() == part.data_ptr() and joined.shape == (4, 3)
    assert placeholder.is_cpu and placeholder.shape == (4, 3)


@ranks(2)
@pytest.mark.parametrize("name", ["replicated", "rows", "columns"])
def test_other_placements(name):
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


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "how", [pytest.param(it, marks=ranks(WORLDS[it])) for it in WORLDS if it != "whole"]
)
def test_rules_that_need_whole_tensors(rule, how):
    shapes, make = MATRICES if rule == "Muon" else [*MATRICES, (9,), (1,)], RULES[rule]
    models = cut(Model(shapes), how), Model(shapes)
    assert_near(*(step(it, make(it.parameters()), range(3)) for it in models), 1e-4)


@ranks(2)
def test_matrices_are_orthogonalised_once():
    def count(xp, stack, h):
        seen.append(len(stack))
        return MUON.matrix[1](xp, stack, h)

    rule, seen = dataclasses.replace(MUON, name="counted", matrix=(MUON.matrix[0], count)), []
    for shapes, matrices, communicates in ([(7, 10)] * 3, 3, True), ([(3, 6, 4)] * 2, 6, False):
        model = cut(Model(shapes), "fsdp")
        optimizer = slim.Muon([{"params": model.parameters(), "rule": rule}])
        train(model, optimizer, [0]), seen.clear()
        with CommDebugMode() as communication:
            optimizer.step()
        dist.all_gather_object(counts := [None, None], sum(seen))
        assert sum(counts) == matrices and min(counts) > 0
        assert bool(communication.get_total_counts()) == communicates


def network():
    torch.manual_seed(0)
    layers = nn.Linear(6, 7), nn.Conv1d(3, 5, 2), nn.LayerNorm(6), nn.Linear(6, 9), nn.Linear(9, 2)
    return nn.Sequential(nn.Embedding(11, 6), *layers)


@ranks(2)
def test_muon_adamw_clips_like_the_whole():
    moved, norms = [], []
    for model in cut(network(), "fsdp"), network():
        optimizer, before = slim.MuonAdamW(model, 0.1, eps=0.1, max_grad_norm=0.5), whole(model)
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.arange(6).view(2, 3)).square().sum().backward()
            optimizer.step()
        assert {group["rule"] for group in optimizer.param_groups} == {"muon", "adamw"}
        moved.append([after - start for after, start in zip(whole(model), before)])
        norms.append(optimizer.last_step.grad_norm)
    assert_near(*moved, 1e-3)
    assert norms[0] == pytest.approx(norms[1], rel=1e-4) and norms[0] > 0.5


@ranks(2)
def test_schedule_free_switches_modes():
    """It is saved at the average, and goes on from there."""
    models = [cut(Model(MATRICES), how) for how in ("fsdp", "whole", "fsdp")]
    first, reference, resumed = (slim.ScheduleFreeAdamW(it.parameters(), 0.1) for it in models)
    for pair in zip(models, (first, reference)):
        step(*pair, range(3))
    trained = whole(models[0])
    first.eval(), reference.eval()
    assert_near(whole(models[0]), whole(models[1]), 1e-6)
    assert not torch.equal(trained[0], whole(models[0])[0])
    restore(models[2], resumed, checkpoint(models[0], first))
    with pytest.raises(RuntimeError, match=r"call train\(\)"):
        resumed.step()
    first.train(), resumed.train()
    assert_near(whole(models[2]), trained, 1e-6)
    assert_near(step(models[2], resumed, [7]), step(models[0], first, [7]), 0)


@ranks(2)
def test_cpu_offload_policy():
    """A mesh of GPUs is only claimed here, so anything that is moved to it raises."""
    policy = CPUOffloadPolicy(pin_memory=False)
    models = [fully_shard(Model(), mesh=mesh(), offload_policy=policy), cut(Model(), "columns")]
    for model in models:
        first, second = (
            slim.AdamW8bit([{"params": params[:2], "rule": "adafactor"}, {"params": params[2:]}])
            for params in [list(model.parameters())] * 2
        )
        step(model, first, [0])
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(type(mesh()), "device_type", "cuda")
            second.load_state_dict(state := first.state_dict())
        tensors = [x for it in state["state"].values() for x in it.values() if torch.is_tensor(x)]
        assert tensors and all(x.is_cpu and x.to_local().is_cpu for x in tensors)
        for param in model.parameters():
            assert_near(second.moments(param).values(), first.moments(param).values(), 0)


@ranks(2)
def test_float8_weights():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def make(cls):
        torch.manual_seed(0)
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = convert_to_float8_training(nn.Sequential(nn.Linear(32, 16)), config=config)
        return cut(model, "fsdp"), cls(model.parameters(), 0.1)

    pairs = make(slim.AdamW), make(torch.optim.AdamW), make(slim.AdamW)
    assert "Float8" in type(pairs[0][0][0].weight.to_local()).__name__
    for model, optimizer in pairs[:2]:
        model(torch.ones(16, 32)).square().sum().backward()
        optimizer.step()
    restore(*pairs[2], checkpoint(*pairs[0]))
    shards = [[p.to_local().detach() + 0 for p in model.parameters()] for model, _ in pairs]
    assert_near(shards[0], shards[1], 1e-6)
    assert_near(*(it.moments(model[0].weight).values() for model, it in pairs[::2]), 0)


@ranks(2)
@pytest.mark.parametrize("average", ["ema", "schedule-free"])
def test_evaluating_the_average_leaves_no_stale_gathered_weights(average):
    results, tokens = [], torch.arange(6).view(2, 3)
    for model in cut(network(), "fsdp"), network():
        if average == "ema":
            optimizer = slim.AdamW(model.parameters(), 0.1, eps=0.1, ema=0.5)
        else:
            optimizer = slim.ScheduleFreeAdamW(model.parameters(), 0.1, eps=0.1)
        results.append(outputs := [])
        for _ in range(3):
            optimizer.zero_grad()
            outputs.append(model(tokens))
            outputs[-1].square().sum().backward()
            optimizer.step()
            with contextlib.ExitStack() as stack, torch.no_grad():
                outputs.append(model(tokens))
                if average == "ema":
                    stack.enter_context(optimizer.ema_weights())
                else:
                    optimizer.eval(), stack.callback(optimizer.train)
                outputs.append(model(tokens))
        assert not torch.allclose(*outputs[-2:])
    assert_near(*results, 1e-4)
