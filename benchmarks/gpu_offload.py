"""Offload on a GPU: both paths of a step beside the link's bandwidth, or a 7B model within 24 GB."""

import argparse
import contextlib
import os
import sys
from unittest import mock

import torch
from fit_model import trainer
from gpu_timing import verdict

import slimstep.optim
from slimstep.cli.timing import interleaved

LINK_TARGET, CARD_BYTES = 0.7, 24e9
#: The values of SLIMSTEP_OFFLOAD. Each has an optimizer, and they pin 6 GB in all.
PATHS = {"in place": "in_place", "with copies": "copy", "as chosen": ""}


def time_link(device, shrink):
    """The state crosses the link once each way, so the baseline copies as much both ways at once."""
    params = [
        torch.zeros((1 << 25) // shrink, dtype=torch.bfloat16, device=device) for _ in range(30)
    ]
    for param in params:
        param.grad = torch.randn_like(param)
    steps = {}
    for name, choice in PATHS.items():
        optimizer = slimstep.optim.AdamW8bit(params, offload="cpu")
        with mock.patch.dict(os.environ, SLIMSTEP_OFFLOAD=choice):  # The first step chooses.
            optimizer.step()
        steps[name] = optimizer.step
    size, is_gpu = optimizer.memory_usage(), device.type == "cuda"
    on_host = torch.zeros(2, size, dtype=torch.uint8, pin_memory=is_gpu)
    on_device = torch.zeros(2, size, dtype=torch.uint8, device=device)
    streams = [
        torch.cuda.stream(torch.cuda.Stream()) if is_gpu else contextlib.nullcontext() for _ in "ab"
    ]

    def copy():
        for stream, target, source in zip(
            streams, (on_device[0], on_host[1]), (on_host[0], on_device[1])
        ):
            with stream:
                target.copy_(source, non_blocking=True)

    wait = torch.get_device_module(device).synchronize
    times = interleaved({**steps, "link": copy}, 7, wait)
    shares = {name: times["link"] / times[name] for name in steps}
    print(f"the link carries {size / times['link'] / 1e9:.1f} GB/s each way")
    for name, share in shares.items():
        print(
            f"an offloaded step {name} takes {times[name] * 1e3:.1f} ms: {share:.0%} of the link's rate"
        )
    print(f"target {LINK_TARGET:.0%} as chosen: {verdict(shares['as chosen'] >= LINK_TARGET)}")


def train_7b(device, shrink):
    """It pins 22 GB of the host's memory."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, CARD_BYTES / total))
    width = 8192 // shrink
    optimizer, step = trainer(105, width, 512 // shrink, ("int8", "int8", "cpu"), device)
    losses = [step() for _ in range(3)]
    print(f"{105 * width**2:,} parameters: {optimizer.estimate_memory()}; losses {losses}")
    if device.type == "cuda":
        print(f"the allocator's peak was {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")
    if not (losses[-1] < losses[0] and optimizer.last_step.fused):
        sys.exit("the loss did not fall, or the step was not fused")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("link", "7b"))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divide the sizes by this")
    options = parser.parse_args()
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device.index or 0)
    {"link": time_link, "7b": train_7b}[options.part](options.device, options.shrink)
