"""The layout of a CUDA launch's arguments, which the packer and the generated source share.

A launch takes one array of 64-bit words by value, so a step copies nothing to the device. After the
header come the words that change between calls: gradients' addresses, and a row of scalars for each
parameter group. All that stays the same is in a table with a column per tensor.
"""

import enum

#: The words that any launch can carry, and one on CUDA 12.1 or later.
SMALL, LARGE = 512, 4095


class Header(enum.IntEnum):
    #: The table's address, or the index of its first word if it is among the arguments.
    TABLE = 0
    TENSORS = enum.auto()
    #: A scalar. At zero the launch changes nothing.
    SHOULD_STEP = enum.auto()
    #: Addresses, or 0 for none.
    OPTIMIZER_COUNTER = enum.auto()
    NONFINITE_FLAG = enum.auto()


class Row(enum.IntEnum):
    """The table's rows. Those from `BUFFERS` on have the kernel's buffers, in its order.

    For a factored kernel, `factored.extra_cells` follow those.
    """

    END_CHUNK = 0
    #: Its elements. A pass that does not go by chunks has a chunk's worth here for each warp.
    SIZE = enum.auto()
    KEY = enum.auto()
    #: Which of the launch's kernels it takes, and how many totals that has.
    KERNEL = enum.auto()
    TOTALS = enum.auto()
    #: Its place among the tensors of its `TensorTable`.
    POSITION = enum.auto()
    #: Indices of arguments: its row of scalars, and a word that is 0 if it has no gradient.
    SCALARS = enum.auto()
    PRESENT = enum.auto()
    #: Addresses: its step count to read and to advance, its totals, and room for its chunks'.
    COUNTER = enum.auto()
    ADVANCED = enum.auto()
    SUMS = enum.auto()
    WORKSPACE = enum.auto()
    BUFFERS = enum.auto()


class Source(enum.IntEnum):
    """Where a scalar is that the host does not have. It goes in the low bits of the address."""

    FLOAT_AT = 0
    DOUBLE_AT = enum.auto()
    #: In a matrix with a row for each tensor. The row of scalars ends with the bytes of such a row.
    TENSOR_SCALAR = enum.auto()
    NEXT_STEP = enum.auto()


#: Such a scalar is passed as a signalling NaN, which no arithmetic makes, with this much payload.
PAYLOAD_BITS = 51
BOXED = -1 << 52


def box(source: Source, address: int = 0) -> int:
    return BOXED | address | source
