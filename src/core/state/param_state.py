"""One parameter's optimizer state, which has the same entries in memory and in a checkpoint."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

from ..arrays import Array, bytes_of, size_of
from ..quantization.state_encoding import StateEncoding
from ..runtime.device import Device, device_of, to_host
from ..runtime.offload import is_offloaded, wait_for_writers
from .layout import StateLayout, array_specs, encoding

#: The entries beside the arrays. docs/checkpoints.md specifies them.
HEADER = ("step", "format", "shape", "states", "key", "home")

_revisions = itertools.count()


@functools.lru_cache(256)
def _array_names(format: str, states: str) -> frozenset[str]:
    return frozenset(array_specs(format, states, (0,)))


def _are_alike(old: object, new: object) -> bool:
    """Whether both are arrays of one type, shape and dtype."""
    forms = [
        (type(it), getattr(it, "shape", None), getattr(it, "dtype", None)) for it in (old, new)
    ]
    return old is not None and forms[0] == forms[1]


def _revising(method: Callable[..., Any]) -> Any:
    def mutate(self: "ParamState", *args: Any, **entries: Any) -> Any:
        self.revision = next(_revisions)
        return method(self, *args, **entries)

    return mutate


class ParamState(dict[str, Any]):
    """A header and flat arrays. It is a dict because torch, and code around torch, expects one.

    Others may add entries of their own, or replace the arrays, as offloading code does. An offloaded
    array stays where it is and takes its replacement's values: Lightning moves all to the device.
    """

    __slots__ = ("revision",)

    def __init__(self, *args: Any, **entries: Any) -> None:
        super().__init__(*args, **entries)
        #: A number that changes whenever an entry does, so that a plan can check them all at once.
        self.revision = next(_revisions)

    def __setitem__(self, name: str, value: Any) -> None:
        if (old := self.get(name)) is not value and name != "home" and not self._is_extra(name):
            if name in self._array_names and _are_alike(old, value) and is_offloaded(old):
                wait_for_writers([old])
                to_host(old)[...] = to_host(value)
                return
            self.revision = next(_revisions)
        super().__setitem__(name, value)

    __delitem__, __ior__ = _revising(dict.__delitem__), _revising(dict.__ior__)
    clear, update = _revising(dict.clear), _revising(dict.update)
    pop, popitem = _revising(dict.pop), _revising(dict.popitem)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def _is_extra(self, name: str) -> bool:
        return name not in HEADER and name not in self._array_names

    @property
    def _array_names(self) -> frozenset[str]:
        if "format" not in self or "states" not in self:
            return frozenset()
        return _array_names(self["format"], self["states"])

    @property
    def format(self) -> str:
        """The format's name, such as "int8" or "sparse"."""
        return str(self["format"])

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameter, or of this process's shard of it."""
        return tuple(self["shape"])

    @property
    def size(self) -> int:
        """The number of elements in `shape`."""
        return int(math.prod(self["shape"]))

    @property
    def encoding(self) -> StateEncoding:
        """How the arrays encode the moments."""
        return encoding(self["format"], self["states"])

    @property
    def header(self) -> dict[str, Any]:
        """The entries that describe the state and count its steps."""
        return {name: self[name] for name in HEADER if name in self}

    @property
    def arrays(self) -> dict[str, Array]:
        """The format's arrays by name, not copied."""
        names = self._array_names
        return {name: value for name, value in self.items() if name in names}

    @property
    def extras(self) -> dict[str, Any]:
        """The entries that other code has added, as wrappers of torch's optimizers do."""
        return {name: value for name, value in self.items() if self._is_extra(name)}

    @property
    def nbytes(self) -> int:
        """The bytes of the arrays."""
        return sum(map(bytes_of, self.arrays.values()))

    @property
    def float32_nbytes(self) -> int:
        """The bytes that the same moments would take in float32."""
        coded = self.encoding
        factors = sum(size_of(self[name]) for name in coded.factors)
        return 4 * (self.size * (len(coded.states) - len(coded.scalars)) + factors)

    def device(self, backend: str | None = None) -> Device | None:
        """The device of the arrays, if there are any."""
        return next((device_of(array, backend) for array in self.arrays.values()), None)

    def replace_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Replace arrays that a step could not write in place, and keep the revision."""
        dict.update(self, arrays)


def new_state(
    layout: StateLayout, arrays: Mapping[str, Array], key: int, step: int = 0
) -> ParamState:
    """Return a state with these arrays. `key` seeds its rounding noise."""
    return ParamState({"step": step, **layout.header, "key": key}, **arrays)


def memory_savings(states: Collection[ParamState]) -> float:
    """The fraction of float32 state's bytes that these states save."""
    full = sum(state.float32_nbytes for state in states)
    return 1 - sum(state.nbytes for state in states) / full if full else 0.0
