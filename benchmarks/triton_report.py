"""Compile Triton's kernels for AMD and NVIDIA, which needs no GPU; report what they cost."""

import argparse
import dataclasses
import re
import subprocess
import tempfile

import numpy as np
import torch
import triton
from cuda_report import instructions_per_element as cuda_instructions
from machine_code import disassemble, fast_loop
from triton.backends.compiler import GPUTarget

import slimstep as ss
from slimstep.backends import Batch, cpu_launcher, registry
from slimstep.backends.gpu.triton.launcher import TritonLauncher
from slimstep.backends.gpu.triton.target import GPU_TILES, Target
from slimstep.cli.kernel import default_step_kernel
from slimstep.cli.table import table
from slimstep.conformance.subject import DTYPES, numpy_dtype
from slimstep.conformance.test_rules import cells
from slimstep.core.rules import ADAMW

ARCHITECTURES = {
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
    "gfx1100": GPUTarget("hip", "gfx1100", 32),
}


class CompilingDriver:
    """Stands in for a GPU's driver, so that Triton compiles what is launched. It runs nothing."""

    def __init__(self, architecture):
        self._architecture, self.utils = architecture, self
        #: Each launch's binary: a cubin, or AMD's code object.
        self.launched = []

    def get_current_device(self):
        return self._architecture

    def get_current_stream(self, device):
        return self

    def get_current_target(self):
        return ARCHITECTURES[self._architecture]

    def get_device_properties(self, device):
        return {"max_shared_mem": 1 << 16}

    def load_binary(self, name, binary, shared, device):
        """Returns a module, a function, its registers and spills, and the most threads."""
        return name, binary, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, function, *_: stream.launched.append(function)


def gpu_launcher(kernel, widest="float64"):
    return TritonLauncher(kernel, Target(torch.device("cpu"), widest, GPU_TILES))


def launch(launcher, architecture, count=1):
    """Call a launcher on `count` tensors, and return the binaries that it launched."""
    scalars = dict.fromkeys(launcher.source.scalars.inputs, 0.5)
    arrays = dict.fromkeys(launcher.kernel.buffers, [torch.empty(1)] * count)
    zeros, shapes = [0] * count, [(2, 3)] * count
    triton.runtime.driver.set_active(driver := CompilingDriver(architecture))
    try:
        launcher(Batch([6] * count, arrays, [scalars], zeros, zeros, matrix_shapes=shapes))
    finally:
        triton.runtime.driver.set_active(None)
    return driver.launched


def compiled_blocks(launcher, architecture):
    """Return Triton's `CompiledKernel` for `run_blocks`."""
    launch(launcher, architecture)
    (compiled,) = launcher.module.run_blocks.device_caches[architecture][0].values()
    return compiled


def usage(compiled):
    """Return a compiled kernel's vector registers, and how much of its state is spilled."""
    if "amdgcn" in compiled.asm:
        fields = dict(re.findall(r"\.(\w+): +(\d+)", compiled.asm["amdgcn"]))
        spilled = ("vgpr_spill_count", "sgpr_spill_count", "private_segment_fixed_size")
        return int(fields["vgpr_count"]), sum(int(fields[name]) for name in spilled)
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        fields = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    return int(fields["REG"]), int(fields["STACK"]) + int(fields["LOCAL"])


def instructions_per_element(launcher):
    """In the fast loop, on sm_90. A lane takes a 32nd of a tile in each turn."""
    code = disassemble(compiled_blocks(launcher, "sm_90").asm["cubin"])
    return len(fast_loop(code, vote="REDUX")) / (GPU_TILES.elements // 32)


def kernels_in_use():
    """The kernels of every rule in every format, with the dtypes in turn, and of all utilities."""
    kernels = {}

    def record(kernel, device):
        kernels[kernel] = None
        return cpu_launcher(kernel, lambda x: x.ctypes.data) if kernel.factored else None

    backends = registry.installed().backends
    hooks = {"compile": record, "compile_factored": record}
    backends["recorder"] = dataclasses.replace(backends["numpy"], name="recorder", **hooks)
    options = {"backend": "recorder"}

    def ones(dtype):
        return {"weight": np.ones((64, 256), numpy_dtype(dtype))}

    def step(kind, dtype, grads=None, **more):
        optimizer = kind(min_size=0, **options, **more)
        optimizer.step(ones(dtype), ones(dtype) if grads is None else grads)
        return optimizer

    for cell in cells(None, True):
        state = ss.Sparse() if cell.format == "sparse" else cell.format
        step(cell.kind, cell.dtype, state=state, **cell.options)
    for dtype, format in zip((*DTYPES, "bfloat16"), ("int8", "int8", "bf16", "fp32", "fp32")):
        ss.clip_by_value(ss.clip_by_norm(ones(dtype), 1.0, **options), -1, 1, **options)
        step(ss.AdamW, dtype, state=format, ema=0.99, nonfinite="skip").moments("weight")
        stores = [ss.GradientAccumulator(format=format, **options) for _ in range(2)]
        for store in 2 * stores:
            store.add(ones(dtype))
        stores[0].pop()
        step(ss.AdamW, dtype, stores[1], state=format, max_grad_norm=1.0)
    for dtype in ("bfloat16", "float16"):
        step(ss.AdamW, dtype, state="int8", master_bits=24)
    return list(kernels)


def every_kernel():
    kernels = kernels_in_use()
    spilling = 0
    for kernel in kernels:
        launcher, spills = gpu_launcher(kernel), []
        for architecture in ARCHITECTURES:
            launch(launcher, architecture)
            if launcher.source.has_blocks and usage(compiled_blocks(launcher, architecture))[1]:
                spills.append(architecture)
        print(kernel.name + f": spills on {', '.join(spills)}" * bool(spills), flush=True)
        spilling += bool(spills)
    print(f"{len(kernels)} kernels compiled for {', '.join(ARCHITECTURES)}; {spilling} spill")


def adamw():
    rows = []
    for state, dtype in (
        ("fp32", "float32"), ("int8", "float32"), ("int4", "float32"), ("int8", "bfloat16"),
        ("int4", "bfloat16"), ("bf16", "bfloat16"), ("fp16", "float16"),
    ):  # fmt: skip
        launcher = gpu_launcher(kernel := default_step_kernel(ADAMW, state, dtype))
        count = instructions_per_element(launcher)
        registers, spilled = zip(*(usage(compiled_blocks(launcher, it)) for it in ARCHITECTURES))
        costs = f"{count:.1f}", f"{count / cuda_instructions(kernel):.2f}"
        rows.append((state, dtype, *costs, ", ".join(map(str, registers)), sum(spilled)))
    header = ("state", "weights", "instructions per element on sm_90", "× the CUDA kernel's")
    print(table((*header, f"registers on {', '.join(ARCHITECTURES)}", "spilled"), rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="compile every rule, format and utility")
    (every_kernel if parser.parse_args().all else adamw)()
