"""Scenarios that save and resume, from each way to cut a model to each other."""

import copy
from pathlib import Path

import pytest
import released_0_2_0
import released_dcp
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from migration_ranks import migrate_each_kind_of_state
from ranks import Model, assert_near, checkpoint, cut, mesh, restore, step
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_optimizer_state_dict

import slimstep.optim as slim
from slimstep import CheckpointError
from slimstep.optim.distributed.sharding import shard_like, to_local

#: Uneven and empty shards, whole blocks, odd narrow rows, a convolution, a vector, and float32 state.
SHAPES = [(5, 300), (1, 512), (6, 256), (31, 15), (7, 3, 4, 6), (601,), (4, 2), (3,)]
#: How far a resume may be off if the state is rounded once more.
ERRORS = {"fp32": 1e-6, "fp16": 1e-3, "int8": 0.02, "int4": 0.3, "mixed": 0.04, "adafactor": 0.02}


def make(recipe, how):
    """A recipe is a format of AdamW's, "adafactor", or "mixed" for a rule in each group."""
    model = cut(Model(SHAPES), how)
    params, options = list(model.parameters()), {"lr": 0.1, "min_size": 100}
    if recipe == "adafactor":
        groups = [{"params": params[:3]}, {"params": params[3:], "momentum": 0.9}]
        return model, slim.Adafactor(groups, state="int8", **options)
    if recipe == "mixed":
        groups = [
            {"params": params[:1], "rule": "muon"},
            {"params": params[1::2], "rule": "nadam"},
            {"params": params[2::2]},
        ]
        return model, slim.ScheduleFreeAdamW(groups, state="int8", **options)
    return model, slim.AdamW(params, state=recipe, **options)


def save(recipe, how):
    """In every form, with how the weights then move."""
    model, optimizer = make(recipe, how)
    step(model, optimizer, range(4))
    dcp.save(state := checkpoint(model, optimizer), checkpoint_id=f"{recipe}-{how}-sharded")
    if recipe.startswith("int") and how in ("whole", "fsdp"):
        assert state["optimizer"]["state"]["0"]["m"].element_size() == 1
    if how == "fsdp":
        flattened = checkpoint(model, optimizer, flatten_optimizer_state_dict=True)
        dcp.save(flattened, checkpoint_id=f"{recipe}-{how}-flattened")
    full = copy.deepcopy(checkpoint(model, optimizer, full_state_dict=True))
    moved = step(model, optimizer, [7, 8, 9])
    if dist.get_rank() == 0:
        torch.save((full, moved), f"{recipe}-{how}.pt")


def load(form, recipe, saved, loaded, is_exact):
    (model, optimizer), (full, moved) = make(recipe, loaded), torch.load(f"{recipe}-{saved}.pt")
    if form in ("full", "broadcast"):
        for param, values in zip(model.parameters(), full["model"].values()):
            to_local(param).detach().copy_(shard_like(values, param))
        load_full(model, optimizer, full["optimizer"], form == "broadcast")
    else:
        options = {"flatten_optimizer_state_dict": form == "flattened"}
        state = checkpoint(model, optimizer, **options)
        dcp.load(state, checkpoint_id=f"{recipe}-{saved}-{form}")
        restore(model, optimizer, state, **options)
    assert optimizer.step_count == 4
    assert_near(step(model, optimizer, [7, 8, 9]), moved, 0 if is_exact else ERRORS[recipe])


def load_full(model, optimizer, state, broadcast):
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=broadcast)
    state = {} if broadcast and dist.get_rank() else state
    set_optimizer_state_dict(model, optimizer, state, options=options)


def full_state_dict_changes_format(saved, loaded):
    source = make(saved, "whole")
    step(*source, range(4))
    state = copy.deepcopy(checkpoint(*source, full_state_dict=True))
    moved = step(*source, [7])
    for broadcast in (False, True):
        model, optimizer = make(loaded, "fsdp")
        load_full(model, optimizer, state["optimizer"], broadcast)
        first = optimizer.state[next(model.parameters())]
        assert first["format"] == loaded and not first.extras
        assert_near(step(model, optimizer, [7]), moved, 0.02)


def a_bad_full_state_dict_changes_nothing():
    other = Model([(300, 5), *SHAPES[1:]])
    step(other, source := slim.AdamW8bit(other.parameters(), min_size=100), [0])
    pair, twin = make("int8", "fsdp"), make("int8", "fsdp")
    step(*pair, [0]), step(*twin, [0])
    with pytest.raises(CheckpointError, match="another model's"):
        load_full(*pair, checkpoint(other, source, full_state_dict=True)["optimizer"], True)
    assert_near(step(*pair, [1]), step(*twin, [1]), 0)


def from_torch(name, form):
    """A "numbered" dict is an unsharded optimizer's own, which has no names."""
    source = cut(Model(SHAPES), "fsdp" if form == "sharded" else "whole")
    options = {"momentum": 0.9} if name == "SGD" else {}
    reference = getattr(torch.optim, name)(source.parameters(), 0.1, weight_decay=0, **options)
    step(source, reference, range(3))
    model = cut(Model(SHAPES), "fsdp")
    optimizer = getattr(slim, name)(model.parameters(), **options)
    if form == "sharded":
        optimizer.load_state_dict(reference.state_dict())
    else:
        named = checkpoint(source, reference, full_state_dict=True)["optimizer"]
        state = reference.state_dict() if form == "numbered" else named
        load_full(model, optimizer, state, form != "full")
    assert_near(step(model, optimizer, [7]), step(source, reference, [7]), 1e-4)


def other_libraries_state_in_and_out():
    migrate_each_kind_of_state(mesh())


RELEASED = Path(__file__).parent.parent / "fixtures" / "0.1.0" / "dcp"


def released_runs():
    """Those whose optimizers release 0.1.0 saved on two ranks, after steps with seeds 0 and 1."""
    for how, name, format in [
        ("fsdp", "AdamW", "int8"),
        ("fsdp", "AdamW", "int4"),
        ("columns", "AdamW", "int8"),
        ("whole", "AdamW", "int8"),
        ("whole", "AdamW", "fp16"),
        ("whole", "Muon", "int8"),
    ]:
        model = cut(Model([(3, 260), (20, 15)]), how)
        optimizer = getattr(slim, name)(model.parameters(), state=format, min_size=0)
        yield f"{how}-{name}-{format}", model, optimizer


def released_checkpoints_load():
    """Each rank's first moments were saved beside them."""
    for name, model, optimizer in released_runs():
        state = {name: checkpoint(model, optimizer)}
        dcp.load(state, checkpoint_id=RELEASED)
        restore(model, optimizer, state[name])
        loaded = [optimizer.moments(param)["m"] for param in model.parameters()]
        expected = {f"{name}-{dist.get_rank()}": list(map(torch.zeros_like, loaded))}
        dcp.load(expected, checkpoint_id=RELEASED)
        assert_near(loaded, *expected.values(), 0.02 if "columns" in name else 0)
        assert optimizer.step_count == 2 and loaded[0].any()


def checkpoints_of_0_2_0_go_on():
    for how, case, form in released_0_2_0.DISTRIBUTED:
        released_dcp.resume(Path(f"released-{dist.get_rank()}"), how, case, form, how)
