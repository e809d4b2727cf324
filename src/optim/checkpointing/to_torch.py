"""State in the form that torch's own optimizers load."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ...core.options import STATE_OPTIONS
from ...core.quantization.formats import parse_states
from ...core.rules.hyperparameters import export_hyperparameters, split_plain_values
from ...core.rules.rule import Rule, static_for
from ...core.state.convert import decode_state
from ...core.state.param_state import ParamState
from ..distributed.sharding import dtensors, factor_like, is_dtensor, join_shards
from ..importers.migrate import TORCH_NAMES
from ..parameters import Group, list_parameters
from .groups import METADATA_KEYS, RuleOf

#: Makes a state dict, with a function that exports one parameter's state.
StateDictWith = Callable[[Callable[[ParamState, Any], dict[str, Any]]], dict[str, Any]]

#: The options that torch's optimizer lacks, with the values that describe what it does.
_LACKING: dict[str, dict[str, tuple[Any, ...]]] = {
    "adamw": {"cautious": (False,)},
    "muon": {"maximize": (False,), "ns_dtype": (None, "bfloat16"), "stacked": (None, False, True)},
    "adafactor": {
        "momentum": (0.0,), "scale_parameter": (True,), "relative_step": (True,),
        "warmup_init": (False,), "min_dim_size_to_factor": (0,),
    },
}  # fmt: skip


def _shared_rule(rule_of: RuleOf, groups: Sequence[Group]) -> Rule:
    """The one rule of all groups. Raises if torch has no optimizer for them."""
    rule, *others = dict.fromkeys(map(rule_of, groups))
    if others:
        raise TypeError(f"no optimizer of torch's has both {rule.name} and {others[0].name}")
    if rule.name not in TORCH_NAMES:
        raise TypeError(f"torch has no optimizer with the rule {rule.name}")
    return rule


def _check_options(rule: Rule, h: Mapping[str, Any]) -> None:
    for name, allowed in _LACKING.get(rule.name, {}).items():
        if h.get(name, allowed[0]) not in allowed:
            raise TypeError(f"torch's {rule.name} has no {name}={h[name]!r}")


def _export_product(x: torch.Tensor, param: Any) -> torch.Tensor:
    """NAdam's product, which is at most 1. A process whose shard is empty has none of its own."""
    product = x.reshape(-1)[0] if x.numel() else x.new_ones(())
    if is_dtensor(param):
        least = [dtensors().Partial("min")] * param.device_mesh.ndim
        product = dtensors().DTensor.from_local(product, param.device_mesh, least).full_tensor()
    return product.to("cpu", copy=True)


def _export_state(rule: Rule, h: Mapping[str, Any], ours: ParamState, param: Any) -> dict[str, Any]:
    """One parameter's state, decoded, with what its group's options call for."""
    values, step = decode_state(ours), int(ours["step"])
    if rule.name == "sgd" and not (step and "m" in values):
        return ours.extras  # torch takes a buffer as the sign that the first step is past.
    static = static_for(rule, split_plain_values(rule, h).static, tuple(param.shape))
    states, names = parse_states(static.states), TORCH_NAMES[rule.name]
    if rule.name == "adamax":
        values["v"].sqrt_()
    elif rule.name == "adagrad":
        values["sum"].add_(h["initial_accumulator_value"])
    elif "mean" in values:
        values["v"].addcmul_(values["mean"], values["mean"])
    state = {} if rule.name in ("sgd", "muon") else {"step": torch.tensor(float(step))}
    for name in (name for name in states if name != "total"):
        if name not in values:  # An option has been turned on since the last step.
            state[names[name]] = torch.zeros_like(param)
        elif states[name].kind == "scalar":
            state[names[name]] = _export_product(values[name], param)
        elif states[name].is_factored:
            like = factor_like(param, states[name].per)
            state[names[name]] = join_shards(values[name], like, like.shape)
        else:
            x = join_shards(values[name], param, param.shape)
            if not param.is_contiguous():  # torch's fused kernels take the weight's strides for it.
                x = torch.empty_like(param, dtype=x.dtype).copy_(x)
            state[names[name]] = x
    return state | ours.extras


def export(
    state_dict_with: StateDictWith, rule_of: RuleOf, groups: Sequence[Group]
) -> dict[str, Any]:
    """The state dict of torch's optimizer for these groups. Raises TypeError if it has none."""
    rule = _shared_rule(rule_of, groups)
    plain = [export_hyperparameters(rule, group) for group in groups]
    for h in plain:
        _check_options(rule, h)
    names, params, numbers = list_parameters(groups)
    for name, param in zip(names, params):
        if rule.name == "muon" and param.ndim != 2:
            raise TypeError(f"torch's muon has no place for {name!r}, which is not a matrix")
    h_of = {param: plain[number] for param, number in zip(params, numbers)}
    state = state_dict_with(lambda ours, param: _export_state(rule, h_of[param], ours, param))
    if rule.name == "adagrad":  # torch makes all of its state at the start.
        keys = [key for group in state["param_groups"] for key in group["params"]]
        for key, param in zip(keys, params):
            if "sum" not in (entries := state["state"].setdefault(key, {})):
                initial = torch.full_like(param, h_of[param]["initial_accumulator_value"])
                entries.update(step=torch.tensor(0.0), sum=initial)
    for group in state["param_groups"]:
        for name in (*METADATA_KEYS, *STATE_OPTIONS, *_LACKING.get(rule.name, ())):
            group.pop(name, None)
        if rule.name in ("adam", "adamw"):
            group["decoupled_weight_decay"] = rule.name == "adamw"
    return state
