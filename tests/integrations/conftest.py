import types

import pytest
from accelerate.state import AcceleratorState


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    """Accelerate keeps its precision for the whole process, and collects garbage at each start."""
    monkeypatch.setattr("accelerate.utils.memory.gc", types.SimpleNamespace(collect=lambda: 0))
    AcceleratorState._reset_state(True)
    yield
    AcceleratorState._reset_state(True)
