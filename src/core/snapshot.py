"""An optimizer's state as plain data, and the checks on reading it back."""

from collections.abc import Mapping
from typing import Any

from .arrays import Array
from .errors import CheckpointError
from .records import HEADER, Record, converted, size_of_record
from .rule import Rule, checked, hyperparameters
from .site import Site, entered, site_of
from .validation import is_count
from .work import Storage

VERSION = 1


def exported(record: Record) -> Record:
    """The record with its step count settled. The arrays are shared, not copied."""
    return {**record, "step": int(record["step"]), "shape": list(record["shape"])}


def snapshot(
    rule: Rule, values: Mapping[str, Any], step_count: int, records: Mapping[str, Record]
) -> dict[str, Any]:
    return {
        "version": VERSION,
        "rule": rule.name,
        "step_count": step_count,
        "hyperparameters": checked(rule, values),
        "parameters": {name: exported(record) for name, record in records.items() if record},
    }


def check_version(version: object) -> None:
    if not is_count(version) or version == 0:
        raise CheckpointError(f"not a slimstep checkpoint: its version is {version!r}")
    if version != VERSION:
        raise CheckpointError(
            f"the checkpoint has format version {version}, and this slimstep reads up to "
            f"{VERSION}; upgrade slimstep"
        )


def check_rule(rule: Rule, name: object) -> None:
    if name != rule.name:
        raise CheckpointError(f"the checkpoint is of the rule {name!r}; wanted {rule.name!r}")


def check_outline(state: object) -> None:
    """Check all of a snapshot that needs no rule, apart from its records."""
    if not isinstance(state, Mapping):
        raise CheckpointError(f"not a slimstep checkpoint: it is {type(state).__name__}, not a dict")
    check_version(state.get("version"))
    parameters = state.get("parameters")
    valid = {
        "rule": isinstance(state.get("rule"), str),
        "step_count": is_count(state.get("step_count")),
        "hyperparameters": isinstance(state.get("hyperparameters"), Mapping),
        "parameters": isinstance(parameters, Mapping) and all(type(n) is str for n in parameters),
    }
    for field, good in valid.items():
        if not good:
            raise CheckpointError(f"the checkpoint has no valid {field!r}")


def stored_hyperparameters(rule: Rule, values: Mapping[str, Any]) -> dict[str, Any]:
    """Checked hyperparameters from a checkpoint. Any that it lacks take their defaults."""
    try:
        return checked(rule, {**hyperparameters(rule), **values})
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"the checkpoint has a bad hyperparameter: {error}") from None


def restored(
    name: str,
    record: Record,
    site: Site | None,
    storage: Storage,
    param: Array | None = None,
    shared: bool = True,
) -> Record:
    """A checked record in the optimizer's format, with arrays of its own.

    A format that a function chooses has to wait for the first step if there is no `param` yet.
    `shared` says that someone else holds the record's arrays.
    """
    arrays = {part: value for part, value in record.items() if part not in HEADER}
    site = site or next(map(site_of, arrays.values()), None)
    result = exported(record)
    if site is None:
        return result
    if param is not None or not callable(storage.state):
        format = storage.format(name, param, size_of_record(record), record["format"] == "fp64")
        result = converted(site, result, format, record["states"])
    with entered([site]):
        for part, array in arrays.items():
            if shared and result.get(part) is array:
                result[part] = site.copy(array)
    return result
