"""24-bit master weights in checkpoints."""

import copy

import ml_dtypes
import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.optim as so
from slimstep.checkpoint import file


def trained(**options):
    torch.manual_seed(0)
    params = [
        torch.nn.Parameter(torch.randn(shape).bfloat16()) for shape in ((15, 300), (99, 51), (3,))
    ]
    optimizer = so.AdamW8bit(params, **options)
    for param in params:
        param.grad = torch.randn_like(param)
    optimizer.step()
    return params, optimizer


def residuals(optimizer):
    return [state.get("param_residual") for state in optimizer.state.values()]


@pytest.mark.parametrize("state", ["int8", "int4", "fp32"])
@pytest.mark.parametrize("way", ["file", "state_dict"])
def test_the_residual_survives_a_load_into_any_format(tmp_path, state, way):
    params, optimizer = trained(master_bits=24)
    resumed = so.AdamW(copy.deepcopy(params), state=state, master_bits=24)
    if way == "file":
        optimizer.save(tmp_path / "state"), resumed.load(tmp_path / "state")
    else:
        resumed.load_state_dict(optimizer.state_dict())
    assert all(map(torch.equal, residuals(resumed), residuals(optimizer)))
    assert residuals(resumed)[0].float().std() > 50


def test_files_and_state_dicts_have_version_3(tmp_path):
    _, optimizer = trained(master_bits=None)
    optimizer.save(tmp_path / "state")
    with file.read(tmp_path / "state") as contents:
        assert contents["version"] == optimizer.state_dict()["param_groups"][0]["version"] == 3


@pytest.mark.parametrize(("before", "after"), [(None, 24), (24, None)])
def test_the_option_may_change_without_touching_the_moments(before, after):
    (_, changed), (_, constant) = trained(master_bits=before), trained(master_bits=before)
    changed.param_groups[0]["master_bits"] = after
    changed.step(), constant.step()
    for ours, theirs in zip(changed.state.values(), constant.state.values()):
        assert ("param_residual" in ours) == bool(after)
        assert torch.equal(ours["m"], theirs["m"]) and torch.equal(ours["v"], theirs["v"])


def test_float32_weights_have_their_24_bits_already():
    optimizer, grad = ss.SGD(master_bits=24), np.ones(9, "f")
    optimizer.step(
        {"wide": np.ones(9, "f"), "narrow": np.ones(9, ml_dtypes.bfloat16)},
        {"wide": grad, "narrow": grad},
    )
    assert optimizer.memory_usage() == 9
