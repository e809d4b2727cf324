"""Kinds of state, the formats that store them, and the text by which a checkpoint names both."""

import functools
import math
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, NamedTuple, TypeAlias

from ..arrays import Array
from ..checks import as_float
from .codecs import (
    Asymmetric,
    BFloat16,
    Codec,
    Companded,
    Exact,
    Float16,
    Linear,
    Logarithmic,
    SnappedLog,
    Ternary,
)

KINDS = ("average", "magnitude", "sum", "scalar")
#: The axes of a parameter along which one entry of a factored state extends.
FACTOR_AXES = {"row": (-1,), "column": (-2,), "matrix": (-2, -1)}
#: The array that `master_bits=24` adds, and its entry at the end of a description of states.
RESIDUAL, _RESIDUAL_ENTRY = "param_residual", "param:residual"
#: The state that `ema=` adds after the rule's own, and its format.
EMA, EMA_FORMAT = "param_ema", "fp16"


@dataclass(frozen=True)
class State:
    """The kind of one of a rule's states, from which its codec in each format follows.

    Args:
        kind: "average" is signed, like momentum. "magnitude" is an average of squares, and "sum" a
            growing sum of them; neither is ever negative. A "scalar" is one unrounded number for
            the whole tensor, which may depend only on `h` and on other scalars.
        relative_to: The name of a magnitude. An average is stored divided by its square root,
            which keeps a small element precise beside a large one.
        per: "row", "column" or "matrix" for a factored state, which has one unrounded entry for each
            of those in a tensor's last two dimensions. The rule's `factors` update it.
        initial: The value before the first step: a number, or "param" for a copy of the weights.
        min_bits: 16 or 32. It keeps at least the precision of float16 or float32 in any format.
    """

    kind: Literal["average", "magnitude", "sum", "scalar"]
    relative_to: str | None = None
    _: KW_ONLY
    per: Literal["element", "row", "column", "matrix"] = "element"
    initial: float | Literal["param"] = 0.0
    min_bits: Literal[16, 32] | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"unknown kind of state {self.kind!r}; expected one of {KINDS}")
        if self.relative_to is not None and self.kind != "average":
            raise ValueError(f"only an average can be relative to another state, not a {self.kind}")
        if self.initial != "param":
            as_float(self.initial, "initial", 0 if self.is_square else -math.inf)
        elif self.kind != "average":
            raise ValueError(f"only an average can start as the weights, not a {self.kind}")
        if self.per != "element" and self.per not in FACTOR_AXES:
            raise ValueError(f"per must be one of {('element', *FACTOR_AXES)}, got {self.per!r}")
        if self.is_factored and (
            self.kind == "scalar" or self.relative_to or self.initial or self.min_bits
        ):
            raise ValueError("a factored state cannot be a scalar, or have any other option")
        if self.min_bits not in (None, 16, 32):
            raise ValueError(f"min_bits must be None, 16 or 32, got {self.min_bits!r}")
        if self.min_bits and (self.relative_to or self.kind == "scalar"):
            raise ValueError("min_bits cannot be set for a scalar, or for a relative average")

    @property
    def is_square(self) -> bool:
        """Whether it is a magnitude or a sum."""
        return self.kind in ("magnitude", "sum")

    @property
    def is_factored(self) -> bool:
        """Whether it has an entry for each row, column or matrix."""
        return self.per != "element"

    @property
    def is_elementwise(self) -> bool:
        """Whether it has an entry for each element, and so a format."""
        return not self.is_factored and self.kind != "scalar"

    def describe(self) -> str:
        """How it is stored, as a checkpoint says it: "average/v", "average:16", "sum:row"."""
        relative = f"/{self.relative_to}" if self.relative_to else ""
        option = self.per if self.is_factored else self.min_bits
        return self.kind + relative + (f":{option}" if option else "")


def factor_shape(per: str, shape: Sequence[int]) -> tuple[int, ...]:
    """The shape of a factored state, which broadcasts against its parameter. A vector is one row."""
    summed = {len(shape) + axis for axis in FACTOR_AXES[per]}
    return tuple(1 if axis in summed else length for axis, length in enumerate(shape))


@dataclass(frozen=True)
class Sparse:
    """Store float32 state only for elements where some moment exceeds `threshold`.

    Magnitudes are compared by their square roots. At 0 nothing is lost.
    """

    threshold: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, numbers.Real) or not 0 <= self.threshold < math.inf:
            raise ValueError(f"threshold must be a finite number >= 0, got {self.threshold!r}")


class Format(NamedTuple):
    """The bits of an element, the length of a block, and the codec for each kind of state."""

    bits: int
    block: int
    average: Codec
    ratio: Codec
    magnitude: Codec
    #: Whether magnitudes are stored as their square roots, which halves their range.
    roots: bool = False
    #: Whether a ratio's divisor includes the rule's offset, which then takes a word in each block.
    #: The ratio is then the quotient that the rule needs, and a step divides once instead of twice.
    offsets: bool = False


def _uniform(bits: int, codec: Codec) -> Format:
    return Format(bits, 256, codec, codec, codec)


_LOG4 = Logarithmic(4, 16)
FORMATS = {
    "fp32": _uniform(32, Exact("float32")),
    "fp64": _uniform(64, Exact("float64")),
    "bf16": _uniform(16, BFloat16()),
    "fp16": Format(16, 256, Float16(), Float16(), Float16(positive=True), roots=True),
    "int8": Format(8, 256, Companded(8, 4), Linear(8), SnappedLog(8, 23), roots=True, offsets=True),
    "int4": Format(4, 128, Companded(4, 3), Asymmetric(4), _LOG4, roots=True),
    # Two bits cannot span the magnitudes in a block, so those have int4's codec.
    "int2": Format(2, 128, Ternary(), Ternary(), _LOG4, roots=True),
}
#: What users may ask for. "fp64" is what "fp32" means for float64 weights.
DENSE = ("fp32", "fp16", "bf16", "int8", "int4", "int2")


#: What users ask for, for one parameter: a format for all of its states, or one for each.
FormatChoice: TypeAlias = str | Sparse | Mapping[str, str]
StateOption: TypeAlias = FormatChoice | Callable[[str, Array], FormatChoice]


def check_format(format: object, what: str = "state") -> str | Sparse:
    """Return the format, or raise unless it is one that users may ask for."""
    if isinstance(format, Sparse) or (isinstance(format, str) and format in DENSE):
        return format
    raise ValueError(
        f"{what}: unknown format {format!r}; expected one of {', '.join(DENSE)} or Sparse(threshold)"
    )


def check_choice(choice: object, what: str = "state") -> FormatChoice:
    """As `check_format`, but a dict of formats by state is allowed too, and is copied."""
    if not isinstance(choice, Mapping):
        return check_format(choice, what)
    for name, format in choice.items():
        if not (isinstance(name, str) and isinstance(format, str) and format in DENSE):
            raise ValueError(
                f"{what} has {name!r}: {format!r}; expected a state's name, and one of "
                f"{', '.join(DENSE)}"
            )
    return dict(choice)


def check_state_names(choice: object, names: Collection[str], what: str = "state") -> None:
    """Raise if `choice` is a dict with a format for a state that is not among `names`."""
    if isinstance(choice, Mapping) and (unknown := sorted(choice.keys() - names)):
        raise ValueError(
            f"{what} has a format for {unknown[0]!r}; the states that take one are "
            f"{', '.join(map(repr, sorted(names))) or 'none'}"
        )


def format_for(state: State, format: str, least_bits: int = 2) -> str:
    """The format that a state gets under this name: that one, or the next wider one that it needs."""
    if state.min_bits and format not in ("fp32", "fp64"):
        return f"fp{state.min_bits}"
    least_bits = max(least_bits, 4 if state.is_square else 2)
    return format if FORMATS[format].bits >= least_bits else f"int{least_bits}"


def choose_formats(
    choice: str | Mapping[str, str],
    default: str,
    states: Mapping[str, State],
    least_bits: Mapping[str, int],
) -> str:
    """Return the text of the formats that `choice` gives these elementwise states.

    A name gives each state that format, or the next wider one that it needs. A dict is obeyed
    literally, and `default` is the name for the states that it leaves out.
    """
    name, literal = (choice, {}) if isinstance(choice, str) else (default, choice)
    for key, state in states.items():
        if state.is_square and literal.get(key) == "int2":
            raise ValueError(f"state has {key!r}: 'int2', but a {state.kind} needs at least int4")
    formats = {
        key: literal.get(key) or format_for(it, name, least_bits.get(key, 2))
        for key, it in states.items()
    }
    is_plain = all(formats[key] == format_for(it, name) for key, it in states.items())
    if not formats or (is_plain and not literal and name != "int2"):
        return name
    return describe_formats(formats, states)


def describe_formats(formats: Mapping[str, str], states: Mapping[str, State]) -> str:
    """The shortest text that gives each state its format: "int8", or "int4,v=int8"."""

    def exceptions(base: str) -> list[str]:
        return [f"{n}={it}" for n, it in formats.items() if it != format_for(states[n], base)]

    base = min(formats.values(), key=lambda it: len(exceptions(it)))
    return ",".join([base, *exceptions(base)])


@functools.lru_cache(256)
def parse_format(text: str) -> tuple[str, Mapping[str, str]]:
    """The inverse of `describe_formats`: a format, and the states that have another."""
    base, *items = text.split(",")
    exceptions = {name: format for name, _, format in (it.partition("=") for it in items)}
    if text not in FORMATS and not {base, *exceptions.values()} <= set(DENSE):
        raise ValueError(f"unknown format {text!r}")
    return base, exceptions


def describe_states(states: Mapping[str, State]) -> str:
    """The states as a checkpoint names them: "m:average/v,v:magnitude"."""
    for name, state in states.items():
        if not ((name.isascii() and name.isalnum()) or name == EMA):
            raise ValueError(f"a state's name must be letters and digits, got {name!r}")
        other = states.get(state.relative_to or name)
        if other is None or (state.relative_to and not other.is_square):
            raise ValueError(f"state {name!r} is relative to no magnitude of this rule")
        if state.relative_to and (other.min_bits or other.is_factored):
            raise ValueError(f"state {name!r} cannot be relative to one that has min_bits or per")
    return ",".join(f"{name}:{state.describe()}" for name, state in states.items())


def with_ema(states: str) -> str:
    """The description of these states and of the weights' moving average."""
    return f"{states},{EMA}:average:16".removeprefix(",")


def with_residual(states: str) -> str:
    """The description of these states and of the byte that extends each 16-bit weight."""
    return f"{states},{_RESIDUAL_ENTRY}".removeprefix(",")


def without_residual(description: str) -> str:
    return "" if description == _RESIDUAL_ENTRY else description.removesuffix(f",{_RESIDUAL_ENTRY}")


@functools.lru_cache(256)
def parse_states(text: str) -> Mapping[str, State]:
    states, text = {}, without_residual(text)
    for item in filter(None, text.split(",")):
        name, _, rest = item.partition(":")
        rest, _, option = rest.partition(":")
        kind, _, other = rest.partition("/")
        options = {"min_bits": int(option)} if option.isdigit() else {"per": option or "element"}
        states[name] = State(kind, other or None, **options)  # type: ignore[arg-type]
    if describe_states(states) != text:
        raise ValueError(f"malformed list of states {text!r}")
    return states
