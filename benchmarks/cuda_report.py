"""Compile CUDA kernels with NVRTC, which needs no GPU; report their instructions and resources."""

import argparse
import itertools
import re

from machine_code import disassemble, fast_loop

from slimstep.backends.cpu.storage import BITS
from slimstep.backends.gpu.cuda import nvrtc, source
from slimstep.backends.gpu.cuda.arguments import Row
from slimstep.backends.gpu.templates import CHUNK
from slimstep.cli.kernel import default_step_kernel
from slimstep.cli.table import table
from slimstep.core.quantization.formats import DENSE
from slimstep.core.rules import ADAMW, RULES, SGD

ARCHITECTURES = ("sm_75", "sm_80", "sm_90")


def traffic(kernel):
    """Bytes that a parameter moves, and the least possible: its weight, gradient and codes alone."""
    moved = {"element": 0.0, "block": 0.0}
    for buffer in kernel.buffers.values():
        moved[buffer.per] += BITS[buffer.element] / 8 * (2 if buffer.access == "update" else 1)
    # Each chunk also reads its column of the table and takes a ticket.
    overhead = 8 * (Row.BUFFERS + len(kernel.buffers) + 1) / CHUNK
    return moved["element"] + moved["block"] / kernel.block + overhead, moved["element"]


def usage(kernel):
    """Registers on each architecture, and bytes spilled in all."""
    text = source.cuda_source([kernel])
    log = "".join(nvrtc.compile_cubin(text, arch).log for arch in ARCHITECTURES)
    registers = ", ".join(re.findall(r"Used (\d+) registers", log))
    return registers, sum(map(int, re.findall(r"(\d+) bytes spill", log)))


def instructions_per_element(kernel):
    """In the fast loop, on sm_90. A lane takes a 32nd of a block in each turn."""
    cubin = nvrtc.compile_cubin(source.cuda_source([kernel]), "sm_90").image
    return len(fast_loop(disassemble(cubin))) / (kernel.block // 32)


def every_kernel():
    rules = [(rule, {"momentum": 0.9} if rule is SGD else {}) for rule in RULES.values()]
    dtypes, rows = ("float32", "bfloat16", "float16"), []
    builds = list(itertools.product(rules, DENSE, dtypes, (False, True)))
    for (rule, options), state, dtype, scaled in builds:
        kernel = default_step_kernel(rule, state, dtype, scaled=scaled, **options)
        rows.append((kernel.name + ", scaled" * scaled, *usage(kernel)))
    if spilling := [row for row in rows if row[-1]]:
        print(table(("kernel", "registers", "bytes spilled"), spilling))
    print(f"{len(spilling)} of {len(rows)} kernels spill")


def adamw():
    rows = []
    for state, dtype in (
        ("fp32", "float32"), ("int8", "float32"), ("int4", "float32"), ("int8", "bfloat16"),
        ("int4", "bfloat16"), ("int2", "float32"), ("int2", "bfloat16"),
        ("bf16", "bfloat16"), ("fp16", "float16"),
    ):  # fmt: skip
        kernel = default_step_kernel(ADAMW, state, dtype)
        count = f"{instructions_per_element(kernel):.1f}"
        rows.append((state, dtype, count, *usage(kernel), *(f"{x:.2f}" for x in traffic(kernel))))
    header = ("state", "weights", "instructions per element on sm_90")
    header += (f"registers on {', '.join(ARCHITECTURES)}", "bytes spilled")
    print(table((*header, "bytes moved per parameter", "least possible"), rows))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true", help="look for spills in every rule's steps")
    (every_kernel if parser.parse_args().all else adamw)()
