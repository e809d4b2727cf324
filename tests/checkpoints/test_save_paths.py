"""What save() does to the file system."""

import contextlib
import errno
import io
import os
import stat

import numpy as np
import pytest
import safetensors.numpy
from front_ends import PlainRun, TorchRun, stepped, steps_in

import slimstep as ss
from slimstep.checkpoint import safetensors_writer


@pytest.fixture(params=[PlainRun, TorchRun])
def run(request):
    return stepped(request.param)


@pytest.mark.parametrize(
    "state", ["fp32", "fp16", "bf16", "int8", "int4", "int2", ss.Sparse()], ids=str
)
def test_the_safetensors_library_reads_what_is_written_in_pieces(state, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_writer, "PIECE_BYTES", 40)
    params = {"odd": np.ones(301, "f"), 'é/"': np.ones((3, 5), "f"), "empty": np.ones(0, "f")}
    optimizer = ss.AdamW(state=state, min_size=0)
    optimizer.step(params, {name: rng.standard_normal(x.shape, "f") for name, x in params.items()})
    optimizer.save(tmp_path / "state")
    expected = {
        f"{name}/{part}": array
        for name, entries in optimizer.state_dict()["parameters"].items()
        for part, array in entries.items()
        if isinstance(array, np.ndarray)
    }
    got = safetensors.numpy.load_file(tmp_path / "state")
    assert got.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


@pytest.mark.posix
@pytest.mark.parametrize("make", ["mkfifo", "mkdir"])
@pytest.mark.parametrize("name", ["special", "link"])
def test_only_a_regular_file_is_replaced_or_read(run, make, name, tmp_path):
    getattr(os, make)(special := tmp_path / "special")
    (tmp_path / "link").symlink_to(special)
    before = special.stat()
    for use in (run.optimizer.save, run.optimizer.load):
        with pytest.raises(OSError, match=r"not a regular file|Is a directory"):
            use(tmp_path / name)
    assert os.path.samestat(special.stat(), before)
    assert sorted(os.listdir(tmp_path)) == ["link", "special"]


@pytest.mark.parametrize("name", ["absent/", "absent/state"])
def test_a_missing_folder_is_an_error(run, name, tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        run.optimizer.save(path := f"{tmp_path}/{name}")
    assert (caught.value.filename, os.listdir(tmp_path)) == (path, [])


@pytest.mark.parametrize("name", ["x" * 240, "x" * 255, "🙂" * 63], ids=["240", "255", "wide"])
def test_a_long_name_is_saved(run, name, tmp_path):
    run.optimizer.save(tmp_path / name)
    assert (steps_in(tmp_path / name), os.listdir(tmp_path)) == (1, [name])


@pytest.mark.posix
def test_a_link_is_followed_even_before_its_target_exists(run, tmp_path):
    (link := tmp_path / "latest").symlink_to("state")
    for step in (1, 2):
        run.optimizer.save(link)
        assert link.is_symlink() and steps_in(tmp_path / "state") == step
        run.step()


@pytest.mark.posix
def test_a_new_file_obeys_the_umask_and_an_old_one_keeps_its_mode(run, tmp_path):
    path, umask = tmp_path / "state", os.umask(0o027)
    try:
        run.optimizer.save(path)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        for mode in (0o600, 0o664, 0o444):
            path.chmod(mode)
            run.optimizer.save(path)
            assert stat.S_IMODE(path.stat().st_mode) == mode
    finally:
        os.umask(umask)


def test_the_null_device_is_refused(run):
    with pytest.raises(OSError, match="not a regular file"):
        run.optimizer.save(os.devnull)


def test_a_file_is_released_by_a_load_even_if_that_fails(run, tmp_path):
    """Windows cannot replace a file that is still mapped."""
    run.optimizer.save(path := tmp_path / "state")
    run.optimizer.load(path)
    run.optimizer.save(path)
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(ss.CheckpointError) as caught:  # It keeps the load's frames alive.
        run.optimizer.load(path)
    run.optimizer.save(path)
    assert steps_in(path) == 1 and caught.match("corrupt")


@pytest.mark.parametrize("obstacle", ["read-only", "open"])
def test_a_protected_file_is_replaced_or_on_windows_kept_whole(run, obstacle, tmp_path):
    run.optimizer.save(path := tmp_path / "state")
    run.step()
    is_refused = os.name == "nt"
    with contextlib.ExitStack() as stack:
        path.chmod(0o444) if obstacle == "read-only" else stack.enter_context(path.open("rb"))
        if is_refused:
            stack.enter_context(pytest.raises(PermissionError, match="could not save"))
        run.optimizer.save(path)
    assert (steps_in(path), os.listdir(tmp_path)) == (1 if is_refused else 2, ["state"])


@pytest.mark.parametrize("room", [0, 300, 770, "sync"])
def test_a_full_disk_gives_enospc_and_leaves_the_old_file(run, room, tmp_path, monkeypatch):
    """The arrays take 768 bytes, and the header is written after them."""

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    class Filling(io.FileIO):
        free = room

        def write(self, data):
            count = super().write(data[: self.free]) if self.free else fail()
            self.free -= count
            return count

    run.optimizer.save(path := tmp_path / "state")
    run.step()
    with monkeypatch.context() as patch, pytest.raises(OSError) as caught:
        patch.setattr(*((os, "fsync", fail) if room == "sync" else (io, "FileIO", Filling)))
        run.optimizer.save(path)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert (steps_in(path), os.listdir(tmp_path)) == (1, ["state"])
