"""Threads for kernels. They survive fork, and leave other libraries' settings alone."""

import concurrent.futures
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

_FIRST_PROCESS = os.getpid()


@functools.cache
def _pool(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """By process id, since a forked child has its parent's pool but none of the threads."""
    return concurrent.futures.ThreadPoolExecutor(max(os.cpu_count() or 1, 8), "slimstep")


@functools.cache
def _openmp() -> Callable[..., None] | None:
    """The entry to a parallel region, which GCC's, LLVM's and Intel's runtimes all export."""
    parallel = (
        getattr(ctypes.CDLL(None), "GOMP_parallel", None) if sys.platform == "linux" else None
    )
    if parallel is not None:
        parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
        parallel.restype = None
    return parallel


def default_threads() -> int:
    """SLIMSTEP_NUM_THREADS, else OMP_NUM_THREADS, else the cores that this process may use."""
    if text := os.environ.get("SLIMSTEP_NUM_THREADS"):
        if not text.isdecimal() or int(text) == 0:
            raise ValueError(f"SLIMSTEP_NUM_THREADS must be an integer >= 1, got {text!r}")
        return int(text)
    if (text := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(text):
        return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share(function: Any, argument: Any, allowed: int, useful: int, openmp: bool) -> None:
    """Call a C function on this thread and on others. Any one call can do all of its work.

    OpenMP's threads spin for milliseconds after each of torch's operations, and would hold up a
    pool of ours, so for torch we borrow them. They do not exist in a forked child.
    """
    if (
        min(allowed, useful) > 1
        and openmp
        and os.getpid() == _FIRST_PROCESS
        and (parallel := _openmp())
    ):
        parallel(function, argument, allowed, 0)  # A smaller team would make it end threads.
        return
    helpers = []
    try:
        for _ in range(min(allowed, useful) - 1):
            try:
                helpers.append(_pool(os.getpid()).submit(function, argument))
            except RuntimeError:  # The interpreter is exiting, or is out of threads.
                break
        function(argument)
    finally:
        concurrent.futures.wait([helper for helper in helpers if not helper.cancel()])
