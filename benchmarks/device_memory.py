"""The device's peak memory in a fine-tune of SmolLM2, with each optimizer and each of our ways.

The device is the tests' second device, which computes on the CPU and counts each byte it allocates.
"""

import argparse
import functools
import pydoc_data.topics
import sys

import bitsandbytes.optim as bnb
import torchao.optim as ao
from common import ROOT, save

sys.path.insert(0, str(ROOT / "tests" / "support"))

import peak_memory
import second_device
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from slimstep.cli.estimate.ways import WAYS
from slimstep.cli.table import table

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: One for a first step, and two that the second accumulates.
MICRO_BATCHES = 3


def lend_bitsandbytes_its_cpu_kernel():
    """It has no 8-bit step for this device, so run the CPU's on copies."""
    name = "bitsandbytes::optimizer_update_8bit_blockwise"

    @torch.library.register_kernel(name, second_device.DEVICE)
    def update(*arguments):
        copies = [it.cpu() if isinstance(it, torch.Tensor) else it for it in arguments]
        torch.ops.bitsandbytes.optimizer_update_8bit_blockwise(*copies)
        for it, copy in zip(arguments, copies):
            if isinstance(it, torch.Tensor):
                it.copy_(copy)


def with_class(cls, model):
    return cls(model.to(second_device.DEVICE).parameters(), 1e-5)


#: By name, a function that puts a model in its place and returns its optimizer.
OPTIMIZERS = {
    "torch AdamW": functools.partial(peak_memory.prepare, **WAYS[0].options),
    "bitsandbytes AdamW8bit": functools.partial(with_class, bnb.AdamW8bit),
    "torchao AdamW8bit": functools.partial(with_class, ao.AdamW8bit),
    "torchao AdamW4bit": functools.partial(with_class, ao.AdamW4bit),
    **{
        f"slimstep {it}": functools.partial(peak_memory.prepare, **it.options)
        for it in WAYS[1:]
        if it.offload != "disk"  # It leaves the same on the device as "cpu" does.
    },
}


def measure(name, tokens, layers):
    """The bytes of the device that training takes."""
    before = peak_memory.live_bytes()
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16, use_kernels=False)
    del model.model.layers[layers:]
    model.activation_checkpointing_enable()
    with torch.compiler.set_stance("force_eager"):  # torchao would compile its step.
        sizes = peak_memory.train(model, OPTIMIZERS[name](model), tokens)
    return {key: size - before for key, size in sizes.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=256, help="tokens in a micro-batch")
    parser.add_argument("--layers", type=int, default=30, help="fewer, for a quick trial")
    parser.add_argument("--only", nargs="+", choices=OPTIMIZERS, metavar="NAME")
    options = parser.parse_args()
    second_device.install()
    lend_bitsandbytes_its_cpu_kernel()
    text = " ".join(pydoc_data.topics.topics["types"].split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text * 8, verbose=False).input_ids)
    tokens = tokens[: MICRO_BATCHES * options.length].view(MICRO_BATCHES, 1, -1)
    results = {}
    for name in options.only or OPTIMIZERS:
        results[name] = measure(name, tokens, options.layers)
        print(name, results[name], file=sys.stderr, flush=True)
    keys = {"kept": "between micro-batches", "passes": "peak", "step": "peak in the step"}
    rows = [(name, *(f"{it[key] / 1e6:,.0f}" for key in keys)) for name, it in results.items()]
    print(table(("MB on the device", *keys.values()), rows))
    if not options.only and options.layers == parser.get_default("layers"):
        save("device_memory", {"length": options.length, "bytes": results})


if __name__ == "__main__":
    main()
