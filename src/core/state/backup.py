"""Exact copies of weights, kept off the device while the model holds other values."""

from collections.abc import Hashable, Mapping
from typing import Any

from ..arrays import Array, dtype_name, size_of
from ..runtime.device import Device, to_host
from ..runtime.placement import Offload, Place
from .placement import reserve


class WeightBackup:
    """Copies of some weights in host memory, or in a scratch file for those offloaded to a disk."""

    def __init__(self, weights: Mapping[Hashable, tuple[Array, Place]]) -> None:
        places = {
            key: Place(place.device.host, place.offload or Offload("cpu", None))
            for key, (_, place) in weights.items()
        }
        specs = {key: (size_of(x), dtype_name(x)) for key, (x, _) in weights.items()}
        arenas = reserve((places[key], [spec]) for key, spec in specs.items())
        self.copies: dict[Hashable, Any] = {}
        for key, (x, _) in weights.items():
            self.copies[key] = to_host(arenas[places[key]].zeros(specs[key])).reshape(x.shape)
            self.copies[key][...] = to_host(x)

    def restore(self, key: Hashable, weights: Array, device: Device) -> None:
        """Write a copy back into its weights, which may have moved to `device` meanwhile."""
        with device.guard():
            weights[...] = device.backend.from_host(self.copies[key], device.id)
