"""Checks the address spaces of Metal source with clang, as g++ knows nothing of them.

The source is read as C++ for OpenCL. That refuses a wrong address space. It takes a pointer that
names none as generic, where Metal refuses it, so those are looked for. CLANG names the compiler.
"""

import functools
import os
import re
import subprocess
from pathlib import Path

_FLAGS = "-x clcpp -target spir64 -fsyntax-only -w -cl-no-stdinc -Xclang -ast-dump"
_GENERIC_POINTER = re.compile(r"(?:VarDecl|CStyleCastExpr) [^'\n]*'[^'\n]*__generic [^'\n]*\*.*")


@functools.cache
def checked(text):
    """Return the source, or raise `AssertionError` with what is wrong."""
    clang, include = os.environ.get("CLANG", "clang-19"), Path(__file__).with_name("opencl")
    command = [clang, *_FLAGS.split(), f"-I{include}", "-"]
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    assert not done.returncode, done.stderr[:2000]
    generic = _GENERIC_POINTER.findall(done.stdout)
    assert not generic, f"pointers with no address space: {generic[:5]}"
    return text
