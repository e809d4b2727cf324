"""The processor that kernels are compiled for."""

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from ...core.errors import Unavailable

#: What SLIMSTEP_CPU may limit an x86 build to, with the features that the host must have.
_LIMITS = {
    "avx2": ("x86-64-v3", ("avx2", "fma", "f16c", "bmi2")),
    "sse4": ("x86-64-v2", ("sse4.2",)),
}


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def register(self) -> int:
        """float32 lanes in a vector register."""
        return 16 if self.has("avx512bw") else 8 if self.has("avx2") else 4

    @property
    def extension(self) -> str:
        """The x86 extension whose intrinsics kernels may use: "avx512", "avx2", or "" for none."""
        if self.register == 16 and self.has("avx512bw"):
            return "avx512"
        return "avx2" if self.register == 8 else ""


@functools.cache
def _host(limit: str) -> Target:
    triple = llvm.get_process_triple()
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise Unavailable(f"fused kernels need x86-64 or 64-bit Arm, and this is {triple}")
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot list them on some Arm systems; the CPU's name implies them.
        features = ""
    host = Target(triple, llvm.get_host_cpu_name(), features)
    if not limit:
        return host
    if limit not in _LIMITS:
        raise ValueError(f"SLIMSTEP_CPU must be one of {', '.join(_LIMITS)}, got {limit!r}")
    cpu, needed = _LIMITS[limit]
    if not all(map(host.has, needed)):
        raise Unavailable(f"SLIMSTEP_CPU asks for {limit}, which this processor lacks")
    return Target(triple, cpu, ",".join(f"+{feature}" for feature in needed))


def host_target() -> Target:
    """Return this machine's processor, limited by SLIMSTEP_CPU if that is set."""
    return _host(os.environ.get("SLIMSTEP_CPU", ""))
