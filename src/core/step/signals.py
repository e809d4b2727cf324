"""Holds back signal handlers while a step changes weights and state.

Python runs a handler between any two instructions. Ctrl-C would leave a step half done, and a
handler that saves a checkpoint would see one.
"""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


class DeferredSignals:
    """A context manager. The handlers of signals that arrive inside it run when it ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._pending: list[tuple[int, FrameType | None]] = []
        self._deferring = False

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is not threading.main_thread():  # No other runs handlers.
            return self
        try:
            self._deferring = True
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    signal.signal(number, self._receive)
        except BaseException:  # From a handler that has not been replaced yet.
            self.__exit__()
            raise
        return self

    def _receive(self, number: int, frame: FrameType | None) -> None:
        # If another handler raises before this one is removed, it stays and only passes signals on.
        if self._deferring:
            self._pending.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def deliver(self) -> None:
        """Run the handlers of the signals that have arrived so far."""
        if self._pending:
            number, frame = self._pending.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self.deliver()

    def __exit__(self, *_: object) -> None:
        try:
            # SIGINT comes last, since its handler raises, and would then end this loop.
            for number, handler in reversed(self._handlers.items()):
                displaced = signal.signal(number, handler)
                if displaced != self._receive:  # A delivered handler has installed another.
                    signal.signal(number, displaced)
        finally:
            self._deferring = False
            self.deliver()
