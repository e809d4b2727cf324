"""Time steps on a GPU, from idle to idle, beside torch, bitsandbytes and FlashOptim."""

import argparse
import functools
import importlib
import math
from typing import NamedTuple

import torch

import slimstep.optim
from slimstep.cli import workloads
from slimstep.cli.table import table
from slimstep.cli.timing import interleaved

#: Bytes that an int8 step moves for a float32 parameter, and the share of a copy's rate to reach.
BYTES_MOVED, BANDWIDTH_TARGET = 16, 0.85
OTHER_LIBRARIES = {
    "bitsandbytes": ("bitsandbytes.optim", "AdamW8bit", {}),
    "FlashOptim": ("flashoptim", "FlashAdamW", {"master_weight_bits": None}),
}


class Work(NamedTuple):
    name: str
    shapes: workloads.Shapes
    dtype: torch.dtype
    #: The most that it should take, as a multiple of torch's fused AdamW.
    target: float
    clips: bool = False


def lora(layers=32, width=4096, inner=11008, rank=16):
    """Adapters for the seven projections in each layer of a 7B Llama."""
    projections = [(width, width)] * 4 + [(width, inner)] * 2 + [(inner, width)]
    return [shape for a, b in projections for shape in ((rank, a), (b, rank))] * layers


WORKS = [
    Work("1B float32", workloads.MODELS["1b"](), torch.float32, 0.65),
    Work("1B bfloat16", workloads.MODELS["1b"](), torch.bfloat16, 0.85),
    Work("GPT-2", workloads.gpt2(), torch.float32, 0.7),
    Work("448 LoRA tensors", lora(), torch.float32, 0.5),
    Work("1B float32, clipped", workloads.MODELS["1b"](), torch.float32, 0.55, clips=True),
    Work("GPT-2, clipped", workloads.gpt2(), torch.float32, 0.55, clips=True),
]


def parameters(work, device, shrink):
    params = []
    for shape in work.shapes:
        weight, noise, spread = torch.randn(3, math.ceil(math.prod(shape) / shrink), device=device)
        params.append(torch.nn.Parameter((0.02 * weight).to(work.dtype)))
        params[-1].grad = (1e-3 * noise * spread.exp()).to(work.dtype)
    return params


def warmed_up_steps(work, params):
    """By library. One that is not installed, or that fails, is left out with a line that says so."""

    def step_of(optimizer):
        if work.clips:
            torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()

    ours = slimstep.optim.AdamW8bit(params, max_grad_norm=1.0 if work.clips else None)
    theirs = torch.optim.AdamW(params, fused=True)
    steps = {"slimstep": ours.step, "torch": functools.partial(step_of, theirs)}
    for step in steps.values():
        step()
    assert ours.last_step.fused, "slimstep fell back to its portable path"
    for name, (module, kind, options) in OTHER_LIBRARIES.items():
        try:
            step_of(optimizer := getattr(importlib.import_module(module), kind)(params, **options))
        except Exception as error:
            print(f"{work.name}: {name} is left out: {error!r:.200}", flush=True)
        else:
            steps[name] = functools.partial(step_of, optimizer)
    return steps


def verdict(is_met):
    return "met" if is_met else "MISSED"


def measure(work, device, rounds, shrink):
    """Print the row of one kind of work."""
    params = parameters(work, device, shrink)
    steps, count = warmed_up_steps(work, params), sum(map(torch.numel, params))
    if work is WORKS[0]:
        source, copy = torch.zeros(2, BYTES_MOVED // 8 * count, device=device)
        steps["copy"] = functools.partial(copy.copy_, source)
    times = interleaved(steps, rounds, torch.get_device_module(device).synchronize)
    ours, ratio = times["slimstep"], times["slimstep"] / times["torch"]
    cells = [work.name, f"{ours * 1e3:.2f}", f"{ratio:.2f}"]
    cells.append(f"{work.target}: {verdict(ratio <= work.target)}")
    cells += [
        f"{ours / times[name]:.2f}: {verdict(ours < times[name])}" if name in times else "not run"
        for name in OTHER_LIBRARIES
    ]
    header = ("work", "ms", "× torch", "target", *(f"× {name}" for name in OTHER_LIBRARIES))
    print(table(header, [cells]), flush=True)
    if "copy" in times:
        share = times["copy"] / ours
        print(
            f"{share:.0%} of a copy's {BYTES_MOVED * count / times['copy'] / 1e9:,.0f} GB/s; "
            f"target {BANDWIDTH_TARGET:.0%}: {verdict(share >= BANDWIDTH_TARGET)}"
        )


def measure_whole_tensor_rules(device, rounds, shrink):
    """Print Muon's and Adafactor's times on GPT-2, beside those of torch's."""
    shapes = [tuple(math.ceil(it / shrink**0.5) for it in shape) for shape in workloads.gpt2()]
    hidden, rows = [shape for shape in shapes[2:] if len(shape) == 2], []
    for name, own_shapes, target in (("Muon", hidden, 1.0), ("Adafactor", shapes, 0.3)):
        params = [torch.nn.Parameter(0.02 * torch.randn(it, device=device)) for it in own_shapes]
        for param in params:
            param.grad = 1e-3 * torch.randn_like(param)
        steps = {it: getattr(it, name)(params).step for it in (slimstep.optim, torch.optim)}
        for step in steps.values():
            step()
        ours, theirs = interleaved(
            steps, rounds, torch.get_device_module(device).synchronize
        ).values()
        ratio = ours / theirs
        goal = f"{target}: {verdict(ratio <= target)}"
        rows.append(
            (
                f"GPT-2, {name}",
                f"{ours * 1e3:.2f}",
                f"{ratio:.2f}",
                goal,
            )
        )
    print(table(("work", "ms", "× torch", "target"), rows), flush=True)


def parse_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--shrink", type=int, default=1, help="divide each tensor's size by this")
    return parser.parse_args()


if __name__ == "__main__":
    options = parse_options(__doc__)
    if options.device.type == "cuda":
        torch.cuda.set_device(options.device.index or 0)
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for work in WORKS:
        try:
            measure(work, options.device, options.rounds, options.shrink)
        except torch.OutOfMemoryError:
            print(f"{work.name}: not run, as it does not fit this device")
        print(flush=True)
    measure_whole_tensor_rules(options.device, options.rounds, options.shrink)
