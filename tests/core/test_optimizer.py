"""The optimizer's interface: trees, options, reports and bad input."""

import collections
import copy
import inspect
import pickle

import array_api_strict as strict
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import slimstep as ss


def ones(*shape):
    return np.ones(shape, "f")


def test_trees_are_updated_in_place_and_named_by_path():
    params = {
        "layer": {"weight": ones(2, 3), "rest": [ones(1), (ones(2),)]},
        "frozen": {"a": ones(1)},
    }
    grads = copy.deepcopy(params) | {"frozen": None}
    optimizer = ss.SGD(lr=0.5, momentum=0.9)
    assert optimizer.step(params, grads) is params
    assert params["layer"]["rest"][1][0].tolist() == [0.5, 0.5]
    assert params["frozen"]["a"] == 1
    assert optimizer.moments("layer.rest.1.0")["m"].tolist() == [1, 1]
    with pytest.raises(KeyError, match=r"frozen\.a"):
        optimizer.moments("frozen.a")


def test_immutable_arrays_come_back_in_a_new_tree():
    Pair = collections.namedtuple("Pair", "a b")
    same = jnp.ones(3)  # One immutable array under two names is two parameters.
    new = ss.SGD(lr=0.5).step(Pair(same, same), Pair(same, 2 * same))
    assert (new.a.tolist(), new.b.tolist(), same.tolist()) == ([0.5] * 3, [0.0] * 3, [1.0] * 3)


def test_libraries_mix_in_one_tree():
    params = [ones(3), torch.ones(3), strict.ones(3)]
    optimizer = ss.SGD(lr=0.5, max_grad_norm=1.5)
    optimizer.step(params, copy.deepcopy(params))
    assert [float(p[0]) for p in params] == pytest.approx([0.75] * 3)
    assert (optimizer.last_step.backend, optimizer.last_step.fused) == (
        "array_api_strict+numpy+torch",
        False,
    )


@pytest.mark.parametrize(
    ("state", "size"),
    [
        ("fp32", 8),
        ("bf16", 4),
        ("fp16", 4 + 8 / 256),
        ("int8", 2 + 12 / 256),
        ("int4", 1 + 12 / 128),
    ],
)
def test_reported_bytes_are_those_held(state, size):
    optimizer = ss.AdamW(state=state)
    assert (optimizer.memory_usage(), optimizer.memory_savings_vs_fp32(), optimizer.last_step) == (
        0,
        0.0,
        None,
    )
    optimizer.step([ones(8192), ones(4095)], [ones(8192), ones(4095)])
    records = optimizer.state_dict()["parameters"].values()
    held = sum(x.nbytes for record in records for x in record.values() if isinstance(x, np.ndarray))
    assert optimizer.memory_usage() == held == 8192 * size + 4095 * 8
    assert optimizer.memory_savings_vs_fp32() == pytest.approx(1 - held / (8 * 12287))


def test_the_format_is_chosen_per_parameter_and_can_change():
    optimizer = ss.AdamW(state=lambda name, param: "int4" if name == "a" else "fp32")
    params = {"a": ones(4096), "b": np.ones(4096)}

    def formats():
        optimizer.step(params, copy.deepcopy(params))
        return [record["format"] for record in optimizer.state_dict()["parameters"].values()]

    assert formats() == ["int4", "fp64"]
    optimizer.state = "int8"
    assert formats() == ["int8", "int8"]
    np.testing.assert_allclose(optimizer.moments("a")["m"], 0.19, rtol=0.01)


def test_the_backend_is_chosen_by_name_or_by_variable(monkeypatch):
    def backend(**options):
        optimizer = ss.AdamW(**options)
        optimizer.step(ones(3), ones(3))
        return optimizer.last_step.backend, optimizer.last_step.fused

    assert backend() == ("numpy", True)
    monkeypatch.setenv("SLIMSTEP_BACKEND", "portable")
    assert (backend(), backend(backend="numpy")) == (("portable", False), ("numpy", True))
    with pytest.raises(TypeError, match=r"'torch' does not take a numpy\.ndarray"):
        backend(backend="torch")
    with pytest.raises(ValueError, match="unknown backend 'nope'"):
        backend(backend="nope")


def cyclic():
    tree = []
    tree.append(tree)
    return tree


def deep():
    tree = ones(3)
    for _ in range(100_000):
        tree = [tree]
    return tree


@pytest.mark.parametrize(
    ("grads", "error", "message"),
    [
        ({"b": ones(4)}, ValueError, r"'b' has shape \(4,\); expected \(3,\)"),
        ({"b": np.ones(3)}, TypeError, "'b' has dtype float64; expected float32"),
        ({"b": np.ones(3, int)}, TypeError, "'b' has dtype int64"),
        ({"b": torch.ones(3)}, TypeError, "'b' is a torch array; expected a numpy"),
        ({"b": 1.0}, TypeError, "'b': got a float; expected an array"),
        ({"b": np.ma.ones(3, "f")}, TypeError, "'b': got a numpy.ma"),
        ({}, ValueError, "'b' has no gradient"),
        ({"b": ones(3), "c": ones(3)}, ValueError, "'c' has no parameter"),
        ({"b": cyclic()}, ValueError, "cyclic"),
        ({"b": "deep"}, ValueError, "more than 100 deep"),
        ({"b": {"x": ones(3)}, "b.x": ones(3)}, ValueError, "both named 'b.x'"),
    ],
)
def test_a_bad_gradient_changes_nothing(grads, error, message):
    params, optimizer = {"a": ones(3), "b": ones(3)}, ss.AdamW()
    optimizer.step(params, copy.deepcopy(params))
    before = copy.deepcopy((params, optimizer.state_dict()))
    with pytest.raises(error, match=message):
        optimizer.step(
            params, {"a": ones(3), **({"b": deep()} if isinstance(grads.get("b"), str) else grads)}
        )
    np.testing.assert_equal((params, optimizer.state_dict()), before)


def test_bad_parameters_are_named():
    optimizer = ss.AdamW()
    optimizer.step({"w": ones(3)}, {"w": ones(3)})
    with pytest.raises(ValueError, match=r"'w' has shape \(4,\); expected \(3,\)"):
        optimizer.step({"w": ones(4)}, {"w": ones(4)})
    with pytest.raises(TypeError, match="'n' has dtype int64"):
        optimizer.step({"n": np.ones(3, int)}, {"n": np.ones(3, int)})
    with pytest.raises(
        ValueError, match="'d' is on array_api_strict:1; expected array_api_strict:0"
    ):
        optimizer.step(
            {"d": strict.ones(3)}, {"d": strict.ones(3, device=strict.Device("device1"))}
        )
    with pytest.raises(ValueError, match="'e' is a view whose elements overlap"):
        optimizer.step({"e": torch.ones(1).expand(3)}, {"e": torch.ones(3)})
    with pytest.raises(ValueError, match=r"'v' has shape \(3,\); muon expects a matrix"):
        ss.Muon().step({"v": ones(3)}, {"v": ones(3)})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("lr", -1.0), ("lr", float("nan")), ("lr", "0.1"), ("betas", (0.9, 1.0)), ("betas", 0.9),
        ("eps", -1.0), ("weight_decay", float("inf")), ("amsgrad", "yes"), ("state", "int3"),
        ("min_size", -1), ("max_grad_norm", -1.0), ("max_grad_norm", 0),
        ("nonfinite", "ignore"), ("seed", 0.5),
    ],
)  # fmt: skip
def test_a_bad_option_is_refused_at_the_start_and_later(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        ss.AdamW(**{name: value})
    optimizer, param = ss.AdamW(), ones(3)
    setattr(optimizer, name, value)
    with pytest.raises((TypeError, ValueError), match=name):
        optimizer.step(param, ones(3))
    assert param.tolist() == [1, 1, 1]


def test_constructors_show_and_check_their_arguments():
    assert list(inspect.signature(ss.AdamW).parameters)[:4] == [
        "lr",
        "betas",
        "eps",
        "weight_decay",
    ]
    assert ss.SGD8bit(0.1, 0.9).momentum == 0.9
    with pytest.raises(TypeError, match=r"AdamW\(\).*'learning_rate'"):
        ss.AdamW(learning_rate=0.1)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alike_and_apart(duplicate, rng):
    grads, first = rng.standard_normal((2, 5000), "f"), (ss.AdamW4bit(), ones(5000))
    first[0].step(first[1], grads[0])
    second = duplicate(first)
    results = [optimizer.step(param, grads[1]) for optimizer, param in (first, second)]
    np.testing.assert_array_equal(*results)
    assert first[0].step_count == second[0].step_count == 2
