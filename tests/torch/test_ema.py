"""`ema=` and `ema_weights()`, against torch's own AveragedModel and a float64 average."""

import copy
import io
import pickle

import numpy as np
import pytest
import second_device
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import slimstep as ss
import slimstep.optim as so


def network(dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    layers = torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 64)
    return torch.nn.Sequential(*layers).to(device, dtype)


def train(model, optimizer, steps, after=lambda: None):
    like = next(model.parameters())
    for step in steps:
        x = torch.randn(8, 64, generator=torch.Generator().manual_seed(step)).to(like)
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        after()


def flat(model):
    return torch.cat([it.detach().cpu().double().flatten() for it in model.parameters()])


def average(model, optimizer):
    with optimizer.ema_weights():
        return flat(model)


def assert_close(got, expected, own):
    """To a small part of the average's distance from the weights themselves."""
    assert (got - expected).norm() < 0.01 * (own - expected).norm()


@pytest.mark.parametrize(
    "make",
    [
        lambda model: so.AdamW8bit(model.parameters(), ema=0.9),
        lambda model: so.AdamW8bit(model.parameters(), ema=0.9, gradients="int8", offload="disk"),
        lambda model: so.Adafactor(model.parameters(), ema=0.9),
        lambda model: so.MuonAdamW(model, ema=0.9),
    ],
)
def test_it_is_torchs_averaged_model(make):
    model = network()
    reference = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    reference.update_parameters(model)
    optimizer = make(model)
    train(model, optimizer, range(12), lambda: reference.update_parameters(model))
    assert_close(average(model, optimizer), flat(reference), flat(model))


@settings(max_examples=15)
@given(st.lists(st.sampled_from([None, 0.0, 0.5, 0.99]), min_size=1, max_size=6))
def test_the_decay_can_be_scheduled_and_turned_on_and_off(decays):
    model = network()
    optimizer, expected = so.AdamW8bit(model.parameters()), flat(model)
    for step, decay in enumerate([*decays, 0.9]):
        optimizer.param_groups[0]["ema"] = decay
        train(model, optimizer, [step])
        expected = torch.lerp(flat(model), expected, decay or 0.0)
    assert_close(average(model, optimizer), expected, flat(model))


def test_it_follows_bfloat16_weights_at_a_small_learning_rate_in_two_bytes():
    """A bfloat16 copy of the average would hardly move: each step's share is under its last place."""
    generator = torch.Generator().manual_seed(0)
    param = torch.nn.Parameter((0.02 * torch.randn(8192, generator=generator)).bfloat16())
    optimizer = so.AdamW8bit([param], lr=1e-5, ema=0.999)
    start, drift = param.detach().double(), torch.randn(8192, generator=generator)
    expected = start
    for _ in range(1500):
        param.grad = (drift + torch.randn(8192, generator=generator)).bfloat16()
        optimizer.step()
        expected = torch.lerp(param.detach().double(), expected, 0.999)
    with optimizer.ema_weights():
        assert (param - expected).norm() < 0.02 * (expected - start).norm()
    plain = so.AdamW8bit([param])
    plain.step()
    assert 2 < (optimizer.memory_usage() - plain.memory_usage()) / 8192 <= 2.05
    assert optimizer.estimate_memory().state == optimizer.memory_usage()


@pytest.mark.parametrize("options", [{}, {"master_bits": 24}, {"offload": "disk"}])
def test_training_goes_on_to_the_bit_after_a_block_that_edits_and_raises(options):
    ends = []
    for evaluates in (False, True):
        model = network(torch.bfloat16)
        optimizer = so.AdamW8bit(model.parameters(), ema=0.9, **options)
        train(model, optimizer, range(3))
        if evaluates:
            with pytest.raises(KeyboardInterrupt), optimizer.ema_weights():
                model[0].weight.data = torch.zeros_like(model[0].weight)
                raise KeyboardInterrupt
        train(model, optimizer, range(3, 6))
        ends.append(torch.cat([flat(model), average(model, optimizer)]))
    assert torch.equal(*ends)


def test_a_step_or_another_block_inside_raises_and_changes_nothing():
    model = network()
    optimizer = so.AdamW8bit(model.parameters(), ema=0.9)
    train(model, optimizer, range(2))
    own = flat(model)
    with optimizer.ema_weights():
        inside = flat(model)
        with pytest.raises(RuntimeError, match="cannot nest"):
            average(model, optimizer)
        with pytest.raises(RuntimeError, match=r"leave ema_weights\(\) before a step"):
            train(model, optimizer, [2])
        assert torch.equal(flat(model), inside)
    assert torch.equal(flat(model), own) and optimizer.step_count == 2


def test_only_the_groups_that_ask_for_an_average_have_one():
    model = network()
    groups = [{"params": model[0].parameters(), "ema": 0.9}, {"params": model[2].parameters()}]
    optimizer, start = so.AdamW8bit(groups), flat(model)
    assert torch.equal(average(model, optimizer), start)
    train(model, optimizer, range(2))
    first, last = flat(model[0]), flat(model[2])
    with optimizer.ema_weights():
        assert not torch.equal(flat(model[0]), first) and torch.equal(flat(model[2]), last)


def test_autocast_forgets_its_casts_of_the_weights():
    model, x = network(), torch.ones(1, 64)
    optimizer = so.AdamW(model.parameters(), lr=0.1, ema=0.9)
    train(model, optimizer, range(2))
    with torch.autocast("cpu"):
        before = model(x)
        with optimizer.ema_weights():
            assert not torch.equal(model(x), before)
        assert torch.equal(model(x), before)


def through_state_dict(old, new, tmp_path):
    torch.save(old.state_dict(), file := io.BytesIO())
    new.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def through_file(old, new, tmp_path):
    old.save(tmp_path / "state.safetensors")
    new.load(tmp_path / "state.safetensors")


@pytest.mark.parametrize("move", [through_state_dict, through_file])
@pytest.mark.parametrize("state", ["fp32", "int4"])
def test_a_resume_brings_the_average_and_its_decay(move, state, tmp_path):
    model = network()
    optimizer = so.AdamW(model.parameters(), state=state, ema=0.9)
    train(model, optimizer, range(3))
    other = copy.deepcopy(model)
    move(optimizer, resumed := so.AdamW(other.parameters(), state=state), tmp_path)
    unpickled = pickle.loads(pickle.dumps((model, optimizer)))
    for run in (model, optimizer), (other, resumed), unpickled:
        train(*run, range(3, 5))
        assert torch.equal(average(*run), average(model, optimizer))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, so.AdamW8bit])
def test_the_average_starts_at_a_checkpoint_that_has_none(kind):
    model = network()
    train(model, old := kind(model.parameters()), range(2))
    optimizer, start = so.AdamW8bit(model.parameters(), ema=0.9), flat(model)
    optimizer.load_state_dict(old.state_dict())
    train(model, optimizer, [2])
    assert_close(average(model, optimizer), torch.lerp(flat(model), start, 0.9), flat(model))


@pytest.mark.second_device
def test_offloaded_it_takes_no_second_copy_of_the_model_on_the_device():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(64, 64, bias=False) for _ in range(60)]
    model = torch.nn.Sequential(*layers).to(second_device.DEVICE)
    optimizer, expected = so.SGD(model.parameters(), ema=0.5, offload="cpu"), flat(model)
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    optimizer.step()
    own = flat(model)
    second_device.reset_counts()
    assert_close(average(model, optimizer), (expected + own) / 2, own)
    assert second_device.counts().peak - second_device.counts().live < 0.5 * 4 * own.numel()
    assert torch.equal(flat(model), own)


def test_plain_arrays_resume_with_it_and_need_their_whole_tree():
    params = {"a": np.zeros(5000, "f"), "b": np.zeros(3, "f")}
    params["tied"], grads = (
        params["a"],
        {"a": np.ones(5000, "f"), "b": np.ones(3, "f"), "tied": None},
    )
    optimizer = ss.SGD(lr=1.0, ema=0.5)
    optimizer.step(params, grads)
    (resumed := ss.SGD()).load_state_dict(optimizer.state_dict())
    resumed.step(params, grads)
    with resumed.ema_weights(params) as averaged:
        np.testing.assert_allclose(np.concatenate(list(averaged.values())), -1.25, 1e-3)
    with pytest.raises(ValueError, match="'b' has been stepped"), resumed.ema_weights({"a": 0}):
        pass
    assert np.unique(np.concatenate(list(params.values()))).tolist() == [-2]


def step_with_sparse_state(params):
    params[0].grad = torch.ones_like(params[0])
    so.AdamW(params, state=ss.Sparse(), ema=0.9).step()


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda params: so.AdamW(params, ema=1.0), r"ema must be in \[0, 1\)"),
        (lambda params: so.AdamW(params, ema=-0.1), "ema must be"),
        (lambda params: so.AdamW(params, ema=True), "ema must be"),
        (lambda params: so.ScheduleFreeAdamW(params, ema=0.9), "its own average"),
        (lambda params: so.AdamW(params).ema_weights().__enter__(), "give it ema="),
        (lambda params: so.AdamW(params, ema=0.9).torch_state_dict(), "no place for the average"),
        (step_with_sparse_state, "cannot be combined with ema"),
    ],
)
def test_what_cannot_be_done_is_refused(use, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        use(list(network().parameters()))
