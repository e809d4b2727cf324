"""Lists a torch optimizer's parameters, and finds their states."""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ..core.driver import Parameter
from .distributed.sharding import shard_of, to_local

Group = dict[str, Any]

#: "0", "1" and so on. The list is replaced when it grows, as threads share it.
_numbers: list[str] = []


class Parameters(NamedTuple):
    """Each list has an entry per parameter."""

    names: list[str]
    tensors: list[Any]
    #: The index of each one's group.
    groups: list[int]


def _number_names(start: int, stop: int) -> list[str]:
    global _numbers
    numbers = _numbers
    if len(numbers) < stop:
        numbers = _numbers = list(map(str, range(2 * stop)))
    return numbers[start:stop]


def list_parameters(param_groups: Sequence[Group]) -> Parameters:
    """Return every parameter in the groups. One with no name is named by its number."""
    names: list[str] = []
    tensors: list[Any] = []
    groups: list[int] = []
    for number, group in enumerate(param_groups):
        tensors += group["params"]
        given = group.get("param_names", ())
        names += (
            given if len(given) == len(group["params"]) else _number_names(len(names), len(tensors))
        )
        groups += [number] * len(group["params"])
    if "param_names" in param_groups[0] and len(set(names)) < len(names):
        names = _number_names(0, len(tensors))  # Two modules may each have a "weight".
    return Parameters(names, tensors, groups)


def describe_parameter(name: str, param: Any, group: int = 0) -> Parameter:
    """A parameter as the driver takes it."""
    return Parameter(param, name, group, to_local(param), shard_of(param), param.requires_grad)


def gradient_dtype(param: Any) -> torch.dtype:
    """The dtype of a parameter's gradient, which torch 2.10 lets `grad_dtype` choose."""
    dtype: torch.dtype = (param.is_leaf and getattr(param, "grad_dtype", None)) or param.dtype
    return dtype


def distinct_parameters(param_groups: Sequence[Group]) -> list[Parameter]:
    """The parameters as the driver takes them, with tied weights only under their first name."""
    distinct: dict[object, Parameter] = {}
    for it in map(describe_parameter, *list_parameters(param_groups)):
        x = it.array  # A meta tensor has no address, so there tied weights are one object.
        identity = (x.device, x.data_ptr(), x.shape, x.stride()) if x.data_ptr() else id(it.key)
        distinct.setdefault(identity, it)
    return list(distinct.values())


def names_by_group(param_groups: Sequence[Group]) -> list[list[str]]:
    """The names of each group's parameters."""
    names = iter(list_parameters(param_groups).names)
    return [list(itertools.islice(names, len(group["params"]))) for group in param_groups]


def look_up_states(state: Mapping[Any, Any], params: list[Any]) -> list[Any]:
    """Each parameter's entry in `state`, or None. It avoids hashing tensors, which is slow."""
    if len(state) == len(params) and all(map(operator.is_, state, params)):
        return list(state.values())
    if 4 * len(params) < len(state):
        return list(map(state.get, params))
    return list(map(dict(zip(map(id, state), state.values())).get, map(id, params)))
