"""A pytest plugin that runs conformance/ in this process, on each backend that works without a GPU.

A test's id starts with its backend: `conformance/test_rules.py::test_step[torch-adamw-int8-float32]`.
"""

import functools
import itertools
import re
from dataclasses import dataclass

import pytest


@dataclass(frozen=True)
class Run:
    """A backend and a device, with the part of the suite that they take."""

    backend: str
    device: str | None = None
    #: The name in `host_gpu` of a backend that is not installed.
    plugin: str | None = None
    #: Whether AdamW is tried with every weight dtype in each format. Other rules get one, in turn.
    all_dtypes: bool = False
    #: Whether every rule is tried in every format. Otherwise all but AdamW get int8 and one more.
    all_formats: bool = True
    #: Whether it takes the tests marked `long`.
    long: bool = False
    #: A regular expression for the tests that it takes, which sees names without the backend.
    only: str = ""
    #: The same for those of them that `make test-fast` takes.
    fast: str | None = None
    #: The dtypes that the device does not have. A test that skips for another reason fails.
    lacks: tuple[str, ...] = ()

    def __str__(self):
        return self.device or self.backend

    def cells(self, matrix):
        """Its part of the rules, formats and dtypes. `slimstep conformance` runs them all."""
        sample = [
            it._replace(dtype="float32") if it.dtype in self.lacks else it
            for it in matrix(None, True)
        ]
        of_adamw = [
            it for it in (matrix(None, False) if self.all_dtypes else sample) if it.case == "adamw"
        ]
        others = [it for it in sample if it.case != "adamw"]
        cases = dict.fromkeys(it.case for it in others)
        extra = dict(zip(cases, itertools.cycle(["int4", "fp32", "fp16", "bf16"])))
        is_taken = (self.all_formats or it.format in ("int8", extra[it.case]) for it in others)
        return of_adamw + list(itertools.compress(others, is_taken))

    def takes(self, name, is_long):
        if (is_long and not self.long) or any(dtype in name for dtype in self.lacks):
            return False
        return bool(re.search(self.only, name))


_STEP_OF_ADAMW_ONLY = r"^(?!test_step\[(?!adamw))"
RUNS = [
    Run("numpy", all_dtypes=True, long=True, fast=r"^(?!test_step\[)|adamw-"),
    Run("torch", only=_STEP_OF_ADAMW_ONLY, fast="adamw-int8|strided|replicas"),
    Run("portable", fast="adamw-|strided"),
    Run("cuda-on-host", plugin="CUDA", all_formats=False),
    Run("metal-on-host", plugin="METAL", all_formats=False, lacks=("float64",)),
    Run(
        "jax",
        all_dtypes=True,
        only="adamw-int8-float32|replicas|transfers|stable_id|decay_comes.*int4|offloading.*AdamW.*disk",
    ),
    *(
        Run(
            "array_api_strict",
            f"array_api_strict:{number}",
            all_dtypes=True,
            only="staged_factored|adamw.*float32|replicas|stable_id|come_back.*odd|norms.*3e|by_value|offloading.*AdamW|from_the_store.*int4",
            lacks=("float16", "bfloat16", *["float64"] * (number > 2)),
        )
        for number in range(5)
    ),
]
JAX_FRONT_END = Run("jax")


@functools.cache
def host_gpu_backend(plugin):
    """Made once, since a backend's kernels are compiled and probed for each copy of it."""
    import host_gpu

    return getattr(host_gpu, plugin).slimstep_backend()


@pytest.fixture
def subject(request, install, monkeypatch):
    from slimstep.conformance.subject import Subject

    run = request.param
    if run.plugin:
        install(host_gpu_backend(run.plugin))
    if run.backend == "jax":
        import quick_xla

        quick_xla.compile_quickly(monkeypatch)
    return Subject(run.backend, run.device)


@pytest.fixture
def gpu(subject):
    from host_cuda import HostCuda

    return HostCuda(subject)


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames and "subject" in metafunc.fixturenames:
        runs = [run for run in RUNS if run.plugin == "CUDA"]
        metafunc.parametrize("subject", runs, indirect=True, ids=str)
    elif metafunc.definition.get_closest_marker("jax"):
        metafunc.parametrize("subject", [JAX_FRONT_END], indirect=True, ids=str)
        if "cell" in metafunc.fixturenames:  # One cell for each case, with the formats in turn.
            sample = metafunc.module.cells(None, True)
            by_case = [list(it) for _, it in itertools.groupby(sample, lambda it: it.case)]
            cells = [row[(3 + 2 * at) % len(row)] for at, row in enumerate(by_case)]
            metafunc.parametrize("cell", cells, ids=str)
    elif "cell" in metafunc.fixturenames:
        cases = [(run, cell) for run in RUNS for cell in run.cells(metafunc.module.cells)]
        metafunc.parametrize(("subject", "cell"), cases, indirect=["subject"], ids=str)
    elif "subject" in metafunc.fixturenames:
        metafunc.parametrize("subject", RUNS, indirect=True, ids=str)


def run_of(item):
    run = item.callspec.params.get("subject") if hasattr(item, "callspec") else None
    return run if isinstance(run, Run) else None


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    taken = []
    for item in items:
        if run := run_of(item):
            name = item.name.replace(f"[{run}-", "[")
            is_long = item.get_closest_marker("long") is not None
            if item.get_closest_marker("hardware") or not run.takes(name, is_long):
                continue
            if is_long or not (run.fast and re.search(run.fast, name)):
                item.add_marker("slow")
        taken.append(item)
    items[:] = taken


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    try:
        return (yield)
    except pytest.skip.Exception as skip:
        if (run := run_of(item)) and not any(dtype in skip.msg for dtype in run.lacks):
            pytest.fail(f"{run} is expected to run this test, but skipped it: {skip.msg}")
        raise
