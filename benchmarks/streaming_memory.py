"""The memory that a streamed model takes while it trains, is saved and is resumed. Linux only.

The device is the tests' simulated one, whose memory is counted and then taken off the host's.
"""

import argparse
import gc
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import transformers
from language_shapes import SHAPES, random_model, step

import slimstep.optim as so
from slimstep.core.runtime.scratch import default_folder
from slimstep.optim.streaming.plan import MemoryPlan

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import second_device

#: The optimizer, `offload`, the device, and the bytes a parameter that the manual promises.
CASES = {
    "int8": (so.AdamW8bit, None, second_device.DEVICE, 5.06),
    "int4": (so.AdamW4bit, None, second_device.DEVICE, 4.11),
    "disk": (so.AdamW4bit, "disk", "cpu", 0),
}


def anonymous_bytes():
    """This process's memory that no file backs, less the simulated device's."""
    while True:
        live, status = second_device.counts().live, Path("/proc/self/status").read_text()
        if live == second_device.counts().live:
            return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1]) - live


class Peak:
    """The most anonymous memory that a thread has seen, looking every 5 ms."""

    def __init__(self):
        self._bytes = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self):
        while True:
            self._bytes = max(anonymous_bytes(), self._bytes)
            time.sleep(0.005)

    def take(self):
        """The peak since the last call."""
        peak, self._bytes = max(self._bytes, anonymous_bytes()), 0
        return peak


def start(folder, case):
    kind, offload, device, _ = CASES[case]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    model.gradient_checkpointing_enable()
    so.stream(model, device, offload=offload)
    options = {"gradients": "int8", "max_grad_norm": 1.0, "offload": offload}
    return model, kind(model.named_parameters(), 1e-4, **options)


def measure(folder, case, length):
    second_device.install()
    transformers.logging.disable_progress_bar()
    *_, device, promised = CASES[case]
    batches = torch.randint(128, (2, 1, length)).to(device)
    step(*start(folder / "tiny", case), batches)  # The libraries' own memory is there from now on.
    before, peak, counts = anonymous_bytes(), Peak(), second_device.counts()

    model, optimizer = start(folder / "model", case)
    plan, count = MemoryPlan(model), sum(it.numel() for it in model.parameters())
    largest = max(it.nbytes for it in model.parameters())
    print(f"{case}: {count:,} parameters; the process had {before / 1e6:.0f} MB before")

    def report(phase, size):
        extra = (size - before - promised * count) / 1e6
        print(
            f"  {phase}: {(size - before) / count:.3f} bytes a parameter, {promised} + {extra:.0f} MB"
        )

    losses = [step(model, optimizer, batches)]
    second_device.reset_counts()
    losses.append(step(model, optimizer, batches))
    report("between steps", anonymous_bytes())
    report("peak in training", peak.take())
    if device != "cpu":
        bound = 3 * plan.layer_bytes + largest
        print(
            f"  pinned {plan.host_bytes / 1e6:.0f} MB; largest tensor {largest / 1e6:.0f} MB; "
            f"the device's peak {counts.peak / 1e6:.0f} MB, where three blocks and the largest "
            f"tensor are {bound / 1e6:.0f} MB; {counts.uploaded / (2 * count) / len(batches):.2f} "
            "fetches a micro-batch"
        )
    with tempfile.TemporaryDirectory(dir=folder) as saved:
        model.save_pretrained(saved)
        optimizer.save(f"{saved}/optimizer.state")
        report("peak in saving", peak.take())
        del model, optimizer, plan
        gc.collect()  # A resume has no earlier model beside it.
        peak.take()
        model, optimizer = start(saved, case)
        optimizer.load(f"{saved}/optimizer.state")
        losses.append(step(model, optimizer, batches))
        report("peak in resuming, and a step", peak.take())
    print(f"  losses {[round(it, 3) for it in losses]}", flush=True)
    if not losses[-1] < losses[0]:
        sys.exit("the loss did not fall")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="TinyLlama-1.1B")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--length", type=int, default=8, help="tokens in a micro-batch")
    options, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=default_folder()) as folder:
        random_model("tiny").save_pretrained(f"{folder}/tiny")
        random_model(options.model).save_pretrained(f"{folder}/model")
        for case in options.cases:
            # malloc would keep what the simulated device frees, which would count as the host's.
            eager = {} if CASES[case][2] == "cpu" else {"MALLOC_MMAP_THRESHOLD_": "131072"}
            with mock.patch.dict(os.environ, eager), ProcessPoolExecutor(1, spawn) as fresh:
                fresh.submit(measure, Path(folder), case, options.length).result()


if __name__ == "__main__":
    main()
