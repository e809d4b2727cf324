"""Parameter groups for trees of arrays."""

import pickle

import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.optim as slim

SHAPES = {"blocks.0.w": (20, 30), "blocks.1.w": (20, 30), "blocks.1.b": (30,), "head": (30, 4)}
OPTIONS = {"state": "int8", "min_size": 0, "max_grad_norm": 1.0}


def arrays(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.normal(size=shape).astype("f") for name, shape in SHAPES.items()}


def mixed(**options):
    groups = [{"params": ["blocks.*.w"], "rule": "muon"}, {"params": "*.b", "weight_decay": 0.0}]
    return ss.AdamW(0.01, groups=groups, **OPTIONS | options)


def mixed_in_torch(params):
    named = {name: torch.nn.Parameter(torch.tensor(x)) for name, x in params.items()}
    items = list(named.items())
    groups = [
        {"params": items[:2], "rule": "muon"},
        {"params": items[2:3], "weight_decay": 0.0},
        {"params": items[3:]},
    ]
    return slim.AdamW(groups, 0.01, **OPTIONS), named


def torch_step(optimizer, named, seed):
    for name, grad in arrays(seed).items():
        named[name].grad = torch.tensor(grad)
    optimizer.step()


def test_groups_step_as_their_own_optimizers_do_and_follow_the_learning_rate():
    optimizer, params, expected = mixed(max_grad_norm=None), arrays(0), arrays(0)
    options = {"state": "int8", "min_size": 0}
    apart = {
        ss.Muon(weight_decay=0.01, **options): ["blocks.0.w", "blocks.1.w"],
        ss.AdamW(weight_decay=0.0, **options): ["blocks.1.b"],
        ss.AdamW(**options): ["head"],
    }
    for step in (1, 2, 3):
        optimizer.lr = 0.1 / step
        optimizer.step(params, grads := arrays(step))
        for other, names in apart.items():
            other.lr = optimizer.lr
            other.step({it: expected[it] for it in names}, {it: grads[it] for it in names})
    np.testing.assert_equal(params, expected)
    assert optimizer.estimate_memory(params).state == optimizer.memory_usage()


def test_a_bad_gradient_in_one_group_skips_them_all():
    optimizer, params, grads = mixed(nonfinite="skip"), arrays(0), arrays(1)
    grads["head"][0, 0] = np.nan
    np.testing.assert_equal(optimizer.step(params, grads), arrays(0))


@pytest.mark.parametrize("way", ["file", "state_dict", "pickle"])
def test_a_resumed_run_is_equal_and_its_groups_still_follow_the_optimizer(way, tmp_path):
    first, second, params = mixed(), mixed(), arrays(0)
    first.lr, first.param_groups[0]["momentum"] = 0.02, 0.8
    first.step(params, arrays(1))
    first.save(tmp_path / "state")
    if way == "pickle":
        second = pickle.loads(pickle.dumps(first))
    else:
        second.load(tmp_path / "state") if way == "file" else second.load_state_dict(
            first.state_dict()
        )
    assert second.lr == 0.02
    first.lr = second.lr = 0.05
    copy = {name: x.copy() for name, x in params.items()}
    np.testing.assert_equal(first.step(params, arrays(2)), second.step(copy, arrays(2)))


def test_one_file_goes_between_torch_and_plain_arrays(tmp_path):
    (theirs, named), ours, params = mixed_in_torch(arrays(0)), mixed(), arrays(0)
    torch_step(theirs, named, 1)
    theirs.save(tmp_path / "a")
    ours.load(tmp_path / "a")
    params = ours.step({name: x.detach().numpy().copy() for name, x in named.items()}, arrays(2))
    ours.save(tmp_path / "b")
    resumed, again = mixed_in_torch(params)
    resumed.load(tmp_path / "b")
    torch_step(theirs, named, 2), torch_step(theirs, named, 3), torch_step(resumed, again, 3)
    torch.testing.assert_close(again, named, rtol=0, atol=2e-4)
    others = [ss.AdamW(), ss.Muon(), slim.AdamW(named.items()), ss.AdamW(groups=[{"params": "*"}])]
    for other in others:
        with pytest.raises(ss.CheckpointError, match="of the rule"):
            other.load(tmp_path / "b")


def test_a_checkpoint_of_one_rule_is_refused_by_groups_of_another():
    single = ss.AdamW()
    single.step(arrays(0), arrays(1))
    with pytest.raises(ss.CheckpointError, match="'adamw'; expected 'muon'"):
        mixed().load_state_dict(single.state_dict())


@pytest.mark.parametrize(
    ("groups", "error", "named"),
    [
        ({"params": "*"}, TypeError, "list of dicts"),
        ([{"params": [np.ones(2)]}], TypeError, "names of parameters"),
        ([{"rule": "muon"}], TypeError, "names of parameters"),
        ([{"params": "*", "rule": "moun"}], ValueError, "unknown rule 'moun'"),
        ([{"params": "*", "rule": "muon", "betas": (0.9, 0.9)}], ValueError, "option of adamw"),
        ([{"params": "*", "max_grad_norm": 1.0}], ValueError, "max_grad_norm"),
        ([{"params": "*", "lr": -1.0}], ValueError, "lr"),
        ([{"params": "*", "state": "int3"}], ValueError, "int3"),
    ],
)
def test_bad_groups_are_refused_when_the_optimizer_is_made(groups, error, named):
    with pytest.raises(error, match=named):
        ss.AdamW(groups=groups)


@pytest.mark.parametrize(
    ("pattern", "named"),
    [("block.*", "matches no parameter"), ("blocks.*", "'blocks.1.b' has shape")],
)
def test_groups_that_do_not_fit_the_parameters_change_nothing(pattern, named):
    params = arrays(0)
    with pytest.raises(ValueError, match=named):
        ss.AdamW(groups=[{"params": pattern, "rule": "muon"}]).step(params, arrays(1))
    np.testing.assert_equal(params, arrays(0))
