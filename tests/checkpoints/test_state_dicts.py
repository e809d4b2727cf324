"""What trainers and wrappers do to an optimizer's state, and tensors that are not ordinary."""

import contextlib
import copy
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.utils._pytree import tree_map_only

import slimstep.optim as so
from slimstep import CheckpointError
from slimstep.core.runtime.device import device_of
from slimstep.core.state.layout import StateLayout
from slimstep.core.state.param_state import ParamState
from slimstep.optim.checkpointing.elements import encode_floats, to_elements


def make(cls=so.AdamW, shapes=((3, 300), (40, 15)), **options):
    model = nn.ParameterList(torch.zeros(shape) for shape in shapes)
    return model, cls(model.parameters(), **{"min_size": 0} | options)


def step(model, optimizer, seeds, scale=1.0):
    """How far the weights moved. Decay does not enter, as each call starts them at zero."""
    for param in model.parameters():
        nn.init.zeros_(param)
    for seed in seeds:
        generator = torch.Generator().manual_seed(seed)
        for param in model.parameters():
            param.grad = scale * torch.randn(param.shape, generator=generator)
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in model.parameters()])


def saved(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def cast(state, dtype, source=(torch.float32,)):
    return saved(
        tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.dtype in source else x, state)
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("cls", "state", "scale", "error"),
    [
        (so.AdamW, "int4", 1e-6, 0),
        (so.AdamW, "fp16", 1e-6, 0),
        (so.Lion, "int8", 1e-8, 0),
        (so.AdamW, "int8", 1e-4, 0.01),
        (so.AdamW, "fp32", 1.0, 0.01),
        (so.Adafactor, "fp32", 1.0, 0.01),
    ],
)
def test_a_state_dict_resumes_after_a_cast(cls, state, scale, error, dtype):
    first, second = make(cls, state=state), make(cls, state=state)
    step(*first, range(3), scale)
    second[1].load_state_dict(cast(first[1].state_dict(), dtype))
    expected = step(*first, [7], scale)
    assert (step(*second, [7], scale) - expected).norm() <= error * expected.norm()


def test_a_magnitude_that_a_cast_made_zero_gives_no_huge_step():
    first, second = make(), make()
    step(*first, range(3), 1e-4)
    state = cast(first[1].state_dict(), torch.float16)
    assert not state["state"][0]["v"].any()
    second[1].load_state_dict(state)
    assert step(*second, [7], 0.0).abs().max() < 2e-3


def test_int4_scales_that_lost_their_zero_points_are_refused():
    model, optimizer = make(state="int4")
    step(model, optimizer, [0])
    state = cast(get_optimizer_state_dict(model, optimizer), torch.float16, [torch.float64])
    with pytest.raises(CheckpointError, match="zero points"):
        optimizer.load_state_dict(state)


@settings(max_examples=25)
@given(st.sampled_from(["int8", "int4", "int2"]), st.integers(1, 700), st.integers(-20, 10))
def test_floats_carry_their_codes(format, size, power):
    model, optimizer = make(shapes=[(size,)], state=format)
    model[0].grad = 2.0**power * torch.arange(size).sin() * (torch.arange(size) % 7 > 0)
    optimizer.step()
    state, moments = optimizer.state[model[0]], optimizer.moments(model[0])
    floats = to_elements(state)
    torch.testing.assert_close(floats, moments, rtol=2**-11, atol=1e-38)
    layout = StateLayout(format, state["states"], state.shape)
    device, header = device_of(model[0], None), state.header | {"format": "fp32"}
    if size >= 16:
        found = encode_floats(device, ParamState(header | floats), layout)
        assert all(torch.equal(found[name], x) for name, x in state.arrays.items())
    # Cut elsewhere, the floats are all that counts.
    rolled = {name: x.roll(3) for name, x in floats.items()}
    optimizer.state[model[0]] = encode_floats(device, ParamState(header | rolled), layout)
    roots = optimizer.moments(model[0])["v"].sqrt(), moments["v"].roll(3).sqrt()
    torch.testing.assert_close(*roots, rtol=0.03 if format == "int8" else 0.5, atol=0)


@pytest.mark.parametrize("option", ["flatten_optimizer_state_dict", "full_state_dict", "strict"])
def test_dcps_functions_need_no_process_group(option):
    first, second = (make(shapes=[(40, 15), ()], state="int4") for _ in "ab")
    step(*first, range(3))
    options = StateDictOptions(**{option: True})
    state = saved(copy.deepcopy(get_optimizer_state_dict(*first, options=options)))
    set_optimizer_state_dict(*second, state, options=options)
    assert torch.equal(step(*second, [7]), step(*first, [7]))


def test_a_flag_that_is_left_out_is_at_its_default():
    (_, plain), (_, cautious) = make(), make(cautious=True)
    states = plain.state_dict(), cautious.state_dict()
    assert "cautious" not in states[0]["param_groups"][0]
    plain.load_state_dict(states[1]), cautious.load_state_dict(states[0])
    assert plain.param_groups[0]["cautious"] and not cautious.param_groups[0]["cautious"]


@pytest.mark.parametrize("options", [{}, {"offload": "cpu"}])
def test_a_wrapper_may_write_before_the_first_step(options):
    (model, optimizer), (twin, resumed), reference = make(**options), make(**options), make()
    for param in model:
        optimizer.state[param].update(slow_buffer=torch.ones(2), step=0)
    assert optimizer.memory_usage() == 0
    resumed.load_state_dict(saved(optimizer.state_dict()))
    expected = step(*reference, range(2))
    with resumed.step_in_backward():
        sum(param.sum() for param in twin).backward()
        resumed.step()
    assert torch.equal(step(model, optimizer, range(2)), expected)
    for state in (*optimizer.state.values(), *resumed.state.values()):
        assert state["slow_buffer"].tolist() == [1, 1] and state["step"] > 0 and state["m"].any()


def test_a_wrappers_entries_come_along_from_torch():
    model, optimizer = make()
    step(model, reference := torch.optim.AdamW(model.parameters()), [0])
    reference.state[model[0]]["slow_buffer"] = torch.ones(2)
    optimizer.load_state_dict(reference.state_dict())
    assert list(optimizer.state[model[0]].extras) == ["slow_buffer"]


@pytest.mark.parametrize(
    "mode", [lambda: torch.device("meta"), FakeTensorMode], ids=["meta", "fake"]
)
@pytest.mark.parametrize(
    ("cls", "options"),
    [(so.AdamW8bit, {"max_grad_norm": 1.0}), (so.Adafactor, {}), (so.Muon, {"offload": "cpu"})],
)
def test_tensors_without_values_get_state(mode, cls, options):
    sizes = []
    for context in (mode, contextlib.nullcontext):
        with context():
            model = nn.Linear(80, 80, bias=False)
            optimizer, resumed = (cls(model.parameters(), **options) for _ in "ab")
            for _ in range(2):
                model(torch.ones(80)).sum().backward()
                optimizer.step()
            resumed.load_state_dict(optimizer.state_dict())
            resumed.step()
        assert (resumed.state[model.weight]["step"], resumed.step_count) == (3, 3)
        sizes.append(resumed.memory_usage())
    assert sizes[0] == sizes[1] > 0


def test_torchaos_float8_weights_step_as_in_torch():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    weights = []
    for cls in (so.AdamW, torch.optim.AdamW):
        torch.manual_seed(0)
        config = Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
        model = convert_to_float8_training(nn.Sequential(nn.Linear(32, 16)), config=config)
        assert "Float8" in type(model[0].weight).__name__
        optimizer = cls(model.parameters(), 0.1)
        for _ in range(2):
            model(torch.ones(16, 32)).sum().backward()
            optimizer.step()
            optimizer.load_state_dict(optimizer.state_dict())
        weights.append(model[0].weight.detach() + 0)
    torch.testing.assert_close(*weights)
