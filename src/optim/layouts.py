"""The state that a torch optimizer's parameters are going to have."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..core.arrays import dtype_name
from ..core.options import StateConfig
from ..core.quantization.rounding import noise_key
from ..core.rules.hyperparameters import StaticConfig, export_hyperparameters, split_plain_values
from ..core.rules.rule import Rule
from ..core.runtime.device import chosen_backend, device_of
from ..core.runtime.placement import Offload, Place
from ..core.state.estimate import MemoryEstimate, estimate_state
from ..core.state.layout import StateLayout, state_layout
from ..core.state.param_state import ParamState, new_state
from ..core.state.placement import place_arrays, reserve
from .distributed.sharding import shard_of, to_local
from .parameters import Group, list_parameters


class PlannedState(NamedTuple):
    name: str
    param: Any
    #: None for a frozen parameter.
    layout: StateLayout | None
    offload: Offload | None


def _identity(param: Any) -> object:
    """Equal for tied weights. Meta tensors have no addresses, so there the objects must be one."""
    part = to_local(param)
    return (
        (part.device, part.data_ptr(), part.shape, part.stride()) if part.data_ptr() else id(param)
    )


def layout_of(
    name: str, param: Any, rule: Rule, static: StaticConfig, config: StateConfig
) -> StateLayout:
    """That of the state of this process's part of a parameter."""
    part = to_local(param)
    form = tuple(part.shape), dtype_name(part)
    return state_layout(rule, static, *form, config, name=name, param=param, shard=shard_of(param))


def plan_states(
    rule_of: Callable[[Group], Rule],
    groups: Sequence[Group],
    config_of: Callable[[Group], StateConfig],
) -> Iterator[PlannedState]:
    """For each distinct weight. It reads only shapes and dtypes."""
    configs, rules = list(map(config_of, groups)), list(map(rule_of, groups))
    statics = [
        split_plain_values(rule, export_hyperparameters(rule, group)).static
        for rule, group in zip(rules, groups)
    ]
    seen = set()
    for name, param, group in zip(*list_parameters(groups)):
        if (identity := _identity(param)) in seen:
            continue
        seen.add(identity)
        config = rules[group], statics[group], configs[group]
        layout = layout_of(name, param, *config) if param.requires_grad else None
        yield PlannedState(name, param, layout, configs[group].placement)


def estimate_memory(
    planned: Iterator[PlannedState], gradient_of: Callable[[Any], MemoryEstimate] | None
) -> MemoryEstimate:
    """`gradient_of` estimates a parameter's gradient, if that is not an ordinary one."""
    total = MemoryEstimate()
    for name, param, layout, offload in planned:
        size = to_local(param).nbytes
        total += MemoryEstimate(weights=size)
        if layout:
            total += gradient_of(param) if gradient_of else MemoryEstimate(gradients=size)
            total += estimate_state(name, layout, offload is not None)
    return total


def allocate_offloaded(
    planned: Sequence[PlannedState], seed: int, backend: str | None
) -> dict[Any, ParamState]:
    """New states for the parameters that offload theirs, from one allocation."""
    needs = [
        (it, it.layout, Place(device_of(to_local(it.param), chosen_backend(backend)), it.offload))
        for it in planned
        if it.layout and it.offload
    ]
    arenas = reserve((place, layout.arrays.values()) for _, layout, place in needs)
    return {
        it.param: new_state(
            layout, place_arrays(None, place, layout, arenas[place]), noise_key(seed, it.name)
        )
        for it, layout, place in needs
    }
