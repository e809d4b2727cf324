"""Other libraries' state, imported for sharded parameters and exported from them."""

import copy

import flashoptim_fixture
import pytest
import torch
from ranks import mesh, ranks
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import slimstep.optim as slim

#: Uneven rows, an empty shard, and a stack of matrices.
SHAPES = [(5, 6), (1, 8), (3, 4, 5)]
RULES = {
    "NAdam": {},
    "Adafactor": {},
    "Adagrad": {"initial_accumulator_value": 0.5},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "SGD": {"momentum": 0.5},
}


def whole(tree):
    return torch.utils._pytree.tree_map_only(DTensor, DTensor.full_tensor, tree)


def step(optimizer, seed):
    torch.manual_seed(seed)
    params = optimizer.param_groups[0]["params"]
    for param in params:
        grad = torch.randn(param.shape)
        is_sharded = isinstance(param, DTensor)
        param.grad = shard(grad, param.device_mesh, param.placements[0].dim) if is_sharded else grad
    optimizer.step()
    return whole([param.detach() for param in params])


def shard(x, devices, dim):
    return distribute_tensor(x.detach().clone(), devices, [Shard(dim)], src_data_rank=None)


@ranks(2)
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("dim", [0, 1])
def test_state_goes_from_torch_to_shards_and_back(name, dim):
    """From torch's whole state to shards, back to torch's form, and from that into shards again."""
    params = [torch.ones(shape, requires_grad=True) for shape in SHAPES]
    theirs = getattr(torch.optim, name)(params, lr=0.1, **RULES[name])
    step(theirs, 0), step(theirs, 1)
    state = copy.deepcopy(theirs.state_dict())
    for seed in (2, 3):
        shards = [shard(param, mesh(), dim).requires_grad_() for param in params]
        ours = getattr(slim, name)(shards, backend="portable")
        ours.load_state_dict(state)
        torch.testing.assert_close(step(ours, seed), step(theirs, seed))
        state = ours.torch_state_dict()
        torch.testing.assert_close(whole(state["state"]), theirs.state_dict()["state"])


@ranks(2)
def test_shards_may_split_flashoptims_blocks():
    case = torch.load(flashoptim_fixture.PATH)[0]
    param = shard(case["weight"], mesh(), 0).requires_grad_()
    optimizer = slim.AdamW([param])
    optimizer.load_state_dict(case["state"])
    param.grad = shard(case["grad"], mesh(), 0)
    optimizer.step()
    torch.testing.assert_close(param.full_tensor(), case["after"])
