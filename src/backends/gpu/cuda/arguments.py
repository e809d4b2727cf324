"""The layout of a CUDA launch's arguments, which the packer and the generated source share.

A launch takes one array of 64-bit words by value, so a step copies nothing to the device. After the
header come the words that change between calls: gradients' addresses, and a row of scalars for each
parameter group. All that stays the same is in a table with a column per tensor.
"""

import enum

#: The most words of arguments in a launch: on any card, and from CUDA 12.1 and sm_70 on.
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
    #: Its number of elements. For a pass over tiles, it is the number of warps times `CHUNK`.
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
    #: Addresses: the step count to read, the one to advance, its totals, and its chunks' totals.
    COUNTER = enum.auto()
    ADVANCED = enum.auto()
    SUMS = enum.auto()
    WORKSPACE = enum.auto()
    BUFFERS = enum.auto()


class ScalarLocation(enum.IntEnum):
    """How a kernel finds a scalar that lives on the device. It goes in the address's low bits."""

    FLOAT_AT = 0
    DOUBLE_AT = enum.auto()
    #: In a matrix with a row for each tensor. The row of scalars ends with the bytes of such a row.
    TENSOR_SCALAR = enum.auto()
    NEXT_STEP = enum.auto()


#: Such a scalar is passed as a signalling NaN, which no arithmetic makes, with this much payload.
PAYLOAD_BITS = 51
BOXED = -1 << 52


def box(location: ScalarLocation, address: int = 0) -> int:
    """Return the word that stands for a scalar on the device."""
    return BOXED | address | location
