"""Copying weights to the device, on a thread and a stream of their own."""

import contextlib
import itertools
import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from .host import dense_bytes, pinned_bytes
from .plan import UPLOAD_BUFFERS
from .streams import has_streams, running_on, work_so_far

_THREAD_NAME = "slimstep-upload"


@dataclass(eq=False)
class Copy:
    """A parameter's copy on the device."""

    param: torch.Tensor
    tensor: torch.Tensor
    #: Whether it outlives a pass, and so is compared with the parameter before the next.
    is_resident: bool
    #: The parameter's `stamp` when the latest upload was asked for. None if one is due.
    stamp: object = None
    upload: Future[None] | None = None
    #: A hash of the bytes that a resident copy has.
    digest: int | None = None


class Uploader:
    """Fills copies in the order that they are asked for."""

    def __init__(self, device: torch.device, buffer_bytes: int) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
        self._stream = torch.Stream(device) if has_streams(device) else None
        if self._stream is not None:
            buffers = [pinned_bytes(buffer_bytes) for _ in range(UPLOAD_BUFFERS)]
            self._buffer_bytes = buffer_bytes
            #: Each pinned buffer, with an event for the last copy out of it.
            self._buffers = itertools.cycle([(it, torch.Event(device)) for it in buffers])

    def start(self, copies: list[Copy]) -> Future[None]:
        """Start to fill the copies. Any stream may read them once the result is done."""
        # Kernels that are already queued may still be using the memory that the copies were given.
        is_free = None if self._stream is None else work_so_far(self._device)
        return self._thread.submit(self._fill, list(copies), is_free)

    def wait(self, upload: Future[None]) -> None:
        """Wait until an upload has ended, however it does."""
        # The garbage collector may end a pass on any thread, the one that uploads included.
        if not threading.current_thread().name.startswith(_THREAD_NAME):
            wait([upload])

    def _fill(self, copies: list[Copy], is_free: torch.Event | None) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(copies.clear)  # So that the caller, not this thread, frees them.
            if self._stream is not None and is_free is not None:
                stack.enter_context(running_on(self._stream, after=is_free))
                stack.callback(self._stream.synchronize)
            for copy in copies:
                self._fill_one(copy)

    def _fill_one(self, copy: Copy) -> None:
        # Writing through `.data` leaves the copy's version to count the model's own writes.
        source, target = copy.param.detach(), copy.tensor.data
        if source.stride() != target.stride():
            source = torch.empty_like(target, device="cpu").copy_(source)
        digest = _digest(source) if copy.is_resident else None
        if digest is not None and digest == copy.digest:
            return
        copy.digest = None
        if self._stream is None:
            target.copy_(source)
        else:
            pieces = (dense_bytes(it).split(self._buffer_bytes) for it in (source, target))
            for piece, destination in zip(*pieces):
                buffer, is_sent = next(self._buffers)
                is_sent.synchronize()
                destination.copy_(buffer[: len(piece)].copy_(piece), non_blocking=True)
                is_sent.record(self._stream)
        copy.digest = digest


def _digest(tensor: torch.Tensor) -> int:
    """A hash of a host tensor. Its version would miss writes through `.data` or through NumPy."""
    import xxhash

    return xxhash.xxh3_64_intdigest(dense_bytes(tensor).numpy().data)
