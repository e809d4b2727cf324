"""Two pretended GPUs with CuPy's rules: arrays are made on the current device, whatever `device=`
says, and an operation refuses arrays that are on another.
"""

import contextlib
import dataclasses
import types

import host_gpu
import numpy as np
from jax.tree_util import tree_map

from slimstep.backends import DeviceId
from slimstep.backends import numpy as numpy_backend

DEVICES = [DeviceId("cuda", number) for number in range(2)]
_current = [DEVICES[0]]


@contextlib.contextmanager
def on(device):
    _current.append(device)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _current.pop()


def _here(x):
    if isinstance(x, Placed):
        assert x.place == _current[-1], f"an array on {x.place} was used on {_current[-1]}"
        return np.asarray(x)
    return x


def _on_current_device(function):
    def call(*args, **options):
        args, options = tree_map(_here, (args, options))
        return tree_map(_placed, function(*args, **options))

    return call


def _placed(x):
    return np.asarray(x).view(Placed) if isinstance(x, np.ndarray | np.generic) else x


class Placed(np.ndarray):
    def __array_finalize__(self, origin):
        self.place = getattr(origin, "place", _current[-1])

    def __array_ufunc__(self, ufunc, method, *args, **options):
        return _on_current_device(getattr(ufunc, method))(*args, **options)

    def __array_function__(self, function, types, args, options):
        return _on_current_device(function)(*args, **options)

    def __getitem__(self, index):
        with on(self.place):
            return _placed(np.asarray(self)[index])

    __setitem__ = _on_current_device(np.ndarray.__setitem__)


def put(values, device):
    with on(device):
        return _placed(np.array(values))


def backend():
    makers = ("zeros", "empty", "full", "arange", "asarray")
    namespace = vars(np) | {name: _on_current_device(getattr(np, name)) for name in makers}
    fused = host_gpu.backend("current device", "cuda", numpy_backend.slimstep_backend())

    def compile(kernel, device):
        launch = fused.compile(kernel, device)

        def launch_here(batch):
            assert device == _current[-1]
            tree_map(_here, (batch.arrays, list(batch.scalars), batch.live))
            totals = launch(batch)
            return totals and totals._replace(partials=_placed(totals.partials))

        return launch_here

    return dataclasses.replace(
        fused,
        accepts=lambda x: isinstance(x, Placed),
        devices=lambda: DEVICES,
        device_of=lambda x: x.place,
        from_host=put,
        compile=compile,
        watch=lambda device: lambda scalar: lambda: float(scalar),
        namespace=types.SimpleNamespace(**namespace),
        context=on,
    )
