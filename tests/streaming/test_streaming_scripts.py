"""The example, and the GPU benchmark rehearsed at a tiny size."""

import re
import runpy

import pytest
import streamed_models as models
import transformers
from second_device import DEVICE

pytestmark = pytest.mark.second_device


@pytest.fixture
def run(root, monkeypatch, capsys):
    def run(script, *arguments):
        monkeypatch.syspath_prepend((root / script).parent)
        monkeypatch.setattr("sys.argv", [script, *map(str, arguments), f"--device={DEVICE}"])
        runpy.run_path(str(root / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_the_example_trains_and_saves(run, tmp_path):
    (before := models.llama(vocab_size=384, num_hidden_layers=1).bfloat16()).save_pretrained(
        tmp_path
    )
    transformers.ByT5Tokenizer().save_pretrained(tmp_path)
    (text := tmp_path / "text.txt").write_text("Größe zählt nicht.\r\n" * 5, "utf-8-sig")
    options = "--steps=2", "--length=8", "--offload=disk", "--save", tmp_path / "tuned"
    assert "step 2: loss 5." in run("examples/stream_finetune.py", tmp_path, text, *options)
    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert 0 < (after.lm_head.weight - before.lm_head.weight).abs().max() < 1e-3


@pytest.mark.parametrize(("part", "runs"), [("1b", 3), ("14b", 1)])
def test_the_gpu_benchmark(run, monkeypatch, part, runs):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sizes = "--model=tiny", "--tokens=4", "--steps=1", "--micro-batches=1"
    output = run("benchmarks/gpu_streaming.py", part, *sizes)
    assert len(re.findall(r"\d tokens a second", output)) == runs
    assert output.count("; target") == runs - 1
