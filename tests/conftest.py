import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SUPPORT = Path(__file__).with_name("support")
#: Left out of `make test-fast`, like every test that starts a process or is marked `slow`.
SLOW = (
    "tests/test_cli.py::test_bench",
    "tests/test_fusion.py::test_any_rule",
    "tests/test_gpu",
    "tests/test_checkpoint.py::test_a_fuzzed",
    "tests/test_checkpoint.py::test_any_library",
    "tests/test_examples.py",
    "tests/test_frameworks.py",
    "tests/test_jax",
    "tests/test_offload.py",
    "tests/test_oracles.py",
    "tests/test_regimes.py",
    "tests/test_step_sequences.py",
    "tests/test_transformers.py",
    "tests/test_migration.py",
    "tests/test_multi.py::test_step_multi_on_jax",
    "tests/test_optax.py",
    "tests/test_optim_db.py",
    "tests/test_released.py::test_optax_state",
)
#: Left out of it too, but run under Wine unless they are slow for one of those reasons.
SYSTEM = ("tests/test_interrupts.py", "tests/test_threads.py")


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "python" in getattr(item, "fixturenames", ()) or item.nodeid.startswith(SLOW):
            item.add_marker("slow")
        elif item.nodeid.startswith(SYSTEM) and not item.get_closest_marker("slow"):
            item.add_marker("slow")
            item.add_marker("system")


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parent.parent


@pytest.fixture
def python(tmp_path):
    """Runs Python in a scratch folder, where `plugins` are installed as entry points."""

    def run(*arguments, plugins=(), status=0, **variables):
        info = tmp_path / "site" / "test_plugins-1.0.dist-info"
        info.mkdir(parents=True, exist_ok=True)
        (info / "METADATA").write_text("Name: test-plugins\nVersion: 1.0\n")
        points = "".join(f"plugin{n} = {target}\n" for n, target in enumerate(plugins))
        (info / "entry_points.txt").write_text(f"[slimstep]\n{points}")
        path = os.pathsep.join([str(info.parent), str(SUPPORT), variables.pop("PYTHONPATH", "")])
        environment = {**os.environ, "PYTHONPATH": path, **variables}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, text=True, capture_output=True, timeout=900
        )
        output = done.stdout + done.stderr
        assert done.returncode == status, output[-6000:]
        return output

    return run
