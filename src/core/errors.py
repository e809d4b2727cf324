"""The library's own exceptions and its warning category."""

import warnings
from collections.abc import Set


class SlimstepWarning(UserWarning):
    """A portable fallback, a plugin that did not load or a non-finite gradient."""


class NonFiniteError(ValueError, FloatingPointError):
    """A NaN or an infinity where only finite values can go."""


class CheckpointError(ValueError):
    """A checkpoint that is damaged, foreign, newer than this release, or another model's."""


class Unavailable(RuntimeError):
    """A backend, device or fused kernel cannot be had. The message says why."""


def warn(message: str) -> None:
    warnings.warn(message, SlimstepWarning, stacklevel=3)


def warn_once(messages: Set[str], warned: set[str]) -> None:
    """Give each of the warnings that is not yet in `warned`, and add it there."""
    for message in sorted(messages - warned):
        warned.add(message)
        warn(message)
