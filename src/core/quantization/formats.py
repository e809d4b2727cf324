"""State formats: which codec stores each kind of state, and how a rule's states fit together."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, NamedTuple, TypeAlias, cast

from ..arrays import Array, Scalar
from ..checks import as_float
from ..kernels.kernel import Buffer
from ..kernels.ops import Ops
from .codecs import (
    Asymmetric,
    BFloat16,
    Codec,
    Companded,
    Exact,
    Float16,
    Linear,
    Logarithmic,
    Parts,
    PerBlock,
    SnappedLog,
)
from .rounding import Dither

KINDS = ("average", "magnitude", "sum", "scalar")
#: The axes of a parameter along which one entry of a factored state extends.
FACTOR_AXES = {"row": (-1,), "column": (-2,), "matrix": (-2, -1)}
#: The array that `master_bits=24` adds, and its entry at the end of a list of states.
RESIDUAL, _RESIDUAL_ENTRY = "param_residual", "param:residual"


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
    block: int
    average: Codec
    ratio: Codec
    magnitude: Codec
    #: Whether magnitudes are stored as their square roots, which halves their range.
    roots: bool = False
    #: Whether a ratio's divisor includes the rule's offset, which then takes a word in each block.
    #: The ratio is then the quotient that the rule needs, and a step divides once instead of twice.
    offsets: bool = False


def _uniform(codec: Codec) -> Format:
    return Format(256, codec, codec, codec)


FORMATS = {
    "fp32": _uniform(Exact("float32")),
    "fp64": _uniform(Exact("float64")),
    "bf16": _uniform(BFloat16()),
    "fp16": Format(256, Float16(), Float16(), Float16(positive=True), roots=True),
    "int8": Format(256, Companded(8, 4), Linear(8), SnappedLog(8, 23), roots=True, offsets=True),
    "int4": Format(128, Companded(4, 3), Asymmetric(4), Logarithmic(4, 16), roots=True),
}
#: What users may ask for. "fp64" is what "fp32" means for float64 weights.
DENSE = ("fp32", "fp16", "bf16", "int8", "int4")


def check_format(format: object, what: str = "state") -> str | Sparse:
    if isinstance(format, Sparse) or (isinstance(format, str) and format in DENSE):
        return format
    raise ValueError(
        f"{what}: unknown format {format!r}; expected one of {', '.join(DENSE)} or Sparse(threshold)"
    )


def describe_states(states: Mapping[str, State]) -> str:
    """The states as a checkpoint names them: "m:average/v,v:magnitude"."""
    for name, state in states.items():
        if not (name.isascii() and name.isalnum()):
            raise ValueError(f"a state's name must be letters and digits, got {name!r}")
        other = states.get(state.relative_to or name)
        if other is None or (state.relative_to and not other.is_square):
            raise ValueError(f"state {name!r} is relative to no magnitude of this rule")
        if state.relative_to and (other.min_bits or other.is_factored):
            raise ValueError(f"state {name!r} cannot be relative to one that has min_bits or per")
    return ",".join(f"{name}:{state.describe()}" for name, state in states.items())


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


class SlowAverage(NamedTuple):
    """How to encode an average that decays more slowly than the root that it is relative to."""

    #: The share of the root's rounding error that the average takes on.
    coupling: Scalar
    #: The fewest octaves for the root's grid. Each change of the root's code rounds the average anew.
    least_octaves: Scalar


@dataclass(frozen=True)
class Encoding:
    """A rule's states in one dense format."""

    format: str
    description: str

    @functools.cached_property
    def states(self) -> Mapping[str, State]:
        """Those that are encoded: all but the factored ones."""
        return {
            name: it for name, it in parse_states(self.description).items() if not it.is_factored
        }

    @functools.cached_property
    def factors(self) -> Mapping[str, State]:
        return {name: it for name, it in parse_states(self.description).items() if it.is_factored}

    @property
    def block(self) -> int:
        return FORMATS[self.format].block

    @property
    def dtype(self) -> str:
        """The dtype of the decoded states."""
        return "float64" if self.format == "fp64" else "float32"

    def _format_of(self, name: str) -> Format:
        bits = self.states[name].min_bits
        is_enough = bits is None or self.format in ("fp32", "fp64")
        return FORMATS[self.format if is_enough else f"fp{bits}"]

    @functools.cached_property
    def scalars(self) -> list[str]:
        """The states that a kernel sees as one value for each block."""
        return [name for name, state in self.states.items() if state.kind == "scalar"]

    def codec(self, name: str) -> Codec:
        state, format = self.states[name], self._format_of(name)
        if state.kind == "scalar":
            return PerBlock(self.dtype)
        if state.is_square:
            return format.magnitude
        return format.ratio if state.relative_to else format.average

    @functools.cached_property
    def buffers(self) -> dict[str, Buffer]:
        buffers = {
            name + suffix: buffer
            for name in self.states
            for suffix, buffer in self.codec(name).parts.items()
        }
        buffers |= dict.fromkeys(self.offsets.values(), Buffer("float32", "block"))
        buffers |= {name: Buffer(self.dtype, it.per, "read") for name, it in self.factors.items()}
        return buffers | ({RESIDUAL: Buffer("int8")} if self.has_residual else {})

    @property
    def has_residual(self) -> bool:
        return self.description != without_residual(self.description)

    @property
    def has_only_moments(self) -> bool:
        """Whether it has no residual, factor or scalar."""
        return not (self.has_residual or self.factors or self.scalars)

    @property
    def needs_version_2(self) -> bool:
        """Whether it has anything that the first version of the checkpoint format lacks."""
        return not self.has_only_moments or any(it.min_bits for it in self.states.values())

    @functools.cached_property
    def moments_only(self) -> "Encoding":
        """The same without the residual and the factors, which `encode` and `decode` do not touch."""
        return Encoding(self.format, describe_states(self.states))

    @functools.cached_property
    def offsets(self) -> dict[str, str]:
        """For each magnitude whose root is offset to divide by, the buffer that holds the offset."""
        units = map(self.reference_state, self.states) if FORMATS[self.format].offsets else ()
        return {unit: f"{unit}_offset" for unit in units if unit}

    def _parts(self, name: str, stored: Mapping[str, Array]) -> Parts:
        return {suffix: stored[name + suffix] for suffix in self.codec(name).parts}

    def is_root(self, name: str) -> bool:
        return self._format_of(name).roots and self.states[name].is_square

    def reference_state(self, name: str) -> str | None:
        """The magnitude by whose root this average is divided, in a format with integer codes."""
        integers = isinstance(FORMATS[self.format].ratio, Linear)
        return self.states[name].relative_to if integers else None

    def spacing(self, ops: Ops, name: str, stored: Mapping[str, Array]) -> Scalar:
        """The relative distance between the levels of a magnitude's root, or None if it is exact."""
        spacing = self.codec(name).spacing(ops, self._parts(name, stored))
        return spacing if spacing is None or self.is_root(name) else spacing / 2

    def decode(self, ops: Ops, stored: Mapping[str, Array]) -> dict[str, Array]:
        coded = {
            name: self.codec(name).decode(ops, self._parts(name, stored)) for name in self.states
        }
        units = coded | {unit: coded[unit] + stored[part] for unit, part in self.offsets.items()}
        factors = {name: x for name, x in coded.items() if self.is_root(name)}
        factors |= {name: units[unit] for name in coded if (unit := self.reference_state(name))}
        return {name: x * factors[name] if name in factors else x for name, x in coded.items()}

    def encode(
        self,
        ops: Ops,
        values: Mapping[str, Array],
        dithers: Sequence[Dither] | None = None,
        offset: Scalar = None,
        slow: Mapping[str, SlowAverage] | None = None,
        previous: Mapping[str, Array] | None = None,
    ) -> dict[str, Array]:
        """Encode finite values, with a stream of dither for each or else to nearest.

        An average is divided by the root before that is rounded, and decoded with the root after.
        The two then err together, which keeps their ratio, and so the update, more nearly right.
        An average in `slow` changes little in a step, and reuses its scale from the `previous`
        arrays for as long as that fits.
        """
        coded = {name: ops.where(ops.valid, values[name], 0.0) for name in self.states}
        coded |= {name: values[name] for name in self.scalars}
        coded |= {name: ops.sqrt(x) for name, x in coded.items() if self.is_root(name)}
        codecs = {name: self.codec(name) for name in coded}
        codecs |= {name: cast(Logarithmic, codecs[name]).beside(offset) for name in self.offsets}
        for name, average in (slow or {}).items():
            root = cast(str, self.reference_state(name))
            codecs[root] = replace(
                cast(Logarithmic, codecs[root]), least_octaves=average.least_octaves
            )
        noise = {name: dithers[index] if dithers else None for index, name in enumerate(coded)}

        # A closure that called itself would be a reference cycle, and keep these arrays alive.
        @functools.cache
        def encode_alone(name: str) -> Parts:
            return codecs[name].encode(ops, coded[name], noise[name])

        def encoded(name: str) -> Parts:
            x, unit = coded[name], self.reference_state(name)
            if unit is None:
                return encode_alone(name)
            codec, roots = cast(Linear, codecs[name]), cast(Logarithmic, codecs[unit])
            if slow and previous and name in slow:
                rounded = roots.decode(ops, encode_alone(unit))
                divisor = rounded + slow[name].coupling * (coded[unit] - rounded)
                ratio = roots.ratio(ops, x, divisor)
                return codec.encode_again(ops, ratio, previous[f"{name}_scale"], noise[name])
            ratio = roots.ratio(ops, x, coded[unit])
            x = roots.rescaled(ops, ratio, coded[unit])
            return codec.encode_within(ops, x, ratio, noise[name])

        stored = {name + suffix: part for name in coded for suffix, part in encoded(name).items()}
        for name in coded:
            if (unit := self.reference_state(name)) in self.offsets:
                zeros = ops.zeros_like(stored[f"{name}_scale"])
                stored[self.offsets[unit]] = zeros if offset is None else zeros + offset
        return stored


StateOption: TypeAlias = str | Sparse | Callable[[str, Array], str | Sparse]
