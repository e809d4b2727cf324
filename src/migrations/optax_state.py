"""Reads the state of `slimstep.optax`, the JAX interface of releases 0.1.0 and 0.2.0.

That state has flat arrays for each parameter, under its dotted name. A pickle also has their format
and shape. Flax and Orbax store only the arrays, from which the format is inferred.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from ..core.arrays import Array
from ..core.quantization.formats import parse_states
from ..core.state.convert import decode_state
from ..core.state.layout import array_specs
from ..core.state.param_state import ParamState

_FORMATS = ("fp32", "fp64", "bf16", "fp16", "int8", "int4")


@dataclasses.dataclass(frozen=True)
class Stored:
    """One parameter's state, as it is unpickled."""

    arrays: dict[str, Array]
    format: str
    states: str
    shape: tuple[int, ...]


class CompressedState(NamedTuple):
    """A transformation's state, as it is unpickled."""

    step: Array
    stored: dict[str, Stored]


def _states_within(node: Any) -> Iterator[Mapping[str, Any]]:
    if isinstance(node, dict) and node.keys() == {"step", "stored"}:
        yield node
    elif isinstance(node, dict):
        for child in node.values():
            yield from _states_within(child)


def _without_box(name: str) -> str:
    """Flax NNX keeps a parameter in the attribute `value` of a box, which the name may end with."""
    return name.removesuffix(".value")


def _arrays_of(entry: Any) -> Mapping[str, Array]:
    return entry.arrays if isinstance(entry, Stored) else entry.get("arrays", entry)


class FlatState:
    """The states within a tree of dicts, taken together: Muon and its Adam were two of them."""

    def __init__(self, states: list[Mapping[str, Any]]) -> None:
        self.step = states[0]["step"]
        self._entries = {
            _without_box(name): entry for it in states for name, entry in it["stored"].items()
        }
        self._read: set[tuple[str, str]] = set()

    @classmethod
    def within(cls, tree: Any) -> "FlatState | None":
        states = list(_states_within(tree))
        return cls(states) if states else None

    def read(self, name: str, description: str, shape: tuple[int, ...]) -> dict[str, Array]:
        """Decode the described states of one parameter. Raise ValueError if it lacks any."""
        key, wanted = _without_box(name), parse_states(description)
        entry = self._entries.get(key, {})
        arrays = {part: np.asarray(x) for part, x in _arrays_of(entry).items()}
        if wanted.keys() - arrays.keys():
            raise ValueError(f"it lacks the moments {', '.join(wanted)} of {name!r}")
        if isinstance(entry, Stored):
            format, description, shape = entry.format, entry.states, entry.shape
        else:
            arrays = {part: x for part, x in arrays.items() if part.partition("_")[0] in wanted}
            specs = {part: (x.size, x.dtype.name) for part, x in arrays.items()}
            formats = (it for it in _FORMATS if array_specs(it, description, shape) == specs)
            if not (format := next(formats, "")):
                raise ValueError(f"the arrays of {name!r} are not its moments {', '.join(wanted)}")
        values = decode_state(ParamState(format=format, states=description, shape=shape, **arrays))
        self._read.update((key, it) for it in wanted)
        return {it: values[it] for it in wanted}

    def unread(self) -> list[tuple[str, str]]:
        """Return the parameter and the name of each moment that nothing has read."""
        return [
            (name, part)
            for name, entry in self._entries.items()
            for part in _arrays_of(entry)
            if part.isalnum() and (name, part) not in self._read
        ]


_REMOVED = (
    "adagrad", "adam", "adamw", "ademamix", "from_rule", "lamb", "lars", "lion", "moments", "muon",
    "rmsprop", "sgd",
)  # fmt: skip


def removed_name(name: str) -> NoReturn:
    """The `__getattr__` of the module `slimstep.optax`, which stays importable only for pickle."""
    if name not in _REMOVED:
        raise AttributeError(f"module 'slimstep.optax' has no attribute {name!r}")
    raise ImportError(
        f"slimstep.optax has been removed, and with it {name}. Use slimstep.jax, which has optax's "
        "arguments and defaults. For the same steps as before, use "
        'slimstep.jax.from_rule(slimstep.AdamW.rule, learning_rate, state="fp32", ...) or the like. '
        "slimstep.jax.from_optax_state converts stored state"
    )
