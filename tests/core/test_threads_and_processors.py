"""Threads, processes, plugins and processors."""

import concurrent.futures
import re

import numpy as np
import pytest

import slimstep as ss
from slimstep.backends.cpu import jit
from slimstep.backends.cpu.target import Target
from slimstep.cli.kernel import default_step_kernel
from slimstep.core.kernels.norms import norm_kernel
from slimstep.core.rules import ADAMW

GRADS = np.random.default_rng(0).standard_normal((3, 700_001), "f")


def trained():
    optimizer, param = ss.AdamW8bit(max_grad_norm=1.0), np.zeros(700_001, "f")
    for grad in GRADS:
        optimizer.step(param, grad)
    return param.tobytes()


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    results = set()
    for threads in "125":
        monkeypatch.setenv("SLIMSTEP_NUM_THREADS", threads)
        results.add(trained())
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        results.update(future.result() for future in [pool.submit(trained) for _ in range(4)])
    assert len(results) == 1


@pytest.mark.parametrize("threads", "137")
def test_runs_of_chunks_step_every_element_once(monkeypatch, threads):
    monkeypatch.setenv("SLIMSTEP_NUM_THREADS", threads)
    sizes = np.random.default_rng(0).choice([1, 300, 65_536, 200_001], 300, p=[0.4, 0.4, 0.1, 0.1])
    params = [np.zeros(size, "f") for size in sizes]
    optimizer = ss.SGD(lr=1.0, nonfinite="skip")
    optimizer.step(params, [np.ones_like(param) for param in params])
    assert optimizer.last_step.fused
    assert all((param == -1).all() for param in params)
    assert optimizer.last_step.grad_norm == pytest.approx(sizes.sum() ** 0.5)


def test_a_norm_reads_every_element_of_whole_chunks_once(rng):
    """It takes their blocks out of order, so no two blocks here are alike."""
    size = 2 * 65_536 + 777
    grad = np.repeat(rng.uniform(0, 1, size // 256 + 1), 256)[:size].astype("f")
    optimizer = ss.SGD(nonfinite="skip")
    optimizer.step(np.zeros(size, "f"), grad)
    assert optimizer.last_step.grad_norm == pytest.approx(np.linalg.norm(np.float64(grad)), 1e-6)
    bad = rng.choice(size, 300, replace=False)
    grad[bad] = np.nan
    optimizer.step(np.zeros(size, "f"), grad)
    assert optimizer.last_step.nonfinite == len(bad)


def test_a_step_restores_subnormals():
    trained()
    assert np.float32(1e-40) * np.float32(1) > 0


def test_torchs_thread_count_is_used_and_kept_and_fork_works(python):
    code = """
import os, numpy, torch, slimstep
def step(x):
    optimizer = slimstep.AdamW8bit(min_size=10**9 if os.getpid() != parent else 0)
    optimizer.step(x[0], x[1]); assert x[0][-1] < 1
parent, arrays = os.getpid(), numpy.ones((2, 2, 10**6), "f")
torch.set_num_threads(1)
before = len(os.listdir("/proc/self/task"))
step(torch.from_numpy(arrays[0]))
assert (torch.get_num_threads(), len(os.listdir("/proc/self/task"))) == (1, before)
torch.set_num_threads(2)
tensors, optimizer = torch.from_numpy(arrays[0]), slimstep.AdamW8bit()
optimizer.step(*tensors), step(arrays[1])
if os.fork() == 0:
    optimizer.step(*tensors), step(arrays[1])
    os._exit(0)
print("child", os.wait()[1], torch.get_num_threads())
"""
    assert "child 0 2" in python("-c", code, SLIMSTEP_NUM_THREADS="2")


def test_a_first_step_needs_no_compiler_cache_or_extra(python, tmp_path):
    code = """
import sys, slimstep
assert not {"llvmlite", "torch", "jax", "cupy", "safetensors"} & sys.modules.keys()
import numpy
optimizer = slimstep.AdamW8bit()
optimizer.step(*numpy.ones((2, 5000), "f"))
print(optimizer.last_step.fused, {"torch", "jax", "cupy"} & sys.modules.keys())
"""
    assert (
        python("-c", code, PATH="", HOME=str(tmp_path), XDG_CACHE_HOME=str(tmp_path)).strip()
        == "True set()"
    )
    assert [path.name for path in tmp_path.iterdir()] == ["site"]


def test_a_broken_plugin_costs_a_warning(python):
    output = python("-m", "slimstep", "devices", plugins=["no_such_module"])
    assert "SlimstepWarning: the plugin 'plugin0' did not load" in output
    assert re.search(r"numpy +\| cpu:0 +\| step, norm, scale, clip, accumulate", output)
    assert re.search(r"plugin0 .*No module named 'no_such_module'", output)
    assert re.search(r"cupy .*did not import", output)


def test_two_plugins_of_one_name_are_an_error(python):
    output = python("-m", "slimstep", "devices", plugins=["slimstep.backends.numpy"], status=2)
    assert "both slimstep.backends.numpy and slimstep.backends.numpy provide" in output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1", ""), r"fsqrt\s+v\d+\.4s"),
        (Target("arm64-apple-darwin", "apple-m1", ""), r"fsqrt\.4s"),
        (Target("x86_64-unknown-linux-gnu", "x86-64-v4", "+avx512bw"), r"vsqrtps.*zmm"),
        (Target("x86_64-unknown-linux-gnu", "x86-64-v3", "+avx2"), r"vsqrtps.*ymm"),
    ],
    ids=lambda x: getattr(x, "cpu", ""),
)
def test_kernels_compile_to_vectors_for_other_processors(target, instruction):
    kernels = [
        default_step_kernel(ADAMW, *case) for case in (("int8", "float32"), ("int4", "float16"))
    ]
    texts = [jit.assembly(kernel, target) for kernel in (*kernels, norm_kernel("bfloat16", True))]
    assert all(re.search(instruction, text) for text in texts[:2])
    # Nothing else is sure to be there when the code is linked.
    calls = re.findall(r"^\s*bl\s+_?(\w+)", "".join(texts), re.MULTILINE)
    assert set(calls) <= {"memcpy", "memset", "bzero"}


def test_every_register_width_gives_the_same_bits(python):
    """Each width has its own x86 instructions. If this machine lacks them, LLVM splits vectors."""
    code = """
import hashlib, itertools, numpy, slimstep, sys
from slimstep.backends.cpu.target import Target
Target.register = int(sys.argv[1])
cases = itertools.product(("int8", {"m": "int4"}), (slimstep.AdamW4bit, slimstep.Lion))
for state, kind in [*cases, ("int2", slimstep.AdamW)]:
    param, *grads = numpy.random.default_rng(0).standard_normal((4, 70001), "f")
    optimizer = kind(state=state, max_grad_norm=1.0)
    print([hashlib.md5(optimizer.step(param, grad)).hexdigest() for grad in grads])
"""
    assert len({python("-c", code, register) for register in (4, 8, 16)}) == 1
