"""Offload beside a device with memory and streams of its own: copying, and weights that move."""

import dataclasses
import mmap

import host_gpu
import pytest
import second_device
import torch
from second_device import DEVICE, counts

import slimstep as ss
import slimstep.optim as so
from slimstep.backends import registry
from slimstep.core.runtime import copying
from slimstep.core.runtime.device import device_of

on_device = pytest.mark.second_device
SHAPES = [(5, 1000), (7,), (4097,), (300,)]


@pytest.fixture(autouse=True)
def _small_buffers(monkeypatch):
    monkeypatch.setattr(copying, "BUFFER_BYTES", 4096)


class Pinned(mmap.mmap):
    pass


@pytest.fixture
def pinning(install):
    """torch's backend, with pinned memory for the second device as it has for CUDA."""

    def pin(size, device):
        return second_device.pin(Pinned(-1, size)) if device.kind == DEVICE else None

    install(dataclasses.replace(registry.by_name("torch"), name="pinning", priority=-1, pin=pin))
    return "pinning"


def arrays(seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device) for shape in SHAPES]


def train(optimizer, device, store=None, steps=3):
    params = arrays(0, device)
    for step in range(1, steps + 1):
        grads = arrays(step, device)
        grads[step % 4] = None
        if store:
            store.add(grads)
        optimizer.step(params, store or grads)
    moments = [x for name in "0123" for x in optimizer.moments(name).values()]
    return [x.cpu() for x in params + moments]


@on_device
@pytest.mark.parametrize("state", ["int8", "int4"])
def test_copying_waits_for_each_stream_and_changes_no_bit(pinning, monkeypatch, state):
    monkeypatch.setenv("SLIMSTEP_OFFLOAD", "copy")
    expected = train(ss.AdamW(state=state, backend=pinning), DEVICE)
    optimizer = ss.AdamW(state=state, backend=pinning, offload="cpu")
    torch.testing.assert_close(train(optimizer, DEVICE), expected, rtol=0, atol=0)
    params, grads = arrays(0, DEVICE), arrays(1, DEVICE)
    second_device.reset_counts()
    optimizer.step(params, grads)
    assert counts().uploaded == optimizer.memory_usage() and counts().uploads > 16


@on_device
def test_a_failure_leaves_no_copy_unwaited(pinning, monkeypatch):
    monkeypatch.setenv("SLIMSTEP_OFFLOAD", "copy")
    optimizer = ss.AdamW8bit(backend=pinning, offload="cpu")
    monkeypatch.setattr(copying, "run", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(optimizer, DEVICE)
    assert all(torch.ones(size, device=DEVICE).sum() == size for size in range(8, 4096, 8))


@pytest.fixture(scope="module")
def cuda():
    """The CUDA stand-in, whose copies are plain ones. Each is noted in `copies`."""

    def copy(pairs):
        backend.copies.append(len(pairs))
        for target, source in pairs:
            target.copy_(source)
        return lambda: None

    base = host_gpu.CUDA.slimstep_backend()
    backend = dataclasses.replace(base, name="copying", copy_async=lambda _: copy)
    object.__setattr__(backend, "copies", [])
    return backend


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options"), [(ss.AdamW8bit, {"max_grad_norm": 1.0}), (ss.LAMB8bit, {})]
)
def test_cuda_kernels_give_the_same_bits_either_way(install, cuda, monkeypatch, kind, options):
    install(cuda)
    results = []
    for path in ("in_place", "copy"):
        monkeypatch.setenv("SLIMSTEP_OFFLOAD", path)
        cuda.copies.clear()
        optimizer = kind(backend=cuda.name, offload="cpu", **options)
        store = options and ss.GradientAccumulator(format="int8", offload="cpu", backend=cuda.name)
        results.append(train(optimizer, "cpu", store or None))
        assert bool(cuda.copies) == (path == "copy") and optimizer.step_count == 3
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_a_capturable_step_stays_in_place(install, cuda, monkeypatch):
    install(cuda), cuda.copies.clear()
    monkeypatch.setenv("SLIMSTEP_OFFLOAD", "copy")
    train(ss.LAMB8bit(backend=cuda.name, offload="cpu", capturable=True), "cpu", steps=2)
    assert not cuda.copies


@on_device
@pytest.mark.parametrize("faster", ["in place", "copying"])
def test_both_paths_are_timed_once_and_the_faster_is_taken(pinning, monkeypatch, faster):
    times, seconds = [2.0, 1.0] if faster == "copying" else [1.0, 2.0], copying._seconds

    def time(device, work):
        assert seconds(device, work) > 0
        return times.pop(0)

    monkeypatch.setattr(copying, "_seconds", time)
    for _ in range(2):
        optimizer = ss.AdamW8bit(backend=pinning, offload="cpu")
        optimizer.step(arrays(0, DEVICE), arrays(1, DEVICE))
        copied = [bool(it.table.copied) for it in optimizer._engine._plans[None].buckets]
        assert copied == [faster == "copying", False]  # The float32 states fit in one piece.
    assert not times


def test_a_wrong_choice_is_refused(monkeypatch):
    monkeypatch.setenv("SLIMSTEP_OFFLOAD", "yes")
    with pytest.raises(ValueError, match=r"SLIMSTEP_OFFLOAD must be.*'yes'"):
        copying.should_copy(device_of(torch.ones(1)), copying._TRIAL, 1, ["m"])


@on_device
@pytest.mark.parametrize("store", [None, "fp32"])
@pytest.mark.parametrize("pins", [False, True])
def test_weights_that_swap_devices_step_wherever_they_are(pinning, monkeypatch, pins, store):
    """As under a diffusion trainer's block swap: `.data` moves after backward, and `.grad` stays."""
    monkeypatch.setenv("SLIMSTEP_OFFLOAD", "copy")
    params = [torch.nn.Parameter(x) for x in arrays(0, DEVICE)]
    expected = [torch.nn.Parameter(x) for x in arrays(0)]
    backend = pinning if pins else None
    optimizer = so.AdamW(params, offload="cpu", max_grad_norm=1.0, backend=backend)
    reference, addresses = torch.optim.AdamW(expected), []
    if store:
        optimizer.accumulate_in_backward(store, offload="cpu")
    for step in range(5):
        for param in params:
            param.data = param.data.to(DEVICE)
        for group in (params, expected):
            sum((param * (step + 1)).sin().sum() for param in group).backward()
        for param in params[step % 2 :: 2] if step else ():
            param.data = param.data.cpu()
        torch.nn.utils.clip_grad_norm_(expected, 1.0)
        for it in (optimizer, reference):
            it.step(), it.zero_grad()
        addresses.append([optimizer.state[it][name].data_ptr() for it in params for name in "mv"])
    torch.testing.assert_close([it.cpu() for it in params], expected)
    assert addresses == addresses[:1] * 5
