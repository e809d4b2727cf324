"""Verify a checkpoint, and print its parameters, formats, bytes and step counts."""

import argparse

from ..core.state.state_dict import check_values
from .table import table


def configure(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("file")


def run(options: argparse.Namespace) -> int:
    """Verify the file and print its contents. Returns the exit status."""
    from ..checkpoint import file

    rows, total_bytes, float32_bytes = [], 0, 0
    with file.read(options.file) as state_dict:
        for name, state in state_dict["parameters"].items():
            check_values(name, state)
            rows.append((name, state.shape, state.format, f"{state.nbytes:,}", state["step"]))
            total_bytes += state.nbytes
            float32_bytes += state.float32_nbytes
    rule, version, steps = (state_dict[key] for key in ("rule", "version", "step_count"))
    print(f"{rule}, format version {version}, {steps} steps")
    print(", ".join(f"{name}={value}" for name, value in state_dict["hyperparameters"].items()))
    print(table(("parameter", "shape", "format", "bytes", "steps"), rows))
    print(f"{total_bytes:,} bytes, against {float32_bytes:,} in float32")
    return 0
