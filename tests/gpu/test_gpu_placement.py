"""A model that is spread over several GPUs, or moves between them."""

import current_device
import numpy as np
import pytest

import slimstep as ss
from slimstep.backends import registry

pytestmark = pytest.mark.slow


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setitem(registry._chosen, (current_device.Placed, None), current_device.backend())
    return current_device.DEVICES


@pytest.mark.parametrize("kind", [ss.AdamW, ss.LAMB])
def test_state_is_made_and_converted_on_each_parameters_device(gpus, kind, rng):
    values = rng.standard_normal((3, 2, 5000), "f")
    results = []
    for put in (current_device.put, lambda x, _: x.copy()):
        optimizer = kind(max_grad_norm=1.0, state=ss.Sparse() if kind is ss.AdamW else "fp32")
        for devices in (gpus, gpus[::-1]):
            params, first, second = (list(map(put, x, devices)) for x in values)
            optimizer.step([*params, params[0]], [*first, second[0]])  # A tied weight.
            assert all(getattr(p, "place", d) == d for p, d in zip(params, devices))
            optimizer.state = "fp32"
        results.append(np.array(params))
    np.testing.assert_allclose(*results, atol=1e-6)


def test_sums_are_kept_on_each_gradients_device(gpus):
    accumulator = ss.GradientAccumulator()
    for value in (1, 3):
        accumulator.add([current_device.put(np.full(9, value, "f"), gpu) for gpu in gpus])
    assert [(x.place, float(x[0])) for x in accumulator.pop()] == [(gpu, 2.0) for gpu in gpus]


def test_counts_and_the_loss_scale_follow_a_model_between_devices(gpus):
    optimizer, scaler = ss.AdamW(), ss.LossScaler(8.0, growth_interval=2)
    for devices in ([gpus[1]] * 2, [gpus[1]] * 2, [gpus[0]] * 2, gpus):
        params, grads = [current_device.put(np.ones(3, "f"), gpu) for gpu in devices], []
        for gpu, param in zip(devices, params):
            with current_device.on(gpu):
                grads.append(scaler.scale_loss(param))
        optimizer.step(params, grads, scaler=scaler)
        assert optimizer.last_step.backend == "current device" and optimizer.last_step.fused
        assert optimizer.last_step.grad_norm == pytest.approx(6**0.5)
    assert (scaler.scale, optimizer.step_count) == (32.0, 4)
