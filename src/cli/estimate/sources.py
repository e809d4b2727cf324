"""Turns a path or a hub name into a model's config and the means to read its files' headers."""

import errno
import functools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...core.errors import Unavailable
from . import headers
from .json_files import read_object
from .weights import Tensor, Weights, from_stored

_CONFIG, _PIPELINE = "config.json", "model_index.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass
class Source:
    """What there is to know a model by. It has a config, or weights to read, or both."""

    config: dict[str, Any] | None
    #: Counts the stored weights, for training in a dtype or else in their own.
    read_weights: Callable[[str | None], Weights] | None
    #: The part of a diffusers pipeline that is trained.
    component: str | None = None


def find(name: str) -> Source:
    """The model at a path or, if there is no such path, on the Hugging Face Hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.exists():
        return _in_file(path)
    if not _HUB_NAME.fullmatch(name) or path.suffix.lower() in (".json", ".safetensors"):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)
    return _on_hub(name)


def _denoiser(pipeline: dict[str, Any], name: object) -> str:
    """The name of the component that a fine-tune of a diffusers pipeline trains."""
    for component in ("transformer", "unet"):
        if component in pipeline:
            return component
    raise ValueError(f"{name} has no transformer or unet; name the folder of the part to train")


def _in_folder(folder: Path) -> Source:
    if (folder / "snapshots").is_dir() and not (folder / _CONFIG).exists():
        return _in_folder(_snapshot(folder))
    if (folder / _PIPELINE).exists():
        return _in_file(folder / _PIPELINE)
    files = headers.model_files(folder)
    config = read_object(folder / _CONFIG) if (folder / _CONFIG).exists() else None
    if config is None and not files:
        raise ValueError(f"{folder} has no {_CONFIG} and no safetensors file")
    return Source(config, functools.partial(headers.read_weights, files) if files else None)


def _snapshot(cache: Path) -> Path:
    """The current revision in a model's folder of huggingface_hub's cache."""
    snapshots = sorted(it for it in (cache / "snapshots").iterdir() if it.is_dir())
    if (main := cache / "refs" / "main").exists():
        revision = main.read_text().strip()
        snapshots = [it for it in snapshots if it.name == revision] or snapshots
    if len(snapshots) != 1:
        raise ValueError(f"{cache} has {len(snapshots)} snapshots and none for main; name one")
    return snapshots[0]


def _in_file(path: Path) -> Source:
    if path.suffix.lower() == ".json":
        contents = read_object(path)
        if path.name == _PIPELINE:
            component = _denoiser(contents, path)
            source = _in_folder(path.parent / component)
            return Source(source.config, source.read_weights, component)
        if "weight_map" not in contents:
            if not contents.keys() & {"model_type", "_class_name", "architectures"}:
                raise ValueError(
                    f"{path} is neither a config, with a 'model_type' or a '_class_name', nor an "
                    "index, with a 'weight_map'"
                )
            files = headers.model_files(path.parent) if path.name == _CONFIG else []
            return Source(
                contents, functools.partial(headers.read_weights, files) if files else None
            )
    config = path.with_name(_CONFIG)
    is_described = headers.has_usual_name(path) and config.exists()
    return Source(
        read_object(config) if is_described else None,
        functools.partial(headers.read_weights, [path]),
    )


def _on_hub(name: str) -> Source:
    try:
        import huggingface_hub
    except ImportError:
        raise Unavailable(
            f"No such file or directory: {name!r}. For a model on the hub, install huggingface_hub"
        ) from None

    def fetch(file: str) -> dict[str, Any] | None:
        try:
            path = huggingface_hub.hf_hub_download(name, file)
        except huggingface_hub.errors.RemoteEntryNotFoundError:
            return None
        except OSError as error:
            # Offline, the cache may have a pipeline's index, and no word of the config before it.
            if file == _CONFIG and isinstance(
                huggingface_hub.try_to_load_from_cache(name, _PIPELINE), str
            ):
                return None
            raise failure(error) from None
        return read_object(Path(path))

    def failure(error: Exception) -> ValueError:
        reason = " ".join(str(error).split())
        return ValueError(
            f"No such file or directory: {name!r}. Nor does the hub give it: {reason}"
        )

    def read_weights(dtype: str | None) -> Weights:
        try:
            files = huggingface_hub.HfApi().get_safetensors_metadata(name).files_metadata
        except Exception as error:  # Those of HTTP, and of parsing, have no common base.
            raise failure(error) from None
        tensors = {
            key: Tensor(tuple(it.shape), it.dtype)
            for file in files.values()
            for key, it in file.tensors.items()
        }
        return from_stored(tensors, dtype)

    if (config := fetch(_CONFIG)) is not None or (pipeline := fetch(_PIPELINE)) is None:
        return Source(config, read_weights)
    component = _denoiser(pipeline, name)
    if (config := fetch(f"{component}/{_CONFIG}")) is None:
        raise ValueError(f"{name} has no {component}/{_CONFIG}")
    return Source(config, None, component)
