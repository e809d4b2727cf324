"""What a backend plugin is written with. docs/your-own-backend.md is the guide."""

from collections.abc import Callable

from ..core.arrays import Array
from ..core.errors import Unavailable
from ..core.kernels.kernel import Batch, Buffer, Kernel, Launcher, Totals
from ..core.runtime.backend import Backend, DeviceId, Layout, Memory
from ..core.runtime.executor import Executor, Operands, TableLauncher, TensorTable, scalar_rows
from .cpu.threads import default_threads
from .hookspec import hookimpl

__all__ = [
    "Backend",
    "Batch",
    "Buffer",
    "DeviceId",
    "Executor",
    "Kernel",
    "Launcher",
    "Layout",
    "Memory",
    "Operands",
    "TableLauncher",
    "TensorTable",
    "Totals",
    "Unavailable",
    "cpu_launcher",
    "first_available",
    "hookimpl",
    "scalar_rows",
]


def cpu_launcher(
    kernel: Kernel,
    address: Callable[[Array], int],
    *,
    threads: Callable[[], int] | None = None,
    openmp: bool = False,
) -> Launcher:
    """The fused CPU form of a kernel, for any arrays whose memory `address` can give.

    `threads` is asked at each call how many to use. Set `openmp` if the library computes on
    OpenMP's threads, and the kernel will too.
    """
    try:
        from .cpu.launcher import CpuLauncher
    except (ImportError, OSError) as error:
        raise Unavailable(f"llvmlite did not load: {error}") from error
    return CpuLauncher(kernel, address, threads or default_threads, openmp)


def first_available(
    *compilers: Callable[[Kernel, DeviceId], Launcher | None],
) -> Callable[[Kernel, DeviceId], Launcher | None]:
    """Return a `Backend.compile` that tries these in order, and takes the first launcher.

    If there is none and any of them raised `Unavailable`, it raises that with all their reasons.
    """

    def compile(kernel: Kernel, device: DeviceId) -> Launcher | None:
        reasons = []
        for compiler in compilers:
            try:
                if launcher := compiler(kernel, device):
                    return launcher
            except Unavailable as reason:
                reasons.append(str(reason))
        if reasons:
            raise Unavailable("; ".join(dict.fromkeys(reasons)))
        return None

    return compile
