"""`accumulate_in_backward`, against torch's own accumulation, clipping and AdamW."""

import copy
import pickle
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimstep as ss
import slimstep.optim as so

pytestmark = pytest.mark.filterwarnings("error:grad and param")
OPTIONS = {"lr": 0.01, "eps": 1e-3}


class Model(nn.Module):
    """With a tied head, a layer that is used twice, and one that only even batches use."""

    def __init__(self, reentrant=None, sparse=False):
        torch.manual_seed(0)
        super().__init__()
        self.words, self.reentrant = nn.Embedding(70, 64), reentrant
        self.positions = nn.Embedding(8, 64, sparse=sparse)
        self.layer, self.sometimes, self.never = (nn.Linear(64, 64) for _ in range(3))
        self.head = nn.Linear(64, 70, bias=False)
        self.head.weight = self.words.weight

    def forward(self, seed):
        tokens = torch.randint(70, (9,), generator=torch.Generator().manual_seed(seed))
        x = self.words(tokens[:-1]) + self.positions(torch.arange(8))
        for _ in range(2):
            plain = self.reentrant is None
            x = self.layer(x) if plain else checkpoint(self.layer, x, use_reentrant=self.reentrant)
        x = x if seed % 2 else self.sometimes(x)
        return nn.functional.cross_entropy(self.head(x.tanh()), tokens[1:])


def flat(model):
    return torch.cat([param.detach().float().ravel() for param in model.parameters()])


def assert_same_movement(model, reference, error=1e-4):
    expected = flat(reference) - flat(Model())
    assert expected.any() and (flat(model) - flat(reference)).norm() <= error * expected.norm()


def torch_run(steps, max_norm=0.5):
    """The model after these steps, each a list of batches, and the last gradient's norm."""
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), **OPTIONS)
    for batches in steps:
        for seed in batches:
            model(seed).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step(), optimizer.zero_grad()
    return model, float(norm)


def started(format="fp32", model=None, max_grad_norm=0.5, **store):
    model = model or Model()
    optimizer = so.AdamW(model.parameters(), max_grad_norm=max_grad_norm, **OPTIONS)
    return model, optimizer, optimizer.accumulate_in_backward(format, **store)


@pytest.mark.parametrize(
    ("format", "error", "options"),
    [
        ("fp32", 1e-4, {}),
        ("fp32", 1e-4, {"reentrant": True}),
        ("fp32", 1e-4, {"reentrant": False, "sparse": True}),
        ("bf16", 0.005, {}),
        ("int8", 0.04, {}),
    ],
    ids=str,
)
def test_a_run_follows_torchs(format, error, options):
    steps = [[0, 1, 2], [3], [5, 6], [7, 9]]
    model, optimizer, _ = started(format, Model(**options))
    for batches in steps:
        for seed in batches:
            model(seed).backward()
        optimizer.step()
        assert all(param.grad is None for param in model.parameters())
    reference, norm = torch_run(steps)
    assert_same_movement(model, reference, error)
    assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=error)
    assert optimizer.last_step.fused and model.never.weight not in optimizer.state


ACTIONS = ["step", "zero_grad", "model.zero_grad", "autograd.grad", "assign", "restart"]


@settings(max_examples=25)
@given(st.lists(st.integers(0, 5) | st.sampled_from(ACTIONS), max_size=10))
def test_any_sequence_of_calls_does_what_it_does_in_torch(actions):
    (model, optimizer, hooks), reference = started(max_grad_norm=None), Model()
    theirs = torch.optim.AdamW(reference.parameters(), **OPTIONS)
    for action in [*actions, 0, "step"]:
        for net, opt in ((model, optimizer), (reference, theirs)):
            if action == "step":
                opt.step(), opt.zero_grad()
            elif action in ("zero_grad", "model.zero_grad"):
                (opt if action == "zero_grad" else net).zero_grad()
            elif action == "autograd.grad":
                torch.autograd.grad(net(1), net.layer.weight)
            elif action == "assign":
                net.layer.bias.grad = torch.ones(64)
            elif action != "restart":
                net(action).backward()
        if action == "restart":
            hooks.remove()
            hooks = optimizer.accumulate_in_backward("fp32")
    assert_same_movement(model, reference)


@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_zeroing_in_place_empties_the_store(owner):
    model, optimizer, _ = started()
    model(2).backward()
    {"model": model, "optimizer": optimizer}[owner].zero_grad(set_to_none=False)
    model(0).backward(), optimizer.step()
    assert_same_movement(model, torch_run([[0]])[0])


def test_each_gradient_is_freed_before_the_next_is_made():
    model, _optimizer, _ = started("int8")
    seen, alive = [], []

    def watch(grad):
        alive.append(sum(it() is not None for it in seen))
        seen.append(weakref.ref(grad.untyped_storage()))

    for param in model.parameters():
        param.register_hook(watch)
    model(0).backward(), model(2).backward()
    assert len(alive) == 12 and not any(alive)
    assert model.layer.weight.grad.untyped_storage().nbytes() == 0


@pytest.mark.parametrize("zero_grad", [True, False])
@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_a_grad_scaler_unscales_and_skips(format, zero_grad):
    """One parameter is unfrozen late, so that the scaler meets a real gradient too."""
    (model := Model()).layer.bias.requires_grad_(False)
    _, optimizer, _ = started(format, model)
    model.layer.bias.requires_grad_(True)
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for batches in ([0, 1], [2, None, 3], [4, 5]):
        for seed in batches:
            scaler.scale(model(seed or 0) * (torch.inf if seed is None else 1)).backward()
        scaler.step(optimizer), scaler.update()
        model.layer.bias.grad = None
        if zero_grad:
            optimizer.zero_grad()
    reference, norm = torch_run([[0, 1], [4, 5]])
    assert_same_movement(model, reference, 1e-4 if format == "fp32" else 0.04)
    assert (scaler.get_scale(), optimizer.step_count) == (512, 2)
    assert optimizer.last_step.grad_norm == pytest.approx(norm, rel=0.01)


def test_a_nonfinite_step_is_skipped_whole_even_without_clipping():
    model, optimizer, _ = started("int8", max_grad_norm=None)
    (model(0) + model.layer.weight[0, 0] * torch.nan).backward()
    model(1).backward()
    with pytest.warns(ss.SlimstepWarning, match="skipped"):
        optimizer.step()
    assert torch.equal(flat(model), flat(Model())) and optimizer.step_count == 0
    model(1).backward(), optimizer.step()
    assert optimizer.step_count == 1


def test_distinct_parameters_over_one_weight_take_one_step():
    results = []
    for use_store in (True, False):
        first = nn.Parameter(torch.zeros(5000))
        second = nn.Parameter(first.data)
        optimizer = so.SGD([first, second], lr=1.0)
        if use_store:
            optimizer.accumulate_in_backward("fp32")
        for loss in (lambda: first.sum() + 2 * second.sum(), second.sum):  # noqa: B023
            loss().backward(), optimizer.step(), optimizer.zero_grad()
        results.append(first.unique().tolist())
    assert results == [[-4.0], [-4.0]]


def test_what_cannot_work_is_refused_at_the_start():
    _, optimizer, hooks = started()
    for start in (optimizer.step_in_backward, lambda: optimizer.accumulate_in_backward("int8")):
        with pytest.raises(RuntimeError, match="already accumulates"):
            start()
    hooks.remove()
    with pytest.raises(ValueError, match=r"'int4'.*fp32, bf16, int8"):
        optimizer.accumulate_in_backward("int4")
    with pytest.raises(ValueError, match="offload must be"):
        optimizer.accumulate_in_backward("int8", offload="nvme")
    with pytest.raises(ValueError, match="Sparse"):
        so.AdamW(Model().parameters(), state=ss.Sparse()).accumulate_in_backward("int8")


def test_a_resumed_run_equals_the_uninterrupted_one_to_the_bit():
    def run(model, optimizer, steps):
        with optimizer.accumulate_in_backward("int8"):
            for step in steps:
                model(step).backward(), model(step + 1).backward(), optimizer.step()

    model = Model().bfloat16()
    run(model, optimizer := so.AdamW4bit(model.parameters(), master_bits=24), range(2))
    resumed = so.AdamW4bit((twin := copy.deepcopy(model)).parameters(), master_bits=24)
    resumed.load_state_dict(optimizer.state_dict())
    run(model, optimizer, range(2, 4)), run(twin, resumed, range(2, 4))
    assert torch.equal(flat(model), flat(twin))


@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_a_pickled_accumulator_keeps_its_sums(format, rng):
    accumulator, grads = ss.GradientAccumulator(format=format), rng.standard_normal((2, 5000), "f")
    accumulator.add({"w": grads[0], "unused": None}, 3)
    accumulator = pickle.loads(pickle.dumps(accumulator))
    accumulator.add({"w": grads[1], "unused": None})
    mean = accumulator.pop()
    assert mean["unused"] is None
    np.testing.assert_allclose(mean["w"], np.average(grads, 0, [3, 1]), atol=0.15)


def test_an_accumulator_keeps_its_sums_if_the_step_is_refused():
    accumulator, optimizer = ss.GradientAccumulator(format="int8"), ss.SGD(lr=1.0)
    accumulator.add(np.ones(5000, "f"))
    with pytest.raises(ValueError, match="expected float32 of shape"):
        accumulator.add(np.ones(5001, "f"))
    with pytest.raises(ValueError, match="has shape"):
        optimizer.step(np.zeros(4999, "f"), accumulator)
    assert optimizer.step(np.zeros(5000, "f"), accumulator).mean() == pytest.approx(-1, rel=1e-3)
