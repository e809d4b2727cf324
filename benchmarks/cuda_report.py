"""Compile CUDA kernels with NVRTC, which needs no GPU; report registers, spills and traffic."""

import re

from slimstep.backends.cpu.storage import BITS
from slimstep.backends.gpu import nvrtc, source
from slimstep.cli.kernel import default_step_kernel
from slimstep.cli.table import table
from slimstep.core.rules import ADAMW

ARCHITECTURES = ("sm_75", "sm_80", "sm_90")


def traffic(kernel):
    """Bytes that a parameter moves, and the least possible: its weight, gradient and codes alone."""
    moved = {"element": 0.0, "block": 0.0}
    for buffer in kernel.buffers.values():
        moved[buffer.per] += BITS[buffer.element] / 8 * (2 if buffer.access == "update" else 1)
    # Each chunk also reads its column of the table and writes its totals.
    overhead = (8 * (4 + len(kernel.buffers)) + 4 * len(kernel.totals)) / source.CHUNK
    return moved["element"] + moved["block"] / kernel.block + overhead, moved["element"]


if __name__ == "__main__":
    rows = []
    for state, dtype in (
        ("fp32", "float32"), ("int8", "float32"), ("int4", "float32"), ("int8", "bfloat16"),
        ("bf16", "bfloat16"), ("fp16", "float16"),
    ):  # fmt: skip
        kernel = default_step_kernel(ADAMW, state, dtype)
        logs = [
            nvrtc.compile_cubin(source.source(kernel, "cuda").text, arch).log
            for arch in ARCHITECTURES
        ]
        registers = ", ".join(re.search(r"Used (\d+) registers", log)[1] for log in logs)
        spilled = sum(int(n) for log in logs for n in re.findall(r"(\d+) bytes spill", log))
        rows.append((state, dtype, registers, spilled, *(f"{x:.2f}" for x in traffic(kernel))))
    header = ("state", "weights", f"registers on {', '.join(ARCHITECTURES)}", "bytes spilled")
    print(table((*header, "bytes moved per parameter", "least possible"), rows))
