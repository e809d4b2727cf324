"""`slimstep estimate` beside the peak that real models take on the tests' second device."""

import argparse
import contextlib
import io
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "support"))

import peak_memory
import second_device
import torch
import transformers

from slimstep import cli
from slimstep.cli.table import table

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [SMOLLM2, "distilbert/distilgpt2", "google-t5/t5-small"]
WAYS = {
    "torch's AdamW": {"optimizer": "torch.optim.AdamW"},
    "streamed": {"optimizer": "AdamW8bit", "gradients": "int8", "stream": True},
}


def estimated(name, length):
    """The device's bytes for each of the ways, by its name."""
    with contextlib.redirect_stdout(output := io.StringIO()):
        cli.main(["estimate", name, "--dtype", "bfloat16", "--length", str(length), "--json"])
    ways = json.loads(output.getvalue())["ways"]
    return {key: it["device"] for key in WAYS for it in ways if it["options"] == WAYS[key]}


def load(name):
    cls = getattr(transformers, transformers.AutoConfig.from_pretrained(name).architectures[0])
    return cls.from_pretrained(name, dtype=torch.bfloat16, use_kernels=False)


def in_a_loop(name, way, length):
    """The peak of two accumulated micro-batches, after a first step."""
    before, model = peak_memory.live_bytes(), load(name)
    model.activation_checkpointing_enable()
    optimizer = peak_memory.prepare(model, **WAYS[way])
    tokens = torch.randint(100, 30_000, (3, 1, length))
    return peak_memory.train(model, optimizer, tokens)["passes"] - before


def under_sft_trainer(name, length):
    """The peak of two steps of two micro-batches, with torch's AdamW and TRL's own chunked loss."""
    import datasets
    import trl

    before, model = peak_memory.live_bytes(), load(name)
    rows = datasets.Dataset.from_dict({"input_ids": torch.randint(100, 30_000, (4, length))})
    with tempfile.TemporaryDirectory() as folder, peak_memory.gpu_kernels():
        arguments = trl.SFTConfig(
            folder, max_steps=2, per_device_train_batch_size=1, gradient_accumulation_steps=2,
            max_length=length, bf16=False, report_to=[], save_strategy="no",
        )  # fmt: skip
        trainer = trl.SFTTrainer(model, arguments, train_dataset=rows)
        second_device.reset_counts()
        trainer.train()
    return second_device.counts().peak - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=256, help="tokens in a micro-batch")
    parser.add_argument("--sft", action="store_true", help="only SmolLM2, under TRL's SFTTrainer")
    options = parser.parse_args()
    second_device.install()
    rows, length = [], options.length

    def add(name, way, estimate, peak):
        rows.append(
            (
                name,
                way,
                f"{estimate / 1e6:,.0f}",
                f"{peak / 1e6:,.0f}",
                f"{estimate / peak - 1:+.1%}",
            )
        )
        print(*rows[-1], file=sys.stderr, flush=True)

    if options.sft:
        estimate = estimated(SMOLLM2, length)["torch's AdamW"]
        add(SMOLLM2, "SFTTrainer", estimate, under_sft_trainer(SMOLLM2, length))
    else:
        for name in MODELS:
            for way, estimate in estimated(name, length).items():
                add(name, way, estimate, in_a_loop(name, way, length))
    print(table(("model", "way", "estimate, MB", "measured, MB", "error"), rows))


if __name__ == "__main__":
    main()
