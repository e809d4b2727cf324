"""DeepSpeed's AdamW for CPUs, which `slimstep bench` times where it is installed."""

import os
from collections.abc import Iterable
from typing import Any

from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.ops.op_builder import CPUAdamBuilder

#: For each value of SLIMSTEP_CPU, the compiler's flag and DeepSpeed's own for those instructions.
_LIMITS = {
    "avx2": ("-march=x86-64-v3", "-D__AVX256__"),
    "sse4": ("-march=x86-64-v2", "-D__SCALAR__"),
}


class _LimitedBuilder(CPUAdamBuilder):  # type: ignore[misc]
    def cpu_arch(self) -> str:
        return _LIMITS[os.environ["SLIMSTEP_CPU"]][0]

    def simd_width(self) -> str:
        return _LIMITS[os.environ["SLIMSTEP_CPU"]][1]


def adamw(params: Iterable[Any]) -> Any:
    """Return the optimizer, with torch's weight decay, and the instructions that slimstep may use."""
    if os.environ.get("SLIMSTEP_CPU"):
        _LimitedBuilder().jit_load(verbose=False)  # The optimizer takes the build that is loaded.
    return DeepSpeedCPUAdam(params, weight_decay=0.01)
