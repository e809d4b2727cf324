"""Measures the memory that saving and resuming an optimizer add to its state, through each door.

The figure is the peak of the process's anonymous memory, sampled every millisecond (Linux only).
A resume includes the first step. State on disk is not anonymous memory, so there all of it is added.
"""

import argparse
import contextlib
import ctypes
import gc
import logging
import tempfile
import threading
from pathlib import Path

import accelerate
import lightning
import torch
import transformers

import slimstep.optim as so
from slimstep.integrations.transformers import configure

M_MMAP_THRESHOLD = -3


def anonymous_bytes():
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * 4096


@contextlib.contextmanager
def peak(results, name, expected=0):
    """Record the most memory that the block adds, less the `expected` bytes of a loaded state."""
    gc.collect()
    start, done = anonymous_bytes(), threading.Event()
    samples = [start]

    def sample():
        while not done.wait(0.001):
            samples.append(anonymous_bytes())

    (thread := threading.Thread(target=sample)).start()
    try:
        yield
    finally:
        done.set(), thread.join()
        results[name] = max(*samples, anonymous_bytes()) - start - expected


def measure(layers, width, offload, folder):
    params = [torch.zeros(width, width, dtype=torch.bfloat16) for _ in range(layers)]
    model, results = torch.nn.ParameterList(params), {}
    grad = torch.randn(width, width).bfloat16()

    def stepped(optimizer):
        for param in model:
            param.grad = grad
        optimizer.step()
        return optimizer

    def new():
        return so.AdamW4bit(model.parameters(), offload=offload)

    first = stepped(new())
    size, path = first.memory_usage(), folder / "optimizer.pt"
    state = 0 if offload == "disk" else size
    with peak(results, "save"):
        first.save(folder / "state")
    with peak(results, "torch.save"):
        torch.save(first.state_dict(), path)
    with peak(results, "load", state):
        (optimizer := new()).load(folder / "state"), stepped(optimizer)
    for mmap in False, True:
        del optimizer
        with peak(results, f"torch.load(mmap={mmap})", state):
            (optimizer := new()).load_state_dict(torch.load(path, mmap=mmap)), stepped(optimizer)
    del optimizer

    (accelerator := accelerate.Accelerator(cpu=True)).prepare(first)
    with peak(results, "Accelerate save_state"):
        accelerator.save_state(folder / "accelerate")
    for mmap in False, True:
        optimizer = (accelerator := accelerate.Accelerator(cpu=True)).prepare(new())
        with peak(results, f"Accelerate load_state, mmap={mmap}", state):
            accelerator.load_state(folder / "accelerate", load_kwargs={"mmap": mmap})
            stepped(optimizer)

    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
    trainers = [transformers.Trainer(model, arguments) for _ in "ab"]
    for trainer in trainers:
        configure(trainer, "AdamW4bit", offload=offload)
        trainer.create_optimizer_and_scheduler(10)
        trainer._slimstep_run = True  # As during `train()`.
    stepped(trainers[0].optimizer)
    with peak(results, "Trainer save"):
        trainers[0]._save_optimizer_and_scheduler(folder)
    with peak(results, "Trainer resume", state):
        trainers[1]._load_optimizer_and_scheduler(folder), stepped(trainers[1].optimizer)

    io, path = lightning.pytorch.plugins.TorchCheckpointIO(), folder / "lightning.ckpt"
    with peak(results, "Lightning save"):
        io.save_checkpoint({"optimizer": first.state_dict()}, path)
    with peak(results, "Lightning resume", state):
        optimizer = new()
        optimizer.load_state_dict(io.load_checkpoint(path)["optimizer"]), stepped(optimizer)
    return size, results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--width", type=int, default=2048)
    arguments, columns = parser.parse_args(), []
    logging.disable(logging.WARNING)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)  # So that freed tensors leave the process.
    with tempfile.TemporaryDirectory() as folder:
        measure(1, 256, "disk", Path(folder))  # Imports and compilation are not counted.
        for offload in None, "cpu", "disk":
            size, results = measure(arguments.layers, arguments.width, offload, Path(folder))
            columns.append(results)
    print(f"AdamW4bit: {size / 1e6:.0f} MB of state in {arguments.layers} tensors. MB added:\n")
    print('| Door | In memory | `offload="cpu"` | `offload="disk"` |\n|---|---|---|---|')
    for name in columns[0]:
        print("|", name, "|", " | ".join(f"{max(it[name], 0) / 1e6:.0f}" for it in columns), "|")


if __name__ == "__main__":
    main()
