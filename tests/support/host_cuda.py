"""What a step asks of the stand-in for CUDA, and that stand-in as conformance's fixture `gpu`."""

import contextlib
import functools
from types import SimpleNamespace

import host_gpu
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "nonzero"}


@contextlib.contextmanager
def recorded():
    """Lists the launches, copies, torch operations and waits for the device made inside it."""
    seen = SimpleNamespace(operations=[], waits=[])

    class Waits(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if getattr(function, "__name__", "") in _READS:
                seen.waits.append(function.__name__)
            return function(*args, **(kwargs or {}))

    class Operations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace != "profiler":  # torch.optim's own, around every step.
                seen.operations.append(str(function))
            return function(*args, **(kwargs or {}))

    host_gpu.LAUNCHES.clear(), host_gpu.COPIES.clear(), host_gpu.WAITS.clear()
    with Waits(), Operations():
        yield seen
    seen.waits += host_gpu.WAITS
    seen.launches, seen.copies = len(host_gpu.LAUNCHES), list(host_gpu.COPIES)


class _Recording(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        work, call = (
            host_gpu.Graph.capturing.work,
            functools.partial(function, *args, **(kwargs or {})),
        )
        if function.namespace == "profiler" or function.is_view:
            return call()
        if function._schema.is_mutable:
            work.append(call)
            return args[0]
        result = call()  # A wait gives a number, which fails at the replay.
        work.append(lambda: result.copy_(call()))
        return result


def capture(work):
    """Records torch's operations beside the launches. Returns the function that replays them."""
    with host_gpu.Graph() as graph, _Recording():
        work()
    return torch.no_grad()(graph.replay)


class HostCuda:
    """Like conformance's `TorchCuda`, as far as the tests that are not marked `hardware` need."""

    def __init__(self, subject):
        self.subject = subject

    def need_graphs(self):
        """It has them."""

    @contextlib.contextmanager
    def no_waiting(self):
        with recorded() as seen:
            yield
        assert (seen.waits, seen.copies) == ([], [])

    capture = staticmethod(capture)
