"""The strict second device: each kind of fault is planted and found, and right programs pass."""

import copy
import ctypes
import gc
import io
import mmap

import pytest
import second_device
import torch
from second_device import DEVICE, counts
from trainers import ROWS, llama

on_device = pytest.mark.second_device


def pinned(value):
    return torch.full((4,), value).pin_memory()


def ones():
    return torch.ones(4, device=DEVICE)


@on_device
def test_it_is_the_accelerator_and_its_tensors_are_plain():
    assert torch.accelerator.current_accelerator(check_available=True).type == DEVICE
    assert type(ones()) is torch.Tensor and ones().device == torch.device(DEVICE, 0)
    param = torch.nn.Parameter(torch.ones(4))
    param.data = param.data.to(DEVICE)
    assert param.device.type == DEVICE
    param.data = param.data.cpu()
    assert param.is_cpu and param.tolist() == [1] * 4
    torch.save(ones(), file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file), copy.deepcopy(ones()))


@on_device
@pytest.mark.parametrize(
    "mix",
    [
        lambda host: ones() + host,
        lambda host: host.mul_(ones()),
        lambda host: host.sum().add_(ones().sum()),
        lambda host: torch.cat([ones(), host]),
        lambda host: torch.nn.functional.linear(ones(), host[None]),
        lambda host: torch._foreach_add_([ones()], [host]),
    ],
)
def test_mixed_devices_are_refused(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(torch.ones(4))


@on_device
def test_a_number_and_indices_may_be_on_the_host():
    assert (ones() * torch.tensor(2.0))[torch.tensor([0, 1])].tolist() == [2, 2]


@on_device
@pytest.mark.parametrize("wait", ["device", "stream", "event", "query", "item", "copy"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_download_arrives_when_the_host_waits(wait, dtype):
    host = ones().to("cpu", dtype, non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    torch.Stream().synchronize()
    assert host.is_pinned() and not event.query() and host.isnan().all()
    {
        "device": torch.accelerator.synchronize,
        "stream": torch.accelerator.current_stream().synchronize,
        "event": event.synchronize,
        "query": event.query,
        "item": ones().sum().item,
        "copy": ones().cpu,
    }[wait]()
    assert host.tolist() == [1] * 4


@on_device
def test_an_event_covers_only_the_copies_before_it():
    first = ones().to("cpu", non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    second = ones().to("cpu", non_blocking=True)
    event.synchronize()
    assert first.tolist() == [1] * 4 and second.isnan().all()


@on_device
@pytest.mark.parametrize("is_used_first", [False, True])
def test_a_pinned_source_that_is_refilled_too_early(is_used_first):
    host = pinned(1.0)
    tensor = host.to(DEVICE, non_blocking=True)
    if is_used_first:
        tensor = tensor * 1
    host.fill_(2)
    with pytest.raises(RuntimeError, match="wrote to the source"):
        torch.accelerator.synchronize()
    assert tensor.tolist() == [1 if is_used_first else 2] * 4


@on_device
def test_a_pageable_source_may_be_refilled_at_once():
    host = torch.ones(4)
    tensor = host.to(DEVICE, non_blocking=True)
    host.fill_(2)
    assert tensor.tolist() == [1] * 4 and counts().blocking_copies == 2


@on_device
@pytest.mark.parametrize("omitted", [None, "allocation", "upload", "compute", "download"])
def test_each_wait_of_a_staged_update_is_needed(omitted):
    """Host memory goes up on one stream, is updated on another, and comes down on a third, twice."""
    main, up, down = torch.accelerator.current_stream(), torch.Stream(), torch.Stream()

    def wait(stream, other, name):
        if name != omitted:
            stream.wait_stream(other)

    def update():
        host, buffer = pinned(1.0), ones()
        wait(up, main, "allocation")
        for _ in range(2):
            with up:
                buffer.copy_(host, non_blocking=True)
            wait(main, up, "upload")
            buffer.mul_(3)
            wait(down, main, "compute")
            with down:
                host.copy_(buffer, non_blocking=True)
            wait(up, down, "download")
        down.synchronize()
        return host

    if omitted:
        with pytest.raises(RuntimeError, match="did not wait for"):
            update()
    else:
        assert update().tolist() == [9] * 4
        assert (counts().uploads, counts().downloaded, counts().blocking_copies) == (2, 32, 0)


@on_device
def test_streams_may_share_reads_and_write_apart():
    shared, halves, side = ones(), ones().chunk(2), torch.Stream()
    side.wait_stream(torch.accelerator.current_stream())
    with side:
        halves[0].add_(shared[:2])
    halves[1].add_(shared[:2])
    with pytest.raises(RuntimeError, match="did not wait for aten::add_"):
        halves[0].sum()
    torch.accelerator.synchronize()
    assert torch.cat(halves).tolist() == [2] * 4


@on_device
@pytest.mark.parametrize("guard", [None, "record_stream", "wait"])
def test_memory_that_is_freed_while_another_stream_uses_it(guard):
    main, side = torch.accelerator.current_stream(), torch.Stream()
    with side:
        tensor = ones()
    main.wait_stream(side)
    tensor.sum()
    if guard == "record_stream":
        tensor.record_stream(main)
    del tensor
    if guard == "wait":
        side.wait_stream(main)
    with side:
        if guard:
            assert ones().sum() == 4
        else:
            with pytest.raises(RuntimeError, match="record_stream"):
                ones()


@on_device
def test_backward_runs_on_the_stream_of_its_forward():
    side, seen = torch.Stream(), []
    with side:
        leaf = ones().requires_grad_()
        (doubled := leaf * 2).register_hook(
            lambda _: seen.append(torch.accelerator.current_stream())
        )
    torch.accelerator.current_stream().wait_stream(side)
    doubled.sum().backward()
    assert seen == [side] and leaf.grad.tolist() == [2] * 4


@on_device
def test_fresh_and_freed_memory_cannot_be_read():
    assert torch.empty(4, device=DEVICE).isnan().all()
    tensor = ones()
    memory = (ctypes.c_uint8 * 16).from_address(tensor.data_ptr() % 2**50)  # As the device sees it.
    assert bytes(memory) == torch.ones(4).numpy().tobytes()
    tensor.untyped_storage().resize_(0)
    assert bytes(memory) == b"\xff" * 16
    with pytest.raises(RuntimeError, match="has been freed"):
        tensor + 1
    tensor.untyped_storage().resize_(16)
    assert tensor.isnan().all()


@on_device
def test_bytes_are_counted_and_capped():
    gc.collect()
    second_device.reset_counts()
    start = counts().live
    kept = torch.empty(100, device=DEVICE)
    torch.empty(50, device=DEVICE)
    assert (counts().live - start, counts().peak - start) == (400, 600)
    assert torch.accelerator.max_memory_allocated() - torch.accelerator.memory_allocated() == 200
    with second_device.capped(start + 799):
        assert torch.accelerator.get_memory_info() == (399, start + 799)
        with pytest.raises(torch.OutOfMemoryError):
            kept + 1
    assert (kept + 1).shape == (100,)


@on_device
def test_a_buffer_is_pinned_in_place():
    start, buffer = counts().pinned, mmap.mmap(-1, 4096)
    assert not torch.frombuffer(buffer, dtype=torch.uint8).is_pinned()
    assert torch.frombuffer(second_device.pin(buffer), dtype=torch.uint8, offset=8).is_pinned()
    assert counts().pinned == start + 4096
    del buffer
    assert counts().pinned == start


@on_device
def test_autocast_lowers_products_and_caches_the_weights():
    layer = torch.nn.Linear(64, 64, bias=False, device=DEVICE)
    rows = torch.ones(1, 64, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert layer(rows).dtype == torch.bfloat16
        assert layer(rows).softmax(-1).dtype == torch.float32
        inside = counts().live
    assert inside - counts().live == 64 * 64 * 2


@on_device
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_transformer_has_the_gradients_that_it_has_on_the_cpu(reentrant, autocast):
    def gradients(device):
        model, rows = llama().to(device), ROWS[:2].to(device)
        if reentrant is not None:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loss = model(rows, labels=rows).loss
        loss.backward()
        return torch.cat([it.grad.cpu().ravel() for it in model.parameters() if it.requires_grad])

    got, expected = gradients(DEVICE), gradients("cpu")
    assert (got - expected).norm() <= (0.02 if autocast else 1e-5) * expected.norm()


def test_other_tests_have_no_such_device():
    assert torch._C._get_privateuse1_backend_name() != DEVICE
