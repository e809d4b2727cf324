"""The tables that the host fills and the kernels read. Each has a row of int64 for each tensor."""

import enum


class Cell(enum.IntEnum):
    """The columns of the table that each call uploads."""

    #: Zero for a tensor that takes no part in this call.
    SIZE = 0
    KEY = enum.auto()
    #: Which row of the call's numbers it takes.
    NUMBERS = enum.auto()
    #: The address of its step count, or zero if the host counts.
    COUNTER = enum.auto()
    #: The address of its totals.
    TOTALS = enum.auto()
    #: The shape of its matrices, for a factored kernel.
    MATRIX_ROWS = enum.auto()
    MATRIX_COLUMNS = enum.auto()
    #: Each buffer's address follows. Then come those of the scalars that are on the device: `live`,
    #: and each input of the scalar program.
    BUFFERS = enum.auto()


class Work(enum.IntEnum):
    """The columns of a pass's own table, which says how its programs share out the tensors.

    A pass leaves a matrix of partial sums for each tensor, and `add_parts` adds up its rows.
    """

    #: The number of programs for this tensor and those before it, in the pass and in `add_parts`.
    END = 0
    ADD_END = enum.auto()
    #: The matrix's offset in the scratch array, and its shape.
    OFFSET = enum.auto()
    PARTS = enum.auto()
    ENTRIES = enum.auto()


#: The elements that one program of `run_blocks` takes.
CHUNK = 4096
#: The most terms in one partial sum of a factored buffer.
TERMS = 1024
