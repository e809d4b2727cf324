"""Sends this process a real signal at a chosen point of a call, the same point in every run.

A point is where Python runs signal handlers, in slimstep's code or in the `signal` module that it
calls: as a function starts, and after a call to a built-in one. It is given as its file, its line
and its function's name.
"""

import contextlib
import inspect
import signal
import sys
from pathlib import Path

import slimstep

_PACKAGE = str(Path(slimstep.__file__).parent)
_WATCHED = (_PACKAGE, signal.signal.__code__.co_filename)


@contextlib.contextmanager
def _at_each_point(visit):
    def profile(frame, event, _):
        code = frame.f_code
        # Python also enters a generator to close it, and ignores what is raised there.
        starts = event == "call" and not code.co_flags & inspect.CO_GENERATOR
        if (starts or event == "c_return") and code.co_filename.startswith(_WATCHED):
            visit((code.co_filename.removeprefix(_PACKAGE), frame.f_lineno, code.co_name))

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def points_of(function):
    """Call the function, and return each point in it."""
    points = []
    with _at_each_point(points.append):
        function()
    return points


@contextlib.contextmanager
def signal_at(points, index, number=signal.SIGINT):
    """Raise a signal at one of the points of an earlier, equal call.

    A few loops depend on where the allocator has put the arrays. So this counts the visits to that
    line alone, and raises the signal at the end if there were too few.
    """
    remaining = points[: index + 1].count(points[index])

    def visit(point):
        nonlocal remaining
        remaining -= point == points[index]
        if not remaining:
            sys.setprofile(None)
            signal.raise_signal(number)

    with _at_each_point(visit):
        yield
    if remaining:
        signal.raise_signal(number)
