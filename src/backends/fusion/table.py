"""The table of tensors that lets one call of a compiled kernel serve a whole batch."""

from ...core.kernels.kernel import Kernel

#: The table has a column for each tensor, and these rows. From `ADDRESSES` on, each buffer has one.
SIZE, KEY, SCALARS, END_CHUNK, ADDRESSES = range(5)


def scalar_dtype(kernel: Kernel) -> str:
    """The dtype in which a kernel takes its scalars and adds up its totals."""
    doubles = any(buffer.element == "float64" for buffer in kernel.buffers.values())
    return "float64" if doubles else "float32"
