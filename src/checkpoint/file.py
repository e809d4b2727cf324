"""Checkpoint files: safetensors, with a JSON index and checksums. docs/checkpoints.md has the format."""

import contextlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import safetensors

from ..core.atomic_file import replace_file, stat_regular_file
from ..core.checks import unwrap
from ..core.errors import CheckpointError
from ..core.state.param_state import HEADER, ParamState
from ..core.state.state_dict import (
    check_arrays,
    check_header,
    check_no_extras,
    check_outline,
    check_specs,
)
from .safetensors_writer import DTYPE_CODES, SafetensorsWriter

_INDEX, _INDEX_CRC = "slimstep", "slimstep_crc32"
_DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}
_LARGEST_CRC = 2**32 - 1


def _to_number(value: Any) -> float:
    """Convert a one-element array, such as a scheduler's copy of a tensor lr, to a JSON number."""
    try:
        return float(unwrap(value))
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"cannot save {value!r} in a checkpoint; expected plain values") from None


def _split_state_dict(state_dict: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a copy of the index with placeholder checksums, and the arrays by name."""
    headers, arrays = {}, {}
    for name, entries in state_dict["parameters"].items():
        state = ParamState(entries)
        # A file that would not load must not replace one that does.
        check_header(name, state)
        check_no_extras(name, state)
        check_arrays(name, state)
        arrays.update({f"{name}/{part}": array for part, array in state.arrays.items()})
        headers[name] = state.header | {"crc32": dict.fromkeys(state.arrays, _LARGEST_CRC)}
    return json.loads(json.dumps({**state_dict, "parameters": headers}, default=_to_number)), arrays


def write(
    path: str | os.PathLike[str],
    lock: contextlib.AbstractContextManager[Any],
    export: Callable[[], Mapping[str, Any]],
) -> None:
    """Save the state dict that `export` returns, whose arrays stay unchanged under `lock`.

    The lock is held only while the arrays are copied to the file. Checksums are read back from it.
    """
    try:
        with replace_file(path) as replacement:
            with lock:
                index, arrays = _split_state_dict(export())
                replacement.mark_current()
                longest = {_INDEX: json.dumps(index), _INDEX_CRC: str(_LARGEST_CRC)}
                writer = SafetensorsWriter(replacement.file, arrays, longest)
                writer.write_arrays(arrays)
                del arrays  # The next step may replace them, and should free them then.
            for name, header in index["parameters"].items():
                header["crc32"] = {it: writer.checksum(f"{name}/{it}") for it in header["crc32"]}
            text = json.dumps(index)
            writer.write_header({_INDEX: text, _INDEX_CRC: str(zlib.crc32(text.encode()))})
    except OSError as error:
        reason = f"could not save: {error.strerror or error}"
        raise OSError(error.errno, reason, os.fspath(path)) from error


class _StoredStates(Mapping[str, ParamState]):
    """Reads a parameter's arrays when asked, so that a conversion holds one at a time."""

    def __init__(self, file: Any, headers: Mapping[str, Any]) -> None:
        self._file = file
        self._headers: dict[str, dict[str, Any]] = {}
        self._checksums: dict[str, Mapping[str, int]] = {}
        unclaimed = set(file.keys())
        for name, header in headers.items():
            check_header(name, header)
            self._headers[name] = {field: header[field] for field in HEADER if field in header}
            self._checksums[name] = sums = header.get("crc32")
            if not isinstance(sums, dict) or not unclaimed >= {f"{name}/{part}" for part in sums}:
                raise CheckpointError(f"arrays of {name!r} are missing")
            unclaimed -= {f"{name}/{part}" for part in sums}
            check_specs(name, ParamState(header), self._specs(name))
        if unclaimed:
            raise CheckpointError(f"the array {min(unclaimed)!r} belongs to no parameter")

    def _specs(self, name: str) -> dict[str, tuple[tuple[int, ...], str]]:
        """Return the shape and dtype of each of a parameter's arrays, without reading any."""
        slices = {part: self._file.get_slice(f"{name}/{part}") for part in self._checksums[name]}
        return {
            part: (tuple(it.get_shape()), _DTYPE_NAMES.get(it.get_dtype(), it.get_dtype()))
            for part, it in slices.items()
        }

    def __getitem__(self, name: str) -> ParamState:
        state = ParamState(self._headers[name])
        for part, expected in self._checksums[name].items():
            state[part] = self._file.get_tensor(f"{name}/{part}")
            if zlib.crc32(state[part].data) != expected:
                raise CheckpointError(
                    f"array {part!r} of {name!r} is corrupt: its checksum differs"
                )
        return state

    def __iter__(self) -> Iterator[str]:
        return iter(self._headers)

    def __len__(self) -> int:
        return len(self._headers)


def _parse_index(metadata: Mapping[str, str] | None) -> dict[str, Any]:
    if not metadata or _INDEX not in metadata:
        raise CheckpointError("it is a safetensors file, but not a slimstep checkpoint")
    if str(zlib.crc32(metadata[_INDEX].encode())) != metadata.get(_INDEX_CRC):
        raise CheckpointError("its index is corrupt: the checksum differs")
    try:
        state: dict[str, Any] = json.loads(metadata[_INDEX])
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"its index is not JSON: {error}") from None
    check_outline(state)
    return state


@contextlib.contextmanager
def read(path: str | os.PathLike[str]) -> Iterator[dict[str, Any]]:
    """Yield the state dict in a file. Its parameters' states can be read until the block ends."""
    stat_regular_file(path)  # Opening a pipe would wait for a writer.
    open(path, "rb").close()  # For Python's own error if it cannot be read.
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            state = _parse_index(file.metadata())
            yield state | {"parameters": _StoredStates(file, state["parameters"])}
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path}: truncated, or not a safetensors file: {error}") from None
    except CheckpointError as error:
        raise CheckpointError(f"{path}: {error}") from None
