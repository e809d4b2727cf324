"""Atomic replacement of a file: readers see the old contents or the new, never a part."""

import contextlib
import errno
import functools
import io
import itertools
import os
import stat
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .locks import fork_safe_lock

#: The characters of the target's name that a temporary name repeats. Each may take four bytes.
_PREFIX_LENGTH = 24


@dataclass
class _Target:
    """What the concurrent replacements of one path share."""

    #: The sequence number of the last one that finished.
    sequence: int = -1


_sequence = itertools.count()
_targets: weakref.WeakValueDictionary[Path, _Target] = weakref.WeakValueDictionary()
_targets_lock = fork_safe_lock()


def stat_regular_file(path: str | os.PathLike[str]) -> os.stat_result:
    """As `os.stat`, but raises `OSError` for a folder, a pipe, a socket or a device."""
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "not a regular file", os.fspath(path))
    return status


class Replacement:
    """The temporary file that will replace another."""

    def __init__(self, file: io.FileIO) -> None:
        self.file = file
        self.sequence = next(_sequence)

    def mark_current(self) -> None:
        """Record that the contents are current now, so that they never replace newer ones."""
        self.sequence = next(_sequence)


@contextlib.contextmanager
def replace_file(path: str | os.PathLike[str]) -> Iterator[Replacement]:
    """Yield a temporary file, which is synced and renamed to `path` if the block succeeds.

    Symbolic links are followed. On POSIX an old file's permissions and owner are copied.
    """
    try:
        old = stat_regular_file(path)
    except FileNotFoundError:
        if os.path.basename(path) in ("", ".", ".."):  # It can only name a folder.
            raise
        old = None
    real = Path(os.path.realpath(path))
    temporary = real.with_name(f".{real.name[:_PREFIX_LENGTH]}.{os.urandom(8).hex()}.partial")
    with _targets_lock:
        target = _targets.setdefault(real, _Target())
    try:
        # The file stays private until it has the old file's permissions.
        opener = functools.partial(os.open, mode=0o600 if old else 0o666)
        # It is unbuffered, as a forked child would flush a buffer a second time.
        with io.FileIO(temporary, "x+", opener=opener) as file:
            # On Windows a mode only says read-only, and such a copy could not be removed again.
            if old and os.name == "posix":
                _copy_access(old, temporary)
            yield (replacement := Replacement(file))
            os.fsync(file.fileno())
        with _targets_lock:
            if replacement.sequence > target.sequence:
                temporary.replace(real)
                target.sequence = replacement.sequence
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    _sync_folder(real.parent)


def _copy_access(old: os.stat_result, path: Path) -> None:
    """Copy the group, the mode and the owner, each if this user and file system allow it."""
    with contextlib.suppress(OSError):
        os.chown(path, -1, old.st_gid)
    with contextlib.suppress(OSError):
        path.chmod(stat.S_IMODE(old.st_mode))
    with contextlib.suppress(OSError):
        os.chown(path, old.st_uid, -1)


def _sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut. Windows and some file systems cannot sync a folder."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
