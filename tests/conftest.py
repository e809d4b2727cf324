import os
import subprocess
import sys
from pathlib import Path

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
os.environ["CUDA_CACHE_DISABLE"] = "1"  # A cached kernel comes without its report of spills.

import numpy as np
import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

SUPPORT = Path(__file__).with_name("support")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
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
        # One thread for the libraries' own pools, as tests run side by side.
        environment = {"OMP_NUM_THREADS": "1", **os.environ, "PYTHONPATH": path, **variables}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, text=True, capture_output=True, timeout=900
        )
        output = done.stdout + done.stderr
        assert done.returncode == status, output[-6000:]
        return output

    return run


@pytest.fixture
def install(monkeypatch):
    """Makes a backend known by name, in this process and for this test."""
    from slimstep.backends import registry

    return lambda backend: monkeypatch.setitem(registry.installed().backends, backend.name, backend)
