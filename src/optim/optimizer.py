"""The torch.optim.Optimizer that steps with slimstep's engine."""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.optim.optimizer import ParamsT

from ..core.checks import is_count
from ..core.constructors import declare_signature, name_arguments, with_defaults
from ..core.driver import Driver, Parameter
from ..core.gradients.store import GradientFormat
from ..core.groups import ResolvedGroup
from ..core.locks import FIRST_USE_LOCK
from ..core.options import STATE_OPTIONS, STEP_OPTIONS, StepOptions
from ..core.quantization.rounding import noise_key
from ..core.rules.choice import group_defaults
from ..core.rules.hyperparameters import (
    StaticConfig,
    default_hyperparameters,
    split_hyperparameters,
)
from ..core.rules.rule import Rule, matrix_shape
from ..core.runtime.executor import Scalars
from ..core.state.convert import decode_state
from ..core.state.estimate import MemoryEstimate
from ..core.state.param_state import ParamState
from ..core.step.inputs import GroupConfig, StepInputs
from ..core.step.signals import DeferredSignals
from ..migrations.torch_pickles import upgrade_torch_fields
from . import meta_tensors
from .capture import refuse_frozen_schedules
from .checkpointing import files, persistence, state_dicts, to_torch
from .checkpointing.deferred import DeferredLoads
from .checkpointing.groups import metadata
from .distributed import sharding, slices
from .gradients import DroppedSteps, unwrap_gradients
from .group_rules import (
    KEEPS_RULE,
    GroupRules,
    chooses_rule,
    cycled_key,
    follow_cycled_momentum,
    refuse_unused_arguments,
)
from .hooks.accumulation import AccumulationHooks
from .hooks.backward import BackwardHooks
from .hooks.base import Hooks
from .hooks.placeholder import gradients_for_step
from .hooks.step_gate import StepGate
from .model_memory import beside_parameters
from .options import (
    TorchOptions,
    check_step_options,
    constructor_arguments,
    decoupled_rule,
    translate,
)
from .parameters import (
    describe_parameter,
    distinct_parameters,
    gradient_dtype,
    list_parameters,
    look_up_states,
    names_by_group,
)
from .weight_swaps import WeightSwaps

_GRAD = operator.attrgetter("grad")
_OUR_STATES = {ParamState, type(None)}


class Optimizer(torch.optim.Optimizer, Driver):
    """The base of every torch optimizer here. For a rule of your own, subclass it and set `rule`.

    A parameter group may set `rule`, `state`, `min_size`, `offload`, `offload_dir` and `master_bits`
    as well as hyperparameters. The other options, such as `max_grad_norm`, are attributes of the
    optimizer.
    """

    _option_types = TorchOptions

    def __init_subclass__(cls) -> None:
        if hasattr(cls, "rule"):
            declare_signature(cls, Optimizer, constructor_arguments(cls.rule))

    def __init__(self, params: ParamsT, *args: Any, **options: Any) -> None:
        options = name_arguments(self, args, options, as_torch=True)
        self._passed = [name for name in options if name in self.rule.defaults]
        self._nearest = options.pop("bf16_stochastic_round", True) is False
        if options.get("decoupled_weight_decay") and (other := decoupled_rule(self.rule)):
            options = {**self.rule.defaults, **options}
            vars(self)["rule"] = other
        given = with_defaults(self, translate(self.rule, self.default_state, options))
        vars(self).update({name: given[name] for name in STEP_OPTIONS})
        StepOptions.of(self)
        #: For the groups that do not set their own.
        self._state_options = {name: given[name] for name in STATE_OPTIONS}
        split_hyperparameters(self.rule, given)
        self._state_config(given)
        self._rules = GroupRules(self.rule)
        self._start(0)
        self._gradients: GradientFormat | None = given["gradients"]
        defaults = {name: given[name] for name in default_hyperparameters(self.rule)}
        super().__init__(params, defaults | metadata(self.rule))
        self._check_state_names()
        self._check_arguments_are_used()
        self._start_store()

    def _check_arguments_are_used(self) -> None:
        refuse_unused_arguments(self.rule, self.defaults, [it for it, _ in self._resolve_groups()])

    def _start(self, step_count: int) -> None:
        self._deferred, self._dropped_steps = DeferredLoads(), DroppedSteps()
        super()._start(step_count)
        self._gate, self._swaps = StepGate(self._engine.lock), WeightSwaps()
        self._last_hooks: Hooks[Any] | None = None
        #: Whether it has been given any of a model's own parameters, and not only plain tensors.
        self._had_parameters = False

    def _start_store(self) -> None:
        if self._gradients is not None:
            self._last_hooks = AccumulationHooks(
                self, self._engine, self._gradients, self._state_config, {}, empties_at_step=False
            )

    @property
    def gradients(self) -> GradientFormat | None:
        """The format of the gradient store that the constructor was asked for."""
        return self._gradients

    @property
    def _backward_hooks(self) -> Hooks[Any] | None:
        return hooks if (hooks := self._last_hooks) and hooks.is_active else None

    @property
    def _state_defaults(self) -> Mapping[str, Any]:
        return self._state_options

    def _resolve_groups(self) -> list[ResolvedGroup]:
        return [(self._rules.of(group), group) for group in self.param_groups]

    def _group_defaults(self, rule: Rule, group: Mapping[str, Any]) -> dict[str, Any]:
        """The hyperparameters that a new group of this rule takes, where it sets none."""
        return group_defaults(rule, self.rule, self.defaults, self._passed)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, with any rule, hyperparameters or options of the state of their own."""
        if not isinstance(param_group, dict):
            return super().add_param_group(param_group)  # torch raises the error.
        check_step_options(self, param_group)
        rule = self._rules.choose(param_group)
        group = translate(rule, self._default_format, param_group)
        group = param_group | self._group_defaults(rule, param_group) | group | metadata(rule)
        group |= {KEEPS_RULE: True} if chooses_rule(param_group) else {}
        static = split_hyperparameters(rule, group).static
        self._state_config(group)
        # torch adds all of the optimizer's defaults. Schedulers need one of them in every group.
        foreign = self.defaults.keys() - group.keys() - {cycled_key(self.defaults)}
        super().add_param_group(group)
        self.param_groups.pop()
        self._check_parameters(rule, static, group)
        group = {key: value for key, value in group.items() if key not in foreign}
        # As in torch the caller's dict becomes the group, unless it is another rule's optimizer's.
        if param_group.get("rule", rule.name) == rule.name or "version" not in param_group:
            param_group.update(group)
            group = param_group
        self._rules.remember(rule)
        self.param_groups.append(group)
        try:
            return self._backward_hooks.refresh() if self._backward_hooks else None
        except BaseException:
            self.param_groups.pop()
            raise

    def _check_parameters(self, rule: Rule, static: StaticConfig, group: dict[str, Any]) -> None:
        nearest = self._nearest or group.get("bf16_stochastic_round") is False
        if nearest and any(param.dtype == torch.bfloat16 for param in group["params"]):
            raise ValueError(
                "bf16_stochastic_round=False is not supported: bfloat16 weights are always "
                "rounded stochastically"
            )
        slices.refuse_slices(group["params"], False, [(rule, static)], StepOptions.of(self))
        self._had_parameters |= any(isinstance(it, torch.nn.Parameter) for it in group["params"])
        if rule.matrix:
            names = names_by_group([*self.param_groups, group])[-1]
            for name, param in zip(names, group["params"]):
                if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                    matrix_shape(rule, static, tuple(param.shape), name)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Returns what `closure` does, if given."""
        return self._step_eagerly(closure)

    # Not on `step` itself: torch 2.6's `compile` would unwrap that method and lose its `self`.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _step_eagerly(self, closure: Callable[[], Any] | None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._dropped_steps.note_step()
        self._swaps.settle()
        if self.capturable:
            refuse_frozen_schedules(self.param_groups, self.backend)
        with self._engine.lock:
            if self._backward_hooks:
                self._backward_hooks.step(self._step_all)
            else:
                self._step_all()
            self._standstill.count((self._rules.of(it), it) for it in self.param_groups)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, as torch's optimizers do."""
        self._dropped_steps.note_zero_grad(self.param_groups)
        super().zero_grad(set_to_none)

    def _step_all(self) -> None:
        self._apply(*list_parameters(self.param_groups), range(len(self.param_groups)))

    def _step_one(self, name: str, param: Any, group: int) -> None:
        self._apply([name], [param], [0], [group], part=id(param))

    def _apply(
        self,
        names: list[str],
        params: list[Any],
        groups: list[int],
        group_numbers: Sequence[int],
        part: int | None = None,
    ) -> None:
        """Step some parameters, under the lock. `groups` has each one's index into `group_numbers`.

        With a key as `part`, they are updated ahead of the `step()` that counts them.
        """
        if torch.is_inference_mode_enabled():  # State made in it could not be written outside.
            with torch.inference_mode(False):
                return self._apply(names, params, groups, group_numbers, part)
        options = StepOptions.of(self)
        configs, scalars = map(list, zip(*map(self._read_numbered_group, group_numbers)))
        slices.refuse_slices(params, self._had_parameters, (it[:2] for it in configs), options)
        self._deferred.run(self.state, weights_will_move=True)
        states = look_up_states(self.state, params)
        if not set(map(type, states)) <= _OUR_STATES:
            states = list(map(self._parameter_states().get, params))
        grads, parts, shards = list(map(_GRAD, params)), list(params), None
        if not meta_tensors.are_plain(params):
            meta_tensors.refuse_untrainable(names, params, grads)
            shards = list(map(sharding.shard_of, params)) if sharding.any_dtensor(params) else None
            parts = list(map(sharding.to_local, params))
            grads = list(map(sharding.shard_like, grads, params))
            torch.autograd.graph.increment_version([p for p in params if p.grad is not None])
            for index, (name, param, group) in enumerate(zip(names, params, groups)):
                if grads[index] is not None and meta_tensors.is_meta_or_fake(parts[index]):
                    self._step_meta(name, param, states[index], configs[group])
                    grads[index] = None
        stored = gradients_for_step(grads)
        has_store = stored is not grads or isinstance(self._backward_hooks, AccumulationHooks)
        inputs = StepInputs(
            names=names,
            params=parts,
            grads=unwrap_gradients(names, stored),
            states=states,
            groups=groups,
            shards=shards,
            configs=configs,
            scalars=scalars,
            options=options,
            store=lambda index, state: self._store_state(params[index], state),
            divisor=1.0 if has_store else None,
        )
        self._engine.step(inputs, part)
        return None

    def _step_meta(
        self, name: str, param: Any, state: ParamState | None, config: GroupConfig
    ) -> None:
        layout = describe_parameter(name, param).layout(config)
        step, key = state["step"] + 1 if state else 1, noise_key(self.seed, name)
        part = sharding.to_local(param)
        self._store_state(param, meta_tensors.meta_state(part, layout, step, key))

    def _read_numbered_group(self, number: int) -> tuple[GroupConfig, Scalars]:
        group = self.param_groups[number]
        rule = self._rules.of(group)
        if rule is not self.rule:
            follow_cycled_momentum(group, rule, self.defaults)
        return self._read_group(number, rule, group)

    def _parameter_states(self) -> dict[Any, ParamState]:
        """Return the state of each parameter that has any."""
        with self._engine.lock:
            self._deferred.run(self.state)
            persistence.import_plain_states(self)
            return {param: it for param, it in self.state.items() if it and type(it) is ParamState}

    def _store_state(self, param: Any, state: ParamState) -> None:
        """Keep a parameter's first state, beside anything that a wrapper has written."""
        self.state[param] = state_dicts.add_extras(state, self.state.get(param))

    def step_in_backward(self) -> BackwardHooks:
        """Apply and free each gradient as soon as backward has made it, until `.remove()`.

        Still call `step()` after each backward: it counts the step, for schedulers and hooks.
        """
        self._refuse_second_hooks()
        self._last_hooks = hooks = BackwardHooks(
            self, self._engine, self._gate, self._step_one, self._allocate_offloaded
        )
        return hooks

    def accumulate_in_backward(
        self,
        format: GradientFormat,
        *,
        offload: Literal["cpu", "disk"] | None = None,
        offload_dir: str | os.PathLike[str] | None = None,
    ) -> AccumulationHooks:
        """Add each gradient to a store as soon as backward has made it, and free it.

        `step()` clips, skips and steps from the store, and empties it, as `zero_grad()` does. This
        lasts until the result's `remove()`, or the end of its `with` block.

        Args:
            format: How the sums are stored: "fp32", "bf16" or "int8".
            offload: Keeps them in host memory ("cpu") or in memory-mapped scratch files ("disk").
            offload_dir: The folder for those files. None is the optimizer's.
        """
        self._refuse_second_hooks()
        if offload == "disk" and offload_dir is None:
            offload_dir = self._state_options["offload_dir"]
        placement = {"offload": offload, "offload_dir": offload_dir}
        self._last_hooks = hooks = AccumulationHooks(
            self, self._engine, format, self._state_config, placement, empties_at_step=True
        )
        return hooks

    def _refuse_second_hooks(self) -> None:
        if hooks := self._backward_hooks:
            action = "steps" if isinstance(hooks, BackwardHooks) else "accumulates"
            raise RuntimeError(f"this optimizer already {action} during backward")

    def _allocate_offloaded(self) -> None:
        """Make all missing offloaded state at once, for steps that take a parameter at a time."""
        if any(self._state_config(group).offload for group in self.param_groups):
            with torch.inference_mode(False):
                states = self._new_offloaded_states(distinct_parameters(self.param_groups))
            for param, state in states.items():
                self._store_state(param, state)

    def estimate_memory(
        self, model: torch.nn.Module | None = None, *, micro_batches: int = 1
    ) -> MemoryEstimate:
        """This process's bytes of weights, gradients, state and offloaded arrays, once it trains.

        It allocates nothing, and works on meta tensors. Call it under `accumulate_in_backward` or
        `step_in_backward` to count their gradients. The gradients include DDP's buckets.

        Args:
            model: The model, if it has frozen weights that the optimizer was not given.
            micro_batches: The backward passes to a step. Past 32, an int8 store takes a byte more.
        """
        if not is_count(micro_batches) or micro_batches < 1:
            raise ValueError(f"micro_batches must be an integer >= 1, got {micro_batches!r}")

        def estimate_gradient(it: Parameter) -> MemoryEstimate:
            if self._backward_hooks:
                return self._backward_hooks.estimate(it.key, micro_batches)
            return MemoryEstimate(gradients=it.array.numel() * gradient_dtype(it.key).itemsize)

        own = self._estimate(distinct_parameters(self.param_groups), estimate_gradient)
        return own + beside_parameters(list_parameters(self.param_groups).tensors, model)

    @contextlib.contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Give the model its weights' moving average for a `with` block, and its own weights after.

        Those wait in host memory, or in a scratch file with `offload="disk"`.
        """
        self._refuse_nested_ema()
        try:
            self._replace_weights(self._swap_in_ema)
            yield
        finally:
            self._replace_weights(self._swap_out_ema)

    def _replace_weights(self, replace: Callable[[list[Parameter]], object]) -> None:
        """Call a function that writes to the parameters, between steps and safe from Ctrl-C."""
        with self._engine.lock, DeferredSignals(), torch.inference_mode(False), torch.no_grad():
            self._gate.wait_for_end()
            self._deferred.run(self.state, weights_will_move=True)
            listed = list_parameters(self.param_groups)
            replace(list(map(describe_parameter, *listed)))
            self._swaps.announce([it for it in listed.tensors if it in self.state])

    def moments(self, param: torch.Tensor | str) -> dict[str, torch.Tensor]:
        """A parameter's state by name ("m", "v"), decoded. For a DTensor, this process's shard."""
        names, params, _ = list_parameters(self.param_groups)
        tensor = dict(zip(names, params)).get(param) if isinstance(param, str) else param
        with self._engine.lock:
            if tensor not in (states := self._parameter_states()):
                what = repr(param) if isinstance(param, str) else "that tensor"
                raise KeyError(f"no state for {what}")
            return decode_state(states[tensor])

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain values only. State stays compressed and, as in torch, is not copied."""
        return persistence.export_own(self, super().state_dict)

    def torch_state_dict(self) -> dict[str, Any]:
        """The state decoded, for the optimizer of the same name in torch.optim to load."""
        export = functools.partial(persistence.export, self, super().state_dict)
        state: dict[str, Any] = to_torch.export(export, self._rules.of, self.param_groups)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Load slimstep's state, or that of another library's optimizer with this rule.

        It is converted to this optimizer's formats. On an error nothing has changed.
        """
        persistence.load(self, super().load_state_dict, state_dict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the state as a safetensors file, which `slimstep.Optimizer.load` can read too.

        Any thread may call it. The file holds one step's state, and steps wait while that is copied.
        """
        with FIRST_USE_LOCK:
            from ..checkpoint import file

        def export() -> dict[str, Any]:
            self._gate.wait_for_end()
            states = self._parameter_states()
            for device in {param.device for param in states if param.is_cuda}:
                torch.cuda.synchronize(device)  # The last step may be running on another stream.
            return files.export_file(self._rules, self.param_groups, states, self.step_count)

        file.write(path, self._engine.lock, export)

    def load(self, path: str | os.PathLike[str]) -> None:
        """Read a file from any slimstep optimizer's `save`, matching parameters by name."""
        with FIRST_USE_LOCK:
            from ..checkpoint import file

        with file.read(path) as contents:
            self.load_state_dict(files.import_file(self._rules, self.param_groups, contents))

    def __getstate__(self) -> dict[str, Any]:
        self._deferred.run(self.state)
        own = {name: getattr(self, name) for name in (*STEP_OPTIONS, "_state_options", "_nearest")}
        own |= {"_brought_rules": self._rules.brought, "_passed": self._passed}
        own |= {"_had_parameters": self._had_parameters, "_gradients": self._gradients}
        return {**super().__getstate__(), **own, "_step_count_when_saved": self.step_count}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_step_count_when_saved" not in state:  # torch's `load_state_dict` calls this too.
            return super().__setstate__(state)
        state = upgrade_torch_fields(self.rule, dict(state))
        if (other := decoupled_rule(self.rule)) and state["defaults"].get("rule") == other.name:
            vars(self)["rule"] = other
        self._rules = GroupRules(self.rule, state.pop("_brought_rules"))
        self._start(state.pop("_step_count_when_saved"))
        super().__setstate__(state)
        return self._start_store()
