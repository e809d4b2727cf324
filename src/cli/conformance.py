"""Check a backend on a device against a float64 oracle and the portable path."""

import argparse
import importlib
import importlib.util
import json
from pathlib import Path

from ..core.errors import Unavailable
from ..core.runtime.backend import DeviceId
from .devices import device_label
from .kernel import named_rule
from .table import table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--backend", default="numpy", help="a plugin, an array library, or portable"
    )
    parser.add_argument(
        "--device", help="such as cuda:1 (ROCm too) or xpu; by default the backend's first"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write every result here")
    parser.add_argument("--quick", action="store_true", help="one weight dtype per rule and format")
    parser.add_argument("--rule", metavar="MODULE:NAME", help="check only this rule of your own")
    parser.add_argument(
        "-k", metavar="EXPRESSION", help="run only the tests that match, as in pytest"
    )


def run(options: argparse.Namespace) -> int:
    if not importlib.util.find_spec("pytest"):
        raise Unavailable("the suite needs pytest; install slimstep[conformance]")
    report = importlib.import_module("slimstep.conformance.plugin").run(
        options.backend,
        options.device,
        quick=options.quick,
        rule=options.rule and named_rule(options.rule),
        arguments=["-k", options.k] if options.k else [],
    )
    if options.json:
        options.json.write_text(json.dumps(report, indent=1) + "\n")
    rows = [(name, *counts.values()) for name, counts in report["capabilities"].items()]
    print(table(("capability", "passed", "failed", "skipped"), rows))
    for reason in sorted(
        {t["reason"] for t in report["tests"].values() if t["outcome"] == "skipped"}
    ):
        print(reason)
    passed = any(row[1] for row in rows)
    verdict = (
        "conforms"
        if report["ok"]
        else "FAILED"
        if passed or any(row[2] for row in rows)
        else "NOTHING WAS TESTED"
    )
    device = device_label(options.backend, DeviceId.parse(report["device"]))
    print(f"{options.backend} on {device}: {verdict}")
    return 0 if report["ok"] else 1
