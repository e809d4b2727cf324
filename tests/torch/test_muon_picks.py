"""MuonAdamW gives Muon the matrices of hidden linear maps, and nothing else."""

import re

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import slimstep.optim as slim

SOURCES = pytest.mark.parametrize("source", [lambda it: it, nn.Module.named_parameters])


def picks(optimizer):
    """Muon's parameters, without their numbers, each with its group's `stacked`."""
    groups = (group for group in optimizer.param_groups if group["rule"] == "muon")
    return {
        re.sub(r"\.\d+(?=\.)|\.weight$", "", name): group["stacked"]
        for group in groups
        for name in group["param_names"]
    }


def bare(**shapes):
    return nn.ParameterDict({name: torch.zeros(shape) for name, shape in shapes.items()})


def model(**modules):
    return nn.ModuleDict({"embed": nn.Embedding(9, 8), **modules, "head": nn.Linear(8, 9)})


@SOURCES
@pytest.mark.parametrize(
    ("modules", "expected"),
    [
        (
            {"ssm": bare(A_log=(8, 4)), "conv": nn.Conv1d(8, 8, 4, groups=8), "x": nn.Linear(8, 8)},
            {"x": None},
        ),
        (
            {"experts": bare(gate_up=(3, 2, 6, 8), w2=(3, 8, 6), w2_bias=(3, 8))},
            {"experts.gate_up": True, "experts.w2": None},
        ),
        (
            {"a": bare(codebook=(5, 8), scale_shift_table=(6, 8), time_mix=(5, 8), W=(8, 8))},
            {"a.W": None},
        ),
        (
            {"a": nn.Conv2d(8, 8, 3), "b": nn.Conv2d(8, 8, 3, groups=8), "c": nn.Conv2d(3, 8, 3)},
            {"a": None},
        ),
        ({"rnn": nn.GRU(8, 8)}, {"rnn.weight_ih_l0": None, "rnn.weight_hh_l0": None}),
        (
            {"a": nn.MultiheadAttention(8, 2, add_bias_kv=True)},
            {"a.in_proj_weight": None, "a.out_proj": None},
        ),
        (
            {
                "conv": parametrizations.weight_norm(nn.Conv1d(8, 8, 3)),
                "position_embedding": parametrizations.weight_norm(nn.Embedding(5, 8)),
            },
            {"conv.parametrizations.weight.original1": False},
        ),
        (
            {"up": nn.Linear(8, 32), "down": nn.Linear(16, 8), "value": nn.Linear(8, 5)},
            {"up": None, "down": None},
        ),
        ({"aux_heads": nn.ModuleList(nn.Linear(8, 8) for _ in "ab")}, {}),
    ],
    ids=lambda it: "-".join(it),
)
def test_each_kind_of_parameter(modules, expected, source):
    assert picks(slim.MuonAdamW(source(model(**modules)))) == expected


def test_experts_in_one_tensor_are_stepped_as_separate_matrices():
    torch.manual_seed(0)
    stack = bare(gate_up=(3, 2, 6, 8))
    stack.gate_up.grad = torch.randn(3, 2, 6, 8)
    apart = [nn.Parameter(torch.zeros(6, 8)) for _ in range(6)]
    for param, grad in zip(apart, stack.gate_up.grad.flatten(0, 1)):
        param.grad = grad
    slim.MuonAdamW(model(experts=stack)).step()
    slim.Muon(apart, adjust_lr_fn="match_rms_adamw").step()
    torch.testing.assert_close(stack.gate_up.flatten(0, 1), torch.stack(apart))


def test_named_parameters_get_their_reasons_and_overrides():
    net = nn.Sequential(nn.Embedding(9, 8), *(nn.Linear(8, 8) for _ in "abc"), nn.Linear(8, 9))
    net[3].requires_grad_(False)
    optimizer = slim.MuonAdamW(net.named_parameters(), overrides={"2.*": "adamw"})
    rows = [line.split() for line in str(optimizer).splitlines()]
    assert picks(optimizer) == {"1": None} and "3.weight" not in str(optimizer)
    assert ["adamw", "0.weight", "(9,", "8)", "embedding"] in rows


ATTENTION = "q_proj k_proj v_proj"
ARCHITECTURES = {
    "LlamaModel": f"{ATTENTION} o_proj gate_proj up_proj down_proj",
    "MambaForCausalLM": "in_proj x_proj dt_proj out_proj",
    "GptOssForCausalLM": f"{ATTENTION} o_proj router gate_up_proj down_proj",
    "T5ForConditionalGeneration": "q k v o wi wo",
    "WhisperForConditionalGeneration": f"{ATTENTION} out_proj fc1 fc2 conv2",
    "ConvNextForImageClassification": "downsampling_layer pwconv1 pwconv2",
    "CLIPModel": f"{ATTENTION} out_proj fc1 fc2",
    "MusicgenForCausalLM": f"{ATTENTION} out_proj fc1 fc2",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_architectures(name):
    import transformers

    kind = getattr(transformers, name)
    has_depth = name.startswith(("Llama", "Mamba", "GptOss", "Musicgen"))
    with torch.device("meta"):
        net = kind(kind.config_class(**{"num_hidden_layers": 2} if has_depth else {}))
    for source in (net, net.named_parameters()):
        optimizer = slim.MuonAdamW(source)
        assert {it.rpartition(".")[2] for it in picks(optimizer)} == set(
            ARCHITECTURES[name].split()
        )
        left = [
            it for g in optimizer.param_groups if g["rule"] != "muon" for it in g["param_names"]
        ]
        ends = tuple(f".{it}.weight" for it in ARCHITECTURES[name].split())
        assert [it for it in left if it.endswith(ends)] == []
