"""Threads for kernels. They survive fork, and leave other libraries' settings alone."""

import contextlib
import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

_FIRST_PROCESS = os.getpid()


class _Pool:
    """Helper threads, started as they are needed.

    A `ThreadPoolExecutor` takes a lock in `submit` that `fork` takes too. A fork waits for a step to
    end, so the two could deadlock.
    """

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[None], Any, Any]] = queue.SimpleQueue()
        self._threads = 0

    def grow(self, count: int) -> int:
        """Start threads until there are `count`. Returns how many of those there are."""
        with contextlib.suppress(RuntimeError):  # The interpreter is exiting, or is out of threads.
            while self._threads < count:
                threading.Thread(target=self._serve, name="slimstep", daemon=True).start()
                self._threads += 1
        return min(count, self._threads)

    def submit(self, future: Future[None], function: Any, argument: Any) -> None:
        self._calls.put((future, function, argument))

    def _serve(self) -> None:
        while True:
            future, function, argument = self._calls.get()
            if future.set_running_or_notify_cancel():
                function(argument)
                future.set_result(None)


@functools.cache
def _pool(process: int) -> _Pool:
    """Return the pool of a process id, since a forked child has its parent's pool but none of the threads."""
    return _Pool()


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


def run_on_threads(function: Any, argument: Any, allowed: int, useful: int, openmp: bool) -> None:
    """Call a C function on up to `allowed` threads, of which `useful` have enough work to take.

    The calls share their work through a counter, so any one of them can finish it alone.

    OpenMP's threads spin for milliseconds after each of torch's operations, and would hold up a
    pool of ours, so for torch we borrow them. They do not exist in a forked child.
    """
    if (
        min(allowed, useful) > 1
        and openmp
        and os.getpid() == _FIRST_PROCESS
        and (parallel := _openmp())
    ):
        parallel(function, argument, allowed, 0)  # With fewer, OpenMP would end its spare threads.
        return
    if min(allowed, useful) == 1:
        function(argument)
        return
    pool = _pool(os.getpid())
    helpers = [Future[None]() for _ in range(pool.grow(min(allowed, useful) - 1))]
    try:
        for helper in helpers:
            pool.submit(helper, function, argument)
        function(argument)
    finally:
        wait([helper for helper in helpers if not helper.cancel()])
