"""Streaming on a GPU, in tokens a second: 1B parameters beside two peers, or 14B within 16 GB.

Every run has activation checkpointing, accumulation and clipping.
"""

import argparse
import contextlib
import gc
import sys
import tempfile
import time

import psutil
import torch
from gpu_timing import verdict
from language_shapes import meta_model, random_model, step
from torch.distributed import fsdp

import slimstep.optim as so

RESIDENT_TARGET, FSDP_TARGET, CARD_BYTES = 0.8, 2.0, 16e9


def ours(model):
    return so.AdamW4bit(model.parameters(), 1e-5, gradients="int8", max_grad_norm=1.0)


@contextlib.contextmanager
def streamed(model, device):
    with so.stream(model, device):
        yield ours(model)


@contextlib.contextmanager
def resident(model, device):
    yield ours(model.to(device))


@contextlib.contextmanager
def fsdp_offload(model, device):
    """Its usual form: float32 weights and state on the host, and bfloat16 on the device."""
    is_gpu = device.type == "cuda"
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        backend, place = "cpu:gloo,cuda:nccl" if is_gpu else "gloo", f"file://{folder}/ranks"
        torch.distributed.init_process_group(backend, place, rank=0, world_size=1)
        stack.callback(torch.distributed.destroy_process_group)
        options = {
            "mesh": torch.distributed.init_device_mesh(device.type, (1,)),
            "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16),
            "offload_policy": fsdp.CPUOffloadPolicy(pin_memory=is_gpu),
        }
        for module in (*model.float().model.layers, model):
            fsdp.fully_shard(module, **options)

        def clip(*_):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
        optimizer.register_step_pre_hook(clip)
        yield optimizer


def train(way, name, options):
    """The rate of the quickest step after the first, and each step's loss."""
    gc.collect()
    model, times = random_model(name), []
    shape = options.micro_batches, max(options.tokens // 2048, 1), min(options.tokens, 2048)
    batches = torch.randint(model.config.vocab_size, shape).to(options.device)
    with way(model, options.device) as optimizer:
        losses = [step(model, optimizer, batches[:1])]
        for _ in range(options.steps):
            start = time.perf_counter()
            losses.append(step(model, optimizer, batches))
            times.append(time.perf_counter() - start)
    if not torch.tensor(losses).isfinite().all():
        sys.exit(f"{way.__name__}: the losses are {losses}")
    rate = batches.numel() / min(times)
    print(f"{name}, {way.__name__}, micro-batches of {tuple(shape)}: {rate:,.0f} tokens a second")
    print(f"  losses {losses}")
    return rate, losses


def compare_1b(options):
    name = options.model or "TinyLlama-1.1B"
    rate, losses = train(streamed, name, options)
    for peer, target in (resident, RESIDENT_TARGET), (fsdp_offload, FSDP_TARGET):
        peers_rate, peers_losses = train(peer, name, options)
        if peer is resident:  # The device's kernels round a little differently from the CPU's.
            torch.testing.assert_close(losses, peers_losses, rtol=0.01, atol=0)
        ratio = rate / peers_rate
        print(
            f"streamed is {ratio:.2f}× {peer.__name__}; target {target}×: {verdict(ratio >= target)}"
        )


def train_14b(options):
    name, device = options.model or "Qwen3-14B", options.device
    needed = 4.11 * sum(it.numel() for it in meta_model(name).parameters()) + 3e9
    if needed > (available := psutil.virtual_memory().available):
        sys.exit(
            f"it needs {needed / 1e9:.0f} GB of host memory, and {available / 1e9:.0f} is free"
        )
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, CARD_BYTES / total))
    train(streamed, name, options)
    if device.type == "cuda":
        print(f"the allocator's peak was {torch.cuda.max_memory_reserved() / 1e9:.1f} GB")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("1b", "14b"))
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--model", help="another of language_shapes.SHAPES")
    parser.add_argument("--tokens", type=int, help="in a micro-batch: 4,096 for 1b, 2,048 for 14b")
    parser.add_argument("--micro-batches", type=int, default=4)
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    arguments.tokens = arguments.tokens or {"1b": 4096, "14b": 2048}[arguments.part]
    if arguments.device.type == "cuda":
        torch.cuda.set_device(arguments.device.index or 0)
        torch.set_num_threads(psutil.cpu_count(logical=False))  # The host takes the steps.
    {"1b": compare_1b, "14b": train_14b}[arguments.part](arguments)
