"""slimstep.jax on meshes. The number of devices is fixed when JAX starts, so they get a process."""

import pytest

pytestmark = pytest.mark.slow

FLAGS = "--xla_force_host_platform_device_count=8"


def test_on_meshes_of_up_to_eight_devices(python, root):
    tests = root / "tests" / "support" / "jax_on_meshes.py"
    output = python("-m", "pytest", "-q", "-p", "no:cacheprovider", tests, XLA_FLAGS=FLAGS)
    assert " passed" in output and "skipped" not in output
