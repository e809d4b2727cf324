"""FSDP1 and DeepSpeed, which give an optimizer flat slices."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from ranks import (
    Model,
    assert_near,
    ranks,
)
from torch.distributed.fsdp import (
    FullOptimStateDictConfig,
    ShardingStrategy,
    StateDictType,
)
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

import slimstep.optim as slim

SHAPES = [(5, 300), (31, 15), (601,), (3,)]
#: Each needs more than a slice, with the words that say so.
WHOLE = [
    (slim.AdamW8bit, {"max_grad_norm": 1.0}, "max_grad_norm.*clip"),
    (slim.AdamW8bit, {"nonfinite": "skip"}, "nonfinite='skip'"),
    (slim.AdamW8bit, {"cautious": True}, "cautious=True"),
    (slim.LAMB, {}, "lamb needs whole tensors"),
    (slim.Adafactor, {}, "adafactor needs whole tensors"),
    (slim.Muon, {}, "muon needs whole tensors"),
]


def wrapped(use_orig_params, model=None, **options):
    return FSDP(
        model or Model(SHAPES),
        device_id=torch.device("cpu"),
        use_orig_params=use_orig_params,
        **options,
    )


def advance(model, optimizer, seeds):
    """How far each whole parameter moved."""

    def weights():
        with FSDP.summon_full_params(model):
            return [p.detach().clone() for p in model.parameters()]

    before = weights()
    for seed in seeds:
        optimizer.zero_grad()
        model(seed).backward()
        optimizer.step()
    return [after - start for after, start in zip(weights(), before)]


@ranks(2)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_steps_and_resumes(use_orig_params):
    def make(model):
        return model, slim.AdamW8bit(model.parameters(), 0.1, weight_decay=0, min_size=100)

    model, optimizer = make(wrapped(use_orig_params))
    reference = torch.optim.AdamW((plain := Model(SHAPES)).parameters(), 0.1, weight_decay=0)
    assert_near(advance(model, optimizer, range(3)), advance(plain, reference, range(3)), 0.02)
    # On a CPU, FSDP1's `offload_to_cpu` copies nothing, and leaves all of any optimizer's states equal.
    config = FullOptimStateDictConfig(offload_to_cpu=False)
    with FSDP.state_dict_type(model, StateDictType.FULL_STATE_DICT, None, config):
        torch.save(FSDP.optim_state_dict(model, optimizer), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()))
    assert saved["state"]["0"]["m"].shape == SHAPES[0]

    twin, resumed = make(wrapped(use_orig_params))
    resumed.load_state_dict(FSDP.optim_state_dict_to_load(twin, resumed, copy.deepcopy(saved)))
    for old, new in zip(model.parameters(), twin.parameters()):
        new.data.copy_(old)
    unsharded = make(Model(SHAPES))
    unsharded[1].load_state_dict(saved)
    moved = advance(model, optimizer, [7, 8])
    assert_near(advance(twin, resumed, [7, 8]), moved, 0)
    assert_near(advance(*unsharded, [7, 8]), moved, 0.02)


@ranks(2)
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_refuses(use_orig_params):
    model = wrapped(use_orig_params)
    for cls, options, words in WHOLE:
        with pytest.raises(ValueError, match=f"{words}.*fully_shard"):
            cls(model.parameters(), **options)
    optimizer = slim.AdamW(model.parameters())
    optimizer.max_grad_norm = 1.0
    with pytest.raises(ValueError, match="FSDP1"):
        advance(model, optimizer, [0])
    if use_orig_params:  # The optimizer may then come first.
        early = slim.LAMB((plain := Model(SHAPES)).parameters())
        with pytest.raises(ValueError, match="FSDP1"):
            advance(wrapped(True, plain), early, [0])
    whole = wrapped(use_orig_params, sharding_strategy=ShardingStrategy.NO_SHARD)
    advance(whole, optimizer := slim.AdamW(whole.parameters(), max_grad_norm=1.0), [0])
    assert optimizer.step_count == 1


@ranks(2)
def test_deepspeed_slices():
    """A quick imitation of what test_deepspeed.py runs: each group gets one flat partition."""

    def partition(cls, **options):
        params = list(Model(SHAPES[:2]).named_parameters())
        optimizer = cls([{"params": params[:1]}, {"params": params[1:], "lr": 0.5}], **options)
        for group in optimizer.param_groups:
            flat = group["params"][0].detach().flatten().chunk(2)[dist.get_rank()].clone()
            group["params"] = [flat.requires_grad_()]
        return optimizer

    def step_groups(optimizer):
        for group in (groups := optimizer.param_groups):
            optimizer.param_groups, (flat,) = [group], group["params"]
            flat.grad = flat.detach().sin()
            optimizer.step()
        optimizer.param_groups = groups
        return [group["params"][0].detach().clone() for group in groups]

    ours, theirs = partition(slim.AdamW), partition(torch.optim.AdamW)
    step_groups(ours), step_groups(theirs)
    ours.state.clear(), ours.load_state_dict(theirs.state_dict())
    ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    assert_near(step_groups(ours), step_groups(theirs), 1e-6)
    for cls, options, words in WHOLE:
        with pytest.raises(ValueError, match=f"{words}.*fully_shard"):
            step_groups(partition(cls, **options))
