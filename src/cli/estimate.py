"""Print the memory that each way of training a model takes, from its safetensors headers."""

import argparse
import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors

from .. import AdamW, GradientAccumulator
from ..core.elements import ELEMENTS
from .table import table

_FLOATS = {it.safetensors: name for name, it in ELEMENTS.items() if it.is_float}
_UNITS = {"K": 1, "M": 2, "G": 3, "T": 4}
_INDEX = "*.safetensors.index.json"
#: Each with its options, and the format of its gradient store. An offloading one offloads both.
_WAYS: list[tuple[dict[str, Any], str | None]] = [
    ({"state": "int8"}, None),
    ({"state": "int8", "master_bits": 24}, None),
    ({"state": "int8"}, "int8"),
    ({"state": "int4"}, "int8"),
    ({"state": "int8", "offload": "cpu"}, None),
    ({"state": "int8", "offload": "cpu"}, "int8"),
    ({"state": "int8", "offload": "cpu", "master_bits": 24}, "int8"),
    ({"state": "int4", "offload": "cpu"}, "int8"),
]


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    dtype: str


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*) *(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 24GB or 22.5GiB, got {text!r}")
    return float(match[1]) * (
        (1024.0 if match[3] else 1000.0) ** _UNITS[match[2]] if match[2] else 1
    )


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a safetensors file, its index, or their folder")
    parser.add_argument("--budget", type=_size, help="the device's memory, such as 24GB or 22GiB")


def _files(path: Path) -> list[Path]:
    """A folder's index says which of its files make up the model."""
    if path.is_dir():
        indexes = sorted(path.glob(_INDEX))
        if len(indexes) > 1:
            raise ValueError(f"{path} has several indexes; name one, such as {indexes[0].name}")
        if files := _files(indexes[0]) if indexes else sorted(path.glob("*.safetensors")):
            return files
        raise ValueError(f"{path} has no safetensors file")
    if path.suffix.lower() != ".json":
        return [path]
    try:
        names = set(json.loads(path.read_bytes())["weight_map"].values())
        return [path.parent / name for name in sorted(names)]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is not JSON with a 'weight_map' of files: {error}") from None


def _read_tensors(files: list[Path]) -> dict[str, _Tensor]:
    tensors: dict[str, _Tensor] = {}
    for path in files:
        path.open("rb").close()  # For Python's own error if it cannot be read.
        try:
            with safetensors.safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118
                    if name in tensors:
                        raise ValueError(f"{name!r} is in several files; name the model's own")
                    header = file.get_slice(name)
                    tensors[name] = _Tensor(tuple(header.get_shape()), header.get_dtype())
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is truncated, or not a safetensors file: {error}") from None
    return tensors


def _frozen_bytes(tensor: _Tensor) -> int:
    """A code such as I64 or F8_E4M3 has its bits, and BOOL has 8."""
    bits = re.search(r"\d+", tensor.dtype)
    return math.prod(tensor.shape) * (int(bits[0]) if bits else 8) // 8


def _ways(params: dict[str, _Tensor]) -> Iterator[tuple[str, int, int]]:
    """Each one's description, and its bytes on the device and on the host."""
    weights = AdamW().estimate_memory(params).weights
    narrow = sum(math.prod(it.shape) for it in params.values() if it.dtype.endswith("16"))
    if narrow:  # A float32 copy of each weight, and float32 state.
        yield "torch's AdamW, mixed precision", 4 * weights + 8 * narrow, 0
    yield "torch's AdamW", 4 * weights, 0
    for options, gradients in _WAYS:
        if "master_bits" in options and not narrow:
            continue
        store = gradients and GradientAccumulator(format=gradients, offload=options.get("offload"))  # type: ignore[arg-type]
        it = AdamW(**options).estimate_memory(params, store or None)
        words = [f"{name}={value!r}".replace("'", '"') for name, value in options.items()]
        words += [f"{gradients} gradient store"] if gradients else []
        yield ", ".join(words), it.weights + it.gradients + it.state, it.offloaded


def run(options: argparse.Namespace) -> int:
    tensors = _read_tensors(_files(options.path))
    params = {
        n: _Tensor(it.shape, _FLOATS[it.dtype]) for n, it in tensors.items() if it.dtype in _FLOATS
    }
    if not params:
        raise ValueError(f"{options.path} has no floating-point tensors to train")
    frozen = sum(_frozen_bytes(it) for name, it in tensors.items() if name not in params)
    sizes = [math.prod(it.shape) for it in params.values()]
    dtypes = ", ".join(sorted({it.dtype for it in params.values()}))
    print(f"{sum(sizes):,} parameters in {len(params):,} tensors of {dtypes}")
    if frozen:
        print(f"{frozen:,} bytes in other dtypes count as frozen")
    rows = [
        (way, f"{(device + frozen) / 1e9:,.2f}", f"{host / 1e9:,.2f}")
        + (
            ()
            if options.budget is None
            else ("yes" if device + frozen <= options.budget else "no",)
        )
        for way, device, host in _ways(params)
    ]
    header = ("way to train", "device GB", "host GB", "within the budget")
    print(table(header[: len(rows[0])], rows))
    largest = max(AdamW().estimate_memory(it).gradients for it in set(params.values()))
    print("Activations come on top, as does the device's own context.")
    print(f"So does the largest gradient with a store: {largest / 1e9:,.2f} GB.")
    print(
        'Where the state is offloaded, so is the store. offload="disk" takes disk for the host\'s GB.'
    )
    return 0
