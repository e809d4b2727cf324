"""Keep compiled kernels on disk. A cache that cannot be read or written only costs a compilation."""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_directory() -> Path:
    """The variable SLIMSTEP_CACHE_DIR, or else the user's cache directory."""
    chosen = os.environ.get("SLIMSTEP_CACHE_DIR")
    return Path(chosen) if chosen else platformdirs.user_cache_path("slimstep", appauthor=False)


def _checksum(name: str, contents: bytes) -> bytes:
    """It covers the name, so that another kernel's file is rejected too."""
    return hashlib.sha256(name.encode() + contents).digest()


def _write_atomically(path: Path, contents: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(contents)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load_or_build(key: str, build: Callable[[], bytes]) -> bytes:
    """The bytes stored for `key`, if they are intact. Otherwise `build` makes them, to be stored."""
    name = hashlib.sha256(key.encode()).hexdigest()
    try:
        path = cache_directory() / "kernels" / name
    except RuntimeError:  # The user has no home directory.
        return build()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, contents = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if checksum == _checksum(name, contents):
            return contents
    contents = build()
    with contextlib.suppress(OSError):
        _write_atomically(path, _checksum(name, contents) + contents)
    return contents
