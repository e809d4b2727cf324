"""A resume is right in any order and through any door, or is refused."""

import copy
import io
import pickle
import weakref

import flashoptim_fixture
import pytest
import schedulefree
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils._pytree import tree_map_only

import slimstep.optim as so
from slimstep import CheckpointError

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def make(cls=so.AdamW, **options):
    torch.manual_seed(0)
    model = nn.ParameterList(torch.randn(shape) for shape in [(3, 512), (40, 15)])
    options |= {"min_size": 0, "backend": "portable"} if issubclass(cls, so.Optimizer) else {}
    return model, cls(model.parameters(), **options)


def step(model, optimizer, seeds):
    """How far the weights moved."""
    before = nn.utils.parameters_to_vector(model.parameters()).detach()
    for seed in seeds:
        torch.manual_seed(seed)
        for param in model.parameters():
            param.grad = torch.randn(param.shape).to(param.dtype)
        optimizer.step()
    optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach() - before


def from_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


#: What a trainer may do between loading the optimizer and loading the model.
MEANWHILE = {
    "nothing": lambda optimizer: None,
    "reads": lambda optimizer: optimizer.memory_usage(),
    "Accelerate's prepare": lambda optimizer: optimizer.load_state_dict(optimizer.state_dict()),
}


@pytest.mark.parametrize("meanwhile", MEANWHILE)
@pytest.mark.parametrize("offload", [None, "cpu"])
@pytest.mark.parametrize("saved_in", ["train", "eval"])
def test_schedulefrees_state_may_load_before_the_weights(saved_in, offload, meanwhile):
    reference, theirs = make(schedulefree.AdamWScheduleFree, lr=0.1)
    theirs.train(), step(reference, theirs, range(4)), getattr(theirs, saved_in)()
    model, ours = make(so.ScheduleFreeAdamW, offload=offload)
    ours.load_state_dict(theirs.state_dict())
    MEANWHILE[meanwhile](ours)
    model.load_state_dict(reference.state_dict())
    theirs.train()
    expected = step(reference, theirs, [7, 8])  # This changes the tensors that were loaded.
    ours.train()
    torch.testing.assert_close(step(model, ours, [7, 8]), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("door", ["step", "state_dict", "pickle"])
def test_flashoptims_error_bits_may_load_before_the_weights(door):
    case = next(
        it for it in torch.load(flashoptim_fixture.PATH) if "error_bits" in it["state"]["state"][0]
    )
    residuals = []
    for start in case["weight"], -case["weight"]:
        param = nn.Parameter(start.clone())
        optimizer = getattr(so, case["name"])([param], master_bits=24, backend="portable")
        optimizer.load_state_dict(case["state"])
        param.data.copy_(case["weight"])
        if door == "step":
            param.grad = case["grad"]
            optimizer.step()
        copied = pickle.loads(pickle.dumps(optimizer)) if door == "pickle" else optimizer
        residuals.append(copied.state_dict()["state"][0]["param_residual"])
    assert torch.equal(*residuals) and residuals[0].any()


def through_dcp(source, target, folder, **options):
    options = StateDictOptions(**options)
    dcp.save(get_optimizer_state_dict(*source, options=options), checkpoint_id=folder)
    dcp.load(state := get_optimizer_state_dict(*target, options=options), checkpoint_id=folder)
    set_optimizer_state_dict(*target, state, options=options)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    ("cls", "options"),
    [
        (so.AdamW8bit, {"cautious": True}),
        (so.AdamW4bit, {"maximize": True, "betas": (0.5, 0.6)}),
        (so.Muon, {"ns_dtype": "bfloat16", "stacked": True}),
    ],
)
def test_dcp_load_brings_the_options(cls, options, flatten, tmp_path):
    source, target = make(cls, **options), make(cls)
    step(*source, range(3)), target[0].load_state_dict(source[0].state_dict())
    through_dcp(source, target, tmp_path, flatten_optimizer_state_dict=flatten)
    assert options.items() <= target[1].param_groups[0].items() and target[1].step_count == 3
    assert torch.equal(step(*target, [7]), step(*source, [7]))


def test_dcp_takes_the_optimizer_itself(tmp_path):
    source, target = make(so.AdamW4bit, cautious=True), make(so.AdamW4bit)
    step(*source, range(3)), step(*target, [0]), target[0].load_state_dict(source[0].state_dict())
    dcp.save({"optimizer": source[1]}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": target[1]}, checkpoint_id=tmp_path)
    assert torch.equal(step(*target, [7]), step(*source, [7]))


@pytest.mark.parametrize(
    ("saved", "loaded", "named"),
    [
        ({"amsgrad": True}, {}, "vmax"),
        ({"ema": 0.9}, {}, "param_ema"),
        ({}, {"ema": 0.9}, "ema"),
        ({}, {"cautious": True}, "cautious"),
        ({"state": "int8"}, {}, "m_scale"),
    ],
)
def test_dcp_load_names_what_it_cannot_bring(saved, loaded, named, tmp_path):
    step(*(source := make(**saved)), [0])
    with pytest.raises((CheckpointError, dcp.CheckpointException), match=named):
        through_dcp(source, make(**loaded), tmp_path)


def test_a_load_hook_sees_the_state_during_set_state_dict():
    source, (model, optimizer), seen = make(so.AdamW8bit), make(so.AdamW8bit), []
    step(*source, range(3))
    optimizer.register_load_state_dict_post_hook(lambda it: seen.append(it.state_dict()))
    options = StateDictOptions(full_state_dict=True)
    state = get_optimizer_state_dict(*source, options=options)
    set_optimizer_state_dict(model, optimizer, state, options=options)
    got, expected = (pickle.loads(pickle.dumps(it)) for it in (*seen, source[1].state_dict()))
    for number, entries in expected["state"].items():
        assert entries.keys() == got["state"][number].keys() and got["state"][number]["step"] == 3
        assert torch.equal(entries["m"], got["state"][number]["m"])


@pytest.mark.parametrize("state", ["fp32", "int8"])
@pytest.mark.parametrize("name", sorted({*so.__all__} & {*vars(torch.optim)} - {"Optimizer"}))
def test_torch_does_not_step_from_our_state_dict(name, state):
    options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    source, (model, theirs) = (
        make(getattr(so, name), state=state, **options),
        make(getattr(torch.optim, name)),
    )
    step(*source, range(2))
    with pytest.raises((KeyError, TypeError, AssertionError)):
        theirs.load_state_dict(from_file(source[1].state_dict()))
        step(model, theirs, [7])


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_a_load_fills_the_live_lr_tensor(kind):
    (_, source), (_, target) = make(lr=kind(0.5)), make(lr=(lr := torch.tensor(0.1)))
    target.load_state_dict(from_file(source.state_dict()))
    assert target.param_groups[0]["lr"] is lr and lr == 0.5


def test_tree_map_reaches_the_states():
    step(*(pair := make()), [0])
    state = tree_map_only(torch.Tensor, torch.zeros_like, pair[1].state_dict())
    assert not state["state"][0]["m"].any()


@pytest.mark.parametrize("format", ["fp32", "fp16", "int8", "int4"])
def test_a_state_dict_copies_no_array(format):
    model, optimizer = make(state=format)
    step(model, optimizer, [0])
    for param, entries in zip(model, optimizer.state_dict()["state"].values(), strict=True):
        for name, array in optimizer.state[param].arrays.items():
            assert entries[name].data_ptr() == array.data_ptr()


@pytest.mark.parametrize("offload", [None, "cpu"])
def test_what_torch_load_made_is_copied_at_the_first_step_and_then_freed(offload):
    source, (model, optimizer) = make(so.AdamW4bit), make(so.AdamW4bit, offload=offload)
    step(*source, range(3)), model.load_state_dict(source[0].state_dict())
    optimizer.load_state_dict(state := from_file(source[1].state_dict()))
    codes = state["state"][0]["m"]
    assert optimizer.state[model[0]]["m"].data_ptr() == codes.data_ptr()
    before, storage = codes.clone(), weakref.ref(codes.untyped_storage())
    assert torch.equal(step(model, optimizer, [7]), step(*source, [7]))
    assert torch.equal(codes, before)
    del state, codes
    assert storage() is None


@pytest.mark.parametrize("offload", [None, "cpu", "disk"])
@pytest.mark.parametrize("dict_of", [lambda it: it, copy.deepcopy], ids=["live", "copied"])
def test_a_load_shares_nothing_that_others_write_to(dict_of, offload):
    source, target = make(so.AdamW8bit, offload=offload), make(so.AdamW8bit)
    step(*source, range(3)), target[0].load_state_dict(source[0].state_dict())
    source[1].state[source[0][0]]["m"].numpy()  # This fixes its storage, as `torch.load` does.
    target[1].load_state_dict(state := dict_of(source[1].state_dict()))
    expected = step(*source, [7])
    state["state"][0]["m"].zero_()
    assert torch.equal(step(*target, [7]), expected)
