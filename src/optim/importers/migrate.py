"""Converts one parameter's state from another library's optimizer to slimstep's."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch

from ...core.arrays import dtype_name, pieces, read_run
from ...core.errors import CheckpointError
from ...core.quantization.formats import RESIDUAL, State, parse_states
from ...core.rules.foreign import Entries
from ...core.rules.hyperparameters import Hyper, export_hyperparameters, split_hyperparameters
from ...core.rules.rule import Rule
from ...core.runtime.device import Device
from ...core.state.convert import PIECE, encode_arrays
from ...core.state.layout import StateLayout
from ..distributed.sharding import factor_like, shard_like, to_full, to_local
from .origins import BITSANDBYTES_NESTED, check_state_origin, is_foreign_key, state_keys
from .readers import Reader, read_bitsandbytes, read_flashoptim, read_flashoptim_errors, read_tensor

Values = dict[str, torch.Tensor]


def _to_torch_entries(rule: Rule, entries: Mapping[str, Any], group: Mapping[str, Any]) -> Entries:
    """Return the entries with a step count, and with torch's names, nesting and shapes."""
    foreign, state = rule.foreign, {**entries, **entries.get(BITSANDBYTES_NESTED, {})}
    state = {key: value for key, value in state.items() if value is not None}
    if foreign.import_entries:
        state |= foreign.import_entries(state, dict(group))
    if not foreign.counts_steps:
        state.setdefault("step", int(not state_keys(state).isdisjoint(foreign.states.values())))
    return state


def _optional_states(rule: Rule, states: Mapping[str, State]) -> set[str]:
    """Return the states that only an option turns on, which a checkpoint may lack."""
    usual = split_hyperparameters(rule, {}).static
    return set(states).difference(
        *(parse_states(it.states) for it in (usual, usual.unfactored) if it)
    )


def _readers(
    rule: Rule, state: Mapping[str, Any], param: Any, states: Mapping[str, State]
) -> dict[str, Reader]:
    """Return a reader for each non-scalar state that the checkpoint has."""
    readers = {}
    if "state1" in state:
        stacked = rule.foreign.bitsandbytes_state1
        for index, name in enumerate(stacked):
            readers[name] = read_bitsandbytes(state, 1, param, index if len(stacked) > 1 else None)
        return readers | ({"v": read_bitsandbytes(state, 2, param)} if "state2" in state else {})
    optional = _optional_states(rule, states)
    for name in (name for name, it in states.items() if it.kind != "scalar"):
        key = rule.foreign.states[name]
        if f"{key}::quantized" in state:
            readers[name] = read_flashoptim(state, key, param)
        elif key in state or name not in optional:
            readers[name] = read_tensor(state[key], param)
    return readers


def _least_v(beta: float, beta2: float, step: int) -> float:
    """Return the Cauchy–Schwarz lower bound on v / m², for an average m that decays by `beta`."""
    if not (0 <= beta < 1 and 0 < beta2 < 1 and step):
        return 0.0
    ratio = beta**2 / beta2
    if ratio > 1 and step * math.log(ratio) > 100:
        return 0.0
    terms = step if ratio == 1 else (1 - ratio**step) / (1 - ratio)
    return (1 - beta2) / ((1 - beta) ** 2 * terms)


def _raise_zero_v(rule: Rule, values: Values, states: Mapping[str, State], h: Hyper) -> None:
    """Where v is zero beside a non-zero average, raise it to the least that the average allows.

    Another library's rounding can leave such a v, and the next step would then be huge.
    """
    averages = [name for name in values if name in states and states[name].relative_to]
    if not (averages and rule.decays):
        return
    decays = rule.decays(h)
    bounds = [values[it].square() * _least_v(decays[it], decays["v"], h.step) for it in averages]
    values["v"] = torch.where(values["v"] == 0, torch.stack(bounds).amax(0), values["v"])
    vmax = values.get("vmax", values["v"])
    values["vmax"] = torch.where(vmax == 0, values["v"], vmax)


def _check_values(values: Values, states: Mapping[str, State]) -> Values:
    for name, x in values.items():
        is_signed = name in states and states[name].kind == "average"
        if name in states and not bool((x.isfinite() & ((x >= 0) | is_signed)).all()):
            raise ValueError(f"it holds an impossible value in {name!r}")
    return values


def _factors(
    rule: Rule, state: Mapping[str, Any], param: Any, states: Mapping[str, State]
) -> Values:
    """Return the factored states. One that the checkpoint lacks is the mean of the row factor."""
    keys = rule.foreign.states
    whole = {name: to_full(state[keys[name]]) for name in states if name in keys}
    for name in states.keys() - whole.keys():
        rows = next(whole[it] for it in whole if states[it].per == "row")
        whole[name] = rows.cpu().double().nan_to_num().mean(-2, keepdim=True).nan_to_num()
    factors = {}
    for name, x in whole.items():
        like = factor_like(param, states[name].per)
        if x.shape != like.shape:
            raise ValueError(f"a factor is {tuple(x.shape)}; expected {tuple(like.shape)}")
        factors[name] = shard_like(x, like).reshape(-1)
    return _check_values(factors, states)


def _fill_residual(residual: torch.Tensor, errors: Reader, weights: torch.Tensor) -> None:
    """Convert FlashOptim's errors, in half ulps, to our residual: 256ths of an ulp, away from zero."""
    for start, stop in pieces(len(residual), PIECE):
        weight = read_run(torch, weights, start, stop).float()
        away = errors(start, stop).to(weight.device) * torch.where(weight.signbit(), -128, 128)
        # An ulp is half as wide below a power of two.
        is_power = (weight.frexp().mantissa.abs() == 0.5) & (
            weight.abs() > torch.finfo(weights.dtype).tiny
        )
        away = torch.where(is_power & (away < 0), 2 * away, away)
        residual[start:stop] = away.round().clamp(-128, 127)


def _import(
    state: Mapping[str, Any],
    param: Any,
    rule: Rule,
    group: Mapping[str, Any],
    layout: StateLayout,
    device: Device,
) -> tuple[int, dict[str, Any]]:
    if not (math.isfinite(step := float(state["step"])) and 0 <= step < 2**63):
        raise ValueError(f"its step is {step}")
    encoding, foreign = layout.encoding, rule.foreign
    h = SimpleNamespace(**{**group, **export_hyperparameters(rule, group), "step": int(step)})
    readers = _readers(rule, state, param, encoding.rule_states)
    scalars = {
        name: float(state[foreign.states[name]])
        for name, it in encoding.states.items()
        if it.kind == "scalar"
    }
    weights = to_local(param).detach()

    def source(start: int, stop: int) -> Values:
        values = {name: read(start, stop) for name, read in readers.items()}
        for name, x in scalars.items():
            values[name] = torch.tensor(x, dtype=getattr(torch, encoding.dtype)).expand(
                stop - start
            )
        _check_values(values, encoding.states)
        for name in foreign.includes_weights:
            values[name] = values[name].to(weights.device) - read_run(torch, weights, start, stop)
        if foreign.import_values:
            foreign.import_values(torch, values, h)
        _raise_zero_v(rule, values, encoding.states, h)
        if layout.format != "fp64":
            values = {name: x.float() for name, x in values.items()}
        return _check_values(values, encoding.states)

    arrays = encode_arrays(device, layout, source)
    for name, x in _factors(rule, state, param, encoding.factors).items():
        arrays[name].copy_(x.to(arrays[name].dtype))
    if RESIDUAL in arrays and "error_bits" in state:
        if dtype_name(state["error_bits"]) not in (dtype_name(weights), "int8", "int16"):
            raise ValueError(f"its error_bits are not for {dtype_name(weights)} weights")
        errors = read_flashoptim_errors(state["error_bits"], param, group["master_bytewidth"])
        _fill_residual(arrays[RESIDUAL], errors, weights)
    return int(step), arrays


def import_foreign_state(
    name: str,
    entries: Mapping[str, Any],
    param: Any,
    rule: Rule,
    group: Mapping[str, Any],
    layout: StateLayout,
    device: Device,
) -> tuple[int, dict[str, Any]]:
    """Return another library's state for one parameter, as a step count and the arrays of `layout`.

    A wrapper's entries are left out: see `is_foreign_key`.
    """
    subject, keys = f"the state of {name!r}", set(filter(is_foreign_key, state_keys(entries)))
    # With no momentum and no step to count, FlashOptim's state has only these.
    if rule.foreign.counts_steps or keys != {"error_bits"}:
        check_state_origin(rule, state_keys(entries), subject)
    try:
        state = _to_torch_entries(rule, entries, group)
        return _import(state, param, rule, group, layout, device)
    except KeyError as error:
        raise CheckpointError(f"{subject} has no {error}, which {rule.name} needs") from None
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise CheckpointError(f"{subject} cannot be read: {error}") from None
