"""Say whether a model's training fits in memory, and which line to write."""

import argparse
import json
import re

from ...core.arrays import FLOATS
from . import report, sources
from .estimator import Estimate, Limits
from .usage import MicroBatch

_POWERS = {None: 0, "K": 1, "M": 2, "G": 3, "T": 4}
_MAX_COUNT = 1 << 24


def _size(text: str) -> float:
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(?:([KMGT])(I?))?B?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"expected a size such as 24GB or 22.5GiB, got {text!r}")
    return float(match[1]) * (1024.0 if match[3] else 1000.0) ** _POWERS[match[2]]


def _count(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_COUNT):
        raise argparse.ArgumentTypeError(f"expected 1 to {_MAX_COUNT:,}, got {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    add = parser.add_argument
    add("model", help="a hub name, a folder, a config.json, or safetensors files' index or file")
    add("--budget", type=_size, metavar="SIZE", help="the device's memory, such as 24GB or 22GiB")
    add("--host", type=_size, metavar="SIZE", help="the host's memory")
    add("--dtype", choices=FLOATS, help="to train the weights in; by default as they are stored")
    add("--batch", type=_count, default=1, metavar="N", help="sequences in a micro-batch (1)")
    add("--length", type=_count, metavar="N", help="tokens in a sequence (1024, if the model may)")
    add("--micro-batches", type=_count, default=8, metavar="N", help="backward passes a step (8)")
    add("--no-checkpointing", action="store_true", help="keep every activation for backward")
    add("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(options: argparse.Namespace) -> int:
    """Print the estimate. The exit status is 0 whether or not a way fits."""
    micro_batch = MicroBatch(options.batch, options.length, not options.no_checkpointing)
    source, limits = sources.find(options.model), Limits(options.budget, options.host)
    estimate = Estimate(source, options.dtype, micro_batch, options.micro_batches)
    if options.json:
        print(json.dumps(report.as_json(estimate, limits), indent=2))
    else:
        print(report.as_text(estimate, limits))
    return 0
