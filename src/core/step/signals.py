"""Holds back Python's signal handlers while a step changes weights and state.

Python runs a handler between any two instructions. Ctrl-C would leave a step half done, and a
handler that saves a checkpoint would see one. Blocking the signals would not help, as any other
thread may receive them on the main thread's behalf.
"""

import ctypes
import functools
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGALRM", "SIGUSR1", "SIGUSR2", "SIGBREAK")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]

_Handler = Callable[[int, FrameType | None], Any]
#: Room for a `struct sigaction` of any system. Its fields are never read.
_Action = ctypes.c_int64 * 32
_sigaction = None if os.name == "nt" else ctypes.PyDLL(None).sigaction
_get_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_c_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)


def _set_python_handler(number: int, handler: _Handler) -> None:
    """Replace a signal's Python handler, and keep its C handler, flags and mask.

    `signal.signal` alone would remove a C handler, such as faulthandler's.
    """
    if _sigaction:
        _sigaction(number, None, action := _Action())
        restore = functools.partial(_sigaction, number, action, None)
    else:  # On Windows a signal has a handler and nothing more.
        restore = functools.partial(_set_c_handler, number, _get_c_handler(number))
    try:
        signal.signal(number, handler)
    finally:
        restore()  # This runs no Python code, so no handler can interrupt it.


class DeferredSignals:
    """A context manager. The handlers of signals that arrive inside it run when it ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, _Handler] = {}
        self._pending: list[tuple[int, FrameType | None]] = []

    def __enter__(self) -> "DeferredSignals":
        # Only the main thread runs signal handlers.
        if threading.current_thread() is not threading.main_thread():
            return self
        try:
            for number in _SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    self._handlers[number] = handler
                    _set_python_handler(number, self._receive)
        except BaseException:  # A handler that is not replaced yet has raised.
            self.__exit__()
            raise
        return self

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending.append((number, frame))

    def deliver(self) -> None:
        """Run the handlers of the signals that have arrived so far."""
        if self._pending:
            number, frame = self._pending.pop(0)
            try:
                self._handlers[number](number, frame)
            finally:
                self.deliver()

    def _restore_handlers(self) -> None:
        try:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._receive:  # A handler may have set another.
                    _set_python_handler(number, handler)
        except BaseException:  # A handler that is restored already has raised.
            self._restore_handlers()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._restore_handlers()
        finally:
            self.deliver()
