"""Locks that a forked child can use.

A child has only the thread that forked. It could never take a lock that another thread held, and
what that lock guards would be half changed. So `fork` waits until it can hold all of these locks.
"""

import os
import threading
import weakref


class _ForkGuard:
    """Holds every registered lock across a fork."""

    def __init__(self) -> None:
        self._locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()
        #: Guards the two collections. A fork takes it first, so no lock is added meanwhile.
        self._own_lock = threading.RLock()
        self._acquired: list[threading.RLock] = []

    def register(self, lock: "threading.RLock") -> None:
        """Include a lock for as long as it lives."""
        with self._own_lock:
            self._locks.add(lock)

    def acquire_all(self) -> None:
        """Acquire every lock, in whatever order other threads nest them."""
        timeout = 0.5
        while (busy := self._try_acquire_all(timeout)) is not None:
            # Its owner may be waiting for one of the others, which are free again now.
            with busy:
                timeout *= 2

    def _try_acquire_all(self, timeout: float) -> "threading.RLock | None":
        """Acquire every lock, or else acquire none and return one that stayed busy."""
        self._own_lock.acquire()
        self._acquired.append(self._own_lock)
        for lock in list(self._locks):
            if not lock.acquire(timeout=timeout):
                self.release_all()
                return lock
            self._acquired.append(lock)
        return None

    def release_all(self) -> None:
        """Release what `acquire_all` took, in the parent or in the child."""
        acquired, self._acquired = self._acquired, []
        for lock in reversed(acquired):
            lock.release()


_guard = _ForkGuard()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_guard.acquire_all,
        after_in_parent=_guard.release_all,
        after_in_child=_guard.release_all,
    )


def fork_safe_lock() -> "threading.RLock":
    """A reentrant lock that `fork` waits for. It is a plain `RLock`, and as quick to take."""
    _guard.register(lock := threading.RLock())
    return lock


#: Held while compiling or importing on first use, as LLVM and Python take locks of their own then.
FIRST_USE_LOCK = fork_safe_lock()
