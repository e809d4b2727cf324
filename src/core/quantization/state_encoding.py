"""How a parameter's states are stored together, each in its own format."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, cast

from ..arrays import Array, Scalar
from ..kernels.kernel import Buffer
from ..kernels.ops import Ops
from .codecs import Codec, Linear, Logarithmic, Parts, PerBlock
from .formats import (
    EMA,
    FORMATS,
    RESIDUAL,
    Format,
    State,
    describe_states,
    format_for,
    parse_format,
    parse_states,
    without_residual,
)
from .rounding import Dither

Arrays = Mapping[str, Array]


class SlowAverage(NamedTuple):
    """How to encode an average that decays more slowly than the root that it is relative to."""

    #: The share of the root's rounding error that the average takes on.
    coupling: Scalar
    #: The fewest octaves for the root's grid. Each change of the root's code rounds the average anew.
    least_octaves: Scalar


def _ratio(ops: Ops, average: Array, root: Array, offset: Scalar) -> Array:
    """Return average / (root + offset). With no offset, it is zero where the root is.

    A tiny gradient has a square that underflows, but an average that does not. Their quotient
    would set the scale for its whole block.
    """
    if offset is None:
        return average / ops.where(root > 0.0, root, math.inf)
    return average / (root + offset)


@dataclass(frozen=True)
class StateEncoding:
    """The arrays that hold a parameter's dense states. Its two fields are those of a checkpoint."""

    #: A format's name, followed by any states that have another: "int8", or "int8,m=int4".
    format: str
    #: The states, as `describe_states` gives them.
    description: str

    @functools.cached_property
    def states(self) -> Mapping[str, State]:
        """The states that are encoded: all but the factored ones."""
        described = parse_states(self.description)
        return {name: it for name, it in described.items() if not it.is_factored}

    @functools.cached_property
    def rule_states(self) -> Mapping[str, State]:
        """Those of `states` that the rule owns. The others belong to options."""
        return {name: it for name, it in self.states.items() if name != EMA}

    @functools.cached_property
    def factors(self) -> Mapping[str, State]:
        return {name: it for name, it in parse_states(self.description).items() if it.is_factored}

    @functools.cached_property
    def scalars(self) -> list[str]:
        """The states that a kernel sees as one value for each block."""
        return [name for name, state in self.states.items() if state.kind == "scalar"]

    @functools.cached_property
    def formats(self) -> Mapping[str, str]:
        """The name of the format of each state that has an entry for each element."""
        base, exceptions = parse_format(self.format)
        return {
            name: exceptions.get(name) or format_for(state, base)
            for name, state in self.states.items()
            if state.is_elementwise
        }

    @functools.cached_property
    def block(self) -> int:
        """The elements in a block. All states share it, so it is the least of their formats'."""
        base, exceptions = parse_format(self.format)
        return min(FORMATS[name].block for name in (base, *exceptions.values()))

    @property
    def dtype(self) -> str:
        """The dtype of the decoded states."""
        return "float64" if self.format == "fp64" else "float32"

    def _format_of(self, name: str) -> Format:
        return FORMATS[self.formats[name]]

    def codec(self, name: str) -> Codec:
        state = self.states[name]
        if state.kind == "scalar":
            return PerBlock(self.dtype)
        format = self._format_of(name)
        if state.is_square:
            return format.magnitude
        return format.ratio if state.relative_to else format.average

    def buffers_of(self, name: str) -> dict[str, Buffer]:
        """The arrays that hold one state."""
        if name in self.factors:
            return {name: Buffer(self.dtype, self.factors[name].per, "read")}
        offset = {self.offsets[name]: Buffer("float32", "block")} if name in self.offsets else {}
        return {name + suffix: it for suffix, it in self.codec(name).parts.items()} | offset

    @functools.cached_property
    def buffers(self) -> dict[str, Buffer]:
        """All arrays of the state, with any that extend the weights."""
        buffers: dict[str, Buffer] = {}
        for name in (*self.states, *self.factors):
            buffers |= self.buffers_of(name)
        return buffers | ({RESIDUAL: Buffer("int8")} if self.has_residual else {})

    @property
    def has_residual(self) -> bool:
        """Whether the state also holds the extra byte of 24-bit weights."""
        return self.description != without_residual(self.description)

    @property
    def has_only_moments(self) -> bool:
        """Whether it has no residual, factor or scalar."""
        return not (self.has_residual or self.factors or self.scalars)

    @functools.cached_property
    def moments_only(self) -> "StateEncoding":
        """The same without the residual and the factors, which `encode` and `decode` do not touch."""
        return self.only(self.states)

    def only(self, names: Collection[str]) -> "StateEncoding":
        """The same for some of the states. An average needs the magnitude that it is relative to."""
        return StateEncoding(self.format, describe_states({it: self.states[it] for it in names}))

    def is_coarse(self, name: str) -> bool:
        """Whether the state has 4 bits or fewer."""
        return name in self.formats and self._format_of(name).bits <= 4

    def is_root(self, name: str) -> bool:
        """Whether the state is stored as its square root."""
        return self.states[name].is_square and self._format_of(name).roots

    def reference_state(self, name: str) -> str | None:
        """The magnitude by whose root this average is divided for storage, if its codes are integers."""
        reference = self.states[name].relative_to
        return reference if reference and isinstance(self.codec(name), Linear) else None

    @functools.cached_property
    def _references(self) -> Mapping[str, str]:
        return {name: it for name in self.states if (it := self.reference_state(name))}

    @functools.cached_property
    def offsets(self) -> dict[str, str]:
        """For each magnitude whose root has the rule's offset added, the buffer that holds that."""
        return {
            reference: f"{reference}_offset"
            for name, reference in self._references.items()
            if self._format_of(name).offsets and isinstance(self.codec(reference), Logarithmic)
        }

    def stores_alike(self, other: "StateEncoding", name: str) -> bool:
        """Whether the arrays of a state mean the same in both encodings."""
        if name in self.factors:
            return (self.factors[name], self.dtype) == (other.factors.get(name), other.dtype)

        def layout(encoding: StateEncoding) -> object:
            # An average and the magnitude that it is relative to are rounded together.
            references = encoding._references
            reference = references.get(name, name)
            linked = {reference, *(it for it in references if references[it] == reference)}
            return encoding.block, {it: (encoding.codec(it), references.get(it)) for it in linked}

        return name in other.states and layout(self) == layout(other)

    def _parts(self, name: str, stored: Arrays) -> Parts:
        return {suffix: stored[name + suffix] for suffix in self.codec(name).parts}

    def _root(self, ops: Ops, name: str, coded: Array) -> Array:
        """The root of a magnitude, from the value that its codec stores."""
        return coded if self.is_root(name) else ops.sqrt(coded)

    def spacing(self, ops: Ops, name: str, stored: Arrays) -> Scalar:
        """The relative distance between the levels of a magnitude's root, or None if it is exact."""
        spacing = self.codec(name).spacing(ops, self._parts(name, stored))
        return spacing if spacing is None or self.is_root(name) else spacing / 2

    def decode(self, ops: Ops, stored: Arrays) -> dict[str, Array]:
        """Return the value of each state but the factored ones."""
        coded = {
            name: self.codec(name).decode(ops, self._parts(name, stored)) for name in self.states
        }
        roots = {it: self._root(ops, it, coded[it]) for it in self._references.values()}
        roots |= {name: roots[name] + stored[offset] for name, offset in self.offsets.items()}
        factors = {name: x for name, x in coded.items() if self.is_root(name)}
        factors |= {name: roots[reference] for name, reference in self._references.items()}
        return {name: x * factors[name] if name in factors else x for name, x in coded.items()}

    def encode(
        self,
        ops: Ops,
        values: Arrays,
        dithers: Sequence[Dither] | None = None,
        offset: Scalar = None,
        slow: Mapping[str, SlowAverage] | None = None,
        previous: Arrays | None = None,
        corrected: Collection[str] = (),
    ) -> dict[str, Array]:
        """Encode finite values, with a stream of dither for each or else to nearest.

        An average is divided by the root before that is rounded, and decoded with the root after.
        The two then err together, which keeps their ratio, and so the update, more nearly right.

        An average in `slow` changes little in a step, and reuses its scale from the `previous`
        arrays for as long as that fits. One in `corrected` is rounded to nearest, and may lose any
        part of its value, as the caller makes up for that in the weights.
        """
        slow = slow or {}
        coded = {name: ops.where(ops.valid, values[name], 0.0) for name in self.states}
        coded |= {name: values[name] for name in self.scalars}
        coded |= {name: ops.sqrt(x) for name, x in coded.items() if self.is_root(name)}
        codecs = self._codecs(offset, slow)
        noise = {name: dithers[index] if dithers else None for index, name in enumerate(coded)}
        noise |= dict.fromkeys(corrected)

        # A closure that called itself would be a reference cycle, and keep these arrays alive.
        @functools.cache
        def encode_absolute(name: str) -> Parts:
            return codecs[name].encode(ops, coded[name], noise[name])

        def encode_relative(name: str, reference: str) -> Parts:
            codec, root_codec = cast(Linear, codecs[name]), codecs[reference]
            root = self._root(ops, reference, coded[reference])
            added = offset if reference in self.offsets else None
            if previous and name in slow:
                rounded = root_codec.decode(ops, encode_absolute(reference))
                rounded = self._root(ops, reference, rounded)
                divisor = rounded + slow[name].coupling * (root - rounded)
                ratio = _ratio(ops, coded[name], divisor, added)
                return codec.encode_again(ops, ratio, previous[f"{name}_scale"], noise[name])
            ratio = _ratio(ops, coded[name], root, added)
            adjust = root_codec.drop_ratio if name in corrected else root_codec.rescale_ratio
            return codec.encode_within(ops, adjust(ops, ratio, root), ratio, noise[name])

        stored: dict[str, Array] = {}
        for name in coded:
            reference = self.reference_state(name)
            parts = encode_relative(name, reference) if reference else encode_absolute(name)
            stored |= {name + suffix: part for suffix, part in parts.items()}
        for name, reference in self._references.items():
            if reference in self.offsets:
                zeros = ops.zeros_like(stored[f"{name}_scale"])
                stored[self.offsets[reference]] = zeros if offset is None else zeros + offset
        return stored

    def as_stored(
        self, ops: Ops, name: str, stored: Arrays, values: Arrays, offset: Scalar
    ) -> Array:
        """Return an average as `encode` has stored it, apart from the rounding of any magnitude."""
        coded = self.codec(name).decode(ops, self._parts(name, stored))
        if (reference := self.reference_state(name)) is None:
            return coded
        root = ops.sqrt(ops.where(ops.valid, values[reference], 0.0))
        return coded * (root + offset if offset is not None and reference in self.offsets else root)

    def _codecs(self, offset: Scalar, slow: Mapping[str, SlowAverage]) -> dict[str, Codec]:
        """Each state's codec, with what a magnitude's has to know of the averages relative to it."""
        codecs = {name: self.codec(name) for name in self.states}
        for name, reference in self._references.items():
            if isinstance(codec := codecs[reference], Logarithmic):
                codecs[reference] = replace(
                    codec,
                    offset=offset if reference in self.offsets else None,
                    least_octaves=slow[name].least_octaves if name in slow else codec.least_octaves,
                )
        return codecs
