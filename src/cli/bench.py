"""Time AdamW's step beside other libraries' and the memory-bandwidth limit."""

import argparse
import functools
import importlib
import importlib.util
import json
import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import AdamW
from ..backends import Batch, Buffer, DeviceId, Kernel, Unavailable, registry
from ..backends.cpu.threads import default_threads
from ..core.arrays import Array, size_of
from ..core.runtime.device import device_of
from . import workloads
from .table import table
from .timing import Prepared, interleaved, peak_growth

BASELINE, BANDWIDTH, COPY = "torch fused float32", "memory-bandwidth limit", "device copy"
#: Programs read `--json`, so its keys outlast the table's labels.
_JSON_KEYS = {BANDWIDTH: "plain pass"}
DEEPSPEED = "DeepSpeedCPUAdam float32"
#: Each one's package, and what makes the optimizer.
_OTHER_LIBRARIES = {
    DEEPSPEED: ("deepspeed", f"{__package__}.deepspeed_adam:adamw"),
    "bitsandbytes 8-bit": ("bitsandbytes", "bitsandbytes.optim:AdamW8bit"),
    "torchao 8-bit": ("torchao", "torchao.optim:AdamW8bit"),
    "torchao 4-bit": ("torchao", "torchao.optim:AdamW4bit"),
}
#: A step, and a function that gives the bytes of its state.
TimedStep = tuple[Callable[[], object], Callable[[], int]]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="gpt2", choices=workloads.MODELS)
    parser.add_argument("--backend", help="by default torch if it is installed, or else numpy")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, help="for slimstep and the other libraries alike")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--no-peers", action="store_true", help="leave out DeepSpeed, bitsandbytes and torchao"
    )
    parser.add_argument(
        "--store",
        action="store_true",
        help="time clipped steps from the int8 gradient store, on bfloat16 weights on the CPU",
    )
    parser.add_argument("--json", type=Path, metavar="FILE")


def _bandwidth_limit(params: list[Array], grads: list[Array]) -> TimedStep:
    """Reads and writes what an int8 step does, with next to no arithmetic."""
    device, codes = device_of(params[0]), Buffer("uint8")
    kernel = Kernel(
        BANDWIDTH,
        lambda ops, x, _: {"param": x["param"] + x["grad"] * 1e-9, "m": x["v"], "v": x["m"]},
        {
            "param": Buffer("float32"),
            "grad": Buffer("float32", access="read"),
            "m": codes,
            "v": codes,
        },
    )
    launch, sizes = device.launcher(kernel), list(map(size_of, params))
    if launch is None:
        raise Unavailable(f"{device} has no fused kernels to time")
    arrays = {name: [device.zeros(size, "uint8") for size in sizes] for name in "mv"}
    batch = Batch(sizes, {"param": params, "grad": grads, **arrays}, [{}], [0] * len(sizes), sizes)
    return functools.partial(launch, batch), lambda: 2 * sum(sizes)


def _torch_bytes(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(_torch_bytes, value.values()))
    if hasattr(value, "codes"):  # One of torchao's tensors.
        return int(value.codes.nbytes + value.scale.nbytes)
    return int(getattr(value, "nbytes", 0))


def _other_optimizers(params: list[Any], names: Iterable[str]) -> dict[str, Any]:
    """Return those of these other libraries' optimizers that are installed and can be made."""
    optimizers = {}
    for name in names:
        package, maker = _OTHER_LIBRARIES[name]
        if importlib.util.find_spec(package) and (name != DEEPSPEED or params[0].is_cpu):
            try:
                optimizers[name] = pkgutil.resolve_name(maker)(params)
            except Exception as error:  # DeepSpeed's needs a C++ compiler and ninja.
                print(f"{name} failed, and is left out: {error}")
    return optimizers


def _torch_steps(params: list[Any], ours: bool, others: bool) -> Iterator[tuple[str, TimedStep]]:
    import torch

    from .. import optim

    makers: dict[str, Callable[..., Any]] = {
        BASELINE: functools.partial(torch.optim.AdamW, fused=True)
    }
    if ours:
        makers |= {
            f"slimstep {s}": functools.partial(optim.AdamW, state=s)
            for s in ("fp32", "int8", "int4", "int2")
        }
    optimizers = {name: make(params) for name, make in makers.items()}
    optimizers |= _other_optimizers(params, _OTHER_LIBRARIES if others else ())
    for name, optimizer in optimizers.items():
        yield name, (optimizer.step, functools.partial(_torch_bytes, optimizer.state))


def _steps(options: argparse.Namespace, device: DeviceId) -> Iterator[tuple[str, TimedStep]]:
    has_torch = importlib.util.find_spec("torch") is not None
    backend = registry.by_name(options.backend or ("torch" if has_torch else "numpy"))
    if device not in backend.devices():
        raise Unavailable(f"{backend.name} has no device {device}")
    pairs = workloads.arrays(workloads.MODELS[options.model]())
    params, grads = map(
        list, zip(*([backend.from_host(x, device) for x in pair] for pair in pairs))
    )
    if has_torch and device in registry.by_name("torch").devices():
        import torch.utils.dlpack

        torch.set_num_threads(default_threads())
        share: Any = torch.as_tensor if backend.name == "torch" else torch.utils.dlpack.from_dlpack
        tensors = [torch.nn.Parameter(share(param)) for param in params]
        for tensor, grad in zip(tensors, grads):
            tensor.grad = share(grad)
        yield from _torch_steps(tensors, backend.name == "torch", not options.no_peers)
    for state in ("fp32", "int8", "int4", "int2") if backend.name != "torch" else ():
        optimizer = AdamW(state=state, backend=backend.name)
        yield (
            f"slimstep {state}",
            (functools.partial(optimizer.step, params, grads), optimizer.memory_usage),
        )
    yield BANDWIDTH, _bandwidth_limit(params, grads)
    if device.kind != "cpu":  # Reads and writes 16 bytes a parameter, as an int8 step does.
        source, target = device_of(params[0]).zeros((2, 2 * sum(map(size_of, params))), "float32")
        yield COPY, (functools.partial(target.__setitem__, ..., source), lambda: 0)


def _meters(
    device: DeviceId, backend: str | None
) -> tuple[Callable[[], None], Callable[..., int | None]]:
    """How to wait for the device, and how to measure the peak memory of some work on it."""
    if device.kind == "cpu":
        return lambda: None, peak_growth

    def unmeasured(work: Callable[[], object]) -> None:
        work()

    if backend == "cupy":
        return importlib.import_module("cupy").cuda.Device(device.number).synchronize, unmeasured
    import torch

    def peak(work: Callable[[], object]) -> int:
        torch.cuda.reset_peak_memory_stats(device.number)
        before = torch.cuda.memory_allocated(device.number)
        work()
        return torch.cuda.max_memory_allocated(device.number) - before

    if device.kind == "mps":
        return torch.mps.synchronize, unmeasured
    return functools.partial(torch.cuda.synchronize, device.number), peak


def _time_the_store(options: argparse.Namespace) -> dict[str, dict[str, float]]:
    """Print the table for `--store`, and return its figures."""
    if (options.backend or "torch", DeviceId.parse(options.device).kind) != ("torch", "cpu"):
        raise ValueError("--store times torch tensors on the CPU; leave out --backend and --device")
    registry.by_name("torch")
    import torch

    from .bench_store import PLAIN, store_steps

    torch.set_num_threads(default_threads())
    shapes, tensors = workloads.MODELS[options.model](), []
    for weight, grad in workloads.arrays(shapes):
        tensors.append(torch.nn.Parameter(torch.from_numpy(weight)))
        tensors[-1].grad = torch.from_numpy(grad)
    others = _other_optimizers(tensors, [] if options.no_peers else [DEEPSPEED])
    others = others or {BASELINE: torch.optim.AdamW(tensors, fused=True)}
    steps = {name: Prepared(it.step) for name, it in others.items()} | dict(store_steps(tensors))
    interleaved(steps, 1)  # The first steps compile and allocate.
    times, size = interleaved(steps, options.rounds), workloads.count(shapes)
    bases = (*others, PLAIN.format("int8"))
    print(f"{len(shapes)} tensors, {size:,} bfloat16 parameters, cpu, {default_threads()} threads")
    rows = [
        (name, f"{t * 1e3:.1f}", f"{t / size * 1e9:.3g}", *(f"{t / times[it]:.2f}" for it in bases))
        for name, t in times.items()
    ]
    print(table(("step", "ms", "ns/param", *(f"× {it}" for it in bases)), rows))
    return {name: {"seconds": t, "ratio": t / times[bases[0]]} for name, t in times.items()}


def _time_float32_steps(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """Print the main table, and return its figures."""
    device, shapes = DeviceId.parse(options.device), workloads.MODELS[options.model]()
    steps, size = dict(_steps(options, device)), workloads.count(shapes)
    wait, peak = _meters(device, options.backend)
    peaks: dict[str, int | None] = {}
    for name, (step, state_bytes) in steps.items():
        try:
            growth = peak(step)
        except Exception as error:  # Another library need not support this device.
            if name not in _OTHER_LIBRARIES:
                raise
            print(f"{name} failed, and is left out: {error}")
            continue
        peaks[name] = (
            None if growth is None or name in (BANDWIDTH, COPY) else max(0, growth - state_bytes())
        )
    times = interleaved({name: steps[name][0] for name in peaks}, options.rounds, wait)
    base = BASELINE if BASELINE in times else "slimstep fp32"
    results = {
        _JSON_KEYS.get(name, name): {
            "seconds": t,
            "ratio": t / times[base],
            "bytes": steps[name][1]() / size,
            "peak": peaks[name],
        }
        for name, t in times.items()
    }
    threads = f", {default_threads()} threads" if device.kind == "cpu" else ""
    print(f"{len(shapes)} tensors, {size:,} float32 parameters, {device}{threads}")
    header = (
        "optimizer",
        "ms",
        "ns/param",
        f"× {base}",
        "state bytes/param",
        "first step's other MiB",
    )
    rows = [
        (
            name,
            f"{t * 1e3:.1f}",
            f"{t / size * 1e9:.3g}",
            f"{t / times[base]:.2f}",
            f"{steps[name][1]() / size:.3f}",
            "" if (extra := peaks[name]) is None else f"{extra / 2**20:.0f}",
        )
        for name, t in times.items()
    ]
    print(table(header, rows))
    if COPY in times:
        print(
            f"int8 moves its bytes at {times[COPY] / times['slimstep int8']:.0%} of the copy's rate"
        )
    return results


def run(options: argparse.Namespace) -> int:
    if options.rounds < 1:
        raise ValueError(f"--rounds must be at least 1, got {options.rounds}")
    if options.threads is not None:
        os.environ["SLIMSTEP_NUM_THREADS"] = str(options.threads)
    results = (_time_the_store if options.store else _time_float32_steps)(options)
    if options.json:
        options.json.write_text(json.dumps(results, indent=1) + "\n")
    return 0
