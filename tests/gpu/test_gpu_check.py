"""`make gpu-check`, rehearsed without a GPU."""

import runpy
from types import SimpleNamespace

import pytest

from slimstep import DeviceId

pytestmark = pytest.mark.slow


@pytest.fixture
def gpu_check(root):
    return SimpleNamespace(**runpy.run_path(root / "benchmarks" / "gpu_check.py"))


def test_the_report_grows_as_parts_end_and_names_each_outcome(gpu_check, tmp_path):
    path = tmp_path / "report.md"
    programs = {
        "good": "print('fine')",
        "bad": "raise SystemExit('broken')",
        "reader": f"assert 'bad: FAILED' in open({str(path)!r}).read()",
        "stuck": "import time; print('so far'); time.sleep(600)",
        "late": "print('never')",
    }
    report = gpu_check.Report(path)
    parts = [gpu_check.Part(name, ["-S", "-c", text]) for name, text in programs.items()]
    report.run(parts[:3], 1, 600)
    report.run(parts[3:], 1, 3)
    assert report.outcomes[:4] == ["passed", "FAILED", "passed", "TIMED OUT"]
    assert report.outcomes[4].startswith("NOT RUN")
    assert all(text in path.read_text() for text in ("fine", "broken", "so far"))


@pytest.mark.parametrize("backend", ["torch", "cupy"])
def test_the_parts_take_each_conformance_test_once(gpu_check, python, backend):
    program = f"""if True:
        import types, slimstep
        from slimstep.conformance import plugin
        device = slimstep.DeviceId("cuda")
        plugin.Subject = lambda *_: types.SimpleNamespace(name={backend!r}, device=device)
        for selection in ["", *{gpu_check.ADAMW + gpu_check.selections(backend, DeviceId("cuda"))}]:
            print("SELECTION")
            plugin.run({backend!r}, arguments=["--collect-only", "-k", selection])
    """
    whole, *parts = (
        [line for line in text.splitlines() if "::" in line]
        for text in python("-c", program).split("SELECTION")[1:]
    )
    assert all(parts) and sorted(test for part in parts for test in part) == sorted(whole)
    assert any("test_cuda.py" in test for test in whole)
    assert any("with_torch" in test for test in whole) == (backend == "torch")


def test_the_timings_and_training_runs_work_at_a_small_size(python, root):
    """They share a process, which spares the imports."""
    program = f"""if True:
        import runpy, sys
        sys.path.insert(0, folder := {str(root / "benchmarks")!r})
        for command in (
            "gpu_timing.py --rounds=1 --shrink=20000",
            "gpu_offload.py link --shrink=4096",
            "gpu_offload.py 7b --shrink=128",
            "gpu_train.py --steps=20",
        ):
            sys.argv = [*command.split(), "--device=cpu"]
            runpy.run_path(f"{{folder}}/{{sys.argv[0]}}", run_name="__main__")
    """
    output = python("-c", program)
    assert output.count("× torch") == 7 and "448 LoRA" in output and "of a copy's" in output
    assert all(text in output for text in ("of the link's", "losses", "held-out loss after 20"))


def test_no_gpu_is_a_failure(python, root, tmp_path):
    output = python(root / "benchmarks" / "gpu_check.py", status=1, CUDA_VISIBLE_DEVICES="")
    report = (tmp_path / "gpu-report.md").read_text()
    assert (
        "nothing was checked" in output and "nothing was checked" in report and "torch 2" in report
    )


def test_adamw_is_checked_first_and_then_timed(gpu_check):
    gpus = [("torch", DeviceId("cuda")), ("triton", DeviceId("cuda"))]
    first, second, third, last = (
        [part.name for part in parts(gpus)] for parts, *_ in gpu_check.STAGES
    )
    assert "torch conformance: test_step[adamw-int8-" in first and second == ["torch timing"]
    assert "triton conformance: test_step[adamw-int8-" in third and "Triton timing" in last


def test_jax_is_timed_where_it_has_a_gpu_plugin(gpu_check, monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: [])
    assert not list(gpu_check.timings([]))
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: ["xla_cuda13"])
    ((_, arguments),) = gpu_check.timings([])
    monkeypatch.undo()  # JAX looks for its plugins too.
    small = ["--platform=cpu", "--layers=1", "--width=16", "--rounds=1", "--formats=int8"]
    monkeypatch.setattr("sys.argv", [*arguments, *small])
    runpy.run_path(arguments[0], run_name="__main__")
    assert "a training step, × optax's time" in capsys.readouterr().out
