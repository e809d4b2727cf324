"""The options that every optimizer has, in every front end."""

import operator
import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Annotated, Any, Literal, NamedTuple, TypedDict, get_args

from .arrays import Array
from .checks import as_limit, is_count
from .quantization.formats import (
    EMA,
    EMA_FORMAT,
    Sparse,
    State,
    StateOption,
    check_choice,
    check_state_names,
    choose_formats,
    parse_format,
)
from .runtime.placement import Offload, parse_offload

NonFinite = Literal["mask", "skip", "raise"]


class Option(NamedTuple):
    """An option's default, and its description for the docstrings."""

    default: Any
    text: str


# fmt: off
class Options(TypedDict, total=False):
    """The keyword options of every optimizer. Signatures and docstrings are made from these."""

    maximize: Annotated[bool, Option(False, "Whether to ascend the objective.")]
    state: Annotated[StateOption, Option(
        "fp32",
        'The format of the state: "fp32", "fp16", "bf16", "int8", "int4", "int2" or `Sparse()`. A '
        "state that needs more bits to train well gets them. Or a dict with a format for each state, "
        'such as `{"m": "int4", "v": "int8"}`, which is obeyed literally. Or a function of a '
        "parameter's name and the parameter that returns either.",
    )]
    min_size: Annotated[int, Option(4096, "Tensors with fewer elements keep float32 state.")]
    offload: Annotated[Literal["cpu", "disk"] | None, Option(
        None,
        'Keeps the state off the device: in host memory ("cpu"), pinned if there is a GPU, or in '
        'memory-mapped scratch files ("disk").',
    )]
    offload_dir: Annotated[str | os.PathLike[str] | None, Option(
        None, "The folder for those files. None is a temporary folder on a disk."
    )]
    master_bits: Annotated[Literal[24] | None, Option(
        None, "24 gives each 16-bit weight 8 more bits, in a byte of state."
    )]
    ema: Annotated[float | None, Option(
        None,
        "The decay of a moving average of the weights, which takes 2 bytes a parameter. "
        "`ema_weights` swaps it in.",
    )]
    max_grad_norm: Annotated[float | None, Option(
        None, "Clips the gradients by their global norm, inside the step."
    )]
    nonfinite: Annotated[NonFinite, Option(
        "mask",
        'What a step does with a NaN or an infinity in a gradient: "mask" leaves those elements as '
        'they were, "skip" skips the step, and "raise" raises `NonFiniteError`.',
    )]
    backend: Annotated[str | None, Option(
        None,
        'The name of a backend, or "portable" for no fused kernels. If None, it is inferred from '
        "the array type.",
    )]
    seed: Annotated[int, Option(0, "The seed of the rounding noise.")]
    capturable: Annotated[bool, Option(False, "Whether a step may be captured in a CUDA graph.")]


class PlainOptions(Options, total=False):
    """The options of an optimizer for trees of arrays."""

    groups: Annotated[Sequence[Mapping[str, Any]], Option(
        (),
        "Dicts that give some parameters their own `rule`, hyperparameters or state options. A "
        'dict\'s "params" has names, or patterns such as "blocks.*.weight".',
    )]
# fmt: on


def declared_options(options: type) -> dict[str, tuple[Any, Option]]:
    """The type and the `Option` of each entry of a TypedDict that is annotated with one."""
    entries = options.__annotations__.items()
    return {name: get_args(it) for name, it in entries if hasattr(it, "__metadata__")}


DEFAULT_OPTIONS = {name: it.default for name, (_, it) in declared_options(Options).items()}


@dataclass(frozen=True)
class StateConfig:
    """How and where state is to be stored."""

    state: StateOption
    min_size: int
    offload: str | None = None
    offload_dir: str | os.PathLike[str] | None = None
    master_bits: int | None = None
    _: KW_ONLY
    #: For the states that a dict of formats leaves out.
    default_format: str = "fp32"

    @property
    def placement(self) -> Offload | None:
        return parse_offload(self.offload, self.offload_dir)

    def __post_init__(self) -> None:
        parse_offload(self.offload, self.offload_dir)
        if self.master_bits not in (None, 24):
            raise ValueError(f"master_bits must be None or 24, got {self.master_bits!r}")
        if not callable(self.state):
            object.__setattr__(self, "state", check_choice(self.state))
        if not is_count(self.min_size):
            raise ValueError(f"min_size must be an integer >= 0, got {self.min_size!r}")

    def format(
        self,
        name: str,
        param: Array,
        size: int,
        is_double: bool,
        states: Mapping[str, State],
        least_bits: Mapping[str, int],
    ) -> str | Sparse:
        """Return the format of one parameter's states, as a checkpoint names it.

        `is_double` says that its weights are float64. `least_bits` has what each state needs.
        """
        choice, what = self.state, f"state for parameter {name!r}"
        elementwise = {key: it for key, it in states.items() if it.is_elementwise and key != EMA}
        if callable(choice):
            choice = check_choice(choice(name, param), what)
            check_state_names(choice, elementwise, what)
        if not isinstance(choice, Sparse):
            choice = choose_formats(choice, self.default_format, elementwise, least_bits)
        if size < self.min_size or (choice == "fp32" and is_double):
            return "fp64" if is_double else "fp32"
        if EMA in states and isinstance(choice, str) and parse_format(choice)[0] == "fp32":
            return f"{choice},{EMA}={EMA_FORMAT}"
        return choice


@dataclass(slots=True)
class StepOptions:
    """The validated options that hold for a whole step, and so for all parameter groups."""

    max_grad_norm: float | None
    nonfinite: str
    backend: str | None
    seed: int
    capturable: bool

    def __post_init__(self) -> None:
        if self.max_grad_norm is not None:
            self.max_grad_norm = limit = as_limit(self.max_grad_norm, "max_grad_norm")
            if limit <= 0:
                raise ValueError(f"max_grad_norm must be above 0, or None not to clip; got {limit}")
        if self.nonfinite not in _NONFINITE:
            raise ValueError(f"nonfinite must be one of {_NONFINITE}, got {self.nonfinite!r}")
        if self.backend is not None and not isinstance(self.backend, str):
            raise TypeError(f"backend must be a name or None, got {self.backend!r}")
        if not isinstance(self.seed, int):
            raise TypeError(f"seed must be an integer, got {self.seed!r}")
        if self.capturable not in (False, True):
            raise TypeError(f"capturable must be True or False, got {self.capturable!r}")

    @classmethod
    def of(cls, optimizer: Any) -> "StepOptions":
        """Read and validate an optimizer's attributes, which its user may change between steps."""
        return cls(*_read_step_options(optimizer))


_NONFINITE = get_args(NonFinite)
STEP_OPTIONS = tuple(field.name for field in fields(StepOptions))
#: The options that a parameter group may set, beside its hyperparameters.
STATE_OPTIONS = tuple(field.name for field in fields(StateConfig) if not field.kw_only)
_read_step_options = operator.attrgetter(*STEP_OPTIONS)
