"""What release 0.2.0 stored opens whole, and goes on to the step that the release took next."""

import functools
import io
import itertools
import lzma
import pickle

import numpy as np
import pytest
import released_0_2_0 as released
import released_dcp
import torch
from released_0_2_0 import CASES, FOLDER, LR, SHAPES, STEPS, arrays

import slimstep as ss
import slimstep.optim

#: It compiles nothing. One test of each front end takes the fused step too.
PORTABLE = {"backend": "portable"}


@functools.cache
def fixture(name):
    return pickle.loads(lzma.decompress((FOLDER / f"{name}.pickle.xz").read_bytes()))


def assert_same_moments(optimizer, stored):
    for name in SHAPES:
        moments = {state: np.asarray(x) for state, x in optimizer.moments(name).items()}
        np.testing.assert_equal(moments, stored["moments"][name])


def assert_same_step(weights, stored):
    """The step moves a weight by up to 0.02. Processors differ in its last bits."""
    for name, expected in stored["next"].items():
        if (
            expected.dtype == np.float16
        ):  # Without its master bits, a quarter would round otherwise.
            assert np.mean(weights[name] != expected) < 0.02
        else:
            np.testing.assert_allclose(weights[name], expected, rtol=0, atol=1e-6)


def use_state(optimizer, state):
    if isinstance(optimizer, ss.Optimizer):
        optimizer.state = state
    else:
        for group in optimizer.param_groups:
            group["state"] = state


def as_released(optimizer, case):
    """Lion needs a dict for int4 now. AdamW's int4 step has a correction, and float32's has none."""
    if case == "lion-int4":
        use_state(optimizer, {"m": "int4"})
    elif case == "adamw-int4" and optimizer.step_count:
        use_state(optimizer, "fp32")
    return optimizer


def open_file(optimizer, stored, folder):
    (folder / "state.safetensors").write_bytes(stored["file"])
    optimizer.load(folder / "state.safetensors")


@pytest.mark.parametrize("form", ["pickle", "state_dict", "file"])
@pytest.mark.parametrize("case", CASES)
def test_a_plain_optimizer_goes_on(case, form, tmp_path):
    stored = fixture("plain")[case]
    optimizer = as_released(released.plain_optimizer(case, lr=1.0, **PORTABLE), case)
    if form == "pickle":
        optimizer = pickle.loads(stored["pickle"])
        assert type(optimizer) is getattr(ss, CASES[case][0])
        optimizer.backend = None if case == "adamw-int8" else "portable"
    elif form == "file":
        open_file(optimizer, stored, tmp_path)
    else:
        optimizer.load_state_dict(stored["state_dict"])
    assert (optimizer.step_count, optimizer.lr, optimizer.max_grad_norm) == (STEPS, LR, 9)
    assert_same_moments(optimizer, stored)
    params = {name: x.copy() for name, x in stored["weights"].items()}
    if case.endswith("eval"):
        params = optimizer.train(params)
    assert_same_step(as_released(optimizer, case).step(params, arrays(STEPS + 1, case)), stored)


@pytest.mark.parametrize(
    ("case", "form"),
    sorted(
        set(itertools.product(CASES, ["pickle", "state_dict", "file"])) - {("lion-int4", "pickle")}
    ),
)
def test_a_torch_optimizer_goes_on(case, form, tmp_path):
    stored = fixture("torch")[case]
    model = released.torch_model(stored["weights"])
    optimizer = as_released(released.torch_optimizer(case, model, lr=1.0, **PORTABLE), case)
    if form == "pickle":
        model, optimizer = pickle.loads(stored["pickle"])
        assert type(optimizer) is getattr(slimstep.optim, CASES[case][0])
        optimizer.backend = None if case == "adamw-int8" else "portable"
    elif form == "file":
        open_file(optimizer, stored, tmp_path)
    else:
        optimizer.load_state_dict(torch.load(io.BytesIO(stored["state_dict"]), weights_only=True))
    assert (optimizer.step_count, optimizer.param_groups[-1]["lr"]) == (STEPS, LR)
    assert_same_moments(optimizer, stored)
    if case.endswith("eval"):
        optimizer.train()
    released.torch_step(as_released(optimizer, case), model, STEPS + 1)
    assert_same_step(released.weights_of(model), stored)


@pytest.mark.parametrize("form", ["pickle", "state_dict"])
def test_lions_int4_state_goes_on_in_the_8_bits_that_the_name_now_means(form):
    stored = fixture("plain")["lion-int4"]
    optimizer = pickle.loads(stored["pickle"])
    optimizer.backend, size = "portable", optimizer.memory_usage()
    if form == "state_dict":
        optimizer.load_state_dict(stored["state_dict"])
    params = {name: x.copy() for name, x in stored["weights"].items()}
    for name, x in optimizer.step(params, arrays(STEPS + 1, "lion-int4")).items():
        assert np.mean(np.abs(x - stored["next"][name]) > 1e-6) < 0.02
    assert optimizer.memory_usage() > 1.5 * size


def test_a_pickled_torch_lion_goes_on_in_those_8_bits():
    stored = fixture("torch")["lion-int4"]
    model, optimizer = pickle.loads(stored["pickle"])
    optimizer.backend = "portable"
    released.torch_step(optimizer, model, STEPS + 1)
    for name, x in released.weights_of(model).items():
        assert np.mean(np.abs(x - stored["next"][name]) > 1e-6) < 0.02


def test_a_pickled_muon_adamw_goes_on():
    stored = fixture("muon_adamw")
    model, optimizer = pickle.loads(stored["pickle"])
    optimizer.backend = "portable"
    released.torch_step(optimizer, model, STEPS + 1)
    assert_same_step(released.weights_of(model), stored)
    optimizer.add_param_group({"params": [torch.ones(2, 2, requires_grad=True)], "use_muon": True})
    assert optimizer.param_groups[-1]["ns_steps"] == 4
    picked = pickle.loads(stored["picked"])
    assert [(it["rule"], it["lr"]) for it in picked.param_groups] == [("muon", 0.5), ("adamw", 0.5)]
    assert "0.weight" in repr(picked)


def utility(name):
    return pickle.loads(fixture("utilities")[name])


@pytest.mark.parametrize(("format", "error"), [("fp32", 1e-6), ("bf16", 0.02), ("int8", 0.06)])
def test_a_pickled_accumulator_keeps_its_pending_sum(format, error):
    accumulator, grad = utility(f"accumulator-{format}"), np.sin(np.arange(4200, dtype="f"))
    assert (accumulator.count, accumulator.weight) == (1, 3)
    accumulator.add({"w": -grad})
    np.testing.assert_allclose(accumulator.pop()["w"], grad / 2, rtol=0, atol=error)


def test_pickled_utilities_go_on():
    scaler = utility("scaler")
    scaler.update(True), scaler.update(True)
    assert scaler.scale == 16
    assert utility("multi").remove("w")[0].tolist() == [0.5, 1]
    for format in ("int8", "int4", "sparse"):
        np.testing.assert_allclose(utility(f"packed-{format}").to_f32(), [0, 1, -1], atol=0.02)
    assert (utility("report").grad_norm, utility("report").skipped) == (2, False)
    assert utility("estimate").offloaded == 0
    assert utility("device") == ss.DeviceId("cpu")
    errors = [ss.CheckpointError, ss.NonFiniteError, ss.SlimstepWarning]
    assert list(map(type, utility("errors"))) == errors
    public = [getattr(module, name) for module in (ss, slimstep.optim) for name in module.__all__]
    assert len(utility("names")) == 75 and all(it in public for it in utility("names"))


def step_by(rule):
    optimizer = type("Own", (ss.Optimizer,), {"rule": rule})(lr=0.5, **PORTABLE)
    return optimizer.step(arrays(0)["narrow"], arrays(1)["narrow"])


@pytest.mark.parametrize("name", [it for it in fixture("utilities") if it.startswith("rule-")])
def test_a_pickled_rule_steps_like_todays(name):
    today = getattr(ss, name.removeprefix("rule-")).rule
    np.testing.assert_array_equal(step_by(utility(name)), step_by(today))


def test_a_pickled_rule_of_ones_own_steps():
    expected = arrays(0)["narrow"] - 0.5 * np.sign(arrays(1)["narrow"])
    np.testing.assert_array_equal(step_by(utility("own rule")), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "case", "form"),
    [it for it in released.DISTRIBUTED if it[0] != "columns" or it[2] == "full"],
)
def test_a_distributed_checkpoint_goes_on_in_one_process(how, case, form, tmp_path):
    released_dcp.resume(tmp_path, how, case, form, "whole")
