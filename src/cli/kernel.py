"""Print a kernel's complete source."""

import argparse
import pkgutil
from collections.abc import Callable

from ..core.arrays import FLOATS
from ..core.gradients.accumulator import accumulate_kernel
from ..core.gradients.transforms import clip_kernel, scale_kernel
from ..core.kernels.kernel import Kernel
from ..core.kernels.norms import norm_kernel
from ..core.options import StateConfig
from ..core.quantization.formats import DENSE, parse_states
from ..core.rules import RULES
from ..core.rules.hyperparameters import default_hyperparameters, split_hyperparameters
from ..core.rules.rule import Rule
from ..core.step.kernels import StepSpec, step_kernel

_UTILITIES: dict[str, Callable[[str], Kernel]] = {
    "norm": lambda dtype: norm_kernel(dtype, False),
    "scale": scale_kernel,
    "clip": clip_kernel,
    "accumulate": accumulate_kernel,
}
_FLAGS = ("amsgrad", "nesterov", "centered", "maximize")


def named_rule(name: str) -> Rule:
    """A built-in rule, or "module:name" of a Rule or an optimizer class."""
    if ":" not in name:
        if name.lower() not in RULES:
            raise ValueError(
                f"unknown optimizer {name!r}; expected module:name or one of {', '.join(RULES)}"
            )
        return RULES[name.lower()]
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {name}: {error}") from None
    rule = getattr(target, "rule", target)
    if not isinstance(rule, Rule):
        raise ValueError(f"{name} is neither a Rule nor an optimizer class")
    return rule


def default_step_kernel(
    rule: Rule, state: str, dtype: str, scaled: bool = False, **values: object
) -> Kernel:
    if unknown := values.keys() - default_hyperparameters(rule).keys():
        raise ValueError(f"{rule.name} has no option {min(unknown)}")
    static = split_hyperparameters(rule, default_hyperparameters(rule) | values).static
    states, least_bits = parse_states(static.states), dict(static.least_bits)
    format = str(StateConfig(state, 0).format("", None, 1, dtype == "float64", states, least_bits))
    return step_kernel(StepSpec.for_arrays(rule, static, format, dtype, scaled))


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--optimizer", default="adamw", help=f"{', '.join(RULES)}, or module:name")
    parser.add_argument("--state", default="int8", choices=DENSE)
    parser.add_argument("--dtype", default="float32", choices=FLOATS, help="of the weights")
    parser.add_argument(
        "--target", default="cpu", choices=("cpu", "cuda", "metal", "triton"), help="cpu is LLVM IR"
    )
    parser.add_argument("--assembly", action="store_true", help="for the CPU, print machine code")
    parser.add_argument(
        "--utility", choices=_UTILITIES, help="a gradient utility, in place of a step"
    )
    parser.add_argument("--scaled", action="store_true", help="as under clipping or loss scaling")
    parser.add_argument("--momentum", type=float)
    for flag in _FLAGS:
        parser.add_argument(f"--{flag}", action="store_true", default=None)


def run(options: argparse.Namespace) -> int:
    from ..backends.cpu import jit, source, target
    from ..backends.gpu.cuda.source import cuda_source
    from ..backends.gpu.metal.source import metal_source
    from ..backends.gpu.triton.source import triton_source

    if options.utility:
        kernel = _UTILITIES[options.utility](options.dtype)
    else:
        values = {n: v for n in (*_FLAGS, "momentum") if (v := getattr(options, n)) is not None}
        rule = named_rule(options.optimizer)
        kernel = default_step_kernel(rule, options.state, options.dtype, options.scaled, **values)
    if options.target != "cpu" and options.assembly:
        raise ValueError("--assembly is for --target cpu")
    if options.target == "cuda":
        print(cuda_source([kernel]))
    elif options.target == "metal":
        print(metal_source(kernel).text)
    elif options.target == "triton":
        print(triton_source(kernel).text)
    elif options.assembly:
        print(jit.assembly(kernel, target.host_target()))
    else:
        print(source.source(kernel, target.host_target()).text)
    return 0
