"""slimstep.optim takes the values that torch.optim does, and has Adagrad's `share_memory`."""

import collections
import copy
import inspect
import io
import multiprocessing.reduction
import pickle

import numpy as np
import omegaconf
import pytest
import torch

import slimstep as ss
import slimstep.optim as slim

SHARED = sorted(set(slim.__all__) & set(torch.optim.__all__) - {"Optimizer"})
SEQUENCES = [list, np.array, torch.tensor, omegaconf.ListConfig, collections.deque]
SCALARS = [lambda x: np.array(x)[()], np.array, lambda x: np.array([x]), torch.tensor]


def matrix():
    return torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()


def train(optimizer, steps=2):
    (param,) = optimizer.param_groups[0]["params"]
    for step in range(steps):
        param.grad = (torch.arange(12.0).view(3, 4) + step).sin()
        optimizer.step()
    return param.detach()


@pytest.mark.parametrize("form", range(len(SEQUENCES)))
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"lr": 0.5, "betas": (0.5, 0.75), "weight_decay": 0.25, "amsgrad": True}),
        ("Adafactor", {"eps": (0.125, 0.5), "d": 2, "maximize": True}),
        ("Muon", {"ns_coefficients": (3.0, -4.0, 2.0), "ns_steps": 3, "nesterov": False}),
    ],
)
def test_a_value_may_be_any_sequence_array_or_scalar(name, options, form, tmp_path):
    kind, scalar = getattr(slim, name), SCALARS[form % len(SCALARS)]
    given = {k: (SEQUENCES[form] if type(v) is tuple else scalar)(v) for k, v in options.items()}
    expected = train(kind([matrix()], **options))
    for optimizer in (kind([matrix()], **given), kind([{"params": matrix(), **given}])):
        optimizer.save(tmp_path / "state")
        torch.optim.lr_scheduler.StepLR(optimizer, 1)  # It copies lr into the group.
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        loaded, from_file = kind([matrix()]), kind([matrix()])
        loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        from_file.load(tmp_path / "state")
        for it in (optimizer, loaded, from_file):
            assert torch.equal(train(it), expected)


def test_none_is_false_for_a_flag():
    flags = dict.fromkeys(["amsgrad", "maximize", "capturable", "differentiable"])
    assert torch.equal(train(slim.AdamW([matrix()], **flags)), train(slim.AdamW([matrix()])))


@pytest.mark.parametrize(
    "option",
    [
        {"betas": "01"}, {"betas": {0: 0.5, 1: 0.5}}, {"betas": {0.5, 0.6}}, {"betas": np.array(0.5)},
        {"betas": np.zeros((2, 2))}, {"amsgrad": "false"}, {"amsgrad": 32}, {"amsgrad": np.ones(2)},
        {"lr": np.ones(2)}, {"lr": torch.ones(0)}, {"eps": np.str_("1")}, {"eps": np.array(1j)},
    ],
    ids=str,
)  # fmt: skip
def test_a_value_with_no_one_meaning_is_refused_by_name(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        slim.AdamW([matrix()], **option)


@pytest.mark.parametrize("name", SHARED)
def test_each_of_torchs_arguments_is_taken_in_its_place(name):
    _, *arguments = inspect.signature(getattr(torch.optim, name)).parameters.values()
    values = {it.name: it.default for it in arguments}
    values |= dict.fromkeys(values.keys() & {"foreach", "maximize"}, True)
    positional = [values.pop(it.name) for it in arguments if it.kind != it.KEYWORD_ONLY]
    ours, theirs = (
        getattr(m, name)([matrix()], *positional, **values) for m in (slim, torch.optim)
    )
    shared = ours.defaults.keys() & theirs.defaults.keys()
    assert {it: ours.defaults[it] for it in shared} == {it: theirs.defaults[it] for it in shared}


def test_one_positional_argument_too_many():
    with pytest.raises(TypeError, match="too many positional arguments"):
        slim.Adadelta([matrix()], 1.0, 0.9, 1e-6, 0.0, None, True)


def test_adam_with_decoupled_weight_decay_is_adamw():
    options = {"lr": 0.1, "weight_decay": 0.5, "decoupled_weight_decay": True}
    ours, theirs = slim.Adam([matrix()], **options), torch.optim.Adam([matrix()], **options)
    torch.testing.assert_close(train(ours), train(theirs))
    ours = pickle.loads(pickle.dumps(ours))
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(train(ours), train(theirs))
    ours.add_param_group({"params": matrix()})
    assert [group["rule"] for group in ours.param_groups] == ["adamw", "adamw"]
    assert slim.Adam([matrix()]).rule.name == "adam"
    train(small := slim.Adam8bit([matrix()], min_size=0, **options))
    assert [state["format"] for state in small.state.values()] == ["int8"]


def sent(optimizer):
    """As a spawned process gets it."""
    return pickle.loads(multiprocessing.reduction.ForkingPickler.dumps(optimizer))


@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("options", [{}, {"state": "int8", "min_size": 0, "backend": "portable"}])
def test_adagrad_shares_its_state(options, steps):
    optimizer = slim.Adagrad([matrix()], initial_accumulator_value=0.5, **options)
    train(optimizer, steps)
    alone = copy.deepcopy(optimizer)
    optimizer.share_memory()
    (state,) = optimizer.state.values()
    assert all(array.is_shared() for array in state.arrays.values())
    private, worker = copy.deepcopy(optimizer), sent(optimizer)
    assert torch.equal(train(worker), train(alone))
    torch.testing.assert_close(optimizer.moments("0"), alone.moments("0"), rtol=0, atol=0)
    train(optimizer)
    torch.testing.assert_close(worker.moments("0"), optimizer.moments("0"), rtol=0, atol=0)
    assert (private.moments("0")["sum"] < alone.moments("0")["sum"]).all()


def test_many_small_states_stay_shared():
    optimizer = slim.Adagrad(params := [matrix() for _ in range(70)])
    optimizer.share_memory()
    for count in (70, 68):
        optimizer.zero_grad(), sum(params[:count]).sum().backward(), optimizer.step()
    assert all(state["sum"].is_shared() for state in optimizer.state.values())


@pytest.mark.parametrize("options", [{"state": ss.Sparse(), "min_size": 0}, {"offload": "cpu"}])
def test_state_that_moves_cannot_be_shared(options):
    optimizer = slim.Adagrad([{"params": matrix()}, {"params": matrix(), **options}])
    with pytest.raises(ValueError, match=r"'1': \w+ state cannot be shared"):
        optimizer.share_memory()
    assert not optimizer.state
