"""Writes a safetensors file in pieces, with its header last.

The safetensors library reads these files, but cannot write them for us. It needs every array on the
host at once, so its memory is not bounded for state on a GPU. It needs the checksums first, so steps
would wait for those too. And its errors carry no errno, so a full disk cannot be told apart.
"""

import errno
import io
import json
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..core.arrays import ITEM_BYTES, Array, bytes_of, dtype_name, pieces, size_of
from ..core.elements import ELEMENTS
from ..core.errors import CheckpointError
from ..core.runtime.device import device_of, to_host

#: The format's code for each dtype.
DTYPE_CODES = {name: it.safetensors for name, it in ELEMENTS.items() if it.safetensors}
#: The most that is copied to the host, or read back, at a time.
PIECE_BYTES = 1 << 22
#: The library refuses to read a longer header.
_MAX_HEADER_BYTES = 100_000_000
#: The file starts with the header's length, in this many bytes. The data is aligned to as many.
_WORD = 8


class SafetensorsWriter:
    """Lays out a file for some vectors. Call `write_arrays`, and later `write_header`.

    The final metadata may be no longer than `longest_metadata`.
    """

    def __init__(
        self, file: io.FileIO, arrays: Mapping[str, Array], longest_metadata: Mapping[str, str]
    ) -> None:
        self._file = file
        self._entries: dict[str, dict[str, Any]] = {}
        end = 0
        # With the widest dtypes first, every array is aligned.
        for name in sorted(arrays, key=lambda name: -ITEM_BYTES[dtype_name(arrays[name])]):
            start, end = end, end + bytes_of(arrays[name])
            self._entries[name] = {
                "dtype": DTYPE_CODES[dtype_name(arrays[name])],
                "shape": [size_of(arrays[name])],
                "data_offsets": [start, end],
            }
        length = len(self._encode_header(longest_metadata))
        self._header_length = length + -length % _WORD
        if self._header_length > _MAX_HEADER_BYTES:
            raise CheckpointError(
                f"the index would take {length:,} bytes; safetensors reads at most "
                f"{_MAX_HEADER_BYTES:,}"
            )

    def _encode_header(self, metadata: Mapping[str, str]) -> bytes:
        header = {"__metadata__": metadata, **self._entries}
        return json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()

    def _write(self, data: Any) -> None:
        rest = memoryview(data).cast("B")
        while rest:  # A write stops short at a signal, or where the disk fills.
            rest = rest[self._file.write(rest) :]

    def write_arrays(self, arrays: Mapping[str, Array]) -> None:
        """Copy the arrays to the file. Nothing later reads them."""
        self._file.seek(_WORD + self._header_length)
        for name in self._entries:
            array = arrays[name]
            for start, stop in pieces(size_of(array), PIECE_BYTES // ITEM_BYTES[dtype_name(array)]):
                self._write(_read_piece(array, start, stop))

    def checksum(self, name: str) -> int:
        """Return the CRC-32 of an array, as read back from the file."""
        first, end = self._entries[name]["data_offsets"]
        self._file.seek(_WORD + self._header_length + first)
        crc, remaining = 0, end - first
        while remaining:
            if not (data := self._file.read(min(remaining, PIECE_BYTES))):
                raise OSError(errno.EIO, "the file was truncated while it was being written")
            crc, remaining = zlib.crc32(data, crc), remaining - len(data)
        return crc

    def write_header(self, metadata: Mapping[str, str]) -> None:
        """Write the header into the room that was left for it, padded with spaces."""
        header = self._encode_header(metadata).ljust(self._header_length)
        assert len(header) == self._header_length
        self._file.seek(0)
        self._write(len(header).to_bytes(_WORD, "little") + header)


def _read_piece(array: Array, start: int, stop: int) -> Any:
    """Return elements [start, stop) of a vector on the host, contiguous and little-endian."""
    device = device_of(array)
    with device.guard():
        piece = array[start:stop]
        # JAX gives the array itself for a full slice, and would cache the host's copy in it.
        values = to_host(device.copy(piece) if piece is array else piece)
    return np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
