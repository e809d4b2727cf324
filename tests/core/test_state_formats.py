"""`state=` as a dict: each state in a format of its own, in every front end and through checkpoints."""

import itertools
import pickle

import numpy as np
import pytest
import torch

import slimstep as ss
import slimstep.optim
from slimstep.conformance import oracle
from slimstep.conformance.subject import FORMATS, relative_error

SIZE = 4096
BITS = {"fp32": 32, "fp16": 16, "bf16": 16, "int8": 8, "int4": 4, "int2": 2}
MIXED = {"m": "int4", "v": "int8"}


def trained(grads, kind=ss.AdamW, **options):
    optimizer, param = kind(backend="portable", **options), np.zeros(grads.shape[1:], "f")
    for grad in grads:
        optimizer.step(param, np.float32(grad))
    return optimizer, param


def stored(optimizer):
    return optimizer.state_dict()["parameters"]["param"]


def bits(optimizer):
    return {name: stored(optimizer)[name].nbytes * 8 // SIZE for name in optimizer.moments()}


@pytest.fixture
def grads(rng):
    return (rng.normal(size=(20, SIZE)) + 0.3) * 10 ** rng.uniform(-2, 0, SIZE)


@pytest.mark.parametrize(
    ("m", "v"), [it for it in itertools.permutations(FORMATS, 2) if it[1] != "int2"]
)
def test_each_pair_has_its_sizes_and_is_no_worse_than_its_coarser_format(grads, m, v):
    optimizer, got = trained(grads, state={"m": m, "v": v})
    assert bits(optimizer) == {"m": BITS[m], "v": BITS[v]}
    assert optimizer.estimate_memory(got).state == optimizer.memory_usage()
    coarser = max(m, v, key=FORMATS.index)
    expected = oracle.trained(0, grads)
    # bfloat16's m has an absolute error, where int8's shares that of its root.
    limit = 1.5 * relative_error(trained(grads, state=coarser)[1], expected)
    assert relative_error(got, expected) < limit


@pytest.mark.parametrize(
    ("kind", "options", "state"),
    [
        (ss.AdEMAMix, {}, {"m": "int4", "v": "fp16", "slow": "int8"}),
        (ss.AdEMAMix, {}, {"m": "int4", "v": "int8", "slow": "int8"}),
        (ss.AdamW, {"amsgrad": True}, {"m": "int8", "v": "int4", "vmax": "fp32"}),
        (ss.ScheduleFreeAdamW, {}, {"v": "int4", "lead": "int8"}),
    ],
)
def test_a_dict_is_obeyed_literally(grads, kind, options, state):
    optimizer, got = trained(grads, kind, state=state, **options)
    assert {name: bits(optimizer)[name] for name in state} == {n: BITS[f] for n, f in state.items()}
    assert relative_error(got, trained(grads, kind, **options)[1]) < 0.3


def test_a_dict_of_one_format_is_that_format(grads):
    (first, expected), (second, got) = (
        trained(grads[:3], state=it) for it in ("int8", {"m": "int8", "v": "int8"})
    )
    np.testing.assert_equal((stored(second), got), (stored(first), expected))


def test_a_state_that_is_left_out_has_the_classs_default(grads):
    assert bits(trained(grads[:1], ss.AdamW8bit, state={"m": "int4"})[0]) == {"m": 4, "v": 8}
    assert bits(trained(grads[:1], ss.AdamW, state={"m": "int4"})[0]) == {"m": 4, "v": 32}


def test_a_change_to_the_dict_converts_only_that_state(grads):
    optimizer, param = trained(
        grads[:3], ss.RMSprop, momentum=0.9, state={"m": "int8", "v": "int8"}
    )
    twin = pickle.loads(pickle.dumps(optimizer))
    optimizer.state["m"] = "fp16"
    for it in (optimizer, twin):
        it.step(param.copy(), np.float32(grads[3]))
    assert bits(optimizer) == {"m": 16, "v": 8}
    np.testing.assert_array_equal(stored(optimizer)["v"], stored(twin)["v"])


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"exp_avg": "int8"}, "a format for 'exp_avg'; the states that take one are 'm', 'v'"),
        ({"m": "int3"}, "'m': 'int3'; expected"),
        ({"m": ss.Sparse()}, "'m': Sparse"),
    ],
)
def test_a_bad_dict_is_refused(state, cause):
    with pytest.raises(ValueError, match=cause):
        ss.AdamW(state=state)
    with pytest.raises(ValueError, match=cause):
        slimstep.optim.AdamW([torch.zeros(1)], state=state)
    with pytest.raises(ValueError, match=cause):
        ss.AdamW(state=lambda name, param: state).step(np.zeros(9, "f"), np.zeros(9, "f"))


def test_one_dict_serves_groups_of_several_rules():
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    optimizer = slimstep.optim.MuonAdamW(
        model, state={"m": "int8", "v": "bf16"}, backend="portable"
    )
    model(torch.ones(64)).sum().backward()
    optimizer.step()
    assert [optimizer.state[it.weight]["format"] for it in model] == ["int8", "int8,v=bf16"]


@pytest.mark.parametrize("shape", [(16, 256), (128, 32), (15, 301)])
@pytest.mark.parametrize("door", ["state_dict", "file", "pickle"])
def test_a_torch_run_resumes_to_the_bit(rng, tmp_path, shape, door):
    def make(values):
        param = torch.nn.Parameter(values.detach().clone())
        return param, slimstep.optim.AdamW([param], state=MIXED, backend="portable")

    def step(param, optimizer, grad):
        param.grad = torch.tensor(grad, dtype=torch.float32)
        optimizer.step()

    grads, (param, optimizer) = rng.normal(size=(2, *shape)), make(torch.zeros(shape))
    step(param, optimizer, grads[0])
    twin, resumed = make(param)
    if door == "state_dict":
        torch.save(optimizer.state_dict(), tmp_path / "state")
        resumed.load_state_dict(torch.load(tmp_path / "state", weights_only=True))
    elif door == "file":
        optimizer.save(tmp_path / "state")
        resumed.load(tmp_path / "state")
    else:
        twin, resumed = pickle.loads(pickle.dumps((param, optimizer)))
    step(param, optimizer, grads[1])
    step(twin, resumed, grads[1])
    assert torch.equal(twin, param) and resumed.state[twin]["format"] == "int4,v=int8"


@pytest.mark.parametrize(("before", "after"), [("int8", MIXED), (MIXED, "fp16")])
def test_a_checkpoint_converts_to_and_from_mixed_formats(grads, before, after):
    optimizer, _ = trained(grads[:5], state=before)
    (other := ss.AdamW(state=after, backend="portable")).load_state_dict(optimizer.state_dict())
    assert other.memory_usage() == trained(grads[:1], state=after)[0].memory_usage()
    for name, expected in optimizer.moments().items():
        assert relative_error(other.moments()[name], expected) < 0.15
