"""The form of a state dict for `torch.distributed.checkpoint` (DCP), and the way back from it.

DCP keys each state by its parameter's name. It may then flatten the dict, which admits only numbers
and tensors, shard it for other ranks, read a checkpoint into it, or merge a full state dict into it.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree

from ...core.errors import CheckpointError
from ...core.rules.rule import Rule
from ...core.state.param_state import HEADER, ParamState
from ..importers.origins import is_foreign_key
from ..parameters import Group
from .group_encoding import prepare_for_dcp
from .layouts import to_shardable

ADVICE = (
    "dcp.load and set_state_dict read into this optimizer's own arrays, so they need the same state "
    "format and options. To convert a checkpoint, pass a full state dict to "
    "optimizer.load_state_dict on every rank"
)
_TEXTS = ("format", "states")


class States(dict[Any, Any]):
    """The "state" of a state dict. A state that is stored in it under a name takes DCP's form.

    torch tells an optimizer nothing else about who asked for its state dict. Both forms are whole
    checkpoints, and a copy or a pickle of this is an `OrderedDict`.
    """

    #: The groups of the same state dict, which take DCP's form along with the first state.
    groups: Sequence[tuple[Rule, Group]] = ()

    def __setitem__(self, key: Any, entries: Any) -> None:
        if isinstance(key, str) and isinstance(entries, dict):
            groups, self.groups = self.groups, ()
            for rule, group in groups:
                prepare_for_dcp(rule, group)
            if isinstance(entries.get("format"), str):
                entries = _encode_header(to_shardable(key, entries))
        super().__setitem__(key, entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(self.items())


# Otherwise `tree_map` would take it for a leaf, and skip its tensors.
_pytree.register_pytree_node(
    States,
    lambda states: (list(states.values()), list(states)),
    lambda values, keys: dict(zip(keys, values)),
)


def _encode_header(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Write each text as an integer, and leave out the shape, which the parameter has."""
    numbers = {name: int.from_bytes(entries[name].encode()) for name in _TEXTS}
    return {name: it for name, it in entries.items() if name != "shape"} | numbers


def decode_header(entries: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `_encode_header`. What is malformed stays so, for the header's check to name."""
    texts: dict[str, Any] = {
        name: it.to_bytes((it.bit_length() + 7) // 8).decode(errors="replace")
        for name in (*_TEXTS, "shape")
        if type(it := entries.get(name)) is int and it >= 0
    }
    if "shape" in texts:  # Format version 2 encoded it too.
        lengths = filter(None, texts["shape"].split(","))
        texts["shape"] = [int(it) if it.isdecimal() else it for it in lengths]
    # Unflattening gives an empty dict for each entry that the flat dict lacks.
    absent = [name for name in HEADER if isinstance(entries.get(name), dict) and not entries[name]]
    return {name: it for name, it in {**entries, **texts}.items() if name not in absent}


def is_dcp_form(entries: object) -> bool:
    """Whether a parameter's entries have the header that is written for DCP."""
    return isinstance(entries, Mapping) and type(entries.get("format")) is int


def read_entries(states: Mapping[Any, Any], key: Any) -> Any:
    """Return one parameter's entries. `dcp.load` puts a numbered one's plain values under a string."""
    entries, plain = states.get(key), states.get(str(key)) if type(key) is int else None
    return entries | plain if isinstance(entries, dict) and isinstance(plain, dict) else entries


def refuse_merged_foreign_state(states: Mapping[Any, Any], groups: Sequence[Group]) -> None:
    """Raise if DCP has merged a state dict into ours that it could not match to our entries."""
    listed = {key for group in groups for key in group["params"]}
    for key, entries in states.items() if isinstance(states, dict) else ():
        if is_dcp_form(entries) and key not in listed:
            raise CheckpointError(f"no group lists {key!r}, which has a state. {ADVICE}")
        if is_dcp_form(entries) and (
            torch.is_tensor(entries.get("step"))
            or any(map(is_foreign_key, ParamState(decode_header(entries)).extras))
        ):
            raise CheckpointError(f"the state of {key!r} is another library's. {ADVICE}")


def without_stale_arrays(name: str, state: ParamState, own_arrays: Sequence[str]) -> ParamState:
    """Drop the optimizer's own arrays that are left where DCP merged in a state of another format."""
    stale = state.extras.keys() & own_arrays
    dtypes = {getattr(x, "dtype", None) for x in state.arrays.values()}
    if stale and state.format in ("fp32", "fp64") and torch.float16 in dtypes:
        raise CheckpointError(f"the state of {name!r} was cast to float16 without its scales")
    return ParamState({key: it for key, it in state.items() if key not in stale})
