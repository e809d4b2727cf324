"""Muon on a real model's tensors, and the groups that MuonAdamW picks."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import slimstep as ss
import slimstep.optim as slim
from slimstep.conformance import oracle
from slimstep.conformance.subject import relative_error
from slimstep.core.step import matrices

H = {**ss.Muon.rule.defaults, "lr": 1.0, "weight_decay": 0.0}


def orthogonalised(grad):
    return oracle.step("muon", 0 * grad, np.float64(grad), {"m": 0}, 1, H)[0]


@pytest.mark.parametrize(
    ("shape", "stacked", "as_stack"),
    [
        ((16, 8, 3, 3), None, (1, 16, 72)),
        ((5, 40, 12), None, (5, 40, 12)),
        ((16, 8, 3), False, (1, 16, 24)),
        ((2, 3, 12, 12), True, (6, 12, 12)),
    ],
)
def test_convolutions_are_flattened_and_experts_are_taken_one_by_one(shape, stacked, as_stack, rng):
    grad = rng.normal(size=as_stack) * 100.0 ** np.arange(as_stack[0])[:, None, None]
    got = ss.Muon(1.0, 0.0, stacked=stacked).step(
        np.zeros(shape, "f"), np.float32(grad).reshape(shape)
    )
    assert max(map(relative_error, got.reshape(as_stack), map(orthogonalised, grad))) < 1e-4


def test_steps_on_the_gram_matrix_are_accurate_for_a_gradient_of_low_rank(rng):
    left, _, right = np.linalg.svd(rng.normal(size=(64, 256)), full_matrices=False)
    grad = np.float32(left * np.logspace(0, -7, 64) @ right)
    got = ss.Muon(1.0, 0.0).step(np.zeros_like(grad), grad)
    assert relative_error(got, orthogonalised(grad)) < 2e-4


def test_matrices_of_one_shape_go_in_batches_of_bounded_size(monkeypatch, rng):
    sizes, apply = [], matrices.apply_matrix_function
    monkeypatch.setattr(matrices, "_CPU_BATCH", 3 * 12 * 20)
    monkeypatch.setattr(
        matrices, "apply_matrix_function", lambda *args: sizes.append(len(args[-1])) or apply(*args)
    )
    grads = [rng.normal(size=(12, 20)).astype("f") for _ in range(7)]
    optimizer = ss.Muon(1.0, 0.0, momentum=0.0)
    optimizer.step(params := [0 * grad for grad in grads], grads)
    sizes.clear()
    optimizer.step(params, [None, *grads[1:]])
    assert sizes == [2, 3, 1]
    for got, grad, steps in zip(params, grads, [1, *[2] * 6]):
        assert relative_error(got, steps * orthogonalised(grad)) < 1e-4


def test_bfloat16_iterations_are_as_near_float64_as_torchs(rng):
    grad, errors = rng.normal(size=(96, 48)), []
    for kind, options in ((slim.Muon, {"ns_dtype": "bfloat16"}), (torch.optim.Muon, {})):
        param = nn.Parameter(torch.zeros(96, 48))
        param.grad = torch.tensor(grad).float()
        kind([param], 1.0, 0.0, **options).step()
        errors.append(relative_error(param.detach().numpy(), orthogonalised(grad)))
    assert 1e-3 < errors[0] < 1.5 * errors[1]


def test_a_library_without_bfloat16_refuses_it_before_anything_moves():
    groups = [{"params": "1", "rule": "muon", "ns_dtype": "bfloat16"}]
    params = [np.ones((2, 2), "f"), np.ones((2, 2), "f")]
    with pytest.raises(ValueError, match="bfloat16 products"):
        ss.AdamW(groups=groups).step(params, copy.deepcopy(params))
    np.testing.assert_array_equal(params, 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = nn.Conv2d(3, 4, 3), nn.Conv1d(4, 4, 3)
        self.pos_embed = nn.Parameter(torch.zeros(1, 5, 4))
        self.words, self.norm = nn.Embedding(9, 4), nn.LayerNorm((5, 4))
        self.experts = nn.ParameterDict({"up": torch.zeros(2, 4, 6), "up_bias": torch.zeros(2, 6)})
        self.head, self.hidden = nn.Linear(4, 9), nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)


def with_muon(optimizer):
    groups = (group for group in optimizer.param_groups if group["rule"] == "muon")
    return {name: group["stacked"] for group in groups for name in group["param_names"]}


def test_only_hidden_matrices_go_to_muon_and_the_choice_is_printed():
    optimizer = pickle.loads(pickle.dumps(slim.MuonAdamW(Model())))
    assert with_muon(optimizer) == {"experts.up": None, "hidden.weight": None, "conv.weight": False}
    lines = [line.split() for line in str(optimizer).splitlines()]
    assert ["adamw", "head.weight", "(9,", "4)", "output", "head"] in lines
    assert "frozen" not in str(optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_gpt2s_matrices_go_to_muon(tied):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=1, tie_word_embeddings=tied)
    names = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    chosen = with_muon(slim.MuonAdamW(GPT2LMHeadModel(config)))
    assert list(chosen) == [f"transformer.h.0.{name}.weight" for name in names]


def test_the_user_can_override_the_choice():
    overrides = {"head.weight": "muon", "experts.*": "adamw", "conv.*": "lion"}
    optimizer = slim.MuonAdamW(Model(), overrides=overrides, muon={"lr": 0.02})
    assert list(with_muon(optimizer)) == ["head.weight", "hidden.weight"]
    rates = [(group["rule"], group["lr"]) for group in optimizer.param_groups]
    assert rates == [("muon", 0.02), ("adamw", 1e-3), ("lion", 1e-3)]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"overrides": {"heat.*": "adamw"}}, "matches no"),
        ({"overrides": {"head.*": "muon"}}, "'head.bias' has shape"),
        ({"overrides": {"head.*": "adamv"}}, "unknown rule"),
        ({"muon": {"betas": (0.9, 0.9)}}, "betas"),
        ({"momentum": -1.0}, "momentum"),
    ],
)
def test_a_bad_choice_is_refused(options, named):
    with pytest.raises(ValueError, match=named):
        slim.MuonAdamW(Model(), **options)


def test_bare_parameters_are_refused_as_they_cannot_be_told_apart():
    with pytest.raises(TypeError, match="the model itself"):
        slim.MuonAdamW(Model().parameters())


@pytest.mark.parametrize(
    ("passed", "expected"), [({}, (0.02, 0.0)), ({"lr": 1e-3, "weight_decay": 0.1}, (1e-3, 0.1))]
)
def test_a_copy_knows_which_arguments_were_passed(passed, expected):
    first, second = ({"params": [torch.zeros(2, 2)], "use_muon": True} for _ in "ab")
    optimizer = pickle.loads(pickle.dumps(slim.MuonAdamW([first], **passed)))
    optimizer.add_param_group(second)
    assert [(it["lr"], it["weight_decay"]) for it in optimizer.param_groups] == [expected] * 2


@pytest.mark.parametrize("door", ["state_dict", "file"])
def test_a_checkpoint_with_other_picks_resumes_with_them(door, tmp_path):
    """A release may pick differently from the one that began the run."""
    torch.manual_seed(0)
    old = nn.Sequential(*(nn.Linear(4, 4) for _ in "abc"))
    saved = slim.MuonAdamW(old, overrides={"2.weight": "muon"})
    old(torch.ones(4)).sum().backward(), saved.step(), saved.save(tmp_path / "state")
    resumed = slim.MuonAdamW(new := copy.deepcopy(old))
    if door == "file":
        resumed.load(tmp_path / "state")
    else:
        resumed.load_state_dict(copy.deepcopy(saved.state_dict()))
    for net, optimizer in ((old, saved), (new, resumed)):
        optimizer.zero_grad(), net(torch.ones(4)).sum().backward(), optimizer.step()
    torch.testing.assert_close(new.state_dict(), old.state_dict(), rtol=0, atol=0)
    with pytest.raises(ss.CheckpointError):
        slim.MuonAdamW(new, overrides={"2.weight": "adamw"}).load_state_dict(saved.state_dict())


@pytest.mark.parametrize("by_hand", [False, True])
def test_it_is_torchs_two_optimizers(by_hand):
    """By hand, the groups and their defaults are those of the reference MuonWithAuxAdam."""
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(16, 48), nn.Linear(48, 3))
    start, theirs = copy.deepcopy(ours), copy.deepcopy(ours)
    (matrix, *rest), (other, *others) = ours.parameters(), theirs.parameters()
    if by_hand:
        groups = [{"params": [matrix], "use_muon": True}, {"params": rest, "use_muon": False}]
        optimizers = [
            slim.MuonAdamW(groups),
            torch.optim.Muon([other], 0.02, 0.0),
            torch.optim.AdamW(others, 3e-4, (0.9, 0.95), 1e-10, 0.0),
        ]
    else:
        optimizers = [
            slim.MuonAdamW(ours, lr=0.01),
            torch.optim.Muon([other], 0.01, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(others, 0.01, (0.9, 0.95), weight_decay=0.1),
        ]
    for _ in range(5):
        for a, b in zip(ours.parameters(), theirs.parameters()):
            a.grad = b.grad = torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(rest, others, rtol=0, atol=1e-7)
    assert (matrix - other).norm() < 0.02 * (other - start[0].weight).norm()
