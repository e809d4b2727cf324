"""Gradients from several devices."""

import collections
import itertools
import pickle

import array_api_strict as strict
import jax
import numpy as np
import pytest
import torch

import slimstep as ss

DEVICES = strict.__array_namespace_info__().devices()[:3]
SIZES = {"a": 900, "b": 500, "c": 400, "d": 450, "e": 450}


def model(device, fill=1.0):
    return {
        name: strict.full(size, fill, dtype=strict.float32, device=device)
        for name, size in SIZES.items()
    }


def homes(multi, devices):
    for device in devices:
        multi.add(model(device))
    return {name: multi.remove(name)[1] for name in reversed(SIZES)}


def test_homes_are_balanced_and_never_move(python):
    multi = ss.MultiGradients()
    first = homes(multi, DEVICES)
    loads = collections.Counter()
    for name, home in first.items():
        loads[home] += SIZES[name]
    assert sorted(loads.values()) == [900, 900, 900]
    assert homes(multi, DEVICES[1:2]) == homes(ss.MultiGradients(), DEVICES[::-1]) == first
    assert homes(ss.MultiGradients([model(device) for device in DEVICES]), DEVICES[2:]) == first
    code = (
        "import array_api_strict as xp, slimstep; multi = slimstep.MultiGradients()\n"
        "for d in xp.__array_namespace_info__().devices()[2::-1]:\n"
        f"    multi.add({{n: xp.ones(s, dtype=xp.float32, device=d) for n, s in {SIZES}.items()}})\n"
        f"print({{n: multi.remove(n)[1] for n in {list(first)}}})"
    )
    assert python("-c", code, PYTHONHASHSEED="123").strip() == str(first)


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_pickled_collector_has_its_gradients_and_its_homes(library):
    def replica(number, fill):
        if library == "torch":
            return {name: torch.full((3,), fill) for name in "abc"}
        return jax.device_put(
            {name: np.full(3, fill, "f") for name in "abc"}, jax.devices()[number]
        )

    multi = ss.MultiGradients([replica(number, 0.0) for number in range(3)])
    multi.add(replica(1, 1.0), weight=2), multi.add(replica(2, 5.0))
    restored = pickle.loads(pickle.dumps(multi))
    for name in "abc":
        (total, home), (expected, expected_home) = restored.remove(name), multi.remove(name)
        assert (total.tolist(), total.device, home) == ([7] * 3, expected.device, expected_home)


def test_the_sum_ignores_order_and_leaves_the_sources_alone(rng):
    values = rng.standard_normal((4, 300), "f") * np.float32([[1e4], [1], [1e-3], [30]])
    sources = [strict.asarray(x, device=DEVICES[n // 3], copy=True) for n, x in enumerate(values)]
    sums = set()
    for order in itertools.permutations(range(4)):
        multi = ss.MultiGradients()
        for n in order:
            multi.add({"w": sources[n]}, weight=n + 1)
        sums.add(np.from_dlpack(multi.remove("w")[0]).tobytes())
    assert len(sums) == 1
    np.testing.assert_allclose(np.frombuffer(sums.pop(), "f"), np.arange(1, 5) @ values, rtol=1e-4)
    np.testing.assert_array_equal([np.from_dlpack(x) for x in sources], values)


def test_a_reused_buffer_and_a_second_library():
    multi, buffer = ss.MultiGradients(), np.ones(3, "f")
    multi.add({"w": buffer, "none": None})
    buffer[:] = 10
    multi.add({"w": torch.from_numpy(buffer)})
    total, home = multi.remove("w")
    assert (total.tolist(), home, multi.remove("none")) == ([11] * 3, ss.DeviceId("cpu"), None)


def test_a_bad_source_adds_nothing():
    multi = ss.MultiGradients()
    multi.add({"a": np.ones(2), "b": np.ones(2)})
    with pytest.raises(ValueError, match=r"'b' is .* shape \(3,\); expected .* shape \(2,\)"):
        multi.add({"a": np.ones(2), "b": np.ones(3)})
    with pytest.raises(ValueError, match="no device cuda:0"):
        multi.add({"a": np.ones(2)}, device="cuda:0")
    with pytest.raises(ValueError, match="'b' has shape"):
        ss.AdamW().step_multi([{"a": np.ones(2), "b": np.ones(5)}], multi)
    assert multi.remove("a")[0].tolist() == [1, 1]


@pytest.mark.slow
def test_step_multi_on_jax_equals_one_device_and_resumes(rng, tmp_path):
    devices, names = jax.devices()[:3], ("a", "b", "c")
    assert len(devices) == 3
    start = {name: np.zeros(256, "f") for name in names}
    replicas, alone = [jax.device_put(start, d) for d in devices], jax.device_put(start)
    optimizer, reference = (ss.AdamW8bit(min_size=0) for _ in range(2))
    seen = []
    for present in ([0, 1, 2], [2], [1, 0]):
        multi, grads = ss.MultiGradients(), np.float32(rng.integers(-9, 9, (3, 3, 256)))
        for n in present:
            multi.add(jax.device_put(dict(zip(names, grads[n])), devices[n]))
        replicas = optimizer.step_multi(replicas, multi)
        alone = reference.step(alone, jax.device_put(dict(zip(names, grads[present].sum(0)))))
        seen.append([optimizer.state_dict()["parameters"][name]["m"].device for name in names])
        optimizer.save(tmp_path / "state")
        optimizer = ss.AdamW8bit(min_size=0)
        optimizer.load(tmp_path / "state")
    assert seen == [devices] * 3
    for replica, device in zip(replicas, devices):
        assert {x.device for x in replica.values()} == {device}
        np.testing.assert_equal(jax.device_get(replica), jax.device_get(alone))
