"""The speed targets beyond `slimstep bench`. Each is a ratio of two timings that take turns."""

import argparse
import functools
import subprocess
import sys
import time

import numpy as np
import torch

import slimstep.optim as slim
from slimstep.cli import workloads
from slimstep.cli.table import table
from slimstep.cli.timing import interleaved

fused_adamw = functools.partial(torch.optim.AdamW, fused=True)


def model(shapes, dtype=torch.float32):
    params = []
    for weight, grad in workloads.arrays(shapes):
        params.append(torch.nn.Parameter(torch.tensor(weight, dtype=dtype)))
        params[-1].grad = torch.tensor(grad, dtype=dtype)
    return params


def ratio(ours, theirs, rounds=9):
    ours(), theirs()
    times = interleaved({"ours": ours, "theirs": theirs}, rounds)
    return times["ours"] / times["theirs"]


def variants():
    params = model(workloads.gpt2(), torch.bfloat16)
    yield (
        "int8, bf16 weights ÷ torch on bf16",
        ratio(slim.AdamW8bit(params).step, fused_adamw(params).step),
    )
    params = model(workloads.gpt2())
    theirs, ours = fused_adamw(params), slim.AdamW8bit(params)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        theirs.step()

    yield (
        "int8 with clipping ÷ torch's two calls",
        ratio(slim.AdamW8bit(params, max_grad_norm=1.0).step, clip_and_step),
    )
    late = model(workloads.gpt2())
    for param in late:  # Squares of these are subnormal, and so are the moments that they leave.
        param.grad.mul_(1e-17).view(-1)[: param.numel() * 9 // 10] = 0
    yield "int8 late in training ÷ the usual step", ratio(slim.AdamW8bit(late).step, ours.step)
    yield (
        "fp32 late in training ÷ the usual step",
        ratio(slim.AdamW(late).step, slim.AdamW(params).step),
    )


def ema():
    """The average adds 4.03 bytes to those that a step moves: 10.1 for bfloat16 weights, or 16.1."""
    for dtype in torch.bfloat16, torch.float32:
        params = model(workloads.gpt2(), dtype)
        yield (
            f"int8 with ema ÷ without, {dtype} weights",
            ratio(slim.AdamW8bit(params, ema=0.999).step, slim.AdamW8bit(params).step),
        )


def scaling():
    for name, few, many in (
        ("per parameter, 10× the parameters", [(1024, 1024)] * 12, [(10240, 1024)] * 12),
        ("per tensor, 10× the tensors", workloads.small(1000), workloads.small(10_000)),
    ):
        yield (
            f"int8 {name}",
            ratio(slim.AdamW8bit(model(many)).step, slim.AdamW8bit(model(few)).step) / 10,
        )


def in_a_training_loop():
    layers = [torch.nn.Linear(2048, 2048) for _ in range(16)]
    network, times = torch.nn.Sequential(*layers), {}
    optimizers = {
        "ours": slim.AdamW8bit(network.parameters()),
        "theirs": fused_adamw(network.parameters()),
    }
    for name, optimizer in list(optimizers.items()) * 8:
        network.zero_grad()
        network(torch.randn(8, 2048)).square().mean().backward()
        start = time.perf_counter()
        optimizer.step()
        times.setdefault(name, []).append(time.perf_counter() - start)
    yield (
        "int8 ÷ torch, each straight after backward",
        np.median(times["ours"]) / np.median(times["theirs"]),
    )


def family():
    import bitsandbytes.optim as bnb

    params = model(workloads.gpt2(3))  # 61 million parameters
    for name, options in (
        ("AdamW", {}), ("Adam", {}), ("SGD", {"lr": 1e-3, "momentum": 0.9}), ("RMSprop", {}),
        ("Adagrad", {}), ("Lion", {}), ("AdEMAMix", {}), ("AdamW", {"amsgrad": True}),
        ("SGD", {"lr": 1e-3, "momentum": 0.9, "nesterov": True}),
    ):  # fmt: skip
        variant = "".join(f" with {option}" for option, value in options.items() if value is True)
        ours = getattr(slim, f"{name}8bit")(params, **options).step
        if kind := getattr(torch.optim, name, None):
            forms = (
                [{"foreach": False}, {"foreach": True}] if name == "RMSprop" else [{"fused": True}]
            )
            worst = max(ratio(ours, kind(params, **options, **form).step, 5) for form in forms)
            yield f"{name}{variant} int8 ÷ torch's fastest float32", worst
        if not variant:
            theirs = getattr(bnb, f"{name}8bit")(params, **options).step
            yield f"bitsandbytes ÷ {name} int8", 1 / ratio(ours, theirs, 1)


def whole_tensor_rules():
    params = model(workloads.gpt2())
    theirs = [torch.optim.Adafactor(params, foreach=it).step for it in (False, True)]
    for name, options in (("", {}), (", int4 momentum", {"momentum": 0.9, "state": "int4"})):
        ours = slim.Adafactor(params, **options).step
        yield f"Adafactor{name} ÷ torch's fastest", max(ratio(ours, it, 3) for it in theirs)
    # torch's bfloat16 products take minutes on many CPUs, so this is one layer of the twelve.
    params = model([shape for shape in workloads.gpt2(1)[2:] if len(shape) == 2])
    yield "Muon8bit ÷ torch's", ratio(slim.Muon8bit(params).step, torch.optim.Muon(params).step, 1)


def own_rule():
    sys.path.insert(0, f"{sys.path[0]}/../examples")
    from own_rule import TorchAdaBelief

    params = model(workloads.gpt2(3))
    yield (
        "examples/own_rule.py ÷ AdamW, int8",
        ratio(TorchAdaBelief(params, state="int8").step, slim.AdamW8bit(params).step),
    )


_MEMORY = """
import sys, numpy, slimstep
from slimstep.cli.timing import peak_growth, resident_bytes
optimizer = slimstep.AdamW8bit(backend=sys.argv[1])
param, grad = numpy.ones((2, 128 << 20), "f")
code = resident_bytes("RssFile")
growth = peak_growth(lambda: optimizer.step(param, grad))
code = resident_bytes("RssFile") - code
print(growth - code - optimizer.memory_usage(), code)
"""


def memory():
    """The first step of a new process, on 128M parameters."""
    for backend, name in (("numpy", "fused"), ("portable", "portable")):
        output = subprocess.check_output([sys.executable, "-c", _MEMORY, backend])
        allocated, mapped = (int(count) / 2**20 for count in output.split())
        yield f"MiB allocated beyond the state, {name}", allocated
        yield f"MiB of libraries mapped from disk, {name}", mapped


def first_step():
    code = (
        "import time, numpy; start = time.perf_counter(); import slimstep;"
        "slimstep.AdamW8bit().step(*numpy.ones((2, 5000), 'f')); print(time.perf_counter() - start)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(3)]
    yield "seconds to import and take a first step", np.median(runs)


GROUPS = {
    f.__name__: f
    for f in (
        memory,
        first_step,
        variants,
        ema,
        scaling,
        in_a_training_loop,
        family,
        whole_tensor_rules,
        own_rule,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=list(GROUPS), choices=GROUPS)
    rows = [(name, f"{x:.2f}") for group in parser.parse_args().only for name, x in GROUPS[group]()]
    print(table(("measure", "result"), rows))
