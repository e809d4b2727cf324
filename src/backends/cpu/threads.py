"""A plain thread pool that survives fork and leaves other libraries' thread settings alone."""

import concurrent.futures
import functools
import os
from collections.abc import Callable


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(max(os.cpu_count() or 1, 8), "slimstep")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def default_threads() -> int:
    """SLIMSTEP_NUM_THREADS, else OMP_NUM_THREADS, else the cores that this process may use."""
    if text := os.environ.get("SLIMSTEP_NUM_THREADS"):
        if not text.isdecimal() or int(text) == 0:
            raise ValueError(f"SLIMSTEP_NUM_THREADS must be an integer >= 1, got {text!r}")
        return int(text)
    if (text := os.environ.get("OMP_NUM_THREADS", "")).isdecimal() and int(text):
        return int(text)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share(work: Callable[[], None], threads: int) -> None:
    """Call `work` on this thread and on others. Any one call can do all of it."""
    helpers = []
    try:
        for _ in range(threads - 1):
            try:
                helpers.append(_pool().submit(work))
            except RuntimeError:  # The interpreter is exiting, or is out of threads.
                break
        work()
    finally:
        concurrent.futures.wait([helper for helper in helpers if not helper.cancel()])
