"""Memory that is mapped from nameless scratch files, for `offload="disk"`.

A mapping holds a file descriptor. So only the first few requests get a file of exactly their size,
and later ones share files that double in size. A file is deleted with its last array, or when the
process ends.
"""

import mmap
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path

from ..locks import fork_safe_lock

_EXACT_FILES, _LEAST_SHARED_BYTES = 4, 1 << 26
_IN_MEMORY = ("tmpfs", "ramfs", "devtmpfs")


def _is_in_memory(folder: str) -> bool:
    """Whether a folder's files take RAM. Only on Linux does a temporary folder commonly do so."""
    if sys.platform != "linux":
        return False
    try:
        mounts, device = Path("/proc/self/mountinfo").read_bytes(), os.stat(folder).st_dev
    except OSError:
        return False
    for line in os.fsdecode(mounts).split("\n"):
        fields, _, rest = line.partition(" - ")
        if fields.split()[2:3] == [f"{os.major(device)}:{os.minor(device)}"]:
            kind, source, *_ = rest.split(" ")
            return kind in _IN_MEMORY or source.startswith("/dev/zram")
    return False


def _candidate_folders() -> list[str]:
    home = os.path.expanduser("~")
    return [tempfile.gettempdir(), "/var/tmp", os.path.join(home, ".cache"), home]


def default_folder() -> str:
    """Return the temporary folder if it is on a disk, and otherwise another folder that is."""
    for folder in (candidates := _candidate_folders()):
        if os.access(folder, os.W_OK | os.X_OK) and not _is_in_memory(folder):
            return folder
    raise OSError(
        f'offload="disk" found no writable folder on a disk among {", ".join(candidates)}; '
        "name one with offload_dir"
    )


class ScratchFile(mmap.mmap):
    """A mapped file whose bytes are handed out from its start. Only those take room on the disk."""

    owner: tuple[int, str | None]
    used = 0
    _descriptor: int

    @classmethod
    def create(cls, directory: str | None, folder: str, size: int) -> "ScratchFile":
        with tempfile.TemporaryFile(dir=folder) as file:
            file.truncate(size)
            self = cls(file.fileno(), size)
            self.owner, self._descriptor = (os.getpid(), directory), os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        return self

    def take(self, size: int) -> memoryview:
        """Return the next bytes. Their disk space is reserved, as a full disk would cause a SIGBUS."""
        start = self.used
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(self._descriptor, start, size)
        else:
            with open(self._descriptor, "wb", closefd=False) as file:
                file.seek(start)
                file.writelines(_zeros(size))
        self.used += size
        return memoryview(self)[start : self.used]


def _zeros(size: int) -> Iterable[bytes]:
    return (bytes(min(size - at, 1 << 22)) for at in range(0, size, 1 << 22))


_files: weakref.WeakSet[ScratchFile] = weakref.WeakSet()
_lock = fork_safe_lock()


def scratch_memory(size: int, directory: str | None) -> memoryview:
    """Return zeros in a scratch file in this folder, or in the default one."""
    folder = directory or default_folder()
    try:
        with _lock:
            files = [it for it in _files if it.owner == (os.getpid(), directory)]
            file = next((it for it in files if it.used + size <= len(it)), None)
            if file is None:
                shared = max(_LEAST_SHARED_BYTES, sum(it.used for it in files))
                capacity = size if len(files) < _EXACT_FILES else max(size, shared)
                _files.add(file := ScratchFile.create(directory, folder, capacity))
            return file.take(size)
    except OSError as error:
        reason = f'offload="disk" could not reserve {size:,} bytes: {error.strerror}'
        raise OSError(error.errno, reason, folder) from error
