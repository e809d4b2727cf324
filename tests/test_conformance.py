"""Every backend that runs here conforms, and the suite catches backends that do not."""

import json
import shutil
import subprocess

import pytest

CONFORM = ("-m", "slimstep", "conformance")
SHORT = "not long and (not test_step or adamw)"


def test_numpy_in_full(python, tmp_path):
    output = python(
        *CONFORM,
        "--backend",
        "numpy",
        "--device",
        "cpu",
        "--json",
        "report.json",
        OMP_NUM_THREADS="2",
    )
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["ok"] and "numpy on cpu:0: conforms" in output
    assert report["capabilities"]["rules"]["passed"] > 300
    assert not any(counts["skipped"] for counts in report["capabilities"].values())


@pytest.mark.parametrize(
    ("backend", "plugin", "selection"),
    [
        ("cuda-on-host", "host_gpu:CUDA", "not long"),
        ("metal-on-host", "host_gpu:METAL", "not long"),
        ("torch", None, SHORT),
        ("portable", None, "not long"),
        ("jax", None, "adamw-int8 or replicas or transfers or stable_id or decay_comes and int4"),
    ],
)
def test_backend(python, backend, plugin, selection):
    output = python(
        *CONFORM, "--backend", backend, "--quick", "-k", selection, plugins=[plugin] * bool(plugin)
    )
    assert ": conforms" in output


@pytest.mark.parametrize("device", range(5))
def test_every_strict_device(python, device):
    selection = "adamw and float32 or replicas or stable_id or come_back and odd or norms and 3e or by_value"
    output = python(
        *CONFORM,
        "--backend=array_api_strict",
        f"--device=array_api_strict:{device}",
        "-k",
        selection,
    )
    assert f"array_api_strict:{device}: conforms" in output


@pytest.mark.parametrize(
    ("fault", "caught_by"),
    [
        ("decay_after_the_update", "test_decay_comes_before_the_update[fp32]"),
        ("rounding_to_nearest", "test_the_second_moment_decays[int4]"),
        ("rounding_to_nearest", "test_updates_below_one_unit_add_up[bfloat16]"),
        ("dropped_tail_block", "test_ragged_sizes_stay_inside_their_buffers[int8-64]"),
        ("ignored_strides", "test_strided_arrays_are_updated_in_place[transposed-param]"),
        ("unstable_device_id", "test_a_device_has_one_stable_id"),
        ("silent_fallback", "test_step[adamw-int8-float32]"),
        ("gpu_lanes_overlap", "test_step[adamw-fp32-float32]"),
    ],
)
def test_a_planted_fault_is_caught(python, tmp_path, fault, caught_by):
    arguments = ("--backend=faulty", "--json=report.json", "-k", caught_by)
    assert "FAILED" in python(*CONFORM, *arguments, plugins=["faulty"], FAULT=fault, status=1)
    (result,) = json.loads((tmp_path / "report.json").read_text())["tests"].values()
    assert result["outcome"] == "failed"
    assert "assert" in result["reason"].lower()


def test_gpu_source_under_sanitizers(python):
    runtime = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    sanitized = {
        "LD_PRELOAD": " ".join(runtime),
        "ASAN_OPTIONS": "detect_leaks=0:exitcode=42:log_path=asan",
        "HOST_GPU_FLAGS": "-fsanitize=address,undefined -fno-sanitize-recover=all",
    }
    selection = (
        "adamw-int4-bfloat16 or adamw-int8-float32 or ragged and int4 or by_value and float32"
    )
    for backend, plugin in (
        ("cuda-on-numpy", "host_gpu:CUDA_NUMPY"),
        ("metal-on-host", "host_gpu:METAL"),
    ):
        assert ": conforms" in python(
            *CONFORM, "--backend", backend, "-k", selection, plugins=[plugin], **sanitized
        )
    arguments = ("--backend=faulty", "-k", "adamw-fp32-float32")
    python(*CONFORM, *arguments, plugins=["faulty"], FAULT="gpu_overrun", status=42, **sanitized)


def test_a_missing_device_or_an_empty_run_fails(python):
    assert "no device cuda:7" in python(*CONFORM, "--backend=numpy", "--device=cuda:7", status=2)
    assert "unknown backend 'nope'" in python(*CONFORM, "--backend=nope", status=2)
    assert "NOTHING WAS TESTED" in python(*CONFORM, "-k", "no_such_test", status=1)
    only_skips = ("--backend=array_api_strict", "-k", "adamw-int8-bfloat16")
    assert "NOTHING WAS TESTED" in python(*CONFORM, *only_skips, status=1)


def test_the_example_backend_installs_and_conforms(python, root, tmp_path):
    shutil.copytree(root / "examples" / "backend", tmp_path / "package")
    python(
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
        "--target=site",
        "./package",
    )
    code = (
        "import array_api_strict as xp, slimstep; o = slimstep.AdamW();"
        "o.step(xp.ones(3), xp.ones(3)); print(o.last_step)"
    )
    assert "backend='strict', fused=True" in python("-c", code)
    assert "strict:1: conforms" in python(
        *CONFORM, "--backend=strict", "--device=strict:1", "--quick", "-k", SHORT
    )


def test_a_rule_of_ones_own_conforms(python, root):
    output = python(
        *CONFORM, "--rule=own_rule:ADABELIEF", "--quick", PYTHONPATH=str(root / "examples")
    )
    assert "6 passed" in output
