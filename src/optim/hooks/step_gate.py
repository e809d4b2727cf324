"""Keeps other threads out of a step that begins in backward's hooks and ends in `step()`.

A lock cannot do it alone: for a GPU, autograd runs the hooks on threads of its own.
"""

import errno
import os
import threading
import weakref

#: The seconds that a thread waits for an unfinished step that makes no progress.
TIMEOUT = 120.0

_gates: "weakref.WeakSet[StepGate]" = weakref.WeakSet()


class StepGate:
    """Knows which threads are in the middle of a step. Call its methods while holding `lock`."""

    def __init__(self, lock: "threading.RLock") -> None:
        self._lock = lock
        self._changed = threading.Condition(lock)
        #: The threads that take part in the unfinished step. Empty between steps.
        self._training: set[int] = set()
        self._waiting = 0
        #: Counts the calls of `enter_step`.
        self._progress = 0
        _gates.add(self)

    @property
    def in_step(self) -> bool:
        """Whether a step has begun and not ended."""
        return bool(self._training)

    def enter_step(self, *threads: int) -> None:
        """Begin or continue a step, in which this thread and `threads` take part."""
        if self._waiting and not self._training:  # Or steps in quick succession would starve them.
            self._changed.wait_for(lambda: self._training or not self._waiting, TIMEOUT)
        self._training.update(threads, (threading.get_ident(),))
        self._progress += 1

    def end_step(self) -> None:
        """Let in the threads that are waiting."""
        self._training.clear()
        self._changed.notify_all()

    def wait_for_end(self) -> None:
        """Wait, with the lock released, until no other thread is in the middle of a step."""
        if not self._training or threading.get_ident() in self._training:
            return
        try:
            self._waiting += 1
            while self._training:
                progress = self._progress
                self._changed.wait_for(lambda: not self._training, TIMEOUT)
                if self._training and self._progress == progress:
                    raise TimeoutError(
                        errno.ETIMEDOUT,
                        f"another thread began a step during backward, and for {TIMEOUT:g} s has "
                        "not finished it; it must call optimizer.step() before it waits for this one",
                    )
        finally:
            self._waiting -= 1
            self._changed.notify_all()

    def _drop_other_threads(self) -> None:
        self._changed, self._waiting = threading.Condition(self._lock), 0
        if threading.get_ident() not in self._training:
            self._training.clear()


def _after_fork_in_child() -> None:
    for gate in _gates:
        gate._drop_other_threads()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
