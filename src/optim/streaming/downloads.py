"""Sending each gradient from the device to its parameter, while backward goes on.

Autograd runs a device's nodes on a thread of its own, and the host's on the thread that called
`backward`. So a weight's copy hangs on two nodes. The device's node starts the download and returns
at once. The host's node waits for it, and hands the gradient to the parameter as any other is: hooks
run, the store adds it, and `backward` returns only when all that is done.
"""

import bisect
import threading
import weakref
from typing import Any, NamedTuple

import torch

from ..hooks.base import hooks_on
from .host import dense_bytes, is_dense, pinned_bytes
from .streams import has_streams, running_on, work_so_far

_ALIGNMENT = 64
#: The seconds after which backward stops waiting for a host thread that an error may have ended.
_PATIENCE = 60.0


class _Download(NamedTuple):
    grad: torch.Tensor
    #: Whether the copy into the pinned buffer has been started. If not, `finish` makes the copy.
    is_started: bool
    #: The end of that copy, or else of the kernels that make the gradient.
    event: torch.Event


class Downloader:
    """Lends parts of one pinned buffer to gradients, and holds backward up if the host lags."""

    def __init__(self, device: torch.device, buffer_bytes: int, backlog_bytes: int) -> None:
        self._device, self._backlog_bytes = device, backlog_bytes
        self._changed = threading.Condition()
        #: The unfinished downloads, by the address of their host tensor.
        self._downloads: dict[int, _Download] = {}
        #: The start and the stop of each part of the buffer that a tensor still uses, in order.
        self._lent: list[tuple[int, int]] = []
        if has_streams(device):
            self._stream, self._buffer = torch.Stream(device), pinned_bytes(buffer_bytes)

    def attach(self, param: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        """An alias of a parameter's copy, whose gradient goes to the parameter."""
        if not param.requires_grad or torch.is_inference_mode_enabled():
            return copy.detach()
        with torch.enable_grad():  # Like the parameter, it requires a gradient in either mode.
            on_host = _OnHost.apply(param, self)  # type: ignore[no-untyped-call]
            attached: torch.Tensor = _OnDevice.apply(on_host, self, [copy])  # type: ignore[no-untyped-call]
        return attached

    def start(self, grad: torch.Tensor) -> torch.Tensor:
        """A host tensor that has the gradient's values once `finish` has returned."""
        # A second derivative and the search for NaN both read the result at once.
        is_read_now = torch.is_grad_enabled() or torch.is_anomaly_enabled()
        if is_read_now or grad.is_sparse or not grad.numel() or not has_streams(self._device):
            return grad.cpu()
        grad = grad if is_dense(grad) else grad.clone()
        with self._changed:
            self._changed.wait_for(lambda: self._may_start(grad.nbytes), _PATIENCE)
            offset, is_made = self._free_offset(grad.nbytes), work_so_far(self._device)
            if offset is None:
                host, download = (
                    torch.empty_like(grad, device="cpu"),
                    _Download(grad, False, is_made),
                )
            else:
                part = self._buffer[offset : offset + grad.nbytes]
                with running_on(self._stream, after=is_made):
                    part.copy_(dense_bytes(grad), non_blocking=True)
                download = _Download(grad, True, self._stream.record_event())
                # Through NumPy it gets a storage of its own, whose end tells that the part is free.
                host = torch.from_numpy(part.numpy()).view(grad.dtype)
                host = host.as_strided(grad.shape, grad.stride())
                bisect.insort(self._lent, (offset, offset + grad.nbytes))
            self._downloads[host.data_ptr()] = download
            weakref.finalize(host.untyped_storage(), self._release, host.data_ptr(), offset)
        return host

    def finish(self, host: torch.Tensor, param: torch.Tensor) -> torch.Tensor:
        """Wait for the values of a tensor from `start`, and return the parameter's gradient."""
        if host.is_sparse or (download := self._downloads.get(host.data_ptr())) is None:
            return host
        if not download.is_started:
            with running_on(self._stream, after=download.event):
                host.copy_(download.grad)
        download.event.synchronize()
        # Autograd makes a first gradient `.grad` itself, which would keep the buffer from others.
        would_be_kept = download.is_started and param.grad is None and not hooks_on(param)
        del download
        self._release(host.data_ptr(), None)
        return host.clone() if would_be_kept else host

    def wait_until_idle(self) -> None:
        """Wait until no gradient is left on the device."""
        with self._changed:
            self._changed.wait_for(lambda: not self._downloads, _PATIENCE)

    def abandon(self) -> None:
        """Free the device of the gradients of a backward pass that has failed."""
        for address in list(self._downloads):
            self._release(address, None)

    def _may_start(self, size: int) -> bool:
        backlog = sum(it.grad.nbytes for it in list(self._downloads.values()))
        has_room = backlog + size <= self._backlog_bytes and self._free_offset(size) is not None
        return has_room or not backlog

    def _free_offset(self, size: int) -> int | None:
        offset = 0
        for start, stop in list(self._lent):
            if offset + size <= start:
                break
            offset = stop + -stop % _ALIGNMENT
        return offset if offset + size <= len(self._buffer) else None

    def _release(self, address: int, offset: int | None) -> None:
        """Free a download's gradient on the device, and the part of the buffer at `offset`."""
        with self._changed:
            if address in self._downloads:
                self._downloads.pop(address).event.synchronize()
            self._lent[:] = [it for it in self._lent if it[0] != offset]
            self._changed.notify_all()


class _OnHost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, param: torch.Tensor, downloader: Downloader) -> torch.Tensor:
        ctx.param, ctx.downloader = param, downloader
        ctx.set_materialize_grads(False)
        return param.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return None if grad is None else ctx.downloader.finish(grad, ctx.param), None


class _OnDevice(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, _: torch.Tensor, downloader: Downloader, copy: list[torch.Tensor]
    ) -> torch.Tensor:
        ctx.downloader = downloader
        ctx.set_materialize_grads(False)
        return copy[0].detach()  # In a list, as autograd would take a tensor for an input.

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None, None]:
        return None if grad is None else ctx.downloader.start(grad), None, None
