"""The command `slimstep conformance`: its flags, and that it catches backends that do not conform.

The backends themselves are checked in this process, by support/conformance_runs.py.
"""

import json
import re
import shutil
import subprocess

import conformance_runs
import pytest

from slimstep.conformance.subject import DTYPES, FORMATS
from slimstep.conformance.test_rules import CASES

CONFORM = ("-m", "slimstep", "conformance")
SAMPLED = ("numpy", "portable", "cuda-on-host", "metal-on-host")
SHORT = "not long and (not test_step or adamw)"


def test_the_command_reports_by_capability(python, tmp_path):
    flags = ("--backend", "numpy", "--device", "cpu", "--json", "report.json", "--quick")
    output = python(*CONFORM, *flags, "-k", "test_step and adamw or stable_id")
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["ok"] and "numpy on cpu:0: conforms" in output
    assert report["capabilities"]["rules"] == {"passed": 7, "failed": 0, "skipped": 0}
    assert report["capabilities"]["devices"] == {"passed": 1, "failed": 0, "skipped": 0}


def test_every_backend_takes_part_in_this_process(python, root):
    """A selection that matched nothing, or a file that was not collected, would pass silently."""
    output = python(
        "-m", "pytest", root / "conformance", "--collect-only", "-q", "-pno:cacheprovider"
    )
    for run in conformance_runs.RUNS:
        assert f"::test_step[{run}-adamw-" in output
    for path in (root / "conformance").glob("test_*.py"):
        assert f"{path.name}::" in output
    for run in SAMPLED:
        cells = re.findall(rf"::test_step\[{run}-(\w+)-(\w+)-(\w+)\]", output)
        assert {case for case, format, _ in cells if format == "int8"} == set(CASES)
        assert {case for case, format, _ in cells if "int" not in format} == set(CASES)
        assert {format for _, format, _ in cells} == {*FORMATS, "sparse"}
        assert {dtype for *_, dtype in cells} | {"float64"} == set(DTYPES)


def test_one_conformance_test_can_be_rerun_by_its_id(python, root):
    test = root / "conformance" / "test_rules.py::test_step[numpy-adamw-int8-float32]"
    assert "1 passed" in python("-m", "pytest", test, "-pno:cacheprovider")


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
    """AddressSanitizer also hides NVRTC's folder from `dlopen`, as Windows does."""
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
        " or decoded_copy and AdamW-int4 and not bf16"
    )
    for backend, plugin in (
        ("cuda-on-numpy", "host_gpu:CUDA_NUMPY"),
        ("metal-on-host", "host_gpu:METAL"),
    ):
        assert ": conforms" in python(
            *CONFORM, "--backend", backend, "-k", selection, plugins=[plugin], **sanitized
        )
    arguments = ("--backend=faulty", "-k", "adamw-fp32-float32")
    assert "out of bounds" in python(
        *CONFORM, *arguments, plugins=["faulty"], FAULT="gpu_overrun", status=1, **sanitized
    )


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
    assert "7 passed" in output
