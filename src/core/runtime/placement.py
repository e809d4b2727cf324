"""Where a parameter's arrays are kept: on its device, or offloaded to host memory or a disk."""

import os
from typing import NamedTuple

from .device import Device


class Offload(NamedTuple):
    """The checked options `offload` and `offload_dir`."""

    #: "cpu" or "disk".
    place: str
    #: The folder for scratch files. None is the default folder.
    directory: str | None


def parse_offload(offload: object, directory: object = None) -> Offload | None:
    """Check the options `offload` and `offload_dir`. Returns None if nothing is offloaded."""
    if offload not in (None, "cpu", "disk"):
        raise ValueError(f'offload must be None, "cpu" or "disk", got {offload!r}')
    if directory is None:
        return Offload(offload, None) if isinstance(offload, str) else None
    if not isinstance(directory, (str, os.PathLike)):
        raise TypeError(f"offload_dir must be a path, got {directory!r}")
    if offload != "disk":
        raise ValueError(f'offload_dir needs offload="disk", got offload={offload!r}')
    return Offload("disk", os.fsdecode(directory))


class Place(NamedTuple):
    """The device that computes with some arrays, and where they are offloaded to, if anywhere."""

    device: Device
    offload: Offload | None

    @property
    def home(self) -> Device:
        """The device that holds the arrays."""
        return self.device.host if self.offload else self.device
