"""The cache of compiled CUDA kernels, and the choice of architecture."""

import errno
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cuda.bindings import nvrtc as nvrtc_bindings

from slimstep.backends import Unavailable
from slimstep.backends.gpu.cuda import cache, nvrtc

pytestmark = pytest.mark.slow

TEXT = 'extern "C" __global__ void k(int* x) { *x = 1; }'
#: The architectures of CUDA 12.8's NVRTC.
CUDA_12_8 = [50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SLIMSTEP_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def test_a_kernel_is_compiled_once_for_each_source_architecture_and_compiler(monkeypatch):
    compiled, compile = [], nvrtc.compile_cubin
    monkeypatch.setattr(
        nvrtc, "compile_cubin", lambda *args: compiled.append(args) or compile(*args)
    )
    builds = [(TEXT, 80), (TEXT, 90), (TEXT.replace("1", "2"), 80)]
    images = [nvrtc.compile_for_device(*build) for build in builds * 2]
    assert images[:3] == images[3:] and len(set(images)) == len(compiled) == 3
    status, major, minor = nvrtc_bindings.nvrtcVersion()
    monkeypatch.setattr(nvrtc_bindings, "nvrtcVersion", lambda: (status, major, minor + 1))
    nvrtc.compile_for_device(TEXT, 80)
    assert len(compiled) == 4


@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME is Linux's")
def test_the_default_is_the_users_cache_directory(monkeypatch, tmp_path):
    monkeypatch.delenv("SLIMSTEP_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    cache.load_or_build("key", lambda: b"image")
    assert len(list(tmp_path.glob("slimstep/kernels/*"))) == 1


@pytest.mark.parametrize("damage", ["emptied", "truncated", "altered", "swapped"])
def test_a_corrupt_entry_is_replaced(folder, damage):
    cache.load_or_build("other key", lambda: b"other image")
    (other,) = folder.iterdir()
    cache.load_or_build("key", lambda: b"image")
    (entry,) = set(folder.iterdir()) - {other}
    stored = entry.read_bytes()
    damaged = {
        "emptied": b"",
        "truncated": stored[:-1],
        "altered": stored[:-1] + b"?",
        "swapped": other.read_bytes(),
    }
    entry.write_bytes(damaged[damage])
    assert cache.load_or_build("key", lambda: b"rebuilt") == b"rebuilt"
    assert cache.load_or_build("key", pytest.fail) == b"rebuilt"


@pytest.mark.parametrize("call", ["mkdir", "write_bytes", "replace"])
def test_a_read_only_cache_is_still_read(folder, monkeypatch, call):
    """The error is planted, since permissions would not stop root."""

    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    cache.load_or_build("old", lambda: b"old image")
    monkeypatch.setattr(Path, call, refuse)
    assert cache.load_or_build("old", pytest.fail) == b"old image"
    assert cache.load_or_build("new", lambda: b"new image") == b"new image"
    assert len(list(folder.iterdir())) == 1


def test_a_file_in_place_of_the_cache_does_no_harm(folder):
    folder.parent.write_text("not a directory")
    assert nvrtc.compile_for_device(TEXT, 80).startswith(b"\x7fELF")


def test_two_writers_fill_one_entry(folder, monkeypatch):
    """Both have written before either renames. They share only the files, as processes do."""
    barrier, replace = threading.Barrier(2, timeout=60), Path.replace

    def replace_together(partial, path):
        assert not path.exists()
        barrier.wait()
        replace(partial, path)

    monkeypatch.setattr(Path, "replace", replace_together)
    images = [b"first" * 10_000, b"second" * 20_000]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda x: cache.load_or_build("key", lambda: x), images)) == images
    assert cache.load_or_build("key", pytest.fail) in images
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(
    ("capability", "expected"),
    [(89, "sm_89"), (103, "sm_100"), (121, "sm_120"), (110, "compute_100"), (130, "compute_120")],
)
def test_a_card_gets_an_architecture_that_it_can_run(monkeypatch, capability, expected):
    success = nvrtc_bindings.nvrtcResult.NVRTC_SUCCESS
    monkeypatch.setattr(nvrtc_bindings, "nvrtcGetSupportedArchs", lambda: (success, CUDA_12_8))
    image = nvrtc.compile_for_device(TEXT, capability)
    assert image == nvrtc.compile_cubin(TEXT, expected).image
    if expected.startswith("compute"):
        assert f".target {expected.replace('compute', 'sm')}\n".encode() in image
        assert image.endswith(b"\0")  # The driver reads PTX as a C string.
    else:
        assert image.startswith(b"\x7fELF")


def test_a_card_older_than_nvrtc_is_a_reason_to_fall_back():
    with pytest.raises(Unavailable, match="and later, not sm_35"):
        nvrtc.compile_for_device(TEXT, 35)


def test_nvrtcs_own_cache_is_off(monkeypatch):
    """What comes from that cache has no report of spills, so a kernel that spills would be kept."""
    given, compile = [], nvrtc_bindings.nvrtcCompileProgram
    monkeypatch.setattr(
        nvrtc_bindings, "nvrtcCompileProgram", lambda *it: given.extend(it[2]) or compile(*it)
    )
    assert "0 bytes spill" in nvrtc.compile_cubin(TEXT, "sm_80").log and b"--no-cache" in given
