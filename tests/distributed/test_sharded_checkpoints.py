"""Saving and resuming on several ranks, from each way to shard a model to each other."""

import copy
import functools
from pathlib import Path

import pytest
import released_0_2_0
import released_dcp
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import (
    WORLDS,
    Model,
    assert_near,
    checkpoint,
    cut,
    mesh,
    ranks,
    restore,
    step,
    train,
)
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    set_optimizer_state_dict,
)
from torch.distributed.fsdp import (
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer

import slimstep.optim as slim
from slimstep import CheckpointError
from slimstep.optim.distributed.sharding import shard_like, to_local

#: Uneven and empty shards, whole blocks, odd narrow rows, a convolution, a vector, and float32 state.
SHAPES = [(5, 300), (1, 512), (6, 256), (31, 15), (7, 3, 4, 6), (601,), (4, 2), (3,)]
#: How far three steps may be off if the state is rounded once more. In int4 and int2 each step then
#: corrects the weights for other rounding errors, by nine times their size.
ERRORS = {
    "fp32": 1e-6, "fp16": 1e-3, "int8": 0.02, "int4": 0.4, "mixed": 0.04, "adafactor": 0.02,
    "int2": 1.0,
}  # fmt: skip
RELEASED = Path(__file__).parent.parent / "fixtures" / "0.1.0" / "dcp"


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
    if form in ("direct", "full", "broadcast"):
        for param, values in zip(model.parameters(), full["model"].values()):
            to_local(param).detach().copy_(shard_like(values, param))
        load_full(model, optimizer, full["optimizer"], form)
    else:
        options = {"flatten_optimizer_state_dict": form == "flattened"}
        state = checkpoint(model, optimizer, **options)
        dcp.load(state, checkpoint_id=f"{recipe}-{saved}-{form}")
        restore(model, optimizer, state, **options)
    assert optimizer.step_count == 4
    assert_near(step(model, optimizer, [7, 8, 9]), moved, 0 if is_exact else ERRORS[recipe])


def load_full(model, optimizer, state, form):
    if form == "direct":
        return optimizer.load_state_dict(state)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=form == "broadcast")
    state = {} if form == "broadcast" and dist.get_rank() else state
    return set_optimizer_state_dict(model, optimizer, state, options=options)


@pytest.fixture(scope="module")
def save_once(run):
    """Saves a checkpoint, unless an earlier test has."""
    return functools.cache(lambda recipe, how: run(WORLDS[how], save, recipe, how))


@pytest.mark.parametrize(
    ("recipe", "saved", "loaded", "world"),
    [
        *((recipe, "fsdp", "fsdp", world) for recipe in ERRORS for world in (2, 3)),
        *((recipe, "fsdp", "whole", 2) for recipe in ("fp16", "mixed", "adafactor")),
        *((recipe, "whole", "fsdp", 2) for recipe in ("int4", "mixed", "adafactor")),
        *((recipe, "columns", "columns", 2) for recipe in list(ERRORS)[1:]),
        ("int8", "whole", "whole", 2),
        ("int8", "columns", "columns", 3),
        ("int8", "fsdp", "hsdp", 4),
        ("int8", "fsdp+tp", "fsdp+tp", 4),
        ("adafactor", "fsdp+tp", "fsdp+tp", 4),
    ],
)
def test_dcp_resumes(run, save_once, recipe, saved, loaded, world):
    save_once(recipe, saved)
    run(world, load, "sharded", recipe, saved, loaded, (saved, WORLDS[saved]) == (loaded, world))


@pytest.mark.parametrize(
    ("recipe", "loaded"), [("int8", "fsdp"), ("mixed", "fsdp"), ("adafactor", "whole")]
)
def test_flattened_dcp_resumes(run, save_once, recipe, loaded):
    save_once(recipe, "fsdp")
    run(2, load, "flattened", recipe, "fsdp", loaded, loaded == "fsdp")


@pytest.mark.parametrize("recipe", ["int4", "mixed", "adafactor"])
@pytest.mark.parametrize("loaded", ["whole", "fsdp", "columns"])
@pytest.mark.parametrize("saved", ["whole", "fsdp", "columns"])
def test_a_full_state_dict_resumes_anywhere(run, save_once, recipe, saved, loaded):
    save_once(recipe, saved)
    # torch broadcasts a shard into the optimizer's own arrays, so their layouts must agree.
    can_broadcast = "columns" not in (saved, loaded) or saved == loaded
    for form in ("direct", "full", "broadcast")[: 3 if can_broadcast else 1]:
        run(2, load, form, recipe, saved, loaded, saved == loaded)


@pytest.mark.parametrize("saved", ["whole", "fsdp+tp"])
def test_a_full_state_dict_resumes_on_a_grid(run, save_once, saved):
    save_once("int8", saved)
    run(
        4,
        load,
        "direct" if saved == "whole" else "broadcast",
        "int8",
        saved,
        "fsdp+tp",
        saved == "fsdp+tp",
    )


@ranks(2)
@pytest.mark.parametrize(("saved", "loaded"), [("fp32", "int8"), ("int8", "fp32")])
def test_a_full_state_dict_changes_format(saved, loaded):
    source = make(saved, "whole")
    step(*source, range(4))
    state = copy.deepcopy(checkpoint(*source, full_state_dict=True))
    moved = step(*source, [7])
    for form in ("direct", "full"):
        model, optimizer = make(loaded, "fsdp")
        load_full(model, optimizer, state["optimizer"], form)
        first = optimizer.state[next(model.parameters())]
        assert first["format"] == loaded and not first.extras
        assert_near(step(model, optimizer, [7]), moved, 0.02)


@ranks(2)
@pytest.mark.parametrize(
    ("saved", "loaded"), [("fp32", "int8"), ("int8", "fp32"), ("fp32", "fp16"), ("fp16", "fp32")]
)
def test_a_broadcast_into_another_format_is_refused(saved, loaded):
    step(*(source := make(saved, "whole")), [0])
    state = checkpoint(*source, full_state_dict=True)["optimizer"]
    with pytest.raises(CheckpointError, match="load_state_dict on every rank"):
        load_full(*make(loaded, "fsdp"), state, "broadcast")


@ranks(2)
def test_a_bad_full_state_dict_changes_nothing():
    other = Model([(300, 5), *SHAPES[1:]])
    step(other, source := slim.AdamW8bit(other.parameters(), min_size=100), [0])
    pair, twin = make("int8", "fsdp"), make("int8", "fsdp")
    step(*pair, [0]), step(*twin, [0])
    for form in ("direct", "full"):
        with pytest.raises(CheckpointError, match=r"the state of '0' has the arrays"):
            load_full(*pair, checkpoint(other, source, full_state_dict=True)["optimizer"], form)
    assert_near(step(*pair, [1]), step(*twin, [1]), 0)


@ranks(2)
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("form", ["sharded", "full", "numbered"])
def test_torchs_state_resumes(name, form):
    """A "numbered" dict is an unsharded optimizer's own, which has no names."""
    source = cut(Model(SHAPES), "fsdp" if form == "sharded" else "whole")
    options = {"momentum": 0.9} if name == "SGD" else {}
    reference = getattr(torch.optim, name)(source.parameters(), 0.1, weight_decay=0, **options)
    step(source, reference, range(3))
    model = cut(Model(SHAPES), "fsdp")
    optimizer = getattr(slim, name)(model.parameters(), **options)
    named = checkpoint(source, reference, full_state_dict=form == "full")["optimizer"]
    optimizer.load_state_dict(named if form == "full" else reference.state_dict())
    assert_near(step(model, optimizer, [7]), step(source, reference, [7]), 1e-4)


@ranks(2)
@pytest.mark.parametrize("form", ["named", "numbered"])
def test_a_broadcast_of_torchs_state_is_refused(form):
    step(source := Model(SHAPES), reference := torch.optim.AdamW(source.parameters()), [0])
    named = checkpoint(source, reference, full_state_dict=True)["optimizer"]
    state = named if form == "named" else reference.state_dict()
    with pytest.raises(CheckpointError, match="load_state_dict on every rank"):
        load_full(*make("int8", "fsdp"), state, "broadcast")


@ranks(2)
def test_zero_redundancy():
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
    dist.broadcast_object_list(
        state := [copy.deepcopy(optimizer.state_dict()) if dist.get_rank() == 0 else None]
    )
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(copy.deepcopy(state[0]))
    assert_near(train(twin, resumed, [7, 8]), train(model, optimizer, [7, 8]), 0)
    assert resumed.optim.step_count == optimizer.optim.step_count == 5
    resumed.load_state_dict(copy.deepcopy(state[0]))
    train(twin, resumed, [7])
    assert resumed.optim.step_count == 4
    with pytest.raises(ValueError, match="max_grad_norm"):
        ZeroRedundancyOptimizer(model.parameters(), slim.AdamW8bit, max_grad_norm=1.0)


@ranks(2)
def test_offloaded_master_weights_resume():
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


@ranks(2)
def test_checkpoints_of_0_1_0_load():
    """Each rank's first moments were saved beside them."""
    for name, model, optimizer in released_runs():
        state = {name: checkpoint(model, optimizer)}
        if "whole" in name:  # It has flat arrays for short rows.
            dcp_to_torch_save(RELEASED, path := f"converted-{dist.get_rank()}.pt")
            optimizer.load_state_dict(torch.load(path)[name]["optimizer"])
        else:
            dcp.load(state, checkpoint_id=RELEASED)
            restore(model, optimizer, state[name])
        loaded = [optimizer.moments(param)["m"] for param in model.parameters()]
        expected = {f"{name}-{dist.get_rank()}": list(map(torch.zeros_like, loaded))}
        dcp.load(expected, checkpoint_id=RELEASED)
        assert_near(loaded, *expected.values(), 0.02 if "columns" in name else 0)
        assert optimizer.step_count == 2 and loaded[0].any()


@ranks(2)
def test_checkpoints_of_0_2_0_go_on():
    for how, case, form in released_0_2_0.DISTRIBUTED:
        released_dcp.resume(Path(f"released-{dist.get_rank()}"), how, case, form, how)
