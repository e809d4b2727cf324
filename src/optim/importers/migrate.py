"""Turns another library's state for one parameter into slimstep's."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ...core.arrays import dtype_name, pieces, read_run
from ...core.errors import CheckpointError
from ...core.quantization.formats import RESIDUAL, State
from ...core.rules.hyperparameters import export_hyperparameters
from ...core.rules.rule import Rule
from ...core.runtime.device import Device
from ...core.state.convert import PIECE, encode_arrays
from ...core.state.layout import StateLayout
from ..distributed.sharding import factor_like, shard_like, to_full, to_local
from .origins import BITSANDBYTES_NESTED, check_state_origin, is_foreign_key, state_keys
from .readers import Reader, read_bitsandbytes, read_flashoptim, read_flashoptim_errors, read_tensor

Values = dict[str, torch.Tensor]

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}
#: The names that torch has for each rule's states. torchao and FlashOptim have the same.
TORCH_NAMES = {
    "adam": _MOMENTS | {"vmax": "max_exp_avg_sq"},
    "adamw": _MOMENTS | {"vmax": "max_exp_avg_sq"},
    "nadam": _MOMENTS | {"product": "mu_product"},
    "radam": _MOMENTS,
    "adamax": {"m": "exp_avg", "v": "exp_inf"},
    "sgd": {"m": "momentum_buffer"},
    "muon": {"m": "momentum_buffer"},
    "rmsprop": {"v": "square_avg", "mean": "grad_avg", "m": "momentum_buffer"},
    "adagrad": {"sum": "sum"},
    "adadelta": {"v": "square_avg", "u": "acc_delta"},
    "adafactor": {"v": "variance", "row": "row_var", "column": "col_var"},
}
_NAMES = TORCH_NAMES | {
    "lion": {"m": "exp_avg"},
    "lamb": _MOMENTS,
    "schedule_free_adamw": {"v": "exp_avg_sq", "lead": "z"},
}
#: These states depend on an option, so the checkpoint may lack them.
_OPTIONAL = {"vmax", "mean", ("sgd", "m"), ("rmsprop", "m"), ("adafactor", "m")}


def _in_torchs_terms(rule: Rule, entries: Mapping[str, Any], group: Mapping[str, Any]) -> Any:
    """The entries with a step, and with the names, nesting and shapes that torch has."""
    state = {**entries, **entries.get(BITSANDBYTES_NESTED, {})}
    state = {key: value for key, value in state.items() if value is not None}
    if rule.name == "adafactor":  # From transformers.
        if "exp_avg_sq" in state:
            state["variance"] = state["exp_avg_sq"]
        if "exp_avg_sq_row" in state:
            state["row_var"] = state["exp_avg_sq_row"].unsqueeze(-1)
            state["col_var"] = state["exp_avg_sq_col"].unsqueeze(-2)
    if rule.name == "schedule_free_adamw":
        state["step"] = group["k"]
    if rule.name in ("sgd", "muon", "lion"):  # Only the first step differs from the others.
        state.setdefault("step", int(bool(state_keys(state) & set(_NAMES[rule.name].values()))))
    return state


def _readers(
    rule: Rule, state: Mapping[str, Any], param: Any, states: Mapping[str, State]
) -> dict[str, Reader]:
    """A reader for each of the elementwise `states` that the checkpoint has."""
    if "state1" in state:
        second = {"v": read_bitsandbytes(state, 2, param)} if "state2" in state else {}
        if rule.name == "ademamix":
            m, slow = (read_bitsandbytes(state, 1, param, half) for half in (0, 1))
            return {"m": m, "slow": slow} | second
        first = {"rmsprop": "v", "adagrad": "sum"}.get(rule.name, "m")
        return {first: read_bitsandbytes(state, 1, param)} | second
    names, readers = {"m": "exp_avg"} | _NAMES[rule.name], {}
    for name in (name for name, it in states.items() if it.kind != "scalar"):
        key = names[name]
        if f"{key}::quantized" in state:
            readers[name] = read_flashoptim(state, key, param)
        elif key in state or not _OPTIONAL & {name, (rule.name, name)}:
            readers[name] = read_tensor(state[key], param)
    return readers


def _scalars(rule: Rule, state: Mapping[str, Any], group: Mapping[str, Any]) -> dict[str, float]:
    if rule.name == "nadam":
        return {"product": float(state["mu_product"])}
    if rule.name == "schedule_free_adamw":
        peak = max(float(group["lr_max"]), 0.0) ** float(group["weight_lr_power"])
        latest = max(group["k"], 1) ** float(group["r"]) * peak
        return {"peak": peak, "count": float(group["weight_sum"]) / latest if latest else 0.0}
    return {}


def _least_v(beta: float, beta2: float, step: int) -> float:
    """The least that v can be, over the square of an average that decays by `beta` (Cauchy–Schwarz)."""
    if not (0 <= beta < 1 and 0 < beta2 < 1 and step):
        return 0.0
    ratio = beta**2 / beta2
    if ratio > 1 and step * math.log(ratio) > 100:
        return 0.0
    terms = step if ratio == 1 else (1 - ratio**step) / (1 - ratio)
    return (1 - beta2) / ((1 - beta) ** 2 * terms)


def _convert(rule: Rule, values: Values, h: Mapping[str, Any], step: int) -> Values:
    """The values as this rule's states mean them.

    Another library can round v to zero beside a non-zero average, and the next step would then be
    huge. There v becomes the least that the average allows.
    """
    if rule.name == "adamax":
        values["v"] = torch.where(values["v"] == 0, values["m"], values["v"]).square()
    elif rule.name == "rmsprop" and "mean" in values:
        variance = values["v"] - values["mean"].square()
        least = values["mean"].square() * max(min(h["alpha"], 1.0) ** step, 2.0**-24)
        values["v"] = torch.where(variance > 0, variance, least)
    elif rule.name == "adagrad":
        initial = h["initial_accumulator_value"]
        if bool((values["sum"] < initial * (1 - 2.0**-7)).any()):  # Beyond bfloat16's rounding.
            raise ValueError(f"its sum is below its group's initial_accumulator_value, {initial}")
        values["sum"] = (values["sum"] - initial).clamp_(min=0)
    elif "betas" in h and {"m", "v"} <= values.keys():
        least = values["m"].square() * _least_v(h["betas"][0], h["betas"][1], step)
        if "slow" in values:
            slow = values["slow"].square() * _least_v(h["betas"][2], h["betas"][1], step)
            least = torch.maximum(least, slow)
        values["v"] = torch.where(values["v"] == 0, least, values["v"])
        vmax = values.get("vmax", values["v"])
        values["vmax"] = torch.where(vmax == 0, values["v"], vmax)
    return values


def _check_values(values: Values, states: Mapping[str, State]) -> Values:
    for name, x in values.items():
        is_signed = name in states and states[name].kind == "average"
        if name in states and not bool((x.isfinite() & ((x >= 0) | is_signed)).all()):
            raise ValueError(f"it holds an impossible value in {name!r}")
    return values


def _factors(state: Mapping[str, Any], param: Any, states: Mapping[str, State]) -> Values:
    """Adafactor's. The mean of a matrix's rows needs them all, and they are small."""
    whole = {name: to_full(state[TORCH_NAMES["adafactor"][name]]) for name in ("row", "column")}
    whole["total"] = whole["row"].cpu().double().nan_to_num().mean(-2, keepdim=True).nan_to_num()
    factors = {}
    for name, x in whole.items():
        like = factor_like(param, states[name].per)
        if x.shape != like.shape:
            raise ValueError(f"a factor is {tuple(x.shape)}; expected {tuple(like.shape)}")
        factors[name] = shard_like(x, like).reshape(-1)
    return _check_values(factors, states)


def _fill_residual(residual: torch.Tensor, errors: Reader, weights: torch.Tensor) -> None:
    """From errors in halves of the weight's last place, to 256ths of a place in its magnitude."""
    for start, stop in pieces(len(residual), PIECE):
        weight = read_run(torch, weights, start, stop).float()
        away = errors(start, stop).to(weight.device) * torch.where(weight.signbit(), -128, 128)
        # Places are half as wide below a power of two.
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
    encoding, h = layout.encoding, export_hyperparameters(rule, group)
    readers, scalars = _readers(rule, state, param, encoding.states), _scalars(rule, state, group)
    weights = to_local(param).detach()

    def source(start: int, stop: int) -> Values:
        values = {name: read(start, stop) for name, read in readers.items()}
        for name, x in scalars.items():
            values[name] = torch.tensor(x, dtype=getattr(torch, encoding.dtype)).expand(
                stop - start
            )
        values = _convert(rule, _check_values(values, encoding.states), h, int(step))
        if "lead" in values:  # It is z so far. The weights are y, or their average x.
            lead = values["lead"].to(weights.device) - read_run(torch, weights, start, stop)
            values["lead"] = lead if group["train_mode"] else lead * h["betas"][0]
        if layout.format != "fp64":
            values = {name: x.float() for name, x in values.items()}
        return _check_values(values, encoding.states)

    arrays = encode_arrays(device, layout, source)
    for name, x in _factors(state, param, encoding.factors).items() if encoding.factors else ():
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
    """Another library's state for one parameter, as a step count and the arrays of `layout`.

    Entries that are no optimizer's are left out: see `is_foreign_key`.
    """
    subject, keys = f"the state of {name!r}", set(filter(is_foreign_key, state_keys(entries)))
    # FlashOptim's SGD without momentum has only these.
    if not (rule.name == "sgd" and keys == {"error_bits"}):
        check_state_origin(rule, state_keys(entries), subject)
    try:
        state = _in_torchs_terms(rule, entries, group)
        return _import(state, param, rule, group, layout, device)
    except KeyError as error:
        raise CheckpointError(f"{subject} has no {error}, which {rule.name} needs") from None
    except (ValueError, TypeError, AttributeError, IndexError, ArithmeticError) as error:
        raise CheckpointError(f"{subject} cannot be read: {error}") from None
