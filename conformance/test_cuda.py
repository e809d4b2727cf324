"""What only a CUDA device shows: waiting, streams, graphs, and the limits of a launch."""

import numpy as np
import pytest
from array_api_compat import array_namespace

import slimstep as ss
from slimstep.conformance import oracle
from slimstep.conformance.subject import relative_error

SHAPE = (65, 67)


@pytest.mark.parametrize(
    "case", ["plain", "clipping", "loss scaling", "array lr", "LAMB", "LARS", "Muon", "Adafactor"]
)
def test_a_steady_step_never_waits(gpu, case, rng):
    subject = gpu.subject
    options = {"clipping": {"max_grad_norm": 1.0}, "array lr": {"lr": subject.put(1e-3)}}
    optimizer = subject.optimizer(
        getattr(ss, case, ss.AdamW), state="int8", **options.get(case, {})
    )
    scaler = ss.LossScaler() if case == "loss scaling" else None
    param, *grads = map(subject.put, rng.normal(size=(4, *SHAPE)))
    for grad in grads[:2]:
        optimizer.step(param, grad, scaler=scaler)
    with gpu.no_waiting():
        optimizer.step(param, grads[2], scaler=scaler)
    assert optimizer.step_count == 3 and optimizer.last_step.fused


@pytest.mark.hardware
def test_waiting_is_noticed(gpu):
    array = gpu.subject.put([1.0])
    with pytest.raises(AssertionError, match="waited"), gpu.no_waiting():
        gpu.subject.get(array)


@pytest.mark.hardware
def test_a_step_runs_on_the_current_stream(gpu):
    subject = gpu.subject
    optimizer = subject.optimizer(ss.SGD, lr=1.0)
    param, grad = (subject.put(np.zeros(1 << 20)) for _ in "ab")
    optimizer.step(param, grad)
    gpu.synchronize()
    with gpu.side_stream():
        gpu.keep_busy()
        grad += 1
        optimizer.step(param, grad)
    gpu.synchronize()
    assert np.all(subject.get(param) == -1)


@pytest.mark.parametrize(
    ("kind", "max_grad_norm"),
    [("AdamW", None), ("AdamW", 1.0), ("Adafactor", None), ("Muon", None)],
)
def test_replays_equal_eager_steps_to_the_bit(gpu, kind, max_grad_norm, rng):
    gpu.need_graphs()
    subject, runs = gpu.subject, []
    if (kind, subject.name) == ("Muon", "cupy"):
        pytest.skip("CuPy cannot capture a matrix product")
    start, *grads = rng.normal(size=(8, *SHAPE))
    for capturable in (True, False):
        lr, param, grad = subject.put(0.01), subject.put(start), subject.put(grads[0])
        options = {"lr": lr, "max_grad_norm": max_grad_norm, "capturable": capturable}
        optimizer = subject.optimizer(getattr(ss, kind), state="int8", **options)

        def step(optimizer=optimizer, param=param, grad=grad):
            optimizer.step(param, grad)

        step()
        take_step = gpu.capture(step) if capturable else step
        for values in grads[1:]:
            lr *= 0.8
            grad[...] = subject.put(values)
            take_step()
        assert optimizer.step_count == len(grads)
        runs.append(subject.get(param))
    np.testing.assert_array_equal(*runs)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_needs_the_option(gpu):
    gpu.need_graphs()
    optimizer, param, grad = gpu.subject.optimizer(), gpu.subject.put([1.0]), gpu.subject.put([1.0])
    optimizer.step(param, grad)
    with pytest.raises(RuntimeError, match="capturable=True"):
        gpu.capture(lambda: optimizer.step(param, grad))
    assert optimizer.step_count == 1


@pytest.mark.parametrize("tensors", [600, pytest.param(5000, marks=pytest.mark.hardware)])
def test_more_tensors_than_a_small_launch_can_name(gpu, tensors, rng):
    subject, grads = gpu.subject, np.float32(rng.normal(size=(tensors, 3)))
    optimizer = subject.optimizer(max_grad_norm=1.0, eps=1.0)
    params = [subject.put(np.zeros(3)) for _ in grads]
    optimizer.step(params, list(map(subject.put, grads)))
    expected = oracle.trained(0, [np.float64(grads) / np.linalg.norm(grads)], eps=1.0)
    assert relative_error(np.array(list(map(subject.get, params))), expected) < 1e-5


@pytest.mark.hardware
def test_warps_that_race_give_the_same_norm_every_time(gpu, rng):
    """Thousands of warps hand their sums to whichever finishes last."""
    subject, values = gpu.subject, np.float32(rng.normal(size=30_000_001))
    optimizer = subject.optimizer(ss.SGD, max_grad_norm=1.0)
    param, grad, norms = subject.put(values), subject.put(values), set()
    for _ in range(200):
        optimizer.step(param, grad)
        norms.add(optimizer.last_step.grad_norm)
    assert list(norms) == [pytest.approx(np.linalg.norm(np.float64(values)), rel=1e-6)]
    assert optimizer.state_dict()["parameters"]["param"]["step"] == optimizer.step_count == 200


@pytest.mark.hardware
def test_muon_in_the_devices_own_precision(gpu, rng):
    """That is bfloat16, if the library has it."""
    start, grads = np.zeros(SHAPE), rng.normal(size=(2, *SHAPE))
    got, expected = (
        gpu.subject.train(start, grads, kind=ss.Muon, ns_dtype=it)[1] for it in (None, "float32")
    )
    assert relative_error(got, expected) < 0.1


@pytest.mark.hardware
@pytest.mark.long
def test_a_tensor_of_over_2_31_elements(gpu):
    """It takes 13 GB."""
    subject, size = gpu.subject, 2**31 + 257
    xp = array_namespace(like := subject.put([0.0], "float16"))
    param, grad = (make(size, dtype=like.dtype, device=like.device) for make in (xp.zeros, xp.ones))
    subject.optimizer(state="int8", lr=0.5).step(param, grad)
    for part in (param[:300], param[-600:]):
        np.testing.assert_allclose(subject.get(part), -0.5, rtol=1e-3)
