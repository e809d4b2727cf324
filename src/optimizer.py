"""The base of the optimizers for trees of arrays: the core's, with checkpoint files."""

import os

from .core import optimizer
from .core.locks import FIRST_USE_LOCK


class Optimizer(optimizer.Optimizer):
    """The base of every optimizer. To use a rule of your own, subclass it and set `rule`."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state as a safetensors file. A failure leaves any old file as it was.

        Any thread may call it. The file holds one step's state, and steps wait while that is copied.
        """
        with FIRST_USE_LOCK:
            from .checkpoint import file

        file.write(path, self._engine.lock, self._export)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read a file from `save`, converting to this optimizer's format if that differs."""
        with FIRST_USE_LOCK:
            from .checkpoint import file

        with file.read(path) as state:
            self._load(state, shared=False)
