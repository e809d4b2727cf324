"""A pytest plugin that runs conformance/ in this process, on each backend that works without a GPU.

A test's id starts with its backend: `conformance/test_rules.py::test_step[torch-adamw-int8-float32]`.
It is also marked with it, so `-m "backend(name='torch')"` and `-m simulated_gpu` select backends.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import pytest

# Samples of the matrix of rules, formats and dtypes. `matrix(None, True)` has the dtypes in turn.


def every_format(matrix):
    """Every rule in every format."""
    return matrix(None, True)


def adamw_in_full(matrix):
    """Every rule in every format, and AdamW also with every dtype."""
    others = [it for it in every_format(matrix) if it.case != "adamw"]
    return [it for it in matrix(None, False) if it.case == "adamw"] + others


def adamw_alone(matrix):
    return [it for it in every_format(matrix) if it.case == "adamw"]


def adamw_on_float32(matrix):
    return [it._replace(dtype="float32") for it in adamw_alone(matrix)]


def one_cell(matrix):
    return [it for it in adamw_on_float32(matrix) if it.format == "int8"]


def every_kind_of_state(matrix):
    """AdamW in every format, and each other rule in int8 and in one float format.

    Only float state shows a missing barrier: the shuffles of a codec make a warp's lanes meet anyway.
    """
    sample = every_format(matrix)
    floats = dict(zip(dict.fromkeys(it.case for it in sample), itertools.cycle(_FLOAT_FORMATS)))
    cells = [it for it in sample if it.case == "adamw" or it.format in ("int8", floats[it.case])]
    # A correction in float32 beside weights in float64.
    return cells + [
        it._replace(dtype="float64") for it in sample if (it.case, it.format) == ("sgd", "int4")
    ]


_FLOAT_FORMATS = ("fp32", "fp16", "bf16")
ALL, NOT_LONG = ("all",), ("not long",)


@dataclass(frozen=True)
class Run:
    """A backend and a device, with the part of the suite that they take."""

    backend: str
    #: Picks its part of the rules, formats and dtypes. `slimstep conformance` runs them all.
    sample: Callable
    device: str | None = None
    #: For a simulated GPU, the name of its plugin in `host_gpu`.
    plugin: str | None = None
    #: The markers of the tests that it takes beside its sample, or `ALL`, or `NOT_LONG`.
    tests: tuple[str, ...] = NOT_LONG
    #: The same for those that `make test-fast` takes, beside AdamW's cells. If empty, it takes none.
    fast: tuple[str, ...] = ()
    #: The dtypes that the device does not have. A test that skips for another reason fails.
    lacks: tuple[str, ...] = ()

    def __str__(self):
        return self.device or self.backend

    def cells(self, matrix, is_whole):
        if is_whole:
            return matrix(None, False)
        return [
            it._replace(dtype="float32") if it.dtype in self.lacks else it
            for it in self.sample(matrix)
        ]


RUNS = [
    Run("numpy", adamw_in_full, tests=ALL, fast=NOT_LONG),
    Run("torch", adamw_alone, fast=("basic",)),
    Run("portable", every_format, fast=("basic",)),
    Run("cuda-on-host", every_kind_of_state, plugin="CUDA"),
    Run("metal-on-host", every_kind_of_state, plugin="METAL", lacks=("float64",)),
    Run("jax", one_cell, tests=("basic",)),
    *(
        Run(
            "array_api_strict",
            adamw_on_float32,
            f"array_api_strict:{number}",
            tests=("basic", "array_api"),
            lacks=("float16", "bfloat16", *["float64"] * (number > 2)),
        )
        for number in range(5)
    ),
]
JAX_FRONT_END = Run("jax", every_format)


@functools.cache
def host_gpu_backend(plugin):
    """Made once, since a backend's kernels are compiled and probed for each copy of it."""
    import host_gpu

    return getattr(host_gpu, plugin).slimstep_backend()


@pytest.fixture
def subject(request, install, monkeypatch):
    from slimstep.conformance.subject import Subject

    run = request.param
    if run.plugin == "METAL" and request.config.getoption("whole_matrix"):
        install(host_gpu_backend("METAL_WITH_CLANG"))
    elif run.plugin:
        install(host_gpu_backend(run.plugin))
    if run.backend == "jax":
        import quick_xla

        quick_xla.compile_quickly(monkeypatch)
    return Subject(run.backend, run.device)


@pytest.fixture
def gpu(subject):
    from host_cuda import HostCuda

    return HostCuda(subject)


def pytest_addoption(parser):
    parser.addoption(
        "--whole-matrix",
        action="store_true",
        help="give each backend every conformance test, in every rule, format and dtype; needs clang",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "whole_matrix: runs only with --whole-matrix")


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames and "subject" in metafunc.fixturenames:
        runs = [run for run in RUNS if run.plugin == "CUDA"]
        metafunc.parametrize("subject", runs, indirect=True, ids=str)
    elif metafunc.definition.get_closest_marker("jax"):
        metafunc.parametrize("subject", [JAX_FRONT_END], indirect=True, ids=str)
        if "cell" in metafunc.fixturenames:  # One cell for each case, with the formats in turn.
            sample = JAX_FRONT_END.sample(metafunc.module.cells)
            by_case = [list(it) for _, it in itertools.groupby(sample, lambda it: it.case)]
            cells = [row[(3 + 2 * at) % len(row)] for at, row in enumerate(by_case)]
            metafunc.parametrize("cell", cells, ids=str)
    elif "cell" in metafunc.fixturenames:
        matrix, is_whole = metafunc.module.cells, metafunc.config.getoption("whole_matrix")
        cases = [(run, cell) for run in RUNS for cell in run.cells(matrix, is_whole)]
        metafunc.parametrize(("subject", "cell"), cases, indirect=["subject"], ids=str)
    elif "subject" in metafunc.fixturenames:
        metafunc.parametrize("subject", RUNS, indirect=True, ids=str)


def run_of(item):
    run = item.callspec.params.get("subject") if hasattr(item, "callspec") else None
    return run if isinstance(run, Run) else None


def _is_among(item, tests):
    """Whether a test is one of `Run.tests`. A marker may name parameters that it must have."""
    params = item.callspec.params
    if tests == ALL or "cell" in params:
        return True
    if tests == NOT_LONG:
        return not item.get_closest_marker("long")
    return any(
        all(params[name] == value for name, value in marker.kwargs.items())
        for marker in item.iter_markers()
        if marker.name in tests
    )


def _lacks_its_dtype(run, item):
    params = item.callspec.params
    values = [params["cell"].dtype] if "cell" in params else params.values()
    return any(isinstance(it, str) and it in run.lacks for it in values)


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(config, items):
    taken, is_whole = [], config.getoption("whole_matrix")
    for item in items:
        if item.get_closest_marker("whole_matrix") and not is_whole:
            continue
        if run := run_of(item):
            if item.get_closest_marker("hardware") or _lacks_its_dtype(run, item):
                continue
            if not (is_whole or _is_among(item, run.tests)):
                continue
            item.add_marker(pytest.mark.backend(name=run.backend))
            if run.plugin:
                item.add_marker("simulated_gpu")
            cell = item.callspec.params.get("cell")
            if not (run.fast and _is_among(item, run.fast)) or (cell and cell.case != "adamw"):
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
