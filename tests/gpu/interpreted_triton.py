"""Tests that need TRITON_INTERPRET=1. test_triton.py runs them in a process of their own."""

import dataclasses
import functools
import itertools
import math
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from triton.runtime.interpreter import InterpretedFunction

import slimstep as ss
from slimstep.backends import Batch, Buffer, DeviceId, Kernel, Unavailable, registry
from slimstep.backends.gpu.triton import expressions, launcher, target, triton_launcher
from slimstep.cli import main
from slimstep.conformance import oracle, test_rules
from slimstep.conformance.subject import Subject, relative_error
from slimstep.core.elements import ELEMENTS
from slimstep.core.gradients.transforms import scale_kernel
from slimstep.core.kernels.ops import ON_NUMBERS, SCALARS

CPU = DeviceId("cpu")


def test_a_sample_of_conformance():
    cells = ["adamw-int8-float32", "lamb-int4-bfloat16", "nadam-fp16-float64"]
    assert main(["conformance", "--backend=triton", "--device=cpu", "-k", " or ".join(cells)]) == 0


@pytest.mark.parametrize("name", ["adamw-int2-float16", "adafactor-fp32-float32"])
def test_a_gpus_tiles(name, monkeypatch):
    """Their loops take several turns, where the interpreter's own take one."""
    monkeypatch.setattr(launcher, "INTERPRETER_TILES", target.GPU_TILES)
    monkeypatch.setattr(test_rules, "SHAPES", {"wide": (19, 43)})
    (cell,) = (it for it in test_rules.cells(None, False) if str(it) == name)
    monkeypatch.setitem(test_rules.STEPS, cell.case, 2)
    test_rules.test_step(Subject("triton", "cpu"), cell, np.random.default_rng(0))


class Observer(TorchFunctionMode):
    """Notes the dtypes that torch makes, and each read of a value, which would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.dtypes, self.reads = set(), []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.dtypes.add(getattr(result, "dtype", None))
        reads = ("item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__")
        self.reads += [function.__name__] * (getattr(function, "__name__", "") in reads)
        return result


def test_clipping_and_skipping_need_no_host_and_no_float64(monkeypatch):
    backend = dataclasses.replace(
        registry.by_name("triton"),
        name="narrow",
        has_float64=lambda device: False,
        compile=functools.partial(triton_launcher, has_float64=False),
        watch=lambda device: lambda scalar: lambda: None,
    )
    monkeypatch.setitem(registry.installed().backends, "narrow", backend)
    launches, run = [], InterpretedFunction.run
    monkeypatch.setattr(
        InterpretedFunction, "run", lambda *args, **kwargs: launches.append(run(*args, **kwargs))
    )
    grads = np.float32(np.random.default_rng(0).normal(size=(4, 3, 50)))
    grads[2, 1, 7] = np.inf
    options = {"eps": 0.01, "betas": (0.9, 0.99999)}
    optimizer = ss.AdamW(backend="narrow", max_grad_norm=1.0, lr=torch.tensor(1e-3), **options)
    params = list(torch.zeros(3, 50))
    optimizer.step(params, list(torch.from_numpy(grads[0])))
    launches.clear()
    with Observer() as observer:
        for values in grads[1:]:
            optimizer.step(params, list(torch.from_numpy(values)))
    assert observer.reads == [] and torch.float64 not in observer.dtypes
    assert len(launches) == 3 * 6 and optimizer.step_count == 3
    clipped = [np.float64(it) / np.linalg.norm(it) for it in grads[[0, 1, 3]]]
    expected = oracle.trained(0, clipped, **options)
    assert relative_error(torch.stack(params).numpy(), expected) < 1e-6


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_every_function_of_scalars_is_pythons(dtype):
    """With its operands on the device, as the step count is."""
    binary = {"hypot", "pow", "maximum", "minimum"}
    positive = {"log", "log1p", "log2", "log10", "sqrt"}

    def results(ops, x, y):
        for name in ON_NUMBERS:
            yield getattr(ops, name)(
                *(x, y) if name in binary else [abs(x) if name in positive else x]
            )
        yield from (x % 3.0, -x / (y + 9), abs(x) ** 0.37, ops.where(x <= y, x, y), x != y)

    names = [f"r{number}" for number, _ in enumerate(results(SCALARS, 1.0, 1.0))]

    def function(ops, inputs, scalars):
        return dict(zip(names, results(ops, scalars["x"], scalars["y"])))

    kernel = Kernel("scalars", function, dict.fromkeys(names, Buffer(dtype, access="write")))
    device = target.Target(torch.device("cpu"), dtype, target.INTERPRETER_TILES)
    pairs = list(
        zip([-7.5, -0.34375, 2.0**-30, 0.25, 0.375, 11.0], itertools.cycle([3.0, -2.0, 0.0]))
    )
    out = torch.zeros(len(names), len(pairs), 1, dtype=getattr(torch, dtype))
    rows = [{"x": torch.tensor(x), "y": torch.tensor(y)} for x, y in pairs]
    arrays, places = dict(zip(names, map(list, out))), range(len(pairs))
    launcher.TritonLauncher(kernel, device)(Batch([1] * len(pairs), arrays, rows, places, places))
    expected = [[float(it) for it in results(SCALARS, *pair)] for pair in pairs]
    np.testing.assert_allclose(out[..., 0].T, expected, rtol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize("element", [name for name, it in ELEMENTS.items() if it.bits < 16])
def test_every_type_of_code_passes_the_probe(element, monkeypatch):
    """Its tensors take both loops. Codes are moved by three, so that they change sign and wrap."""
    monkeypatch.setattr(launcher, "INTERPRETER_TILES", target.GPU_TILES)

    def function(ops, inputs, scalars):
        return {"x": inputs["x"] + 3, "wide": ops.convert(inputs["x"], "float32")}

    buffers = {"x": Buffer(element), "wide": Buffer("float32", access="write")}
    assert triton_launcher(Kernel(element, function, buffers, 128), CPU, True)


def test_a_rules_names_are_never_code():
    text = "x = 1\n    raise SystemExit  # '''\"\"\" $setup {0} \\"

    def function(ops, inputs, scalars):
        return {text: inputs[text] * scalars[text], "live": inputs[text] + scalars["live"]}

    kernel = Kernel(text, function, dict.fromkeys([text, "live"], Buffer("float32")))
    arrays = {text: [torch.ones(2)], "live": [torch.ones(2)]}
    triton_launcher(kernel, CPU, True)(Batch([2], arrays, [{text: math.pi, "live": 0}], [0], [0]))
    assert arrays[text][0].tolist() == pytest.approx([math.pi] * 2)
    assert arrays["live"][0].tolist() == [1, 1]


@pytest.mark.parametrize(("wrong", "reason"), [("{0} + {1}", "trial run"), ("tl.nope", "nope")])
def test_a_kernel_that_is_wrong_or_does_not_run_is_refused(wrong, reason, monkeypatch):
    monkeypatch.setitem(expressions._ON_FLOATS, "mul", wrong)
    with pytest.raises(Unavailable, match=reason):
        triton_launcher(scale_kernel("float32"), CPU, True)


def test_the_timing_of_gpu_check_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(folder := Path(__file__).parents[2] / "benchmarks")
    import gpu_timing

    monkeypatch.setattr(gpu_timing, "WORKS", [gpu_timing.WORKS[0]._replace(shapes=[(4096,)])])
    monkeypatch.setattr(sys, "argv", ["gpu_triton.py", "--device=cpu", "--rounds=1"])
    runpy.run_path(folder / "gpu_triton.py", run_name="__main__")
    assert "| 0.8: " in capsys.readouterr().out
