import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# JAX reads it when it is first imported.
os.environ["JAX_NUM_CPU_DEVICES"] = "8"

SUPPORT = Path(__file__).with_name("support")


@pytest.hookimpl(tryfirst=True)  # Before `-m` reads the marks.
def pytest_collection_modifyitems(items):
    """A test that starts a process is slow."""
    for item in items:
        if "python" in getattr(item, "fixturenames", ()):
            item.add_marker("slow")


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
        del environment["JAX_NUM_CPU_DEVICES"]
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, text=True, capture_output=True, timeout=900
        )
        output = done.stdout + done.stderr
        assert done.returncode == status, output[-6000:]
        return output

    return run
