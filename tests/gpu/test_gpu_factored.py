"""Factored buffers on a GPU: the machine code, the trial run, and what a call asks of the host."""

import math
import re

import host_gpu
import numpy as np
import pytest
import torch
from conformance_runs import host_gpu_backend
from host_cuda import recorded

from slimstep.backends import Buffer, Kernel, Unavailable, registry
from slimstep.backends.gpu.cuda import nvrtc, source
from slimstep.backends.gpu.factored import Stack
from slimstep.conformance import test_factored_buffers as factored
from slimstep.core.quantization.gradients import GradientEncoding
from slimstep.core.quantization.rounding import Dither
from slimstep.core.runtime.device import device_of
from slimstep.core.runtime.executor import Operands, TensorTable, device_counters

pytestmark = pytest.mark.slow


STORE = GradientEncoding("int8", 128)


def _noisy_codes(ops, inputs, scalars):
    (dither,) = Dither.streams(ops, scalars["step"], 128, 1)
    value = ops.convert(inputs["signed"] + 3 * inputs["unsigned"] + 5 * inputs["narrow"], "float32")
    value = value + STORE.decode(ops, inputs)
    value = ops.where(ops.valid, value * inputs["factor"] + 8 * dither.centred(ops), 0.0)
    return {"row": value * value, "column": ops.abs(value), "matrix": scalars["step"]}


#: Its sums depend on every kind of value that a tile has to find for itself.
NOISY_CODES = Kernel(
    "sums of noisy codes",
    _noisy_codes,
    {
        **STORE.buffers,
        "signed": Buffer("int4", access="read"),
        "unsigned": Buffer("uint4", access="read"),
        "narrow": Buffer("int2", access="read"),
        "factor": Buffer("float32", "column", "read"),
        **{per: Buffer("float32", per, "write") for per in factored.AXES},
    },
    STORE.block,
)


@pytest.fixture
def device(install):
    install(backend := host_gpu_backend("CUDA"))
    return device_of(torch.zeros(1), backend.name)


@pytest.mark.parametrize(
    ("kernel", "architecture"),
    [
        (factored.squares_kernel(), "sm_90"),
        (factored.squares_kernel("float64"), "sm_80"),
        (factored.mixed_kernel(), "sm_75"),
    ],
    ids=lambda x: getattr(x, "name", x),
)
def test_nvrtc_compiles_factored_kernels_without_spills(kernel, architecture):
    log = nvrtc.compile_cubin(source.cuda_source([kernel]), architecture).log
    assert set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"} and "warning" not in log


@pytest.mark.parametrize("plugin", ["CUDA", "METAL"])
def test_tiles_decode_and_dither_as_the_portable_path_does(plugin):
    """The trial run compares them, and raises if they differ."""
    backend = host_gpu_backend(plugin)
    assert backend.launcher(NOISY_CODES, backend.devices()[0])


def test_the_trial_run_catches_a_merge_that_drops_a_part():
    def edit(text):
        return text.replace("first + k * lanes < count", "first + k * lanes < count - 1")

    backend = host_gpu.backend("bad merge", "cuda", registry.by_name("numpy"), edit)
    with pytest.raises(Unavailable, match="trial run"):
        backend.launcher(factored.squares_kernel(), backend.devices()[0])


@pytest.mark.parametrize("make", [factored.squares_kernel, factored.mixed_kernel])
def test_sums_take_two_launches_and_can_be_replayed(device, make, rng):
    kernel, shapes = make(), [(1, 70, 300), *factored.SHAPES]
    values = [factored.make_values(kernel, shape, rng) for shape in shapes]
    arrays = {name: [torch.tensor(it[name]).float() for it in values] for name in kernel.buffers}
    zeros, sizes = [0] * len(shapes), list(map(math.prod, shapes))
    counters = device_counters(device, zeros)
    table = TensorTable(
        kernel, True, sizes, zeros, zeros, {}, counters, True, [shape[1:] for shape in shapes]
    )
    launch = device.launcher(kernel).executor(device).bind([table])
    live = torch.zeros(())
    with recorded() as seen, host_gpu.Graph() as graph:
        (totals,) = launch([Operands(range(len(shapes)), arrays, {})], [{"eps": 0.25}], live)
    assert (seen.launches, seen.waits, seen.copies, seen.operations) == (2, [], [], [])

    graph.replay()  # Cancelled, so the weights are changed only once.
    live.fill_(1)
    graph.replay()
    results = [
        {name: column[at].double().numpy() for name, column in arrays.items()}
        | {name: float(totals.partials[at, 0]) for name in kernel.totals}
        for at in range(len(shapes))
    ]
    factored.check(kernel, shapes, values, results)
    assert list(map(int, counters)) == [1] * len(shapes)


@pytest.mark.parametrize(
    "shape", [(1, 50257, 768), (1, 768, 50257), (32768, 3, 3), (8, 65, 4096), (1, 8, 4096)]
)
def test_the_workspace_is_far_below_the_tensor(shape):
    room = Stack.of(math.prod(shape), shape[1:]).workspace(factored.squares_kernel())
    assert np.sum(room) < 0.04 * math.prod(shape)
