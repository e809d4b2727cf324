"""The suite's options and fixtures, and its tally by capability."""

import collections
from pathlib import Path

import numpy as np
import pytest

from slimstep.backends.torch import GENERATORS

from . import cuda
from .subject import Subject


class Suite:
    """A pytest plugin for one run."""

    def __init__(self, subject, quick=False, rule=None):
        """`quick` tries each rule and format with one weight dtype. `rule` is a user's own."""
        self.subject, self.quick, self.rule = subject, quick, rule
        self.results = {}

    @pytest.fixture(name="subject")
    def _subject(self):
        return self.subject

    @pytest.fixture(name="gpu")
    def _gpu(self):
        return cuda.LIBRARIES[self.subject.name](self.subject)

    @pytest.fixture(autouse=True)
    def _without_a_second_choice(self, monkeypatch):
        """Triton would hide a CUDA kernel that fails. The backend "triton" is checked by itself."""
        monkeypatch.setitem(GENERATORS, "cuda", GENERATORS["cuda"][:1])

    @pytest.fixture(name="rng")
    def _rng(self):
        return np.random.default_rng(0)

    def pytest_generate_tests(self, metafunc):
        if "cell" in metafunc.fixturenames:
            cells = metafunc.module.cells(self.rule, self.quick)
            metafunc.parametrize("cell", cells, ids=str)

    def pytest_collection_modifyitems(self, items):
        items[:] = filter(self._applies, items)

    def _applies(self, item):
        if item.get_closest_marker("jax") and self.subject.name != "jax":
            return False
        if self.rule:
            return "cell" in item.fixturenames
        if "gpu" not in item.fixturenames:
            return True
        if item.get_closest_marker("torch"):
            return (self.subject.name, self.subject.device.kind) == ("torch", "cuda")
        return self.subject.device.kind in ("cuda", "xpu") and self.subject.name in cuda.LIBRARIES

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            reason = report.longrepr[2] if report.skipped else report.longreprtext[-2000:]
            self.results[report.nodeid] = {"outcome": report.outcome, "reason": reason}

    def tally(self):
        """Outcomes counted by capability, which is what a test's file is named for."""
        counts = collections.defaultdict(collections.Counter)
        for test, result in self.results.items():
            capability = test.partition(".py")[0].rpartition("test_")[2].replace("_", " ")
            counts[capability][result["outcome"]] += 1
        outcomes = ("passed", "failed", "skipped")
        return {
            name: {outcome: count[outcome] for outcome in outcomes}
            for name, count in counts.items()
        }


def run(backend, device=None, *, quick=False, rule=None, arguments=()):
    """Run the suite, and return its report. It is "ok" if something passed and nothing failed."""
    suite = Suite(Subject(backend, device), quick, rule)
    status = pytest.main(
        [
            *(str(Path(__file__).parent), "-q", "--tb=short", "--no-header", "--noconftest"),
            *("-c", str(Path(__file__).with_name("suite.ini"))),
            *("-p", "no:cacheprovider", "--import-mode=importlib", "--disable-plugin-autoload"),
            *arguments,
        ],
        plugins=[suite],
    )
    tally = suite.tally()
    return {
        "backend": backend,
        "device": str(suite.subject.device),
        "ok": status == 0 and any(counts["passed"] for counts in tally.values()),
        "capabilities": tally,
        "tests": suite.results,
    }
