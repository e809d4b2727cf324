"""An optimizer's state as plain data, and the checks on reading it back."""

from collections.abc import Mapping
from typing import Any

from .errors import CheckpointError
from .formats import Sparse
from .records import Record, arrays_of, converted, site_of_record
from .rule import Rule, checked, hyperparameters
from .site import Site
from .validation import is_count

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
        raise CheckpointError(
            f"not a slimstep checkpoint: it is {type(state).__name__}, not a dict"
        )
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
    record: Record, site: Site | None, format: str | Sparse | None, shared: bool = True
) -> Record:
    """A checked record with arrays of its own: on `site` and in `format`, where those are known.

    `shared` says that someone else holds the record's arrays.
    """
    site, result = site or site_of_record(record), exported(record)
    if site is None:
        return result
    if format is not None:
        result = converted(site, result, format, record["states"])
    with site.entered():
        for part, array in arrays_of(record).items():
            if shared and result.get(part) is array:
                result[part] = site.copy(array)
    return result
