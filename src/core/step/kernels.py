"""The kernels of an optimizer step: decode the operands, apply the rule, round and encode."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass

from ..arrays import Array, Scalar
from ..kernels.kernel import Buffer, Function, Kernel
from ..kernels.norms import norm_from, rescaled, square_names, squares
from ..kernels.ops import Ops
from ..quantization.corrections import StateUpdate
from ..quantization.formats import EMA
from ..quantization.gradients import ArrayGradient, GradientEncoding
from ..quantization.momentum import later_steps
from ..quantization.rounding import TICKS, Dither
from ..quantization.state_encoding import StateEncoding
from ..quantization.weights import WeightEncoding
from ..rules.ema import update_ema
from ..rules.hyperparameters import Hyper, StaticConfig, hyper_view, linear_terms
from ..rules.rule import FactorFunction, Moments, Rule, Term, norm_terms

Inputs = Mapping[str, Array]
Scalars = Mapping[str, Scalar]


@dataclass(frozen=True)
class StepSpec:
    """Everything that a step's kernels are compiled for."""

    rule: Rule
    static: StaticConfig
    state: StateEncoding
    weights: WeightEncoding
    gradient: ArrayGradient | GradientEncoding
    #: Whether gradients are multiplied by the scalar "factor" as they are read.
    scaled: bool = False

    @classmethod
    def for_arrays(
        cls, rule: Rule, static: StaticConfig, format: str, dtype: str, scaled: bool = False
    ) -> "StepSpec":
        """Return the spec of a step whose weights and gradients are plain arrays of one dtype."""
        state = StateEncoding(format, static.states)
        return cls(rule, static, state, WeightEncoding(dtype), ArrayGradient(dtype), scaled)

    @functools.cached_property
    def norms(self) -> Mapping[str, Term]:
        return norm_terms(self.rule, self.static)

    @property
    def compute_dtype(self) -> str:
        """The dtype that the rule computes in."""
        return self.weights.compute_dtype

    def buffers(self, read_only: bool = False) -> dict[str, Buffer]:
        buffers = self.weights.buffers | self.gradient.buffers | self.state.buffers
        if read_only:
            return {name: dataclasses.replace(b, access="read") for name, b in buffers.items()}
        return buffers

    def operands(
        self, ops: Ops, inputs: Inputs, scalars: Scalars
    ) -> tuple[Array, Array, Moments, Hyper]:
        """Decode the arguments that the rule's functions take after `xp`."""
        h = hyper_view(ops, self.rule, self.static, scalars)
        grad = self.gradient.decode(ops, inputs)
        grad = rescaled(ops, grad, scalars["factor"]) if self.scaled else grad
        state = self.state.decode(ops, inputs) | {it: inputs[it] for it in self.state.factors}
        state.pop(EMA, None)  # The option `ema` owns this state, so the rule does not see it.
        state = {name: ops.convert(value, self.compute_dtype) for name, value in state.items()}
        param = self.weights.decode(ops, inputs)
        for name, initial in self.static.initial:
            state[name] = ops.where(
                h.step == 1, param if initial == "param" else initial, state[name]
            )
        return param, -grad if h.maximize else grad, state, h


def _norm(spec: StepSpec, ops: Ops, name: str, scalars: Scalars) -> Scalar:
    """Return one of the rule's norms, from the totals of `norms_kernel`."""
    return norm_from(ops, [scalars[total] for total in square_names(name)], spec.compute_dtype)


def _step(spec: StepSpec, ops: Ops, inputs: Inputs, scalars: Scalars) -> dict[str, Array]:
    rule, encoding = spec.rule, spec.state
    param, grad, old, h = spec.operands(ops, inputs, scalars)
    h.norms = {name: _norm(spec, ops, name, scalars) for name in spec.norms}
    h.matrix = inputs.get("matrix")
    new_param, computed = rule.update(ops, param, grad, old, h)
    old = {name: old[name] for name in encoding.rule_states}
    if computed.keys() != old.keys():
        raise ValueError(
            f"rule {rule.name!r} returned the states {list(computed)}; expected {list(old)}"
        )
    new = {name: ops.convert(value, encoding.dtype) for name, value in computed.items()}

    # Zero is a level of every code, so no rounding error is larger than the momentum itself.
    gains, farthest = _error_gains(spec, ops, param, grad, computed, h), new_param
    for name, gain in gains.items():
        farthest = ops.abs(farthest) + ops.abs(gain) * ops.abs(computed[name])
    checks = [grad * grad, spec.weights.overflow_check(farthest)]
    # A scalar state advances even where elements of its block are masked.
    scalar_states = {
        name: ops.zeros_like(inputs[name]) + new.pop(name) for name in encoding.scalars
    }
    checks += [ops.sqrt(x) if encoding.is_root(name) else x for name, x in new.items()]
    finite = ops.all_finite(*checks)

    # The average's stream comes last, so that keeping one changes no other rounding.
    dithers = Dither.streams(ops, h.step % TICKS, encoding.block, len(encoding.states) + 1)
    for_weights = dithers.pop(len(old))
    old = {name: ops.convert(value, encoding.dtype) for name, value in old.items()}
    new = {name: ops.where(finite, new[name], old[name]) for name in new} | scalar_states
    offset, decays = h.offset if rule.offset else None, rule.decays(h) if rule.decays else {}
    grad, own = ops.convert(grad, encoding.dtype), encoding.only(old)
    update = StateUpdate(ops, own, inputs, old, grad, h.step, decays, offset, list(gains))
    stored, errors = update.encode(new, spec.static.slow_averages, dithers)
    for name, error in errors.items():
        new_param = new_param + gains[name] * ops.convert(error, spec.compute_dtype)
    weights = spec.weights.encode(ops, new_param, for_weights)
    if EMA in encoding.states:
        average = encoding.only([EMA])
        lag = average.decode(ops, inputs)[EMA]
        change = spec.weights.decode(ops, weights) - param
        new_lag = update_ema(ops.convert(lag, spec.compute_dtype), change, scalars["ema"])
        new_lag = ops.where(finite, ops.convert(new_lag, encoding.dtype), lag)
        stored |= average.encode(ops, {EMA: new_lag}, dithers[-1:])
    return {
        **{name: ops.where(finite, value, inputs[name]) for name, value in weights.items()},
        "nonfinite": ops.where(ops.valid, ops.where(finite, 0.0, 1.0), 0.0),
        **stored,
    }


def _error_gains(
    spec: StepSpec, ops: Ops, param: Array, grad: Array, new: Moments, h: Hyper
) -> dict[str, Array]:
    """Return, for each corrected momentum, how far a unit of it lowers the weight in later steps."""
    rule, terms = spec.rule, linear_terms(spec.rule, h)
    return {
        name: terms[name](ops, param, grad, {**new, name: later_steps(ops, decay)}, h)
        for name, decay in (rule.decays(h) if rule.decays else {}).items()
        if name in spec.static.linear and spec.state.is_coarse(name)
    }


def _terms(
    spec: StepSpec, terms: Mapping[str, Term], ops: Ops, inputs: Inputs, scalars: Scalars
) -> dict[str, Array]:
    """Return the values of whole-tensor terms, with zero for the elements that the step masks."""
    param, grad, state, h = spec.operands(ops, inputs, scalars)
    values = {term: term(ops, param, grad, state, h) for term in terms.values()}
    finite = ops.all_finite(grad * grad, *values.values())
    values = {
        term: ops.where(ops.valid, ops.where(finite, value, 0.0), 0.0)
        for term, value in values.items()
    }
    return {name: values[term] for name, term in terms.items()}


def _norms_and_matrix(
    spec: StepSpec, ops: Ops, inputs: Inputs, scalars: Scalars
) -> dict[str, Array]:
    terms = {**spec.norms, **({"matrix": spec.rule.matrix[0]} if spec.rule.matrix else {})}
    values = _terms(spec, terms, ops, inputs, scalars)
    for name in spec.norms:
        values |= zip(square_names(name), squares(values.pop(name), spec.compute_dtype))
    return values


@functools.cache
def step_kernel(spec: StepSpec) -> Kernel:
    buffers = spec.buffers()
    if spec.rule.matrix:
        buffers["matrix"] = Buffer(spec.compute_dtype, access="read", role="scratch")
    name = f"{spec.rule.name} with {spec.state.format} state and {spec.weights.dtype} weights"
    if isinstance(spec.gradient, GradientEncoding):
        name += f" from {spec.gradient.format} sums"
    function = functools.partial(_step, spec)
    return Kernel(name, function, buffers, spec.state.block, ("nonfinite",), flush=True)


def _first_pass(
    spec: StepSpec,
    written: Mapping[str, Buffer],
    totals: tuple[str, ...],
    function: Function | None = None,
) -> Kernel:
    buffers = spec.buffers(read_only=True) | dict(written)
    function = function or functools.partial(_norms_and_matrix, spec)
    name = f"the first pass of {step_kernel(spec).name}"
    return Kernel(name, function, buffers, spec.state.block, totals, flush=True)


@functools.cache
def norms_kernel(spec: StepSpec) -> Kernel:
    """A pass before the step that sums the squares of each of the rule's `norms`."""
    return _first_pass(spec, {}, tuple(it for name in spec.norms for it in square_names(name)))


@functools.cache
def matrix_kernel(spec: StepSpec) -> Kernel:
    """A pass before the step that writes out the term of the rule's `matrix`."""
    matrix = Buffer(spec.compute_dtype, access="write", role="scratch")
    return _first_pass(spec, {"matrix": matrix}, ())


def sum_name(factor: str) -> str:
    """Return the name of the buffer that holds a factored state's sums."""
    return f"{factor}_sum"


@functools.cache
def sums_kernel(spec: StepSpec) -> Kernel:
    """A pass before the step that sums each factored state's term along its axes."""
    factors = spec.state.factors
    terms = {sum_name(name): spec.rule.factors[name][0] for name in factors}
    sums = {
        sum_name(name): Buffer(spec.compute_dtype, it.per, "write", "scratch")
        for name, it in factors.items()
    }
    return _first_pass(spec, sums, (), functools.partial(_terms, spec, terms))


def factor_kernel(spec: StepSpec, name: str) -> Kernel:
    """A kernel that updates a factored state's "entries" from "sums" of "terms" values each."""
    update, dtypes = spec.rule.factors[name][1], (spec.state.dtype, spec.compute_dtype)
    return _factor_kernel(spec.rule, spec.static, update, *dtypes)


@functools.cache
def _factor_kernel(
    rule: Rule, static: StaticConfig, update: FactorFunction, stored: str, computed: str
) -> Kernel:
    def function(ops: Ops, inputs: Inputs, scalars: Scalars) -> dict[str, Array]:
        old, mean = ops.convert(inputs["entries"], computed), inputs["sums"] / scalars["terms"]
        new = ops.convert(update(ops, old, mean, hyper_view(ops, rule, static, scalars)), stored)
        return {"entries": ops.where(ops.all_finite(new), new, inputs["entries"])}

    buffers = {"entries": Buffer(stored), "sums": Buffer(computed, access="read", role="scratch")}
    return Kernel(f"the factors of {rule.name}", function, buffers, flush=True)


@functools.cache
def idle_kernel(spec: StepSpec) -> Kernel:
    """The step for elements with no gradient and no state: weight decay, in effect."""

    def function(ops: Ops, inputs: Inputs, scalars: Scalars) -> dict[str, Array]:
        zeros = dict.fromkeys(spec.buffers(), inputs["param"] * 0.0)
        return _step(spec, ops, {**zeros, **inputs}, scalars)

    name = f"the idle part of {step_kernel(spec).name}"
    return Kernel(name, function, spec.weights.buffers, spec.state.block, flush=True)
