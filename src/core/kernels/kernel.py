"""A kernel is a pure function over blocks; a batch is the tensors to run it on."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ..arrays import Array, Scalar, ceil_div
from ..elements import ELEMENTS
from .ops import Ops

#: The rows and columns of the matrices of which a tensor's elements are a row-major stack.
MatrixShape = tuple[int, int]


@dataclass(frozen=True)
class Buffer:
    """One of the arrays that a kernel reads or writes for each tensor.

    The kernel's function sees 16-bit floats as float32 and narrow integers as int32. What it
    returns for them must be exactly representable.

    A factored buffer has an entry for each row, column or matrix. If it is read, the function sees
    for each element the entry that it belongs to, and zero for padding. If it is written, the
    function returns a value for each element, and each entry becomes the sum of those that belong
    to it. Padding never counts, and a cancelled call may leave anything there.
    """

    element: str
    per: Literal["element", "block", "row", "column", "matrix"] = "element"
    access: Literal["read", "write", "update"] = "update"
    #: Weights and gradients are the user's arrays. State and scratch are slimstep's.
    role: Literal["state", "weight", "gradient", "scratch"] = "state"
    #: Some valid entries, if arbitrary ones may not decode. A trial run draws from them.
    examples: tuple[int, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if not self.factored:
            return
        allowed = {
            "element": ("float32", "float64"),
            "access": ("read", "write"),
            "role": ("state", "scratch"),
        }
        for name, choices in allowed.items():
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"a buffer with an entry per {self.per} has {name}={getattr(self, name)!r}; "
                    f"expected {' or '.join(map(repr, choices))}"
                )

    @property
    def factored(self) -> bool:
        return self.per in ("row", "column", "matrix")

    @property
    def held_as(self) -> str:
        """The dtype of a state array with these elements."""
        return ELEMENTS[self.element].held_as or self.element

    @property
    def packed(self) -> bool:
        """Whether several elements share a byte, with the first in its lowest bits."""
        return self.per_byte > 1

    @property
    def per_byte(self) -> int:
        """The elements in each entry of the array: 2 or 4 if they are packed, and otherwise 1."""
        return ceil_div(8, ELEMENTS[self.element].bits)

    def axes(self, matrix_shape: MatrixShape) -> tuple[int, int]:
        """(terms, width): an array of shape (-1, terms, width), summed over terms, gives its entries."""
        rows, columns = matrix_shape
        if self.per == "column":
            return rows, columns
        return columns if self.per == "row" else rows * columns, 1

    def length(self, size: int, block: int, matrix_shape: MatrixShape | None = None) -> int:
        """The entries of this array that cover a tensor's first `size` elements.

        For a factored buffer those are whole matrices.
        """
        if not self.factored:
            return ceil_div(size, block if self.per == "block" else self.per_byte)
        if matrix_shape is None:
            raise ValueError(f"a buffer with an entry per {self.per} needs a matrix_shape")
        _check_matrices(size, matrix_shape)
        return size and size // self.axes(matrix_shape)[0]


def _check_matrices(size: int, matrix_shape: MatrixShape) -> None:
    rows, columns = matrix_shape
    if size and (min(rows, columns) < 1 or size % (rows * columns)):
        raise ValueError(
            f"a tensor has {size} elements; expected whole matrices of {rows} × {columns}"
        )


Function = Callable[[Ops, Mapping[str, Array], Mapping[str, Scalar]], Mapping[str, Array]]


@dataclass(frozen=True, eq=False)
class Kernel:
    """`function(ops, inputs, scalars)` returns a value for each written buffer and each total.

    A total is summed over the tensor's elements. With `flush`, subnormal numbers may be taken as
    zero.
    """

    name: str
    function: Function
    buffers: Mapping[str, Buffer]
    block: int = 256
    totals: tuple[str, ...] = ()
    flush: bool = False

    @property
    def blockwise(self) -> bool:
        """Whether any buffer has an entry for each block."""
        return any(buffer.per == "block" for buffer in self.buffers.values())

    @property
    def written(self) -> list[str]:
        return [name for name, buffer in self.buffers.items() if buffer.access != "read"]

    @functools.cached_property
    def factored(self) -> bool:
        """Whether any buffer has an entry for each row, column or matrix."""
        return any(buffer.factored for buffer in self.buffers.values())

    @property
    def summed(self) -> list[str]:
        """The factored buffers among those written."""
        return [name for name in self.written if self.buffers[name].factored]

    def check_shapes(self, sizes: Sequence[int], matrix_shapes: Sequence[MatrixShape]) -> None:
        """Raise if it is factored, unless each tensor is a whole number of its matrices."""
        if not self.factored:
            return
        if len(matrix_shapes) != len(sizes):
            raise ValueError(
                f"{self.name} was given {len(matrix_shapes)} matrix shapes; expected {len(sizes)}, "
                "one for each tensor"
            )
        for size, matrix_shape in zip(sizes, matrix_shapes):
            _check_matrices(size, matrix_shape)


@dataclass
class Batch:
    """Tensors for one call of a kernel. Every sequence but `scalars` has an entry per tensor."""

    sizes: Sequence[int]
    #: By buffer name. An array that cannot be written is replaced here by its result.
    arrays: dict[str, list[Array]]
    #: The distinct sets of scalars, and which of them each tensor takes.
    scalars: Sequence[Mapping[str, Scalar]]
    rows: Sequence[int]
    #: Identities for rounding noise.
    keys: Sequence[int]
    #: The arrays' addresses by buffer name, where the caller has just looked them up.
    addresses: dict[str, list[int]] = field(default_factory=dict)
    #: A 0-d array that cancels the call if it is false. Only for a backend that has `watch`.
    live: Scalar = True
    #: For a factored kernel.
    matrix_shapes: Sequence[MatrixShape] = ()


class Totals(NamedTuple):
    """Partial sums, a column per total. Tensor i's rows end before row `ends[i]`."""

    partials: Array
    ends: Sequence[int]


#: Runs one kernel on a batch of contiguous, non-empty tensors. See also `runtime.executor`.
Launcher = Callable[[Batch], Totals | None]
