"""Streams and graphs, as torch and CuPy offer them, for the tests that take the fixture `gpu`."""

import contextlib
import importlib

import pytest
from array_api_compat import array_namespace

from slimstep.backends import torch as torch_backend


class Cuda:
    """A subclass has `synchronize`, `side_stream`, `capture` and `record_event`."""

    def __init__(self, subject):
        self.subject = subject

    def need_graphs(self):
        """Skip a test of capture, where the kernels cannot be captured."""

    def keep_busy(self):
        """Queue work on the current stream that takes a third of a second or more."""
        xp = array_namespace(like := self.subject.put([0.0]))
        load = xp.ones(1 << 28, dtype=xp.float32, device=like.device)
        for _ in range(500):
            load *= 1.0

    @contextlib.contextmanager
    def no_waiting(self):
        """Fails if the host waited for the device within it."""
        self.keep_busy()
        is_done = self.record_event()
        yield
        assert not is_done(), "the device had finished its earlier work, so the host waited for it"
        self.synchronize()


class TorchCuda(Cuda):
    """It serves for ROCm and XPU too."""

    def __init__(self, subject):
        super().__init__(subject)
        self._cuda = importlib.import_module("torch").get_device_module(subject.device.kind)
        self._cuda.set_device(subject.device.number)

    def need_graphs(self):
        if self.subject.name == "triton" or torch_backend.platform(self.subject.device) != "cuda":
            pytest.skip("Triton's kernels cannot be captured in a graph")

    def synchronize(self):
        self._cuda.synchronize()

    def record_event(self):
        return self._cuda.current_stream().record_event().query

    def side_stream(self):
        return self._cuda.stream(self._cuda.Stream())

    def capture(self, work):
        """A function that replays `work`."""
        graph = self._cuda.CUDAGraph()
        with self._cuda.graph(graph):
            work()
        return graph.replay


class CupyCuda(Cuda):
    def __init__(self, subject):
        super().__init__(subject)
        self._cuda = importlib.import_module("cupy").cuda
        self._cuda.Device(subject.device.number).use()

    def synchronize(self):
        self._cuda.Device().synchronize()

    def record_event(self):
        event = self._cuda.get_current_stream().record()
        return lambda: event.done

    def side_stream(self):
        return self._cuda.Stream(non_blocking=True)

    def capture(self, work):
        """A function that replays `work`."""
        self.synchronize()
        with self.side_stream() as stream:
            stream.begin_capture()
            try:
                work()
            finally:
                graph = stream.end_capture()
        return graph.launch


#: By the name of the backend.
LIBRARIES = {"torch": TorchCuda, "triton": TorchCuda, "cupy": CupyCuda}
