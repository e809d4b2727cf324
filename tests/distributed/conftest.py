"""Runs functions on gloo ranks over loopback. One set of processes serves all tests here."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
#: `make test-deepspeed` names it.
collect_ignore = ["test_deepspeed.py"]


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(count): runs on each of that many gloo ranks")


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == HERE:
            item.add_marker("slow")


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Has some number of ranks call a function, and fails if any does. All share a folder."""
    variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    path = str(HERE.with_name("support")), os.environ.get("PYTHONPATH")
    with subprocess.Popen(
        [sys.executable, HERE / "rank_server.py"],
        cwd=tmp_path_factory.mktemp("ranks"),
        env={**os.environ, **variables, "PYTHONPATH": os.pathsep.join(filter(None, path))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as server:

        def run(world, function, *args, **keywords):
            pickle.dump((world, pickle.dumps((function, args, keywords))), server.stdin)
            server.stdin.flush()
            if error := pickle.load(server.stdout):
                pytest.fail(error, pytrace=False)

        yield run


@pytest.fixture(autouse=True)
def _run_if_marked(request):
    return request.getfixturevalue("run") if request.node.get_closest_marker("ranks") else None


def pytest_pyfunc_call(pyfuncitem):
    if mark := pyfuncitem.get_closest_marker("ranks"):
        arguments = pyfuncitem.callspec.params if hasattr(pyfuncitem, "callspec") else {}
        pyfuncitem.funcargs["_run_if_marked"](*mark.args, pyfuncitem.function, **arguments)
        return True
    return None
