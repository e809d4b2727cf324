"""The commands that have no test beside their subject."""

import json

import pytest

from slimstep.backends.gpu.cuda import nvrtc
from slimstep.cli import main, workloads


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--target cpu", "define void @run"),
        ("--assembly --optimizer sgd --momentum 0.9 --nesterov", "run:"),
        ("--target metal --state int4 --dtype bfloat16", "kernel void slimstep_kernel"),
        ("--target metal --utility norm", "simd_shuffle_xor"),
        ("--target triton --optimizer adafactor", "def run_blocks("),
    ],
)
def test_kernel(arguments, expected, capsys):
    assert main(["kernel", *arguments.split()]) == 0
    assert expected in capsys.readouterr().out


@pytest.mark.slow
def test_printed_cuda_compiles_as_it_stands(capsys):
    main(["kernel", "--optimizer", "adamw", "--state", "int8", "--target", "cuda"])
    assert "slimstep_kernel" in nvrtc.compile_cubin(capsys.readouterr().out, "sm_80").log


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernel --optimizer nope", "unknown optimizer 'nope'"),
        ("kernel --optimizer lion --amsgrad", "lion has no option amsgrad"),
        ("kernel --target metal --dtype float64", "Metal has no float64"),
        ("bench --device cuda:9", "no device cuda:9"),
        ("bench --store --backend numpy", "--store times torch tensors on the CPU"),
        ("conformance --rule math:pi", "neither a Rule"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    assert main(arguments.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_bench_reports_each_contender(backend, tmp_path, monkeypatch):
    assert (len(workloads.gpt2()), workloads.count(workloads.gpt2())) == (148, 124_439_808)
    monkeypatch.setitem(workloads.MODELS, "small", lambda: [(64, 256)])
    arguments = [
        "--model=small",
        f"--backend={backend}",
        "--rounds=1",
        "--no-peers",
        f"--json={tmp_path}/out",
    ]
    assert main(["bench", *arguments]) == 0
    results = json.loads((tmp_path / "out").read_text())
    sizes = {name: round(result["bytes"], 2) for name, result in results.items()}
    assert sizes == {
        "torch fused float32": 8, "slimstep fp32": 8, "slimstep int8": 2.05, "slimstep int4": 1.09,
        "slimstep int2": 0.84,
        "plain pass": 2,
    }  # fmt: skip


@pytest.mark.slow
def test_bench_of_the_store_times_steps_that_move_the_weights(tmp_path, monkeypatch):
    import torch

    from slimstep.cli.bench_store import store_steps

    monkeypatch.setitem(workloads.MODELS, "small", lambda: [(64, 256)])
    flags = ["--store", "--model=small", "--rounds=1", "--no-peers", f"--json={tmp_path}/out"]
    assert main(["bench", *flags]) == 0
    results = json.loads((tmp_path / "out").read_text())
    assert results["torch fused float32"]["ratio"] == 1 and len(results) == 7
    # `bfloat16()` copies nothing here, so the steps move this very tensor.
    weight = torch.zeros(64, 256, dtype=torch.bfloat16, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    for name, it in 2 * list(store_steps([weight])):
        before = weight.detach().clone()
        it.prepare(), it.step()
        assert torch.equal(weight, before) == name.startswith("adding")
