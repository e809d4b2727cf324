"""The library's own exceptions and its warning category."""

import warnings


class SlimstepWarning(UserWarning):
    """A fallback to the portable path, a plugin that did not load, or a non-finite gradient."""


class NonFiniteError(ValueError, FloatingPointError):
    """A NaN or an infinity where only finite values can go."""


class CheckpointError(ValueError):
    """A checkpoint that is damaged, foreign, newer than this release, or another model's."""


class Unavailable(RuntimeError):
    """A backend, device or fused kernel cannot be had. The message says why."""


def warn(message: str) -> None:
    warnings.warn(message, SlimstepWarning, stacklevel=3)
