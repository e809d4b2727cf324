"""The torch backend, with fused kernels for the CPU, CUDA, ROCm, XPU and Apple's MPS."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any

from ..core.arrays import Array
from ..core.errors import Unavailable
from ..core.kernels.kernel import Kernel, Launcher
from ..core.runtime.backend import Backend, ColumnFingerprint, DeviceId, Layout, Memory, Scan
from . import cpu_launcher, first_available, hookimpl, host

#: An address above this is no offset from a null pointer.
_BEYOND_ANY_OFFSET = 1 << 40


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise Unavailable(f"torch did not import: {error}") from error
    return torch


def _accepts(array: Array) -> bool:
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(array, torch.Tensor):
        return False
    # A subclass that intercepts operations, such as DTensor, has no memory of its own.
    return type(array).__torch_dispatch__ is torch.Tensor.__torch_dispatch__


def _devices() -> list[DeviceId]:
    torch = _torch()
    counts = {"cuda": torch.cuda.device_count(), "xpu": torch.xpu.device_count()}
    gpus = [DeviceId(kind, number) for kind, count in counts.items() for number in range(count)]
    return [DeviceId("cpu"), *gpus, *[DeviceId("mps")] * torch.backends.mps.is_available()]


def _device_of(tensor: Array) -> DeviceId:
    device = tensor.device
    if device.type == "meta":
        raise TypeError("it is on the meta device, which holds no values")
    return DeviceId(device.type, device.index or 0)


def _native(device: DeviceId) -> str:
    return "cpu" if device.kind == "cpu" else str(device)


def _to_host(tensor: Array) -> Any:
    if tensor.dtype == _torch().bfloat16:
        return tensor.detach().view(_torch().int16).numpy(force=True).view(host.bfloat16())
    return tensor.numpy(force=True)


def _from_host(values: Any, device: DeviceId) -> Array:
    torch = _torch()
    copy = values.astype(
        values.dtype.newbyteorder("=") if not values.dtype.isnative else values.dtype
    )
    if values.dtype.name == "bfloat16":
        return torch.from_numpy(copy.view("int16")).view(torch.bfloat16).to(_native(device))
    return torch.from_numpy(copy).to(_native(device))


def _is_sparse(tensor: Array) -> bool:
    return tensor.layout is not sys.modules["torch"].strided


def _address_on_a_mac(tensor: Array) -> int:
    """On MPS a pointer names a buffer object, so each buffer is given a range of its own."""
    if not tensor.is_mps:
        return int(tensor.data_ptr())
    offset = tensor.storage_offset() * tensor.element_size()
    return int((tensor.untyped_storage().data_ptr() << 48) + offset)


def _method(name: str) -> Callable[[Array], Any]:
    torch = sys.modules.get("torch")  # The method itself is quicker, but not worth an import.
    return operator.methodcaller(name) if torch is None else getattr(torch.Tensor, name)


def _has_memory(tensor: Array) -> bool:
    """False for a view of a null pointer: a `ZeroTensor`, or a tensor whose storage was freed."""
    return bool(tensor.data_ptr() != tensor.storage_offset() * tensor.element_size())


def _is_zero_tensor(tensor: Array) -> bool:
    """Whether it is autograd's `ZeroTensor`, whose storage has a size but no address."""
    if _has_memory(tensor) or not (tensor.numel() and tensor.untyped_storage().nbytes()):
        return False
    return not tensor.any()


def _layout(tensor: Array) -> Layout:
    if _is_sparse(tensor) or _is_zero_tensor(tensor):
        return Layout((), False, False)
    if tensor.numel() and not _has_memory(tensor):
        raise ValueError(f"a tensor of shape {tuple(tensor.shape)} has had its storage freed")
    size = tensor.element_size()
    direct = tensor.is_contiguous() and not tensor.is_neg() and tensor.data_ptr() % size == 0
    return Layout(tuple(stride * size for stride in tensor.stride()), True, direct)


def _fingerprint(address: Callable[[Array], int]) -> ColumnFingerprint:
    shape, *readers = map(_method, ("size", "is_contiguous", "is_neg", "get_device"))
    readers.append(operator.attrgetter("dtype"))

    def scan(tensors: Sequence[Array]) -> Scan:
        addresses = list(map(address, tensors))
        has_memory = [True] * len(tensors)
        if min(addresses, default=0) < _BEYOND_ANY_OFFSET:
            has_memory = list(map(_has_memory, tensors))
        # Thousands of live torch.Size objects would set off the garbage collector.
        shapes = list(map(hash, map(shape, tensors)))
        return Scan([has_memory, shapes, *(list(map(it, tensors)) for it in readers)], addresses)

    return ColumnFingerprint(scan)


def _entries(tensor: Array) -> tuple[Array, Array] | None:
    torch = _torch()
    if not _is_sparse(tensor):
        if not _is_zero_tensor(tensor):
            return None
        indices = torch.empty(0, dtype=torch.int64, device=tensor.device)
        return indices, indices.to(tensor.dtype)
    tensor = tensor.detach()
    tensor = (tensor.to_dense() if tensor.is_mkldnn else tensor).to_sparse_coo().coalesce()
    rows = tensor.indices().new_zeros(tensor.indices().shape[1])
    for coordinates, length in zip(tensor.indices(), tensor.shape):
        rows = rows * length + coordinates
    width = tensor.shape[tensor.sparse_dim() :].numel()
    indices = rows[:, None] * width + torch.arange(width, device=tensor.device)
    return indices.reshape(-1), tensor.values().reshape(-1)


def _put(tensor: Array, indices: Array, values: Array) -> None:
    tensor.view(-1)[indices] = values


def _compile_for_cpu(kernel: Kernel, device: DeviceId) -> Launcher:
    address, threads = _torch().Tensor.data_ptr, _torch().get_num_threads
    return cpu_launcher(kernel, address, threads=threads, openmp=True)


def _compile_for_cuda(kernel: Kernel, device: DeviceId) -> Launcher | None:
    from .gpu.cuda import torch_device

    return torch_device.launcher(kernel, device)


def _compile_for_metal(kernel: Kernel, device: DeviceId) -> Launcher | None:
    from .gpu.metal import torch_device

    return torch_device.launcher(kernel)


def compile_with_triton(kernel: Kernel, device: DeviceId) -> Launcher | None:
    from .gpu.triton import triton_launcher

    return triton_launcher(kernel, device, _has_float64(device))


#: The code generators to try on each platform, in order. Any other takes the portable path.
GENERATORS: dict[str, list[Callable[[Kernel, DeviceId], Launcher | None]]] = {
    "cpu": [_compile_for_cpu],
    "cuda": [_compile_for_cuda, compile_with_triton],
    "mps": [_compile_for_metal],
    "ROCm": [compile_with_triton],
    "xpu": [compile_with_triton],
}


def platform(device: DeviceId) -> str:
    """Return the device's kind, or "ROCm" for AMD's GPUs, which torch calls "cuda" too."""
    return "ROCm" if device.kind == "cuda" and _torch().version.hip else device.kind


def _compile(kernel: Kernel, device: DeviceId) -> Launcher | None:
    return first_available(*GENERATORS.get(platform(device), ()))(kernel, device)


def _has_float64(device: DeviceId) -> bool:
    if device.kind == "xpu":
        return bool(_torch().xpu.get_device_properties(device.number).has_fp64)
    return device.kind != "mps"


def _watch(scalar: Array) -> Callable[[], float | None]:
    torch = _torch()
    copy = torch.empty((), dtype=scalar.dtype, device="cpu", pin_memory=True)
    copy.copy_(scalar, non_blocking=True)
    copied = torch.accelerator.current_stream(scalar.device.index).record_event()
    return lambda: float(copy) if copied.query() else None


@functools.cache
def _side_stream(device: Any, is_download: bool) -> Any:
    """One stream for each direction, as the link carries both at once."""
    return _torch().Stream(device)


def _copy_async(pairs: Sequence[tuple[Array, Array]]) -> Callable[[], None]:
    accelerator, (target, source) = _torch().accelerator, pairs[0]
    device = source.device if target.is_cpu else target.device
    previous, main = accelerator.current_stream(), accelerator.current_stream(device.index)
    side = _side_stream(device, target.is_cpu)
    side.wait_stream(main)
    try:  # A stream is a context manager only from torch 2.7 on.
        accelerator.set_stream(side)
        for target, source in pairs:
            target.copy_(source, non_blocking=True)
    finally:
        accelerator.set_stream(main)
        accelerator.set_stream(previous)  # `set_stream` changes the current device too.
    return functools.partial(main.wait_event, side.record_event())


def _is_capturing(device: DeviceId) -> bool:
    module = getattr(_torch(), device.kind) if device.kind in ("cuda", "xpu") else None
    if module is None or not hasattr(module, "is_current_stream_capturing"):
        return False  # Only recent versions of torch have graphs for XPU.
    with module.device(device.number):
        return bool(module.is_current_stream_capturing())


def _from_buffer(buffer: memoryview, dtype: str) -> Array:
    return _torch().frombuffer(buffer, dtype=getattr(_torch(), dtype))


def _pin(size: int, device: DeviceId) -> Any:
    if platform(device) != "cuda":
        return None
    from .gpu.cuda import driver

    return driver.pinned_buffer(size, device.number, lambda: _is_capturing(device))


@hookimpl
def slimstep_backend() -> Backend:
    address = _address_on_a_mac if sys.platform == "darwin" else _method("data_ptr")
    return Backend(
        name="torch",
        accepts=_accepts,
        devices=_devices,
        device_of=_device_of,
        to_host=_to_host,
        from_host=_from_host,
        transfer=lambda tensor, device: tensor.detach().to(_native(device), copy=True),
        compile=_compile,
        compile_factored=_compile,
        memory=Memory(
            address=address,
            layout=_layout,
            fingerprint=_fingerprint(address),
            overlap=host.exact_overlap(address, _layout),
        ),
        watch=lambda device: _watch if device.kind in ("cuda", "xpu") else None,
        is_capturing=_is_capturing,
        has_graph_pool=True,
        has_float64=_has_float64,
        from_buffer=_from_buffer,
        pin=_pin,
        synchronize=lambda device: _torch().accelerator.synchronize(device.number),
        copy_async=lambda device: None if device.kind in ("cpu", "mps") else _copy_async,
        bitcast=host.reinterpret,
        put=_put,
        entries=_entries,
        mark_written=lambda tensors: _torch().autograd.graph.increment_version(tensors),
        context=lambda device: _torch().no_grad(),
        priority=10,
    )
