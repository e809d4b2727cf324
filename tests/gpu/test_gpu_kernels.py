"""The generated GPU kernels: their machine code, their fast loop, and their trial run."""

import itertools
import re
import runpy
from types import SimpleNamespace

import host_gpu
import numpy as np
import pytest
import torch
from conformance_runs import host_gpu_backend

import slimstep as ss
import slimstep.optim
from slimstep.backends import Batch, Buffer, DeviceId, Kernel, Unavailable, registry
from slimstep.backends.gpu.block_loop import block_loop
from slimstep.backends.gpu.cuda import executor, nvrtc, source
from slimstep.backends.gpu.cuda.arguments import LARGE
from slimstep.backends.gpu.metal import launcher as metal
from slimstep.backends.gpu.metal import torch_device as mps_device
from slimstep.backends.gpu.templates import header
from slimstep.cli.kernel import default_step_kernel
from slimstep.core.gradients.accumulator import accumulate_kernel
from slimstep.core.gradients.kernels import add_kernel
from slimstep.core.gradients.transforms import clip_kernel, scale_kernel
from slimstep.core.kernels.norms import norm_kernel
from slimstep.core.quantization.formats import with_ema, with_residual
from slimstep.core.quantization.gradients import ArrayGradient, GradientEncoding
from slimstep.core.quantization.state_encoding import StateEncoding
from slimstep.core.quantization.weights import MasterWeightEncoding, WeightEncoding
from slimstep.core.rules import ADAMW, RULES, SGD
from slimstep.core.rules.hyperparameters import default_hyperparameters, split_hyperparameters
from slimstep.core.step.decision import decision_function
from slimstep.core.step.kernels import StepSpec, step_kernel

pytestmark = pytest.mark.slow

STATIC = split_hyperparameters(ADAMW, default_hyperparameters(ADAMW)).static
ARCHITECTURES = ("sm_75", "sm_80", "sm_90")


def bfloat16_step(format, states, weights, gradient):
    state = StateEncoding(format, states)
    return step_kernel(StepSpec(ADAMW, STATIC, state, weights("bfloat16"), gradient, scaled=True))


KERNELS = [
    default_step_kernel(ADAMW, "int8", "float32", scaled=True),
    default_step_kernel(ADAMW, "int4", "bfloat16", scaled=True),
    default_step_kernel(ADAMW, "fp16", "float16"),
    default_step_kernel(ADAMW, "bf16", "bfloat16", amsgrad=True),
    default_step_kernel(ADAMW, "fp32", "float64"),
    default_step_kernel(SGD, "int8", "float32", momentum=0.9),
    *(default_step_kernel(rule, "int8", "float32") for rule in RULES.values() if rule is not ADAMW),
    norm_kernel("float16", True),
    scale_kernel("bfloat16"),
    clip_kernel("float32"),
    accumulate_kernel("bfloat16"),
    add_kernel(GradientEncoding("int8"), GradientEncoding("int8"), "bfloat16"),
    bfloat16_step("int4", STATIC.states, WeightEncoding, GradientEncoding("int8", 128)),
    bfloat16_step(
        "int8",
        with_residual(with_ema(STATIC.states)),
        MasterWeightEncoding,
        ArrayGradient("bfloat16"),
    ),
]
BUILDS = [
    (default_step_kernel(ADAMW, "int8", "float32"), architecture) for architecture in ARCHITECTURES
]
BUILDS += zip(KERNELS, itertools.cycle(ARCHITECTURES))
# This one spills within 96 registers, and is given more.
BUILDS += [(default_step_kernel(RULES["rmsprop"], "fp16", "float32", scaled=True), "sm_75")]


@pytest.mark.parametrize(("kernel", "architecture"), BUILDS, ids=lambda x: getattr(x, "name", x))
def test_nvrtc_compiles_without_spills(kernel, architecture):
    cubin, log = nvrtc.compile_cubin(source.cuda_source([kernel]), architecture)
    assert cubin.startswith(b"\x7fELF")
    assert re.findall(r"(\d+) bytes (?:spill|stack)", log) == ["0", "0", "0"]
    assert "warning" not in log


def test_nvrtc_compiles_a_shared_entry_with_large_arguments_and_the_decision():
    kernels = [default_step_kernel(ADAMW, it, "bfloat16", scaled=True) for it in ("int8", "fp32")]
    decision = source.cuda_scalar_source(decision_function(("float32", "float64"), True, True))
    for text in (source.cuda_source(kernels, LARGE), decision.text):
        log = nvrtc.compile_cubin(text, "sm_90").log
        assert (
            set(re.findall(r"(\d+) bytes (?:spill|stack)", log)) == {"0"} and "warning" not in log
        )


def test_a_compile_error_is_a_reason_to_fall_back():
    with pytest.raises(Unavailable, match="nonsense"):
        nvrtc.compile_cubin("nonsense", "sm_80")


def test_a_torch_without_metal_shaders_is_a_reason_to_fall_back(monkeypatch):
    monkeypatch.delattr(torch.mps, "compile_shader")
    with pytest.raises(Unavailable, match=r"no torch\.mps\.compile_shader"):
        mps_device.launcher(scale_kernel("float32"))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("return warp_max(best)", "return best", "trial run"),
        ("EACH if (AWAY(j) < at.left)", "EACH if (AWAY(j) <= at.left)", "reach in"),
        ("#define EACH ", "#error broken\n#define EACH ", "could not compile"),
    ],
)
def test_a_bad_kernel_warns_once_and_never_sees_the_data(install, rng, old, new, reason):
    name = f"bad {reason}"
    install(
        host_gpu.backend(
            name, "cuda", registry.by_name("numpy"), lambda text: text.replace(old, new)
        )
    )
    got, expected, grad = np.zeros(5000, "f"), np.zeros(5000, "f"), rng.standard_normal(5000, "f")
    optimizer, reference = ss.AdamW8bit(backend=name), ss.AdamW8bit(backend="portable")
    with pytest.warns(ss.SlimstepWarning, match=f"portable path.*{reason}") as caught:
        for _ in range(2):
            optimizer.step(got, grad), reference.step(expected, grad)
    assert len(caught) == 1 and not optimizer.last_step.fused
    np.testing.assert_array_equal(got, expected)


def test_an_empty_log_leaves_pythons_shared_bytes_alone(monkeypatch):
    """An empty log has one byte, which NVRTC writes to."""
    from cuda.bindings import nvrtc as bindings

    compile = bindings.nvrtcCompileProgram

    def compile_quietly(program, count, options):
        return compile(program, count - 1, [it for it in options if b"ptxas" not in it])

    monkeypatch.setattr(bindings, "nvrtcCompileProgram", compile_quietly)
    assert nvrtc.compile_cubin('extern "C" __global__ void k() {}', "sm_80").log == ""
    assert list(b" ") == [32]


@pytest.mark.parametrize(
    ("state", "dtype", "most_instructions"),
    [
        ("int8", "float32", 75),
        ("int8", "bfloat16", 82),
        ("int4", "bfloat16", 114),
        ("int2", "bfloat16", 114),
    ],
)
def test_the_fast_loop_stays_within_its_budget(root, state, dtype, most_instructions):
    machine_code = SimpleNamespace(**runpy.run_path(root / "benchmarks" / "machine_code.py"))
    kernel = default_step_kernel(ADAMW, state, dtype)
    cubin, log = nvrtc.compile_cubin(source.cuda_source([kernel]), "sm_90")
    loop = machine_code.fast_loop(machine_code.disassemble(cubin))
    assert len(loop) / (kernel.block // 32) <= most_instructions
    assert int(re.search(r"Used (\d+) registers", log)[1]) <= 96
    assert machine_code.contains(loop, "REDUX") and machine_code.contains(loop, "LDG")
    assert not machine_code.contains(loop, "LD|ST|SHFL")


def test_only_the_checked_reciprocal_flushes_subnormals():
    """A root that flushed v, while m survived, would make a step far longer than lr."""
    text = source.cuda_source([default_step_kernel(ADAMW, "fp32", "float32")])
    ptx = nvrtc.compile_cubin(text, "compute_90").image.decode()
    assert set(re.findall(r"\S+\.ftz\S*f32", ptx)) == {"rcp.approx.ftz.f32"}


def test_kernels_share_a_translation_unit():
    kernels = {
        "small_blocks": default_step_kernel(ADAMW, "int4", "float32"),
        "doubles": default_step_kernel(ADAMW, "fp32", "float64"),
    }
    parts = [header("cuda/prelude.h"), header("warp.h")]
    parts += [block_loop(kernel, name).text for name, kernel in kernels.items()]
    parts += ["static_assert(small_blocks::BLOCK == 128 && doubles::BLOCK == 256);"]
    parts += ["static_assert(sizeof(small_blocks::real) == 4 && sizeof(doubles::real) == 8);"]
    assert "warning" not in nvrtc.compile_cubin("\n".join(parts), "sm_80").log


@pytest.mark.parametrize("dialect", ["cuda", "metal"])
def test_the_general_loop_starts_at_the_first_nonfinite_block(install, monkeypatch, dialect):
    """With the general loop cut out, only what the fast loop stored is left."""
    monkeypatch.setattr({"cuda": executor, "metal": metal}[dialect], "probe", lambda *_: None)
    name = f"fast loop of {dialect}"
    install(
        host_gpu.backend(
            name,
            dialect,
            registry.by_name("numpy"),
            lambda text: text.replace("int(block * BLOCK) < stop", "false"),
        )
    )
    param, grad = np.zeros(1024, "f"), np.ones(1024, "f")
    grad[700] = np.nan
    ss.AdamW8bit(backend=name, min_size=0).step(param, grad)
    np.testing.assert_array_equal(np.flatnonzero(param), np.arange(512))


@pytest.mark.parametrize(
    "divisor",
    [
        lambda ops, b: b,
        lambda ops, b: b + b * 0.5,
        lambda ops, b: ops.where(b > 0.0, b, 1.0),
        lambda ops, b: ops.maximum(b, 1e-30),
        lambda ops, b: ops.minimum(ops.abs(b), 1.0),
        lambda ops, b: ops.clip(b, 1e-30, 1.0) * 1e-9,
        lambda ops, b: ops.clip(b, 1.0, 1e30) * 2e8,
    ],
)
def test_division_is_right_where_the_hardware_reciprocal_is_not(monkeypatch, divisor):
    monkeypatch.setattr(executor, "probe", lambda *_: None)
    backend = host_gpu.backend("", "cuda", registry.by_name("numpy"))
    kernel = Kernel(
        "a quotient",
        lambda ops, inputs, _: {"a": inputs["a"] / divisor(ops, inputs["b"])},
        {"a": Buffer("float32"), "b": Buffer("float32", access="read")},
    )
    divisors = [np.full(256, size, "f") for size in (1e-39, 3.0, 2e38)]
    quotients = [2.0**-7 * divisor(np, b) for b in divisors]
    batch = Batch([256] * 3, {"a": quotients, "b": divisors}, [{}], [0] * 3, [0] * 3)
    backend.compile(kernel, DeviceId("cpu"))(batch)
    np.testing.assert_allclose(quotients, 2.0**-7, rtol=1e-3)  # A subnormal has few digits.


@pytest.mark.parametrize("plugin", ["CUDA_NUMPY", "METAL"])
def test_all_lanes_read_a_scalar_state_before_one_overwrites_it(install, rng, plugin):
    """With float state, nothing else makes the lanes of NAdam's kernel meet."""
    install(backend := host_gpu_backend(plugin))
    grads, results = rng.standard_normal((3, 16, 255), "f"), []
    for name in (backend.name, "portable"):
        optimizer, params = ss.NAdam(backend=name), list(np.zeros((16, 255), "f"))
        for grad in grads:
            optimizer.step(params, list(grad))
            assert optimizer.last_step.fused == (name != "portable")
        results.append(params)
    np.testing.assert_allclose(*results, atol=1e-7)


def test_schedule_free_counts_exactly_whatever_the_learning_rate(install):
    """Its count is multiplied by x / x at each step, which an approximate quotient makes drift."""
    install(backend := host_gpu_backend("CUDA_NUMPY"))
    for lr in np.geomspace(1e-5, 1, 24):
        optimizer, param = ss.ScheduleFreeAdamW(lr=lr, backend=backend.name), np.zeros(256, "f")
        for _ in range(8):
            optimizer.step(param, np.ones(256, "f"))
        assert optimizer.last_step.fused and np.all(optimizer.moments()["count"] == 8)
