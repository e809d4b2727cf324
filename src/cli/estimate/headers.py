"""Finds a model's safetensors files, and counts its weights from their headers alone."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .json_files import MAX_BYTES, parse_object, read_object
from .weights import DEFAULT_DTYPE, Tensor, Weights, from_stored, stored_bytes

_SHARD = re.compile(r"(.+)-(\d{1,6})-of-(\d{1,6})((?:\.\w+)?\.safetensors)")
#: What libraries call a whole model's files. Of several copies in a folder, the earliest is read.
_USUAL_NAMES = ("model", "diffusion_pytorch_model", "pytorch_model", "consolidated")


def _unsharded(name: str) -> str:
    """The name that a shard or an index would have, if the model were in one file."""
    shard = _SHARD.fullmatch(name)
    return shard[1] + shard[4] if shard else name.replace(".index", "").removesuffix(".json")


def has_usual_name(path: Path) -> bool:
    """Whether the file's name says that it holds the model that its folder's config describes."""
    return _unsharded(path.name).partition(".")[0] in _USUAL_NAMES


def model_files(folder: Path) -> list[Path]:
    """The files that make up one copy of a folder's model: an index, or safetensors files."""
    files = sorted(
        it
        for it in folder.iterdir()
        if re.fullmatch(r"[^.].*\.safetensors(\.index(\.\w+)?\.json)?", it.name)
    )

    def preference(path: Path) -> tuple[int, int, bool]:
        whole = _unsharded(path.name)  # A longer one is a variant, as model.fp16.safetensors is.
        return _USUAL_NAMES.index(whole.partition(".")[0]), len(whole), path.name != whole

    if usual := list(filter(has_usual_name, files)):
        chosen = min(usual, key=preference)
        if chosen.name == _unsharded(chosen.name):
            return [chosen]
        files = [it for it in usual if _unsharded(it.name) == _unsharded(chosen.name)]
    indexes = [it for it in files if it.suffix == ".json"]
    if len(indexes) > 1:
        raise ValueError(f"{folder} has several indexes; name one, such as {indexes[0].name}")
    return indexes or files


def read_weights(files: list[Path], dtype: str | None) -> Weights:
    """The weights in an index's shards or in safetensors files, for training in `dtype`."""
    if files[0].suffix.lower() == ".json":
        index = read_object(files[0])
        shards = _indexed_shards(files[0], index)
        if missing := [it for it in shards if not it.exists()]:
            return _from_totals(files[0], index, missing, dtype)
    else:
        shards = sorted({shard for it in files for shard in _all_shards(it)})
    tensors: dict[str, Tensor] = {}
    for path in shards:
        header = _read_header(path)
        if repeated := header.keys() & tensors.keys():
            raise ValueError(f"{min(repeated)!r} is in several files; name the model's own")
        tensors |= header
    return from_stored(tensors, dtype)


def _listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - 8:,} more" if len(paths) > 8 else ""
    return ", ".join(it.name for it in paths[:8]) + more


def _all_shards(path: Path) -> list[Path]:
    """A file, with the other shards that its name says there are."""
    if not (shard := _SHARD.fullmatch(path.name)):
        return [path]
    stem, number, count, suffix = shard.groups()

    def numbered(numbers: Iterable[int]) -> list[Path]:
        return [path.with_name(f"{stem}-{n:0{len(number)}}-of-{count}{suffix}") for n in numbers]

    # Most writers count from 1. Some count from 0, and of those some end at the count itself.
    zeroth, last = numbered([0, int(count)])
    stop = int(count) + (last.exists() or not zeroth.exists())
    shards = numbered(range(0 if zeroth.exists() else 1, stop))
    if missing := [it for it in shards if not it.exists()]:
        raise ValueError(f"{path.parent} lacks {len(missing):,} shards: {_listed(missing)}")
    return shards


def _indexed_shards(path: Path, index: dict[str, Any]) -> list[Path]:
    files = index.get("weight_map")
    if not (files and isinstance(files, dict) and all(type(it) is str for it in files.values())):
        raise ValueError(f"{path} has no valid 'weight_map' of tensors to files")
    return [path.parent / name for name in sorted(set(files.values()))]


def _from_totals(
    path: Path, index: dict[str, Any], missing: list[Path], dtype: str | None
) -> Weights:
    """The weights of an index whose shards are not all there, from the totals that it records."""
    totals = index.get("metadata")

    def total(key: str) -> int:
        value = totals.get(key) if isinstance(totals, dict) else None
        return int(value) if isinstance(value, int | float) and 0 < value < 2**63 else 0

    count, size = total("total_parameters"), total("total_size")
    if not (count or size):
        raise ValueError(f"{path} records no total size, and lacks its shards {_listed(missing)}")
    note = f"{len(missing):,} of the shards are not here, so the count is from the index"
    if not count:
        count, note = size // 2, f"{note}, and assumes that they hold 2 bytes a parameter"
    dtype = dtype or ("float32" if size >= 3 * count else DEFAULT_DTYPE)
    # The index has no shapes, so each tensor gets an equal share.
    share, rest = divmod(count, len(names := index["weight_map"]))
    tensors = {name: Tensor((share + (n < rest),), dtype) for n, name in enumerate(names)}
    return Weights(tensors, notes=[f"{note}."])


def _read_header(path: Path) -> dict[str, Tensor]:
    """A file's tensors. The safetensors library would map the file, which `ulimit -v` can forbid."""
    damaged = f"{path} is truncated, or not a safetensors file"
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if not 0 < length <= path.stat().st_size - 8:
            raise ValueError(damaged)
        if length > MAX_BYTES:
            raise ValueError(f"{path} has a header of over {MAX_BYTES // 10**6} MB")
        header = parse_object(file.read(length), f"the header of {path}")
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        match entry:
            case {"dtype": str(code), "shape": [*shape]} if len(shape) <= 64 and all(
                type(it) is int and 0 <= it < 2**63 for it in shape
            ):
                tensors[name] = Tensor(tuple(shape), code)
            case _:
                raise ValueError(f"{damaged}: {name!r} has no valid dtype and shape")
    if 8 + length + sum(map(stored_bytes, tensors.values())) > path.stat().st_size:
        raise ValueError(damaged)
    return tensors
