"""Parameter groups of slimstep.optim: the keys that choose a rule, and the cost of many groups."""

import copy
import dataclasses
import pickle
import sys

import pytest
import torch

import slimstep as ss
import slimstep.optim as slim


def _halve(xp, param, grad, state, h):
    return param - h.share * h.lr * grad, {}


def matrix():
    param = torch.nn.Parameter(torch.zeros(2, 2))
    param.grad = torch.eye(2)
    return param


@pytest.mark.parametrize(
    ("kind", "entries", "named"),
    [
        (slim.AdamW, {"rule": "moun"}, "unknown rule 'moun'"),
        (slim.AdamW, {"rule": 3}, "unknown rule 3"),
        (
            slim.AdamW,
            {"rule": "muon", "betas": (0.9, 0.99)},
            "'betas', which is an option of adamw",
        ),
        (slim.AdamW, {"rule": "adamw", "ns_steps": 3}, "'ns_steps', which is an option of muon"),
        (slim.AdamW, {"rule": "muon", "ns_steps": -1}, "ns_steps"),
        (slim.AdamW, {"rule": "muon", "use_muon": False}, "use_muon=False"),
        (slim.AdamW, {"rule": "schedule_free_adamw"}, "ScheduleFreeAdamW"),
        (slim.AdamW, {"rule": dataclasses.replace(slim.Lion.rule)}, "both named 'lion'"),
        (slim.Muon, {"algorithm": "adamw"}, "algorithm="),
        (slim.Lion, {"amsgrad": True}, "amsgrad="),
        (slim.AdamW, {"correct_bias": False}, "correct_bias="),
        (slim.AdamW, {"cautious_wd": True}, "cautious_wd="),
        (slim.AdamW, {"weight_decouple": False}, "weight_decouple="),
        (slim.AdamW, {"momentum": 0.9}, "'momentum', which is an option of sgd"),
        (slim.AdamW, {"weight_decay_rate": 0.0}, "use 'weight_decay'"),
        (slim.AdamW, {"weight_decy": 0.1}, "use 'weight_decay'"),
        (slim.SGD, {"learning_rate": 0.1}, "use 'lr'"),
    ],
)
def test_a_bad_group_is_refused_by_name_and_changes_nothing(kind, entries, named):
    with pytest.raises(ValueError, match=named):
        kind([{"params": [matrix()], **entries}])
    optimizer, group = kind([matrix()]), {"params": [matrix()], **entries}
    with pytest.raises(ValueError, match=named):
        optimizer.add_param_group(group)
    assert len(optimizer.param_groups) == 1 and group.keys() == {"params", *entries}


def test_a_trainers_labels_and_options_that_are_off_pass():
    labels = {"name": "decay", "lr_scale": 0.5, "wd_mult": 0, "is_expert": True, "initial_lr": 1}
    labels |= {"warmup_steps": 5, "lr_decay": 0.9, "layer_id": 3, "weight_decay_scale": 2, 7: 1}
    off = {"momentum": 0, "cautious_wd": False, "nesterov": False, "weight_decouple": True}
    optimizer = slim.AdamW([{"params": [param := matrix()], **labels, **off}])
    optimizer.step()
    assert param.any() and labels.items() <= optimizer.param_groups[0].items()


def test_a_group_of_another_rule_obeys_what_the_constructor_was_passed():
    def group(*args, **options):
        optimizer = slim.AdamW([{"params": [matrix()]}], *args, **options)
        optimizer = pickle.loads(pickle.dumps(optimizer))
        optimizer.add_param_group({"params": [matrix()], "rule": "lamb"})
        return [optimizer.param_groups[1][name] for name in ("betas", "eps")]

    assert group() == [(0.9, 0.999), 1e-6]
    assert group(0.1, (0.5, 0.6)) == [(0.5, 0.6), 1e-6]
    assert group(eps=1e-8) == [(0.9, 0.999), 1e-8]


def test_so_does_one_for_plain_arrays():
    inherits = ss.AdamW(betas=(0.5, 0.6), groups=[{"params": "0", "rule": "lion"}])
    for optimizer in (inherits, ss.Lion(betas=(0.5, 0.6))):
        optimizer.step([torch.zeros(2)], [torch.ones(2)])
        assert optimizer.moments("0")["m"].tolist() == pytest.approx([0.4, 0.4])


@pytest.mark.parametrize("rule", ["sgd", "ademamix"])
def test_an_argument_that_no_group_can_obey_is_refused(rule):
    with pytest.raises(ValueError, match="betas"):
        slim.AdamW([{"params": [matrix()], "rule": rule}], betas=(0.5, 0.6))


def test_a_rule_that_does_not_fit_a_shape_is_refused_when_the_optimizer_is_made():
    layer = torch.nn.Linear(2, 2)
    with pytest.raises(ValueError, match=r"'bias' has shape \(2,\); muon"):
        slim.AdamW([{"params": layer.named_parameters(), "rule": "muon"}])
    layer.bias.requires_grad = False
    assert slim.Muon(layer.parameters()).param_groups[0]["params"][1] is layer.bias


@pytest.mark.parametrize(
    "entry", [{"rule": "muon"}, {"use_muon": True}, {"cautious_wd": True}], ids=str
)
def test_a_group_that_is_edited_to_ask_for_another_rule_is_refused(entry):
    optimizer = slim.AdamW([param := matrix()])
    optimizer.param_groups[0].update(entry)
    with pytest.raises(ValueError, match=next(iter(entry))):
        optimizer.step()
    assert not param.any()


HALVE = ss.Rule("halve", _halve, states={}, defaults={"lr": 1.0, "share": 0.5})


@pytest.mark.parametrize(
    ("kind", "entry", "expected"),
    [
        (slim.AdamW, {"rule": "AdamW"}, slim.AdamW),
        (slim.AdamW, {"kind": "embedding"}, slim.AdamW),
        (slim.AdamW, {"rule": "muon"}, slim.Muon),
        (slim.AdamW, {"rule": slim.Lion.rule}, slim.Lion),
        (slim.AdamW, {"use_muon": True}, slim.Muon),
        (slim.Muon, {"use_muon": False}, slim.AdamW),
        (slim.Lion, {"rule": "adafactor"}, slim.Adafactor),
        (slim.SGD, {"rule": HALVE}, lambda params, **_: slim.SGD(params, lr=0.15)),
    ],
)
def test_a_group_has_the_rule_that_it_names_through_copies_and_checkpoints(kind, entry, expected):
    shared = {"lr": 0.3} | ({} if entry.get("rule") is HALVE else {"weight_decay": 0.2})
    ours, theirs = kind([{"params": [matrix()], **entry}], **shared), expected([matrix()], **shared)
    ours.step(), theirs.step()
    ours = pickle.loads(pickle.dumps(ours))
    ours.load_state_dict(ours.state_dict())
    (param,), (other,) = (it.param_groups[0]["params"] for it in (ours, theirs))
    param.grad = other.grad = torch.tensor([[1.0, 2.0], [0.0, -1.0]])
    ours.step(), theirs.step()
    assert param.any() and torch.equal(param, other)


def test_two_optimizers_may_be_given_the_same_groups():
    groups = [{"params": [matrix()]}, {"params": [matrix()], "rule": "muon"}]
    optimizers = slim.AdamW(groups), slim.Lion(groups)
    for optimizer in optimizers:
        optimizer.step()
    rules = [[group["rule"] for group in it.param_groups] for it in optimizers]
    assert rules == [["adamw", "muon"], ["lion", "muon"]]


@pytest.mark.parametrize("outer", ["AdamW", "Muon"])
def test_one_scheduler_and_one_clip_serve_all_rules_as_they_do_torchs_two_optimizers(outer):
    torch.manual_seed(0)
    ours = torch.nn.Linear(24, 16)
    theirs = copy.deepcopy(ours)
    groups = [{"params": [ours.weight], "rule": "muon"}, {"params": [ours.bias], "rule": "adamw"}]
    optimizers = [
        getattr(slim, outer)(groups, weight_decay=0.1, max_grad_norm=0.5),
        torch.optim.Muon([theirs.weight], weight_decay=0.1),
        torch.optim.AdamW([theirs.bias], weight_decay=0.1),
    ]
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(it, 0.1, 12) for it in optimizers]
    start = ours.weight.detach().clone()
    for step in range(10):
        for a, b in zip(ours.parameters(), theirs.parameters()):
            a.grad = torch.randn_like(a) * 3.0 ** (step % 3 - 4)
            b.grad = a.grad.clone()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        for it in optimizers + schedulers:
            it.step()
    torch.testing.assert_close(ours.bias, theirs.bias)
    # torch iterates in bfloat16.
    assert (ours.weight - theirs.weight).norm() < 0.02 * (theirs.weight - start).norm()


def test_a_group_may_repeat_capturable_but_not_set_it():
    assert slim.AdamW([{"params": [matrix()], "capturable": True}], capturable=True).capturable
    with pytest.raises(ValueError, match="capturable"):
        slim.AdamW([{"params": [matrix()], "capturable": True}])


def lines_run(function):
    """The lines of Python that a call runs, each turn of a loop included."""
    count, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


@pytest.mark.parametrize("work", ["step_in_backward", "load", "load_state_dict", "save"])
def test_work_is_linear_in_the_number_of_groups(work, tmp_path):
    def cost(groups):
        params = [matrix() for _ in range(groups)]
        optimizer = slim.AdamW([{"params": [param]} for param in params])

        def step():
            torch.stack(params).sum().backward()
            optimizer.step()

        if work == "step_in_backward":
            optimizer.step_in_backward()
        step(), optimizer.save(path := tmp_path / "state")
        functions = {
            "step_in_backward": step,
            "load": lambda: optimizer.load(path),
            "load_state_dict": lambda: optimizer.load_state_dict(optimizer.state_dict()),
            "save": lambda: optimizer.save(path),
        }
        functions[work]()
        return lines_run(functions[work])

    # A line for each pair of groups would add 1,152 to the second difference.
    small, medium, large = map(cost, (32, 56, 80))
    assert abs((large - medium) - (medium - small)) < 300
