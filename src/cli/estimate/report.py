"""An estimate as text and as JSON."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ..table import table
from .estimator import Estimate, Limits, fastest
from .usage import MicroBatch, Peak
from .ways import Needs, Way


def as_json(estimate: Estimate, limits: Limits) -> dict[str, Any]:
    """What `--json` prints. Sizes are in bytes."""
    return {
        "parameters": estimate.weights.count,
        "dtype": _dtypes(estimate),
        **dataclasses.asdict(estimate.micro_batch),
        "uncounted": estimate.uncounted,
        "notes": list(_notes(estimate)),
        "ways": [
            {
                "options": it.way.options,
                "device": it.device,
                "host": it.host,
                "disk": it.disk,
                "fits": estimate.fits(it, limits),
                "peak": it.peak._asdict(),
            }
            for it in estimate.needs
        ],
    }


def as_text(estimate: Estimate, limits: Limits) -> str:
    """The model, the table of ways, and what to do."""
    name = estimate.model.name if estimate.model else "The model"
    lines = [f"{name} has {estimate.weights.count:,} parameters, trained in {_dtypes(estimate)}."]
    if estimate.uncounted:
        lines.append(f"Activations come on top, and are not counted: {estimate.uncounted}.")
    else:
        lines.append(f"A micro-batch is {_describe(estimate, estimate.micro_batch)}.")
    lines += [*_notes(estimate), "", _table(estimate, limits), ""]
    lines.append("Sizes are in GB. The device's context and the system's own memory come on top.")
    return "\n".join([*lines, *_advice(estimate, limits)])


def _dtypes(estimate: Estimate) -> str:
    return ", ".join(sorted({it.dtype for it in estimate.weights.parameters.values()}))


def _describe(estimate: Estimate, micro_batch: MicroBatch) -> str:
    assert estimate.model
    checkpointing = "with" if micro_batch.checkpointing else "without"
    return f"{estimate.model.describe(micro_batch)}, {checkpointing} activation checkpointing"


def _notes(estimate: Estimate) -> Iterator[str]:
    yield from estimate.weights.notes
    if estimate.component:
        yield (
            f"This is the pipeline's {estimate.component} alone: compute latents and text "
            "embeddings beforehand, or add their models."
        )
    if _dtypes(estimate) == "float32":
        yield "Autocast would add up to 2 bytes a parameter. --dtype bfloat16 halves the weights."


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.2f}"


def _table(estimate: Estimate, limits: Limits) -> str:
    parts = Peak._fields[:3] if estimate.uncounted else Peak._fields
    has_limits = limits != Limits(None, None)

    def row(it: Needs) -> list[str]:
        sizes = (*it.peak[: len(parts)], it.device, it.host, it.disk)
        verdict = "yes" if estimate.fits(it, limits) else "unknown" if limits.allow(it) else "no"
        return [str(it.way), *map(_gigabytes, sizes), *[verdict] * has_limits]

    device = "device, at least" if estimate.uncounted else "device"
    header = ["way to train", *parts, device, "host", "disk", *["fits"] * has_limits]
    return table(header, map(row, estimate.needs))


def _to_paste(way: Way) -> Iterator[str]:
    yield "In a loop of your own:"
    yield from (f"    {line}" for line in way.as_python())
    if command := way.as_command():
        yield "For a script with a Hugging Face Trainer:"
        yield f"    {command}"


def _advice(estimate: Estimate, limits: Limits) -> Iterator[str]:
    if limits == Limits(None, None):
        yield "Give --budget and --host to see which ways fit."
    elif not fastest(estimate.least_needs(), limits):
        least = min(estimate.least_needs(), key=lambda it: (it.device, it.host))
        yield (
            f"No way fits, however short the micro-batch: the least is {_gigabytes(least.device)} "
            f"GB on the device and {_gigabytes(least.host)} GB on the host, before activations."
        )
    elif estimate.uncounted:
        yield "Without the activations, no way is known to fit."
    elif found := fastest(estimate.needs, limits):
        yield f"The fastest way that fits: {found.way}."
        yield from _to_paste(found.way)
    else:
        yield from _what_to_shorten(estimate, limits)


def _what_to_shorten(estimate: Estimate, limits: Limits) -> Iterator[str]:
    least = min(estimate.needs, key=lambda it: it.device)
    yield f"No way fits: the least is {_gigabytes(least.device)} GB on the device."
    if least.peak.logits > least.device / 4:
        yield f"Logits take {_gigabytes(least.peak.logits)} GB of it. A chunked loss needs far less."
    if shortened := estimate.shortened(limits):
        micro_batch, found = shortened
        yield f"Shorten the micro-batch to {_describe(estimate, micro_batch)}."
        yield f"Then the fastest way that fits is: {found.way}."
        yield from _to_paste(found.way)
    else:
        yield "Shortening the micro-batch is not enough."
