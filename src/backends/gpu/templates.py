"""The C++ files of this package, and the constants that they share with the Python side."""

import importlib.resources
import string

#: The name of every generated kernel's entry point.
NAME = "slimstep_kernel"
#: The elements that one warp takes, and the threads in a thread block.
CHUNK, THREADS = 4096, 128


def header(name: str) -> str:
    """The text of one of this package's C++ files, such as "cuda/prelude.h"."""
    return importlib.resources.files(__package__).joinpath(name).read_text()


def fill(name: str, /, **values: object) -> str:
    """The text of a C++ file, with each `$placeholder` replaced by its value."""
    return string.Template(header(name)).substitute(values)
