"""A pytest plugin with the environment and the fixtures that tests/ and conformance/ both need."""

import os

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
# Tests run side by side, and the libraries' idle threads would spin. slimstep's own sleep.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("SLIMSTEP_NUM_THREADS", "2")

import numpy as np
import pytest


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def install(monkeypatch):
    """Makes a backend known by name, in this process and for this test."""
    from slimstep.backends import registry

    def install(backend):
        monkeypatch.setitem(registry.installed().backends, backend.name, backend)
        monkeypatch.setattr(registry, "_chosen", {})  # Another test may have used the name.

    return install
