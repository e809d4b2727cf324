"""The gradient store with several processes."""

import functools
import textwrap
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from ranks import assert_near, mesh, sharded, whole
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import slimstep.optim as so
from slimstep.optim.distributed.sharding import join_shards, to_local
from slimstep.optim.hooks.placeholder import Placeholder
from slimstep.optim.wrappers import ddp_wrappers

pytestmark = pytest.mark.ranks(2)
#: A large `eps` makes the step depend on the gradient's size.
OPTIONS = {"lr": 0.01, "eps": 0.01}


class Blocks(nn.Module):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__()
        self.first, self.blocks = nn.Linear(3, 70), nn.ModuleList(nn.Linear(70, 70) for _ in "ab")

    def forward(self, seed):
        x = torch.randn(4, 3, generator=torch.Generator().manual_seed(2 * seed + dist.get_rank()))
        for layer in (self.first, *self.blocks):
            x = layer(x).tanh()
        return x.square().sum()


def clip(params):
    nn.utils.clip_grad_norm_(params, 1.0)


def train(model, optimizer, edit=clip):
    """How far three steps of two micro-batches move each parameter."""
    before = whole(model)
    for step in range(3):
        for batch in range(2):
            model(2 * step + batch).backward()
        grads = [to_local(it.grad) for it in model.parameters()]
        assert all(
            isinstance(it, Placeholder) == isinstance(optimizer, so.Optimizer) for it in grads
        )
        edit(list(model.parameters())), optimizer.step(), optimizer.zero_grad()
    return [after - start for after, start in zip(whole(model), before)]


def under_ddp(edit=clip):
    model = DistributedDataParallel(Blocks())
    return train(model, torch.optim.AdamW(model.parameters(), **OPTIONS), edit)


def assert_replicas_are_equal(model):
    own = torch.cat([to_local(it).detach().ravel() for it in model.parameters()])
    dist.broadcast(first := own.clone(), 0)
    assert torch.equal(first, own)


@pytest.mark.parametrize(("format", "error"), [("fp32", 1e-4), ("int8", 0.05)])
def test_the_recipe_in_the_refusal_of_ddp_gives_ddps_result(format, error):
    wrapper = DistributedDataParallel(model := Blocks())
    with pytest.raises(ValueError, match="DistributedDataParallel") as refusal:
        so.AdamW(wrapper.parameters(), gradients=format)
    recipe, model = textwrap.dedent(str(refusal.value).partition(":\n")[2]), Blocks()
    exec(recipe.replace('"cuda"', '"cpu"'), {"torch": torch, "model": model})
    optimizer = so.AdamW(model.parameters(), gradients=format, **OPTIONS)
    assert_near(train(model, optimizer), under_ddp(), error)
    assert_replicas_are_equal(model)


@pytest.mark.parametrize("in_backward", [False, True])
def test_ddp_is_refused_whichever_comes_first(in_backward):
    def start(model):
        optimizer = so.AdamW(model.parameters(), gradients=None if in_backward else "int8")
        return optimizer, in_backward and optimizer.step_in_backward()

    wrapper = DistributedDataParallel(model := Blocks())
    with pytest.raises(ValueError, match="fully_shard"):
        start(model)
    del wrapper
    _optimizer = start(model)
    with pytest.raises(ValueError, match="fully_shard"):
        DistributedDataParallel(model)
    DistributedDataParallel(Blocks())(0).backward()


def test_ddp_from_before_the_import_is_refused_at_its_first_forward():
    wrapper = DistributedDataParallel(Blocks())
    ddp_wrappers.clear()
    _optimizer = so.AdamW(wrapper.parameters(), gradients="int8")
    with torch.no_grad():
        Blocks()(0)  # Another model may run first.
    with pytest.raises(ValueError, match="fully_shard"):
        wrapper(0)


def test_a_script_may_average_gradients_itself():
    def average_and_clip(params):
        for param in params:
            dist.all_reduce(param.grad.data)
            param.grad.data /= 2
        clip(params)

    optimizer = so.AdamW((model := Blocks()).parameters(), gradients="int8", **OPTIONS)
    assert_near(train(model, optimizer, average_and_clip), under_ddp(), 0.05)
    assert_replicas_are_equal(model)


def log_and_penalize(params):
    for param in params:
        full = param.grad.full_tensor() if hasattr(param.grad, "full_tensor") else param.grad
        param.grad.add_(param.detach().sign(), alpha=full.abs().mean().item())


EDITS = {
    "norm": clip,
    "largest": functools.partial(nn.utils.clip_grad_norm_, max_norm=0.1, norm_type=torch.inf),
    "value": functools.partial(nn.utils.clip_grad_value_, clip_value=0.02, foreach=False),
    "penalty": log_and_penalize,
    "replace": lambda params: [setattr(it, "grad", it.grad / 100) for it in params],
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_script_may_edit_sharded_gradients(edit):
    model = fully_shard(Blocks(), mesh=mesh())
    optimizer = so.AdamW(model.parameters(), gradients="fp32", **OPTIONS)
    assert_near(train(model, optimizer, EDITS[edit]), under_ddp(EDITS[edit]), 1e-3)


def test_the_store_follows_accelerate_to_the_sharded_parameters():
    from accelerate import Accelerator, DistributedType, FullyShardedDataParallelPlugin
    from accelerate.state import AcceleratorState, PartialState

    environment = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": str(dist.get_rank())}
    with mock.patch.dict("os.environ", environment, LOCAL_RANK=environment["RANK"]):
        accelerator = Accelerator(cpu=True)
    # Accelerate turns FSDP on only for accelerators.
    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, cpu_ram_efficient_loading=False
    )
    optimizer = so.AdamW((model := Blocks()).parameters(), gradients="fp32", **OPTIONS)
    model, _ = accelerator.prepare(model, optimizer)
    assert_near(train(model, optimizer), under_ddp(), 1e-3)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_gradient_on_its_way_to_the_host_is_waited_for(in_backward):
    """As `CPUOffloadPolicy` of torch 2.12 does, this calls the hooks before the values are there."""
    (param,) = sharded([(4, 5000)]).parameters()
    optimizer = so.SGD([param], lr=1.0, gradients=None if in_backward else "fp32")
    in_backward and optimizer.step_in_backward()
    before, part = to_local(param).clone(), torch.full((2, 5000), torch.nan)
    param.grad = join_shards(part, param, param.shape)
    stream = types.SimpleNamespace(synchronize=lambda: part.fill_(1.0))
    with (
        mock.patch.object(type(mesh()), "device_type", "cuda"),
        mock.patch("torch.accelerator.current_stream", lambda: stream),
    ):
        for hook in param._post_accumulate_grad_hooks.values():
            hook(param)
    optimizer.step()
    assert torch.equal(to_local(param), before - 1)
