"""The `slimstep` command. Each subcommand is a module with `configure` and `run`."""

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from ..core.errors import Unavailable
from . import bench, conformance, devices, estimate, inspect, kernel, run


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand. Returns the exit status."""
    # With abbreviations, argparse would also read the arguments of the program that `run` runs.
    parser = argparse.ArgumentParser(
        "slimstep", description="Fused optimizers with compressed state.", allow_abbrev=False
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (run, devices, estimate, conformance, bench, kernel, inspect):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=module is not run
        )
        module.configure(command)
        command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    if options.run is run.run:  # The program's own errors keep their tracebacks.
        return int(options.run(options))
    try:
        return int(options.run(options))
    except (Unavailable, ValueError, OSError) as error:
        print(f"slimstep: {error}", file=sys.stderr)
        return 2
