"""The calls into torch that only a CUDA device can run."""

import functools

import torch

from ....core.kernels.kernel import Kernel, Launcher
from ....core.runtime.backend import DeviceId
from . import driver, nvrtc
from .executor import CudaRuntime, cuda_launcher
from .packing import CudaCalls


@functools.cache
def _runtime(number: int) -> CudaRuntime:
    device, compiler = torch.device("cuda", number), nvrtc.version()
    major, minor = torch.cuda.get_device_capability(device)
    capability = 10 * major + minor

    def stream() -> int:
        return int(torch.cuda.current_stream(device).cuda_stream)

    calls = CudaCalls(
        compile=lambda text: driver.load(
            nvrtc.compile_for_device(text, capability), number, stream
        ),
        address=torch.Tensor.data_ptr,
        # From pinned memory the copy is queued, and torch keeps the source until it has run.
        upload=lambda values: torch.from_numpy(values).pin_memory().to(device, non_blocking=True),
        download=lambda tensor: tensor.numpy(force=True),
        zeros=lambda count: torch.zeros(count, dtype=torch.float64, device=device),
        pinned=lambda count: torch.zeros(
            count, dtype=torch.int64, device="cpu", pin_memory=True
        ).numpy(),
        capacity=driver.argument_capacity(compiler, capability),
    )
    return CudaRuntime(calls)


def launcher(kernel: Kernel, id: DeviceId) -> Launcher | None:
    return cuda_launcher(kernel, _runtime(id.number))
