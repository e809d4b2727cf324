"""What release 0.1.0 stored opens whole, and goes on to the step that the release took next.

support/released.py wrote the fixtures at the released commit. They are never written again.
"""

import pickle
import re
from pathlib import Path

import jax
import numpy as np
import pytest
import released
import torch
from released import CASES, LR, SHAPES, STEPS, arrays

import slimstep as ss
import slimstep.jax
import slimstep.optim

FOLDER = Path(__file__).parents[1] / "fixtures" / "0.1.0"
EXPECTED = dict(np.load(FOLDER / "expected.npz"))


def unpickled(file):
    return pickle.loads((FOLDER / file).read_bytes())


def assert_same_moments(prefix, moments):
    for name in SHAPES:
        start = f"{prefix}/{name}/"
        expected = {it.removeprefix(start): x for it, x in EXPECTED.items() if it.startswith(start)}
        np.testing.assert_equal({it: np.asarray(x) for it, x in moments(name).items()}, expected)


def assert_same_step(prefix, results):
    """The step moves a weight by up to 0.01. Processors differ in its last bits."""
    for name, x in zip(SHAPES, results, strict=True):
        np.testing.assert_allclose(x, EXPECTED[f"{prefix}/{name}"], rtol=0, atol=5e-7)


@pytest.mark.parametrize("case", CASES)
def test_a_pickled_optimizer_goes_on(case):
    optimizer, params = pickle.loads(unpickled("plain.pickle")[case])
    assert type(optimizer) is getattr(ss, CASES[case][0])
    assert (optimizer.step_count, optimizer.lr, optimizer.state) == (STEPS, LR, CASES[case][1])
    assert optimizer.last_step.grad_norm > optimizer.max_grad_norm == 9
    assert (optimizer.last_step.skipped, optimizer.last_step.nonfinite) == (False, 0)
    assert_same_moments(f"plain/{case}", optimizer.moments)
    if "int4" in case:  # The release's step had no correction for rounding, and float32's has none.
        optimizer.state = "fp32"
    assert_same_step(f"plain/{case}", optimizer.step(params, arrays(STEPS + 1)).values())


def assert_torch_goes_on(case, optimizer):
    assert (optimizer.step_count, optimizer.param_groups[0]["lr"]) == (STEPS, LR)
    assert_same_moments(f"torch/{case}", optimizer.moments)
    size = optimizer.memory_usage()
    if "int4" in case:
        optimizer.param_groups[0]["state"] = "fp32"
    released.torch_step(optimizer, STEPS + 1)
    assert_same_step(f"torch/{case}", [x.detach() for x in optimizer.param_groups[0]["params"]])
    assert case == "adamw-sparse" or "int4" in case or optimizer.memory_usage() == size


@pytest.mark.parametrize("case", CASES)
def test_a_pickled_torch_optimizer_goes_on(case):
    optimizer = pickle.loads(unpickled("torch.pickle")[case])
    assert type(optimizer) is getattr(slimstep.optim, CASES[case][0])
    if case != "ademamix-int4":
        assert_torch_goes_on(case, optimizer)
        return
    for name in SHAPES:  # Its `slow` has been converted to the 8 bits that the name now gives it.
        for state, x in optimizer.moments(name).items():
            expected = EXPECTED[f"torch/{case}/{name}/{state}"]
            assert np.linalg.norm(x.numpy() - expected) <= 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("case", CASES)
def test_a_torch_state_dict_loads(case):
    state_dict, weights = torch.load(FOLDER / "state_dicts.pt", weights_only=True)[case]
    kind, state, _ = CASES[case]
    if case == "ademamix-int4":  # The name now gives `slow` 8 bits.
        state = dict.fromkeys(["m", "v", "slow"], "int4")
    params = [(name, torch.nn.Parameter(x)) for name, x in weights.items()]
    optimizer = getattr(slimstep.optim, kind)(params, state=state, min_size=0, max_grad_norm=9.0)
    optimizer.load_state_dict(state_dict)
    assert_torch_goes_on(case, optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case != "adamw-sparse"])
def test_the_state_of_slimstep_optax_opens_from_its_leaves_or_a_pickle(case):
    kind, _, options = CASES[case]
    tx, params = slimstep.jax.from_rule(getattr(ss, kind).rule, LR, **options), arrays(0)
    with np.load(FOLDER / "optax_leaves.npz") as file:
        plain = {"step": file[f"{case}/.step"], "stored": {name: {} for name in SHAPES}}
        for path in file:
            if path.startswith(f"{case}/.stored"):
                name, part = re.findall(r"'(\w+)'", path)
                plain["stored"][name][part] = file[path]
    # These parameters are small, so the new state is float32, and has the old values exactly.
    for old in pickle.loads(unpickled("optax.pickle")[case]), plain:
        state = slimstep.jax.from_optax_state(tx, old, params)
        trees = {name: it for name, it in state.inner.arrays.items() if name.isalnum()}
        assert_same_moments(f"optax/{case}", lambda at, it=trees: {n: x[at] for n, x in it.items()})
    if case in ("adamw-int8", "ademamix"):
        updates, _ = jax.jit(tx.update)(arrays(STEPS + 1), state, params)
        assert_same_step(f"optax/{case}", [updates[name] for name in SHAPES])


def test_pickled_utilities_go_on():
    stored = unpickled("utilities.pickle")
    stored["scaler"].update(True), stored["scaler"].update(True)
    assert stored["scaler"].scale == 16
    stored["accumulator"].add({"w": np.float32([5, 6])})
    assert stored["accumulator"].pop()["w"].tolist() == [2, 3]
    np.testing.assert_allclose(stored["packed"].to_f32(), [0, 1, -1], atol=0.02)
    stored["multi"].add({"w": np.ones(2, "f")})
    assert stored["multi"].remove("w")[0].tolist() == [1, 1]
    own = type("Own", (ss.Optimizer,), {"rule": stored["rule"]})(lr=0.5)
    assert own.step(np.zeros(1, "f"), np.ones(1, "f")) == pytest.approx(-0.5)
    errors = [ss.CheckpointError, ss.NonFiniteError, ss.SlimstepWarning]
    assert list(map(type, stored["errors"])) == errors
    public = [getattr(module, name) for module in (ss, slimstep.optim) for name in module.__all__]
    assert len(stored["names"]) == 62 and all(it in public for it in stored["names"])


def test_the_released_names_resolve_in_a_new_process(python):
    code = (
        "import pickle, sys; print(len(pickle.loads(pickle.load(open(sys.argv[1], 'rb'))['lars'])"
    )
    assert python("-c", f"{code}[1]))", FOLDER / "plain.pickle").strip() == "2"
    assert python("-c", f"{code}.state))", FOLDER / "torch.pickle").strip() == "2"
    assert python("-c", f"{code}.stored))", FOLDER / "optax.pickle").strip() == "2"
