"""Time Triton's AdamW8bit on a GPU, beside our own CUDA kernel and torch's fused AdamW."""

import torch
from gpu_timing import WORKS, parameters, parse_options, verdict

import slimstep.optim
from slimstep.backends import DeviceId
from slimstep.backends import torch as torch_backend
from slimstep.cli.table import table
from slimstep.cli.timing import interleaved

#: The most that a step on 1B float32 weights should take, as a multiple of torch's.
TARGET = 0.8


def measure(work, device, rounds, shrink):
    """Return the row of one kind of work."""
    params = parameters(work, device, shrink)
    ours = {"triton": slimstep.optim.AdamW8bit(params, backend="triton")}
    if torch_backend.platform(DeviceId.parse(device)) == "cuda":
        ours["cuda"] = slimstep.optim.AdamW8bit(params, backend="torch")
    steps = {name: it.step for name, it in ours.items()}
    steps["torch"] = torch.optim.AdamW(params, fused=True).step
    for step in steps.values():
        step()
    assert ours["triton"].last_step.fused, "Triton's kernel fell back to the portable path"
    times = interleaved(steps, rounds, torch.get_device_module(device).synchronize)
    ratio, has_cuda = (
        times["triton"] / times["torch"],
        "cuda" in ours and ours["cuda"].last_step.fused,
    )
    return (
        work.name,
        f"{times['triton'] * 1e3:.2f}",
        f"{ratio:.2f}",
        f"{TARGET}: {verdict(ratio <= TARGET)}" if work is WORKS[0] else "none",
        f"{times['triton'] / times['cuda']:.2f}" if has_cuda else "not run",
    )


if __name__ == "__main__":
    options = parse_options(__doc__)
    if options.device.type != "cpu":
        torch.get_device_module(options.device).set_device(options.device.index or 0)
    del torch_backend.GENERATORS["cuda"][1:]  # Or Triton could stand in for the CUDA kernel.
    header = ("work", "Triton, ms", "× torch", "target", "× our CUDA kernel")
    for work in (it for it in WORKS if not it.clips):
        try:
            print(table(header, [measure(work, options.device, options.rounds, options.shrink)]))
        except torch.OutOfMemoryError:
            print(f"{work.name}: not run, as it does not fit this device")
        print(flush=True)
