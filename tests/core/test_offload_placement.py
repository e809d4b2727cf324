"""Offloaded state: where it lies, what happens when there is no room, and what a GPU is asked."""

import copy
import errno
import gc
import io
import mmap
import os
import signal
import sys
import tempfile
from pathlib import Path

import current_device
import host_gpu
import numpy as np
import pytest
import torch
from host_cuda import recorded

import slimstep as ss
import slimstep.optim as so
from slimstep.backends import registry
from slimstep.core.runtime import batches, scratch
from slimstep.core.runtime.device import device_of
from slimstep.core.runtime.offload import Arena, is_placed
from slimstep.core.runtime.placement import Offload

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/self/maps"),
]
SHAPES = [(40, 300), (5000,), *[(7,)] * 40]


def parameters():
    torch.manual_seed(0)
    return [torch.nn.Parameter(torch.randn(shape)) for shape in SHAPES]


def train(optimizer, params, steps):
    for step in steps:
        sum((param * (step + 1)).sin().sum() for param in params).backward()
        optimizer.step(), optimizer.zero_grad()
    return torch.cat([param.detach().ravel() for param in params])


def mappings(folder):
    """The address ranges of this process that map a file of the folder."""
    gc.collect()
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if str(folder) in line)
    return [range(int(start, 16), int(stop, 16)) for start, stop in spans]


def lies_in(folder, optimizer):
    arrays = [x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x)]
    spans = mappings(folder)
    return {any(array.data_ptr() in span for span in spans) for array in arrays}


@pytest.mark.parametrize("in_backward", [False, True])
def test_state_lies_in_one_nameless_file_that_goes_with_it(tmp_path, in_backward):
    params, expected = parameters(), parameters()
    optimizer = so.AdamW8bit(params, offload="disk", offload_dir=tmp_path)
    if in_backward:
        optimizer.step_in_backward()
    got = train(optimizer, params, range(3))
    assert torch.equal(got, train(so.AdamW8bit(expected), expected, range(3)))
    (span,) = mappings(tmp_path)
    assert lies_in(tmp_path, optimizer) == {True} and not list(tmp_path.iterdir())
    assert len(span) < optimizer.memory_usage() + 128 * 2 * len(SHAPES) + 4096
    optimizer.state.clear()
    assert not mappings(tmp_path)


@pytest.mark.parametrize("fallocate", [True, False])
def test_arrays_that_come_one_at_a_time_share_a_few_files(tmp_path, monkeypatch, fallocate):
    if not fallocate:
        monkeypatch.delattr(os, "posix_fallocate")
    monkeypatch.setattr(scratch, "_LEAST_SHARED_BYTES", 1 << 16)
    descriptors = len(os.listdir("/proc/self/fd"))
    device, offload = device_of(np.ones(1)), Offload("disk", str(tmp_path))
    arrays = [Arena(device, offload, [(300, "int32")]).zeros((300, "int32")) for _ in range(1100)]
    for number, array in enumerate(arrays):
        assert not array.any() and is_placed(array, device, offload)
        array[:] = number + 1
    assert [set(array) for array in arrays] == [{number + 1} for number in range(1100)]
    assert len(mappings(tmp_path)) <= 10 and len(os.listdir("/proc/self/fd")) <= descriptors + 20
    del arrays, array
    assert not mappings(tmp_path) and len(os.listdir("/proc/self/fd")) <= descriptors


def test_the_default_folder_is_on_a_disk(tmp_path, monkeypatch):
    assert scratch._is_in_memory("/dev/shm") and not scratch._is_in_memory("/proc")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    monkeypatch.setattr(scratch, "_is_in_memory", lambda folder: folder != str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    optimizer = so.AdamW(params := parameters(), offload="disk")
    train(optimizer, params, [0])
    assert lies_in(tmp_path, optimizer) == {True}
    monkeypatch.setenv("HOME", "/dev/shm")
    with pytest.raises(OSError, match=r"no writable folder on a disk.*offload_dir"):
        ss.AdamW(offload="disk").step(np.ones(3), np.ones(3))


def test_a_killed_process_leaves_no_file(python, tmp_path):
    (folder := tmp_path / "scratch").mkdir()
    program = """if True:
        import os, numpy as np, slimstep as ss
        optimizer = ss.AdamW(offload="disk", offload_dir="scratch")
        optimizer.step(np.ones(5000, "f"), np.ones(5000, "f"))
        print("scratch" in open("/proc/self/maps").read(), flush=True)
        os.kill(os.getpid(), 9)
    """
    assert "True" in python("-c", program, status=-signal.SIGKILL) and not list(folder.iterdir())


@pytest.mark.parametrize("way", ["file", "state_dict", "deepcopy", "torch's"])
@pytest.mark.parametrize("target", ["disk", None])
def test_checkpoints_go_both_ways(tmp_path, way, target):
    (folder := tmp_path / "scratch").mkdir()
    on_disk = {"offload": "disk", "offload_dir": folder}
    params, options = parameters(), on_disk if target else {}
    optimizer = so.AdamW([{"params": params, **({} if target else on_disk)}])
    train(optimizer, params, range(2))
    resumed = so.AdamW(twins := copy.deepcopy(params), **options)
    if way == "file":
        optimizer.save(tmp_path / "state"), resumed.load(tmp_path / "state")
    elif way == "deepcopy":
        twins, resumed = copy.deepcopy((params, optimizer))
        resumed.param_groups[0].update({"offload": None, "offload_dir": None} | options)
    else:
        state = optimizer.state_dict() if way == "state_dict" else optimizer.torch_state_dict()
        torch.save(state, file := io.BytesIO())
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert way == "deepcopy" or lies_in(folder, resumed) == {bool(target)}
    assert torch.equal(train(resumed, twins, [2]), train(optimizer, params, [2]))
    assert lies_in(folder, resumed) == {bool(target)}


def test_a_state_dict_that_was_kept_outlives_a_load():
    params = parameters()
    optimizer = so.AdamW8bit(params, offload="disk")
    train(optimizer, params, [0])
    other = copy.deepcopy(optimizer.state_dict())
    train(optimizer, params, [1])
    saved, expected = optimizer.state_dict(), optimizer.moments(params[0])
    optimizer.load_state_dict(other), optimizer.load_state_dict(saved)
    torch.testing.assert_close(optimizer.moments(params[0]), expected, rtol=0, atol=0)


def test_is_paged_means_host_memory():
    assert so.AdamW8bit(parameters(), is_paged=True).estimate_memory().state == 0
    with pytest.raises(ValueError, match="is_paged"):
        so.AdamW8bit(parameters(), is_paged=True, offload="disk")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"offload": "gpu"}, "offload must be"),
        ({"offload": True}, "offload must be"),
        ({"offload_dir": "."}, 'needs offload="disk"'),
        ({"offload": "disk", "offload_dir": 3}, "must be a path"),
        ({"master_bits": 32}, "master_bits must be"),
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options, reason):
    for make in (ss.AdamW, lambda **it: so.AdamW(parameters(), **it)):
        with pytest.raises((TypeError, ValueError), match=reason):
            make(**options)


def test_sparse_state_is_not_offloaded():
    with pytest.raises(ValueError, match="Sparse state cannot be combined with offload"):
        ss.AdamW(state=ss.Sparse(), offload="cpu").step(np.ones(5000, "f"), np.ones(5000, "f"))


@pytest.mark.parametrize("when", ["step", "conversion", "load"])
def test_a_full_disk_is_an_error_that_changes_nothing(monkeypatch, when):
    def refuse(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    params = parameters()
    optimizer = so.AdamW8bit(params, offload="disk")
    before = train(optimizer, params, [] if when == "step" else [0])
    state = copy.deepcopy(optimizer.state_dict())
    optimizer.param_groups[0]["state"] = "fp32"
    monkeypatch.setattr(os, "posix_fallocate", refuse)
    with pytest.raises(OSError, match=r"could not reserve [\d,]+ bytes") as caught:
        optimizer.load_state_dict(state) if when == "load" else train(optimizer, params, [1])
    assert caught.value.errno == errno.ENOSPC
    assert torch.equal(train(optimizer, params, []), before)
    np.testing.assert_equal(*(to_numpy(it["state"]) for it in (optimizer.state_dict(), state)))


def to_numpy(states):
    return [{k: np.asarray(v) for k, v in state.items()} for state in states.values()]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"offload.*absent"):
        ss.AdamW(offload="disk", offload_dir=tmp_path / "absent").step(np.ones(3), np.ones(3))


@pytest.mark.parametrize(
    ("number", "winerror", "expected"),
    [
        (errno.ENOMEM, None, MemoryError),
        (errno.EINVAL, 1455, MemoryError),
        (errno.EINVAL, 87, OSError),
    ],
)
def test_too_little_host_memory_is_a_memory_error(monkeypatch, number, winerror, expected):
    def refuse(*_, **__):
        error = OSError(number, "refused")
        error.winerror = winerror
        raise error

    monkeypatch.setattr(mmap, "mmap", refuse)
    with pytest.raises(expected, match="refused"):
        ss.AdamW(offload="cpu").step(np.ones(3), np.ones(3))


def test_without_fallocate_the_space_is_written(monkeypatch):
    """As on macOS and Windows."""
    monkeypatch.delattr(os, "posix_fallocate")
    param = ss.SGD(lr=1.0, momentum=0.5, offload="disk").step(np.zeros(600_001), np.ones(600_001))
    assert np.all(param == -1)


def test_a_forked_child_does_not_write_to_its_parents_files(python):
    program = """if True:
        import os, numpy as np, slimstep as ss
        optimizer, param = ss.AdamW(offload="disk"), np.ones(5000, "f")
        optimizer.step(param, np.ones(5000, "f"))
        before = optimizer.moments()["m"]
        if os.fork() == 0:
            optimizer.step(param, np.ones(5000, "f"))
        os.wait()
        print("unchanged:", np.array_equal(before, optimizer.moments()["m"]))
    """
    output = python("-c", program)
    assert "shares the scratch files" in output and "unchanged: True" in output


@pytest.mark.slow
def test_a_gpu_reaches_pinned_state_and_sums_in_place(install):
    install(backend := host_gpu.CUDA.slimstep_backend())
    params = parameters()[:3]
    optimizer = so.AdamW8bit(params, backend=backend.name, offload="cpu", max_grad_norm=1.0)
    with optimizer.accumulate_in_backward("int8", offload="cpu"):
        train(optimizer, params, range(2))
        with recorded() as backward:
            sum(param.sum() for param in params).backward()
        with recorded() as seen:
            optimizer.step()
    assert (backward.launches, backward.copies, backward.waits) == (3, [], [])
    assert (seen.launches, seen.copies, seen.waits) == (2, [], [])
    host_gpu.WAITS.clear()
    optimizer.moments(params[0])
    assert host_gpu.WAITS, "the host read pinned state that a kernel might still be writing"


@pytest.fixture
def gpu_of_its_own(monkeypatch):
    """A device that refuses the host's arrays. Returns the sizes of the uploads to it."""
    base, uploads = current_device.backend(), []

    def install(**fields):
        def upload(values, device):
            uploads.append(values.nbytes)
            return base.from_host(values, device)

        backend = type(base)(**{**vars(base), "from_host": upload, **fields})
        monkeypatch.setitem(registry._chosen, (current_device.Placed, None), backend)
        return uploads

    return install


@pytest.mark.slow
@pytest.mark.parametrize(("offload", "is_staged"), [("cpu", False), ("disk", True)])
def test_only_a_piece_of_the_state_is_ever_on_the_gpu(
    gpu_of_its_own, monkeypatch, offload, is_staged
):
    uploads, results = gpu_of_its_own(), []
    monkeypatch.setattr(batches, "OFFLOAD_STAGING", 4096)
    start, *grads = np.random.default_rng(0).standard_normal((4, 10_000), "f")
    for place in (None, offload):
        optimizer = ss.AdamW8bit(offload=place, max_grad_norm=1.0)
        accumulator = ss.GradientAccumulator(format="int8", offload=place)
        param = current_device.put(start, current_device.DEVICES[1])
        for grad in grads:
            accumulator.add(current_device.put(grad, param.place))
            optimizer.step(param, accumulator)
        results.append(np.array(param))
    np.testing.assert_array_equal(*results)
    assert optimizer.last_step.fused and max(uploads, default=0) == 4096 * is_staged
    assert type(optimizer.moments()["m"]) is np.ndarray


@pytest.mark.slow
def test_too_little_pinnable_memory_is_an_error_that_changes_nothing(gpu_of_its_own):
    def pin(size, device):
        if size > 1000:
            raise MemoryError("CUDA cannot pin that much")
        return bytearray(size)

    gpu_of_its_own(pin=pin)
    param, grad = (current_device.put(np.ones(5000, "f"), current_device.DEVICES[0]) for _ in "ab")
    optimizer = ss.AdamW8bit(offload="cpu")
    with pytest.raises(MemoryError, match=r'10,\d+ bytes.*cannot pin.*offload="disk"'):
        optimizer.step(param, grad)
    assert np.all(np.asarray(param) == 1) and optimizer.step_count == optimizer.memory_usage() == 0
