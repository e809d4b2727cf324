"""What `torch.distributed.checkpoint.state_dict` needs of a state dict.

Its functions call `state_dict()` for three ends, and no one dict serves them all: to save it or read
into it, to flatten it, and as the pattern by which a full state dict is cut into shards.
"""

import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ...core.errors import CheckpointError
from ..distributed.sharding import is_distributed
from ..parameters import Group, list_parameters

_MODULE = "torch.distributed.checkpoint.state_dict"
_GETTERS = ("get_state_dict", "get_optimizer_state_dict")
_SETTERS = ("set_state_dict", "set_optimizer_state_dict")
#: The key by which an `empty_pattern` is known.
_MARK = "slimstep_pattern"


class Call(NamedTuple):
    """A call of one of that module's functions."""

    #: The state dict that is being loaded, or None if one is being made.
    checkpoint: Any
    full_state_dict: bool
    broadcast_from_rank0: bool
    flatten_optimizer_state_dict: bool


def current_call() -> Call | None:
    """The call that this thread is in, if any. torch passes none of its options to an optimizer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        name = frame.f_code.co_name
        if name in _GETTERS + _SETTERS and frame.f_globals["__name__"] == _MODULE:
            given = frame.f_locals
            checkpoint = (given["optim_state_dict"] or {}) if name in _SETTERS else None
            return Call(
                checkpoint, *(getattr(given["options"], it, False) for it in Call._fields[1:])
            )
    return None


def flatten_header(entries: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's entries with each text and the shape as an integer, as flattening requires."""
    texts = {name: entries[name] for name in ("format", "states") if name in entries}
    if "shape" in entries:
        texts["shape"] = ",".join(map(str, entries["shape"]))
    return {**entries, **{name: int.from_bytes(it.encode()) for name, it in texts.items()}}


def unflatten_header(entries: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten_header`. What is malformed stays so, for the header's check to name."""
    texts: dict[str, Any] = {
        name: it.to_bytes((it.bit_length() + 7) // 8).decode(errors="replace")
        for name in ("format", "states", "shape")
        if type(it := entries.get(name)) is int and it >= 0
    }
    if "shape" in texts:
        lengths = filter(None, texts["shape"].split(","))
        texts["shape"] = [int(it) if it.isdecimal() else it for it in lengths]
    return {**entries, **texts}


def _plain_paths(value: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """The dotted path to each value in it, apart from tensors that have dimensions."""
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _plain_paths(item, (*path, str(key)))
    elif not (torch.is_tensor(value) and value.ndim):
        yield ".".join(path)


def _is_numbered(checkpoint: Mapping[str, Any]) -> bool:
    return any(isinstance(key, int) for key in checkpoint.get("state", ()))


def empty_pattern(call: Call, param_groups: Sequence[Group]) -> dict[str, Any]:
    """A pattern with none of the checkpoint's tensors, which `receive` then cuts by itself.

    torch would copy each into the pattern's of that name, whatever their layouts and dtypes. It does
    insist on a place for every other value, unless it broadcasts, and on one tensor.
    """
    checkpoint = {} if call.broadcast_from_rank0 else call.checkpoint
    if _is_numbered(checkpoint):
        raise CheckpointError(
            "the state dict's parameters have numbers; expected their names. Pass it to the "
            "optimizer's load_state_dict on every rank, or set broadcast_from_rank0=True"
        )
    in_state = {path: 0 for it in checkpoint.get("state", {}).values() for path in _plain_paths(it)}
    in_group = {
        path: 0
        for group in checkpoint.get("param_groups", ())
        for path in _plain_paths({**group, "params": ()})
    }
    params, numbers = list_parameters(param_groups).tensors, itertools.count()
    in_state_and_mark = in_state | {_MARK: torch.empty(1, device=params[0].device)}
    return {
        "state": dict.fromkeys(range(len(params)), in_state_and_mark),
        "param_groups": [
            in_group | {_MARK: 0, "params": [next(numbers) for _ in group["params"]]}
            for group in param_groups
        ],
    }


def _broadcast(value: Any) -> Any:
    torch.distributed.broadcast_object_list(box := [value], src=0)
    return box[0]


def _map_tensors(value: Any, on_host: bool) -> Any:
    """Nested dicts with each tensor on the host, or else left out."""
    if isinstance(value, Mapping):
        return {key: _map_tensors(it, on_host) for key, it in value.items()}
    return (value.cpu() if on_host else None) if torch.is_tensor(value) else value


class _FromRank0(Mapping[Any, Any]):
    """Parameters' states, each sent from rank 0 when it is read. All ranks must read alike."""

    def __init__(self, keys: Mapping[Any, Any], states: Mapping[Any, Any]) -> None:
        self._keys, self._states = keys, states

    def __getitem__(self, key: Any) -> Any:
        if key not in self._keys:
            raise KeyError(key)
        return _broadcast(_map_tensors(self._states.get(key), on_host=True))

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def _select(checkpoint: Mapping[str, Any], names: Sequence[Sequence[str]]) -> Mapping[str, Any]:
    """The part of a checkpoint that is for one optimizer, whose groups have these parameters."""
    if _is_numbered(checkpoint):
        return checkpoint
    saved, states = checkpoint.get("param_groups", ()), checkpoint.get("state", {})
    group_of = {name: group for group in saved for name in group["params"] or [None]}
    return {
        "state": {name: states[name] for own in names for name in own if name in states},
        "param_groups": [
            {**group_of.get(own[0] if own else None, {}), "params": own} for own in names
        ],
    }


def receive(state_dict: Mapping[str, Any]) -> tuple[Mapping[str, Any], Any]:
    """The state dict to load, whose states have at least their keys, and the whole states.

    It is the one given, unless torch has made that from `empty_pattern`.
    """
    call = current_call()
    groups = state_dict["param_groups"] if call and "param_groups" in state_dict else ()
    if not (call and groups and _MARK in groups[0]):
        return state_dict, state_dict.get("state")
    own = _select(call.checkpoint, [group["params"] for group in groups])
    if not (call.broadcast_from_rank0 and is_distributed()):
        return own, own["state"]
    outline = _broadcast({**own, "state": _map_tensors(own["state"], on_host=False)})
    return outline, _FromRank0(outline["state"], own["state"])


class _EitherSize(list[int]):
    """The size of a `RowsOrFlat`, which becomes flat when it is compared with its flat size."""

    def __init__(self, tensor: "RowsOrFlat") -> None:
        super().__init__(tensor.shape)
        self._tensor = tensor

    def __eq__(self, saved: object) -> bool:
        if saved == self._tensor.flat.shape:
            self._tensor.data = self._tensor.flat
        return saved == self._tensor.shape

    def __ne__(self, saved: object) -> bool:
        return not self == saved

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.Size, (tuple(self),)


class RowsOrFlat(torch.Tensor):
    """An array laid out by rows, into which DCP can also read the flat one of release 0.1.0.

    DCP compares a tensor's `size()` with the saved one before it reads. Copies are plain tensors.
    """

    __torch_function__ = torch.nn.Parameter.__torch_function__
    flat: torch.Tensor

    @classmethod
    def of(cls, rows: torch.Tensor, flat: torch.Tensor) -> "RowsOrFlat":
        either = rows.as_subclass(cls)
        either.flat = flat
        return either

    def size(self, dim: int | None = None) -> Any:
        return _EitherSize(self) if dim is None else self.shape[dim]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, _: object) -> torch.Tensor:
        return self.clone()
