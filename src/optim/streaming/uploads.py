"""Copying weights to the device, on a thread and a stream of their own.

The model's thread runs no operator for a copy. Selective checkpointing counts operators, and would
find others in the recomputation than in the forward pass.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait

import torch

from .host import dense_bytes, is_dense, pinned_bytes
from .plan import UPLOAD_BUFFERS
from .streams import has_streams, running_on, work_so_far

_THREAD_NAME = "slimstep-upload"


class Copy:
    """A parameter's copy on the device. Making one only allocates it, on the current stream."""

    #: Set by the first upload.
    tensor: torch.Tensor

    def __init__(self, param: torch.Tensor, device: torch.device, is_resident: bool) -> None:
        self.param, self.storage = param, torch.UntypedStorage(param.nbytes, device=device)
        #: Whether it outlives a pass, and so is compared with the parameter before the next.
        self.is_resident = is_resident
        self.upload: Future[None] | None = None
        #: The parameter's version and address when that upload began. None if another is due.
        self.stamp: tuple[int, int] | None = None
        #: For a resident copy, a hash of the host's bytes that it was filled from.
        self.digest: int | None = None
        #: While the model is watched for writes, a sum of the copy's bytes as they should be.
        self.checksum: int | None = None


class Uploader:
    """Works on copies, in the order that it is asked to."""

    def __init__(self, device: torch.device, buffer_bytes: int) -> None:
        self._device, self._buffer_bytes = device, buffer_bytes
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=_THREAD_NAME)
        self._stream = torch.Stream(device) if has_streams(device) else None
        count = 0 if self._stream is None else UPLOAD_BUFFERS
        #: Each pinned buffer, with an event for the last copy out of it.
        self._buffers = itertools.cycle(
            [(pinned_bytes(buffer_bytes), torch.Event(device)) for _ in range(count)]
        )

    def start(self, copies: list[Copy], takes_checksums: bool) -> Future[None]:
        """Start to fill the copies. Any stream may read them once the result is done."""

        def fill(copy: Copy) -> None:
            self._fill(copy)
            copy.checksum = _checksum(copy.tensor) if takes_checksums else None

        return self._submit(fill, copies)

    def find_written(self, copies: list[Copy]) -> list[Copy]:
        """Those whose bytes no longer have their checksum. It waits for the device."""
        written: list[Copy] = []

        def compare(copy: Copy) -> None:
            if _checksum(copy.tensor) != copy.checksum:
                written.append(copy)

        if copies := [it for it in copies if it.checksum is not None]:
            self._submit(compare, copies).result()
        return written

    def wait(self, upload: Future[None]) -> None:
        """Wait until an upload has ended, however it does."""
        # The garbage collector may end a pass on any thread, the one that uploads included.
        if not threading.current_thread().name.startswith(_THREAD_NAME):
            wait([upload])

    def _submit(self, work: Callable[[Copy], None], copies: list[Copy]) -> Future[None]:
        # Kernels that are already queued may still be using the memory that the copies were given.
        is_free = None if self._stream is None else work_so_far(self._device)
        return self._thread.submit(self._run, work, list(copies), is_free)

    def _run(
        self, work: Callable[[Copy], None], copies: list[Copy], is_free: torch.Event | None
    ) -> None:
        with contextlib.ExitStack() as stack:
            stack.callback(copies.clear)  # So that the caller, not this thread, frees them.
            if self._stream is not None and is_free is not None:
                stack.enter_context(running_on(self._stream, after=is_free))
                stack.callback(self._stream.synchronize)
            for copy in copies:
                work(copy)

    def _fill(self, copy: Copy) -> None:
        source = copy.param.detach()
        source = source if is_dense(source) else source.clone()
        digest = _digest(source) if copy.is_resident else None
        if digest is not None and digest == copy.digest:
            return
        copy.digest = None
        target = source.new_empty(0, device=self._device)
        target.set_(copy.storage, 0, source.shape, source.stride())
        if self._stream is None:
            target.copy_(source)
        else:
            pieces = (dense_bytes(it).split(self._buffer_bytes) for it in (source, target))
            for piece, destination in zip(*pieces):
                buffer, is_sent = next(self._buffers)
                is_sent.synchronize()
                destination.copy_(buffer[: len(piece)].copy_(piece), non_blocking=True)
                is_sent.record(self._stream)
        # `.data` has a version of its own, which then counts only the model's writes.
        copy.tensor, copy.digest = target.data, digest


def _digest(tensor: torch.Tensor) -> int:
    """A hash of a host tensor. Its version would miss writes through `.data` or through NumPy."""
    import xxhash

    return xxhash.xxh3_64_intdigest(dense_bytes(tensor).numpy().data)


def _checksum(tensor: torch.Tensor) -> int:
    data = dense_bytes(tensor)
    words, rest = data.tensor_split([len(data) // 8 * 8])
    return int(words.view(torch.int64).sum() + rest.sum())
