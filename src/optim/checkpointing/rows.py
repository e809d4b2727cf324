"""State laid out by rows, so that a checkpoint can be resharded along dimension 0.

In memory, blocks run through a shard with no regard for its rows. Here each row carries its own
codes and a copy of the scales of the blocks that it meets. If rows are not whole blocks, those
are preceded by the row's phase: the place of its first element within its first block.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from ...core.arrays import ceil_div
from ...core.errors import CheckpointError
from ...core.kernels.kernel import Buffer
from ...core.kernels.reference import widen
from ...core.quantization.formats import RESIDUAL
from ...core.quantization.state_encoding import StateEncoding
from ...core.runtime.device import Device
from ...core.state.convert import encode_arrays
from ...core.state.layout import StateLayout

Arrays = Mapping[str, torch.Tensor]


class Grid(NamedTuple):
    """A parameter seen as a matrix with a row for each index of dimension 0."""

    rows: int
    width: int
    encoding: StateEncoding

    @classmethod
    def of(cls, shape: Sequence[int], encoding: StateEncoding) -> "Grid":
        """Return the grid of a parameter of this shape. A scalar is one row."""
        return cls(shape[0] if len(shape) else 1, math.prod(shape[1:]), encoding)

    @property
    def phased(self) -> bool:
        """Whether rows can start in the middle of a block."""
        return self.width % self.encoding.block != 0

    @property
    def blocks(self) -> int:
        """The most blocks that a row can meet."""
        block = self.encoding.block
        return ceil_div(self.width + block - math.gcd(self.width, block), block)

    def columns(self, name: str) -> int:
        """Return the width of one of the state's arrays when it is laid out by rows."""
        buffer = self.encoding.buffers[name]
        return self.phased + self.blocks if buffer.per == "block" else buffer.length(self.width, 1)

    def starts(self, device: torch.device) -> torch.Tensor:
        """Return the row-major index of each row's first element."""
        return torch.arange(self.rows, device=device) * self.width


def export_dtype(buffer: Buffer) -> Any:
    """Return an array's dtype in a state dict. 16-bit floats keep theirs: collectives lack int16."""
    return getattr(torch, buffer.element if "float" in buffer.element else buffer.held_as)


def _repack(packed: torch.Tensor, buffer: Buffer, count: int, rows: int) -> torch.Tensor:
    """Take `count` codes from each row of `packed`, and pack them as `rows` rows."""
    bits = 8 // buffer.per_byte
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    codes = ((packed[..., None] >> shifts) & ((1 << bits) - 1)).flatten(1)[:, :count]
    codes = codes.reshape(rows, -1)
    codes = pad(codes, (0, -codes.shape[1] % buffer.per_byte)).view(rows, -1, buffer.per_byte)
    return (codes << shifts).sum(dim=2, dtype=torch.uint8)


def to_rows(grid: Grid, flat: Arrays) -> dict[str, torch.Tensor]:
    """Lay out a state's flat arrays by rows, sharing memory where that is possible."""
    block, arrays = grid.encoding.block, {}
    for name, buffer in grid.encoding.buffers.items():
        array = flat[name]
        if not array.numel():
            arrays[name] = array.new_zeros(grid.rows, grid.columns(name))
        elif buffer.per == "block" and grid.phased:
            starts = grid.starts(array.device)[:, None]
            touched = starts // block + torch.arange(grid.blocks, device=array.device)
            scales = array[touched.clamp(max=len(array) - 1)]
            arrays[name] = torch.cat([(starts % block).to(array.dtype), scales], dim=1)
        elif grid.width % buffer.per_byte:
            arrays[name] = _repack(array[None], buffer, grid.rows * grid.width, grid.rows)
        else:
            arrays[name] = array.view(grid.rows, -1)
        arrays[name] = arrays[name].view(export_dtype(buffer))
    return arrays


def from_rows(name: str, device: Device, grid: Grid, arrays: Arrays) -> dict[str, torch.Tensor]:
    """Return a shard's flat arrays. They are encoded anew unless its blocks start where they did."""
    encoding, size = grid.encoding, grid.rows * grid.width
    forms = {part: (tuple(array.shape), array.dtype) for part, array in arrays.items()}
    expected = {
        part: ((grid.rows, grid.columns(part)), export_dtype(buffer))
        for part, buffer in encoding.buffers.items()
    }
    if forms != expected:
        raise CheckpointError(f"the state of {name!r} has the arrays {forms}; expected {expected}")
    arrays = {
        part: device.to_device(arrays[part]).view(getattr(torch, buffer.held_as))
        for part, buffer in encoding.buffers.items()
    }
    scales = {
        part: arrays[part] for part, buffer in encoding.buffers.items() if buffer.per == "block"
    }
    flat = {part: array.reshape(-1) for part, array in arrays.items()}
    for part, buffer in encoding.buffers.items():
        if grid.width % buffer.per_byte and size:
            flat[part] = _repack(arrays[part], buffer, grid.width, 1)[0]
    if not (scales and grid.phased):
        return flat
    phases = next(iter(scales.values()))[:, 0].long()
    if not bool(((phases >= 0) & (phases + grid.width <= grid.blocks * encoding.block)).all()):
        raise CheckpointError(f"the state of {name!r} has a row whose phase is out of range")

    def scales_at(elements: torch.Tensor) -> dict[str, torch.Tensor]:
        rows = elements // grid.width
        columns = 1 + (phases[rows] + elements % grid.width) // encoding.block
        return {part: array[rows, columns] for part, array in scales.items()}

    if torch.equal(phases, grid.starts(device.native) % encoding.block):
        return flat | scales_at(torch.arange(0, size, encoding.block, device=device.native))

    def source(start: int, stop: int) -> dict[str, torch.Tensor]:
        ops, stored = device.ops(), scales_at(torch.arange(start, stop, device=device.native))
        for part, buffer in encoding.buffers.items():
            if part not in scales:
                run = flat[part][buffer.length(start, 1) : buffer.length(stop, 1)]
                stored[part] = widen(ops, run, buffer)[: stop - start]
        values = encoding.decode(ops, stored)
        if not all(bool(value.isfinite().all()) for value in values.values()):
            raise CheckpointError(f"the state of {name!r} holds a NaN or an infinity")
        return values

    layout = StateLayout(encoding.format, encoding.description, (size,))
    residual = {RESIDUAL: flat[RESIDUAL]} if encoding.has_residual else {}
    return encode_arrays(device, layout, source) | residual
