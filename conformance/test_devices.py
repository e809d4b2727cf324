"""Device identity, transfers, and gradients from several devices."""

import pickle

import numpy as np
import pytest

import slimstep as ss
from slimstep.conformance import oracle
from slimstep.conformance.subject import relative_error


def some_devices(subject):
    """The device under test, and up to two others."""
    return [subject.device, *[device for device in subject.devices if device != subject.device][:2]]


@pytest.mark.basic
def test_a_device_has_one_stable_id(subject):
    assert len(set(subject.devices)) == len(subject.devices)
    assert list(subject.backend.devices()) == subject.devices
    for device in some_devices(subject):
        arrays = [subject.put(np.zeros(size), device=device) for size in (1, 5, 0)]
        assert all(map(subject.backend.accepts, arrays))
        assert {subject.backend.device_of(array) for array in arrays * 2} == {device}
        assert ss.DeviceId.parse(str(device)) == pickle.loads(pickle.dumps(device)) == device


def test_an_array_from_the_host_is_a_copy(subject):
    values = np.ones(4, np.float32)
    array = subject.backend.from_host(values, subject.device)
    values[:] = 0
    assert np.all(subject.get(array) == 1)
    assert not subject.backend.accepts([1.0])


@pytest.mark.basic
def test_transfers_keep_the_values(subject, rng):
    x = np.float32(rng.normal(size=(3, 5)))
    for device in some_devices(subject):
        multi = ss.MultiGradients()
        multi.add({"w": subject.put(x)}, device=device)
        total, home = multi.remove("w")
        assert home == subject.backend.device_of(total) == device
        np.testing.assert_array_equal(subject.get(total), x)
        assert multi.remove("w") is None


@pytest.mark.basic
def test_replicas_take_the_step_of_the_summed_gradient(subject, rng):
    devices, sizes = some_devices(subject), {"a": 600, "b": 300, "c": 300}
    replicas = [{n: subject.put(np.zeros(s), device=d) for n, s in sizes.items()} for d in devices]
    grads = {
        name: np.float32(rng.normal(size=(2, len(devices), size))) for name, size in sizes.items()
    }
    optimizer, multi = subject.optimizer(eps=1.0), ss.MultiGradients()
    for t in range(2):
        for number, device in enumerate(devices):
            multi.add({name: subject.put(g[t, number], device=device) for name, g in grads.items()})
        replicas = optimizer.step_multi(replicas, multi)
    homes = set()
    for name in sizes:
        homes.add(subject.backend.device_of(optimizer.moments(name)["m"]))
        expected = oracle.trained(0, np.float64(grads[name]).sum(axis=1), eps=1.0)
        assert relative_error(subject.get(replicas[0][name]), expected) < 1e-5
        for replica, device in zip(replicas, devices):
            assert subject.backend.device_of(replica[name]) == device
            np.testing.assert_array_equal(
                subject.get(replica[name]), subject.get(replicas[0][name])
            )
    assert homes == set(devices)
    assert optimizer.memory_usage() == 8 * sum(sizes.values())
