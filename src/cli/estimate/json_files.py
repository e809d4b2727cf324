"""Reads the JSON that describes a model, within limits of size and nesting."""

import json
from pathlib import Path
from typing import Any

#: Several times the index of a model with a trillion parameters.
MAX_BYTES = 50_000_000
MAX_DEPTH = 32


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file."""
    with path.open("rb") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise ValueError(f"{path} is over {MAX_BYTES // 10**6} MB, too large for a config or index")
    return parse_object(text, str(path))


def parse_object(text: bytes, name: str) -> dict[str, Any]:
    """The JSON object in `text`. Errors call it `name`."""
    too_deep = ValueError(f"{name} is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} is not a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH):
        members = (it.values() if isinstance(it, dict) else it for it in level)
        level = [it for values in members for it in values if isinstance(it, dict | list)]
    if level:
        raise too_deep
    return value
