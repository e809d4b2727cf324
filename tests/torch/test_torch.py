"""slimstep.optim as a torch.optim.Optimizer."""

import copy
import functools
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler

import slimstep as ss
import slimstep.optim as slim


def network(dtype=torch.float32):
    """Its weights have wide rows, narrow odd ones, and too few elements to compress."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(301, 15), nn.Tanh(), nn.Linear(15, 301)).to(dtype)


def backward(model, seed):
    dtype = next(model.parameters()).dtype
    x = torch.randn(4, 301, generator=torch.Generator().manual_seed(seed)).to(dtype)
    (loss := (model(x) - x).square().mean()).backward()
    return loss


def train(model, optimizer, seeds, scheduler=None):
    for seed in seeds:
        optimizer.zero_grad()
        backward(model, seed)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_follows_torch(run):
    # Each run has its own gradients, which rounding sets about 1e-9 apart. Where one cancels to
    # zero, a first update multiplies that by lr / eps.
    ours, theirs = (run(functools.partial(m.AdamW, eps=1e-4)) for m in (slim, torch.optim))
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("lr", [1e-2, torch.tensor(1e-2)], ids=["float", "tensor"])
@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.LambdaLR(o, lambda t: t / 8),
        lambda o: lr_scheduler.OneCycleLR(o, 1e-2, 9),
    ],
    ids=["from zero", "one cycle"],
)
def test_groups_and_schedulers(lr, schedule):
    def run(kind):
        model = network()
        groups = [
            {"params": model[0].parameters(), "weight_decay": 0.5},
            {"params": model[2].parameters()},
        ]
        optimizer = kind(groups, lr=copy.deepcopy(lr))
        scheduler = schedule(optimizer)
        return train(model, optimizer, range(8), scheduler)

    assert_follows_torch(run)


def test_a_late_group_has_its_own_bias_correction():
    def run(kind):
        model = network()
        optimizer = kind(model[0].parameters())
        train(model, optimizer, range(3))
        optimizer.add_param_group({"params": model[2].parameters(), "lr": 1e-2})
        return train(model, optimizer, range(3))

    assert_follows_torch(run)


def test_closures_and_hooks():
    model, calls = network(), []
    optimizer = slim.AdamW8bit(model.parameters())
    for kind in (
        "step_pre",
        "step_post",
        "state_dict_pre",
        "state_dict_post",
        "load_state_dict_pre",
        "load_state_dict_post",
    ):
        getattr(optimizer, f"register_{kind}_hook")(lambda *_, kind=kind: calls.append(kind))
    with torch.no_grad():
        assert optimizer.step(lambda: backward(model, 0)) > 0
    optimizer.load_state_dict(optimizer.state_dict())
    assert len(set(calls)) == len(calls) == 6
    assert optimizer.step_count == 1


def test_formats_by_group_and_by_name():
    model = network()
    groups = [
        {"params": model[0].named_parameters("in"), "state": "int4"},
        {"params": model[2].named_parameters("out")},
    ]
    optimizer = slim.AdamW(groups, state=lambda name, _: "bf16" if name == "out.weight" else "fp32")
    train(model, optimizer, [0])
    assert [state["format"] for state in optimizer.state.values()] == [
        "int4",
        "fp32",
        "bf16",
        "fp32",
    ]
    torch.testing.assert_close(optimizer.moments("in.bias")["m"], 0.1 * model[0].bias.grad)
    assert 0.6 < optimizer.memory_savings_vs_fp32() < 0.7


def test_autograd_sees_the_write():
    model = network()
    optimizer, _ = slim.AdamW8bit(model.parameters()), backward(model, 0)
    loss = model(torch.ones(301)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("unscale", [False, True])
def test_grad_scaler(unscale):
    def run(kind):
        model, scaler = network(), torch.amp.GradScaler("cpu")
        optimizer = kind(model.parameters())
        for step in range(3):
            optimizer.zero_grad()
            scaler.scale(model(torch.ones(301)).square().mean()).backward()
            if step == 1:
                model[2].bias.grad[-1] = torch.inf
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer), scaler.update()
        assert optimizer.state[model[0].weight]["step"] == 2
        return train(model, optimizer, [])

    assert_follows_torch(run)


@pytest.mark.filterwarnings("ignore:Guards may run slower on Python 3.13.0")  # torch says so.
def test_under_torch_compile():
    model, twin = network(), network()
    optimizer = slim.AdamW8bit(model.parameters())
    expected = train(twin, slim.AdamW8bit(twin.parameters()), range(3))
    optimizer.step = torch.compile(optimizer.step, backend="aot_eager")
    torch.testing.assert_close(
        train(torch.compile(model, backend="aot_eager"), optimizer, range(3)), expected
    )


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_on_alike(duplicate):
    model = network()
    optimizer = slim.AdamW4bit(model.parameters(), max_grad_norm=0.1)
    train(model, optimizer, [0])
    twin = duplicate((model, optimizer))
    assert torch.equal(train(*twin, [1, 2]), train(model, optimizer, [1, 2]))
    assert twin[1].step_count == 3


def test_clearing_the_state_starts_afresh():
    model = network()
    optimizer = slim.AdamW8bit(model.parameters())
    train(model, optimizer, [0])
    twin = copy.deepcopy(model)
    optimizer.state.clear()
    assert torch.equal(
        train(model, optimizer, [1]), train(twin, slim.AdamW8bit(twin.parameters()), [1])
    )


@pytest.mark.native
@pytest.mark.parametrize("state", ["fp32", "fp16", "bf16", "int8", "int4", ss.Sparse()], ids=str)
@pytest.mark.parametrize("at", [0, 2])
def test_resuming_with_bfloat16_weights_is_exact(state, at, tmp_path):
    model = network(torch.bfloat16)
    first = slim.AdamW(model.parameters(), lr=1e-2, state=state)
    train(model, first, range(at))
    torch.save(first.state_dict(), tmp_path / "state.pt")
    first.save(tmp_path / "state.safetensors")
    results = []
    for load in (
        lambda it: it.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True)),
        lambda it: it.load_state_dict(
            first.state_dict()
        ),  # Stepping this must leave `first` alone.
        lambda it: it.load(tmp_path / "state.safetensors"),
    ):
        twin = copy.deepcopy(model)
        second = slim.AdamW(twin.parameters(), state=state)
        backward(twin, 99)  # Loading while there are gradients.
        load(second)
        results.append(train(twin, second, range(5)))
    expected = train(model, first, range(5))
    assert all(torch.equal(result, expected) for result in results)


def test_resuming_after_freezing_a_layer():
    model = network()
    first = slim.AdamW8bit(model.parameters())
    train(model, first, [0])
    model[0].requires_grad_(False)
    twin = copy.deepcopy(model)
    second = slim.AdamW8bit(twin.parameters())
    second.load_state_dict(first.state_dict())
    assert torch.equal(train(twin, second, [1]), train(model, first, [1]))
    assert [state["step"] for state in second.state_dict()["state"].values()] == [1, 1, 2, 2]


def test_groups_may_come_from_another_optimizer():
    model = network()
    groups = slim.AdamW(model.parameters()).param_groups
    optimizer = slim.Lion(groups)
    train(model, optimizer, [0])
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state_dict()["param_groups"][0]["rule"] == "lion"


def test_loading_keeps_the_names_that_choose_formats():
    model = network()
    first = slim.AdamW(nn.Sequential(model).named_parameters())
    train(model, first, [0])
    second = slim.AdamW(
        model.named_parameters(), state=lambda name, _: "int8" if name == "0.weight" else "fp32"
    )
    second.load_state_dict(first.state_dict())
    train(model, second, [1])
    assert [state["format"] for state in second.state.values()] == ["int8", *["fp32"] * 3]


def test_loading_restores_the_step_count_and_a_tensor_lr():
    params = [nn.Parameter(torch.zeros(3)) for _ in range(2)]
    first, second = slim.AdamW(params, lr=torch.tensor(0.5)), slim.AdamW(params)
    for param in params:  # Neither takes part in every step.
        first.zero_grad()
        param.grad = torch.ones(3)
        first.step()
    second.load_state_dict(first.state_dict())
    assert second.step_count == 2
    assert torch.equal(second.param_groups[0]["lr"], torch.tensor(0.5))


@pytest.mark.parametrize("load", [False, True])
def test_state_made_in_inference_mode_can_be_stepped_outside_it(load):
    def run(mode):
        model = network()
        optimizer = slim.AdamW8bit(model.parameters(), backend="portable")
        backward(model, 0)
        with mode():
            optimizer.step()
            if load:
                optimizer.load_state_dict(optimizer.state_dict())
        return train(model, optimizer, [1])

    assert torch.equal(run(torch.inference_mode), run(torch.no_grad))


def test_a_wrapper_may_keep_its_own_entries_in_the_state(tmp_path):
    model = network()
    first, second = slim.AdamW8bit(model.parameters()), slim.AdamW4bit(model.parameters())
    train(model, first, [0])
    size = first.memory_usage()
    for param in model.parameters():
        first.state[param].update(lookahead=param.detach() + 1, syncs=3)
    expected = [(param.detach() + 1, 3) for param in model.parameters()]
    assert first.memory_usage() == size
    second.load_state_dict(first.state_dict())
    train(model, second, [1])
    got = [(state["lookahead"], state["syncs"]) for state in second.state.values()]
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    with pytest.raises(ss.CheckpointError, match="lookahead"):
        second.save(tmp_path / "state")


def test_a_file_of_part_of_the_model_is_refused(tmp_path):
    model = network()
    part = slim.AdamW8bit(model[0].parameters())
    train(model, part, [0])
    part.save(tmp_path / "state")
    with pytest.raises(ss.CheckpointError, match=r"another model's.*'2'"):
        slim.AdamW8bit(model.parameters()).load(tmp_path / "state")


def test_a_state_dict_loads_without_slimstep(python, tmp_path):
    model = network()
    optimizer = slim.AdamW([{"params": model.parameters(), "state": lambda *_: "int4"}])
    train(model, optimizer, [0])
    torch.save(optimizer.state_dict(), tmp_path / "state.pt")
    code = (
        "import sys, torch; state = torch.load('state.pt', weights_only=True)['state'];"
        "print(state[0]['format'], 'slimstep' in sys.modules)"
    )
    assert python("-c", code).split() == ["int4", "False"]


def test_files_pass_between_torch_and_numpy(tmp_path):
    model = network()
    optimizer, core = slim.AdamW8bit(model.named_parameters(), lr=0.5), ss.AdamW8bit()
    train(model, optimizer, [0])
    optimizer.save(tmp_path / "state")
    core.load(tmp_path / "state")
    core.save(tmp_path / "again")
    back = slim.AdamW8bit(model.named_parameters())
    back.load(tmp_path / "again")
    assert core.lr == back.param_groups[0]["lr"] == 0.5
    for other in (core, back):
        np.testing.assert_array_equal(
            other.moments("2.weight")["v"], optimizer.moments("2.weight")["v"]
        )
    with pytest.raises(ss.CheckpointError, match="another model's"):
        slim.AdamW8bit(model.parameters()).load(tmp_path / "state")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda d: d["state"][2].update(shape=[15, 301]), "'2' has shape"),
        (lambda d: d["state"][2].update(m=d["state"][2]["m"][1:]), "array 'm'"),
        (lambda d: d["state"][0]["m_scale"][:, 0].fill_(9999), "phase"),
        (lambda d: d["state"][3]["v"].fill_(-1), "negative"),
        (lambda d: d["param_groups"][0].update(version=4), "upgrade"),
        (lambda d: d["param_groups"][0].update(rule="lion"), "lion"),
        (lambda d: d["param_groups"][0].update(step_count=-1), "step_count"),
        (lambda d: d["param_groups"][0]["params"].pop(), "another model's"),
        (lambda d: d.clear(), "not an optimizer's"),
    ],
)
def test_a_bad_state_dict_changes_nothing(spoil, message):
    model = network()
    optimizer = slim.AdamW8bit(model.parameters())
    train(model, optimizer, [0])
    twin, bad = copy.deepcopy((model, optimizer)), copy.deepcopy(optimizer.state_dict())
    bad["param_groups"][0]["lr"] = 5.0
    spoil(bad)
    with pytest.raises(ss.CheckpointError, match=message):
        optimizer.load_state_dict(bad)
    assert torch.equal(train(model, optimizer, [1]), train(*twin, [1]))


def test_stepping_during_backward_frees_gradients_and_changes_no_number():
    model, twin = network(), network()
    optimizer, plain = slim.AdamW8bit(model.parameters()), slim.AdamW8bit(twin.parameters())
    schedulers = [lr_scheduler.StepLR(it, 1) for it in (optimizer, plain)]
    with optimizer.step_in_backward():
        assert torch.equal(
            train(model, optimizer, range(3), schedulers[0]),
            train(twin, plain, range(3), schedulers[1]),
        )
        assert all(param.grad is None for param in model.parameters())
        assert (optimizer.step_count, optimizer.last_step.fused) == (3, True)
        backward(model, 0)
        with pytest.raises(RuntimeError, match="gradient accumulation"):
            backward(model, 1)
    backward(model, 0)
    assert model[0].weight.grad is not None


@pytest.mark.parametrize("option", [{"max_grad_norm": 1.0}, {"nonfinite": "skip"}])
def test_stepping_during_backward_refuses_global_guards(option):
    model = network()
    with pytest.raises(ValueError, match=next(iter(option))):
        slim.AdamW(model.parameters(), **option).step_in_backward()
    optimizer = slim.AdamW(model.parameters())
    optimizer.step_in_backward()
    vars(optimizer).update(option)
    with pytest.raises(ValueError, match=next(iter(option))):
        backward(model, 0)


@pytest.mark.parametrize(
    "use",
    [
        lambda params, _: nn.utils.clip_grad_norm_(params, 1e-3),
        lambda params, _: nn.utils.clip_grad_norm_(params, 1e-3, foreach=False),
        lambda params, _: nn.utils.clip_grad_value_(params, 1.0),
        lambda params, _: params[0].grad.data.mul_(2),
        lambda _, unscale: unscale(),
    ],
)
def test_stepping_during_backward_refuses_work_on_freed_gradients(use):
    model, scaler = network(), torch.amp.GradScaler("cpu")
    optimizer, params = slim.AdamW8bit(model.parameters()), list(model.parameters())
    scaler.scale(torch.ones(()))
    with optimizer.step_in_backward():
        backward(model, 0)
        assert "consumed during backward" in repr(params[0].grad)
        with pytest.raises(RuntimeError, match="already been applied"):
            use(params, lambda: scaler.unscale_(optimizer))
    assert all(param.grad is None for param in params)


def test_a_refused_second_gradient_is_not_applied():
    param = nn.Parameter(torch.zeros(3))
    optimizer = slim.SGD([param], lr=1.0)
    with optimizer.step_in_backward():
        param.sum().backward()
        with pytest.raises(RuntimeError, match="gradient accumulation"):
            param.sum().backward()
        optimizer.step()
    assert param.tolist() == [-1] * 3


def test_stepping_during_backward_follows_the_groups():
    params = [nn.Parameter(torch.zeros(())) for _ in range(3)]
    optimizer = slim.SGD([{"params": [p], "lr": lr} for p, lr in zip(params, (1.0, 2.0, 4.0))])
    with optimizer.step_in_backward():
        del optimizer.param_groups[0]
        sum(params).backward()
        optimizer.step()
    assert [param.item() for param in params] == [0, -2, -4]


def test_a_frozen_alias_does_not_impose_its_group():
    param = nn.Parameter(torch.zeros(3))
    param.grad = torch.ones(3)
    slim.SGD([{"params": [param.detach()], "lr": 0.0}, {"params": [param]}], lr=1.0).step()
    assert param.tolist() == [-1] * 3


def test_a_lazy_layer_may_start_late():
    def run(kind):
        model, lazy = network(), nn.LazyLinear(2)
        optimizer = kind([*lazy.parameters(), *model.parameters()])
        train(model, optimizer, [0])
        lazy(torch.ones(3)).sum().backward()
        optimizer.step()
        return nn.utils.parameters_to_vector([*lazy.parameters(), *model.parameters()])

    assert_follows_torch(run)


def test_a_frozen_parameter_may_be_anything():
    model = network()
    absent = nn.Parameter(torch.empty(3, device="meta"), requires_grad=False)
    codes = nn.Parameter(torch.ones(3, dtype=torch.bool), requires_grad=False)
    optimizer = slim.AdamW8bit([absent, codes, *model.parameters()])
    train(model, optimizer, [0])
    assert list(optimizer.state_dict()["state"]) == [2, 3, 4, 5]


@pytest.mark.native
def test_muon_under_autocast():
    def moved(autocast):
        param = nn.Parameter(torch.zeros(16, 16))
        param.grad = torch.eye(16)
        with torch.autocast("cpu", enabled=autocast):
            slim.Muon([param]).step()
        return param.detach()

    torch.testing.assert_close(moved(True), moved(False), rtol=0.1, atol=0)
