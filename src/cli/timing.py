"""Measuring time and memory for benchmarks."""

import ctypes
import gc
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

#: A step that has taken this many seconds in all is timed no more, once it has three times.
_PATIENCE = 8.0


class Prepared(NamedTuple):
    """A step, and the work that has to come before each run of it and is not timed."""

    step: Callable[[], object]
    prepare: Callable[[], object] = lambda: None

    def __call__(self) -> None:
        self.step()


def interleaved(
    steps: Mapping[str, Prepared | Callable[[], object]],
    rounds: int,
    wait: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Median seconds, taking turns so that a busy machine slows all alike. `wait` drains a GPU."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            if len(times[name]) < 3 or sum(times[name]) < _PATIENCE:
                if isinstance(step, Prepared):
                    step.prepare()
                wait()
                start = time.perf_counter()
                step()
                wait()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(values) for name, values in times.items()}


def resident_bytes(field: str = "VmRSS") -> int:
    """One of the sizes that Linux reports for this process."""
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return int(match[1]) * 1024


def peak_growth(work: Callable[[], object]) -> int | None:
    """How far resident memory rose while `work` ran; None where the system does not say."""
    gc.collect()
    try:
        if sys.platform == "linux":  # Otherwise freed memory would be reused unseen.
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
        Path("/proc/self/clear_refs").write_text("5")
        before = resident_bytes()
    except OSError:
        work()
        return None
    work()
    return resident_bytes("VmHWM") - before
