"""Muon for a model's hidden matrices and AdamW for the rest, in one optimizer."""

import contextlib
import fnmatch
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, Unpack

import torch
from torch.optim.optimizer import ParamsT

from ..core.locks import FIRST_USE_LOCK
from ..core.rules import ADAMW, MUON
from ..core.rules.choice import find_rule, group_defaults
from ..core.rules.hyperparameters import default_hyperparameters, split_hyperparameters
from ..core.rules.rule import Rule
from .group_rules import chooses_rule
from .model_parts import HIDDEN, STACK, UNKNOWN, classify
from .optimizer import Optimizer
from .options import TorchOptions
from .parameters import Group, list_parameters

#: What the reference Muon gives a group with `use_muon`, for arguments that were not passed.
_REFERENCE_MUON = {"lr": 0.02, "weight_decay": 0.0}
_REFERENCE_ADAMW = {"lr": 3e-4, "eps": 1e-10, "weight_decay": 0.0}
_OVERRIDDEN = "matches"

Arguments = ParamSpec("Arguments")


def _record_passed(constructor: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Keep the names of the arguments that a call gives, as the optimizer's `_passed_here`."""

    @functools.wraps(constructor)
    def record(*args: Arguments.args, **options: Arguments.kwargs) -> None:
        given = inspect.signature(constructor).bind(*args, **options).arguments
        given["self"]._passed_here = sorted(given.keys() & ADAMW.defaults.keys())
        constructor(*args, **options)

    return record


def _is_named(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _has_muon_options(rule: Rule) -> bool:
    return MUON.defaults.keys() <= rule.defaults.keys()


def _pick_groups(
    found: Sequence[tuple[str, torch.Tensor, str]], overrides: Mapping[str, str | Rule]
) -> tuple[list[Group], dict[str, str]]:
    """The groups, Muon's first, and the reason for each parameter's."""
    for pattern in overrides:
        if not any(fnmatch.fnmatchcase(name, pattern) for name, *_ in found):
            raise ValueError(f"overrides has {pattern!r}, which matches no trainable parameter")
    members: dict[tuple[Rule, bool | None], list[Any]] = {(MUON, None): [], (ADAMW, None): []}
    reasons = {}
    for name, param, part in found:
        rule, reasons[name] = MUON if part in HIDDEN else ADAMW, part
        if match := next((it for it in overrides if fnmatch.fnmatchcase(name, it)), None):
            rule, reasons[name] = find_rule(overrides[match], [ADAMW]), f"{_OVERRIDDEN} {match!r}"
        stacked = None  # Muon then takes only a 3-D tensor for a stack.
        if _has_muon_options(rule) and part != UNKNOWN and param.ndim > 2:
            stacked = None if (part == STACK) == (param.ndim == 3) else part == STACK
        members.setdefault((rule, stacked), []).append((name, param))
    groups = [
        {"params": params, "rule": rule} | ({} if stacked is None else {"stacked": stacked})
        for (rule, stacked), params in members.items()
        if params
    ]
    return groups, reasons


class MuonAdamW(Optimizer):
    """Muon for hidden matrices, and AdamW for embeddings, the output head, norms and biases.

    Muon's updates are scaled to the size of AdamW's, so one learning rate serves both. `print(opt)`
    shows which parameter has which rule.

    Args:
        params: A model, its `named_parameters()`, or groups that each have a "rule" or "use_muon".
            The last are scaled as by the reference Muon, and have its defaults for the arguments
            that are not passed.
        lr: The learning rate.
        betas: AdamW's decay rates of m and v.
        eps: Added to AdamW's denominator.
        weight_decay: The decoupled weight decay, which is multiplied by the learning rate.
        momentum: The decay rate of Muon's momentum.
        muon: More options of Muon's groups, such as {"lr": 0.02, "adjust_lr_fn": "original"}.
        overrides: Rules for some of a model's parameters, by name or pattern, such as
            `{"*.router.weight": "adamw"}`. The first match counts.
        **options: Those of every optimizer, such as `state` and `max_grad_norm`.

    Example:
        >>> import torch, slimstep.optim
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2))
        >>> optimizer = slimstep.optim.MuonAdamW(model, lr=3e-4, state="int8")
        >>> [(group["rule"], group["param_names"]) for group in optimizer.param_groups]
        [('muon', ['0.weight']), ('adamw', ['0.bias', '1.weight', '1.bias'])]

    References:
        Liu et al., 2025. Muon is Scalable for LLM Training. arXiv:2502.16982.
    """

    rule = ADAMW
    _passed_here: list[str]

    @_record_passed
    def __init__(
        self,
        params: torch.nn.Module | ParamsT,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        *,
        muon: Mapping[str, Any] | None = None,
        overrides: Mapping[str, str | Rule] | None = None,
        **options: Unpack[TorchOptions],
    ) -> None:
        self._muon = {"momentum": momentum, **(muon or {})}
        self._reasons: dict[str, str] = {}
        if unknown := self._muon.keys() - default_hyperparameters(MUON).keys():
            raise ValueError(
                f"muon has {min(unknown)!r}; expected some of {', '.join(MUON.defaults)}"
            )
        split_hyperparameters(MUON, self._muon)
        groups: Any = params if isinstance(params, torch.nn.Module) else list(params)
        if isinstance(groups, torch.nn.Module) or (groups and all(map(_is_named, groups))):
            groups, self._reasons = _pick_groups(classify(groups), overrides or {})
        elif overrides or not any(map(chooses_rule, groups)):
            raise TypeError(
                "MuonAdamW needs names to pick its groups: pass the model itself or its "
                'named_parameters(), or groups that have a "rule" and no overrides'
            )
        super().__init__(groups, lr, betas, eps, weight_decay, **options)

    def _check_arguments_are_used(self) -> None:
        """Check nothing: a model may well have parameters for only one of the two rules."""

    def _group_defaults(self, rule: Rule, group: Mapping[str, Any]) -> dict[str, Any]:
        is_muon = _has_muon_options(rule)
        # `eps` is AdamW's. Muon's own goes in `muon`.
        defaults = group_defaults(
            rule, self.rule, self.defaults, () if is_muon else self._passed_here
        )
        if group.get("use_muon") is not None:
            reference = _REFERENCE_MUON if is_muon else _REFERENCE_ADAMW
            defaults |= {
                name: value
                for name, value in reference.items()
                if name in defaults and name not in self._passed_here
            }
        elif is_muon:
            defaults["adjust_lr_fn"] = "match_rms_adamw"
        return defaults | self._muon if is_muon else defaults

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load a state dict. If its run split the parameters otherwise, that split is kept."""
        groups = state_dict.get("param_groups") if isinstance(state_dict, Mapping) else None
        groups = groups if isinstance(groups, Sequence) else ()
        stored = [
            (it.get("rule"), it.get("param_names")) for it in groups if isinstance(it, Mapping)
        ]
        with self._regrouped(stored):
            super().load_state_dict(state_dict)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read a file from `save`. If its run split the parameters otherwise, that split is kept."""
        with FIRST_USE_LOCK:
            from ..checkpoint import file

        with file.read(path) as contents:
            groups = contents.get("groups", ())
            stored = [(it.get("rule", contents["rule"]), it["parameters"]) for it in groups]
        with self._regrouped(stored):
            super().load(path)

    @contextlib.contextmanager
    def _regrouped(self, stored: Sequence[tuple[Any, Any]]) -> Iterator[None]:
        """Adopt a checkpoint's groups for a load, if they differ from ours only in which got Muon."""
        before, reasons = self.param_groups, self._reasons
        params = dict(zip(*list_parameters(before)[:2]))
        ours = {name: it["rule"] for it in before for name in it.get("param_names", ())}
        theirs = {name: rule for rule, names in stored for name in names or ()}
        changed = [name for name, rule in theirs.items() if ours.get(name) != rule]
        is_same = stored == [(it["rule"], it.get("param_names")) for it in before]
        if (
            is_same
            or not reasons
            or not theirs.keys() == reasons.keys() == params.keys()
            or any(
                reasons[it].startswith(_OVERRIDDEN) or theirs[it] not in (MUON.name, ADAMW.name)
                for it in changed
            )
        ):
            yield
            return
        try:
            self.param_groups = []
            self._reasons = reasons | dict.fromkeys(changed, "as in the checkpoint")
            for rule, names in stored:
                self.add_param_group({"params": [(it, params[it]) for it in names], "rule": rule})
            yield
        except BaseException:
            self.param_groups, self._reasons = before, reasons
            raise

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("_muon", "_reasons", "_passed_here")}
        return super().__getstate__() | own

    def __repr__(self) -> str:
        rows = [
            (
                self.param_groups[group]["rule"],
                name,
                str(tuple(param.shape)),
                self._reasons.get(name, ""),
            )
            for name, param, group in zip(*list_parameters(self.param_groups))
        ]
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join([super().__repr__(), *table])
