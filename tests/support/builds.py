"""Keeps what the stand-ins for GPUs compile, under build/, so that each thing is compiled once."""

import functools
import hashlib
import subprocess
from pathlib import Path

from filelock import FileLock

FOLDER = Path(__file__).parents[2] / "build" / "simulated-gpu"


@functools.cache
def compiler():
    """The version of g++, and the processor that it takes this one for."""
    return subprocess.check_output(
        ["g++", "-march=native", "-v", "-E", "-xc++", "/dev/null"], stderr=subprocess.STDOUT
    )


def built(key, build):
    """The file for `key`, which `build(path)` writes if no process has yet."""
    path = FOLDER / hashlib.sha256(repr(key).encode()).hexdigest()
    if not path.exists():
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                build(partial := path.with_suffix(".partial"))
                partial.replace(path)
    return path
