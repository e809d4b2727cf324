"""Exports state in the form that torch's own optimizers load."""

from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from ...core.options import STATE_OPTIONS
from ...core.quantization.formats import parse_states
from ...core.rules.hyperparameters import export_hyperparameters, split_plain_values
from ...core.rules.rule import Rule, static_for
from ...core.state.convert import decode_state
from ...core.state.param_state import ParamState
from ..distributed.sharding import dtensors, factor_like, is_dtensor, join_shards, to_local
from ..parameters import Group, list_parameters
from .groups import METADATA_KEYS, RuleOf

#: Makes a state dict, with a function that exports one parameter's state.
StateDictWith = Callable[[Callable[[ParamState, Any], dict[str, Any]]], dict[str, Any]]


def _shared_rule(rule_of: RuleOf, groups: Sequence[Group]) -> Rule:
    """Return the rule that all groups share. Raises if torch has no optimizer for them."""
    rule, *others = dict.fromkeys(map(rule_of, groups))
    if others:
        raise TypeError(f"no optimizer of torch's has both {rule.name} and {others[0].name}")
    if not rule.foreign.in_torch:
        raise TypeError(f"torch has no optimizer with the rule {rule.name}")
    return rule


def _check_options(rule: Rule, h: Mapping[str, Any]) -> None:
    if split_plain_values(rule, h).static.has_ema:
        raise TypeError(
            f"torch's {rule.name} has no place for the average of the weights; take it with "
            'ema_weights(), and then set each group\'s "ema" to None'
        )
    for name, allowed in rule.foreign.torch_lacks.items():
        if h.get(name, allowed[0]) not in allowed:
            raise TypeError(f"torch's {rule.name} has no {name}={h[name]!r}")


def _export_scalar(x: torch.Tensor, param: Any) -> torch.Tensor:
    """Export a scalar state of at most 1, such as NAdam's product. Empty shards get it from others."""
    product = x.reshape(-1)[0] if x.numel() else x.new_ones(())
    if is_dtensor(param):
        least = [dtensors().Partial("min")] * param.device_mesh.ndim
        product = dtensors().DTensor.from_local(product, param.device_mesh, least).full_tensor()
    return product.to("cpu", copy=True)


def _export_state(
    rule: Rule, h: Mapping[str, Any], values: dict[str, Any], step: int, param: Any
) -> dict[str, Any]:
    """Return one parameter's decoded state under torch's keys, with all that its options need."""
    foreign = rule.foreign
    if not (foreign.counts_steps or (step and values)):
        return {}  # torch takes a buffer as the sign that the first step is past.
    static = static_for(rule, split_plain_values(rule, h).static, tuple(param.shape))
    states, names = parse_states(static.states), foreign.states
    if foreign.export_values:
        foreign.export_values(torch, values, SimpleNamespace(**h, step=step))
    state = {"step": torch.tensor(float(step))} if foreign.counts_steps else {}
    for name in states:
        if name not in names:
            if not states[name].is_factored:  # torch computes such a one from the other factors.
                raise TypeError(f"torch's {foreign.name} has no place for the state {name!r}")
        elif name not in values:  # An option has been turned on since the last step.
            state[names[name]] = torch.zeros_like(param)
        elif states[name].kind == "scalar":
            state[names[name]] = _export_scalar(values[name], param)
        elif states[name].is_factored:
            like = factor_like(param, states[name].per)
            state[names[name]] = join_shards(values[name], like, like.shape)
        else:
            x = join_shards(values[name], param, param.shape)
            if not param.is_contiguous():  # torch's fused kernels take the weight's strides for it.
                x = torch.empty_like(param, dtype=x.dtype).copy_(x)
            state[names[name]] = x
    return state


def export(
    state_dict_with: StateDictWith, rule_of: RuleOf, groups: Sequence[Group]
) -> dict[str, Any]:
    """Return the state dict of torch's optimizer for these groups. Raises TypeError if it has none."""
    rule = _shared_rule(rule_of, groups)
    plain = [export_hyperparameters(rule, group) for group in groups]
    for h in plain:
        _check_options(rule, h)
    names, params, numbers = list_parameters(groups)
    for name, param in zip(names, params):
        if rule.matrix and param.ndim != 2:
            raise TypeError(f"torch's {rule.name} has no place for {name!r}, which is not a matrix")
    h_of = {param: plain[number] for param, number in zip(params, numbers)}

    def export_state(ours: ParamState, param: Any) -> dict[str, Any]:
        values, step = decode_state(ours), int(ours["step"])
        return _export_state(rule, h_of[param], values, step, param) | ours.extras

    state = state_dict_with(export_state)
    if rule.foreign.torch_starts_with_state:
        keys = [key for group in state["param_groups"] for key in group["params"]]
        for key, param in zip(keys, params):
            if "step" not in (entries := state["state"].setdefault(key, {})):
                zeros = {name: torch.zeros_like(to_local(param)) for name in rule.foreign.states}
                entries.update(_export_state(rule, h_of[param], zeros, 0, param))
    for group in state["param_groups"]:
        for name in (*METADATA_KEYS, *STATE_OPTIONS, *rule.foreign.torch_lacks):
            group.pop(name, None)
        if rule.foreign.decoupled_decay is not None:
            group["decoupled_weight_decay"] = rule.foreign.decoupled_decay
    return state
