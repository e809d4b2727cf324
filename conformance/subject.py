"""The backend and device under test, and the means to put arrays there and read them back."""

import functools

import numpy as np
import pytest

import slimstep as ss
from slimstep.backends import Unavailable, host, registry
from slimstep.core.runtime.device import PORTABLE

FORMATS = ("fp32", "fp16", "bf16", "int8", "int4", "int2")
DTYPES = ("float32", "bfloat16", "float16", "float64")
#: The spacing of each dtype's values, relative to their size, at its widest.
SPACING = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def numpy_dtype(name):
    return host.bfloat16() if name == "bfloat16" else np.dtype(name)


def rounded(values, dtype):
    """The float64 values nearest to these that the dtype holds."""
    return np.asarray(values).astype(numpy_dtype(dtype)).astype(np.float64)


def relative_error(got, expected):
    return np.linalg.norm(np.ravel(got - expected)) / max(
        np.linalg.norm(np.ravel(expected)), 1e-300
    )


class Subject:
    def __init__(self, name, device):
        """Raises Unavailable or ValueError if there is no such backend or device."""
        self.name = name
        self.backend = registry.by_name("numpy" if name == PORTABLE else name)
        self.devices = list(self.backend.devices())
        self.device = ss.DeviceId.parse(device) if device else next(iter(self.devices), None)
        if self.device not in self.devices:
            known = ", ".join(map(str, self.devices)) or "none"
            raise Unavailable(f"{name} has no device {device or 'at all'}; it has {known}")

    def put(self, values, dtype="float32", device=None):
        values = np.asarray(values).astype(numpy_dtype(dtype))
        return self.backend.from_host(values, device or self.device)

    def get(self, array):
        return np.array(self.backend.to_host(array)).astype(np.float64)

    def need(self, dtype):
        """Skip a test of a dtype that this library or device does not have."""
        try:
            actual = self.backend.to_host(self.put([1.0], dtype)).dtype.name
        except Unavailable as reason:
            pytest.fail(f"cannot test {dtype}: {reason}")
        except (TypeError, ValueError):
            actual = None
        if actual != dtype:
            pytest.skip(f"{self.device} has no {dtype}")

    def need_views(self):
        """Skip a test of writing through views, where there are none."""
        array = self.put([0.0, 0.0])
        try:
            array[:1][...] = 1.0
        except TypeError:
            pytest.skip("its arrays cannot be written")

    def optimizer(self, kind=ss.AdamW, **options):
        return kind(**{"backend": self.name, "min_size": 0, **options})

    @functools.cached_property
    def fused(self):
        """Whether it fuses plain AdamW. If so, it has to fuse every step."""
        optimizer = self.optimizer()
        optimizer.step(self.put([1.0]), self.put([1.0]))
        return optimizer.last_step.fused

    def train(self, start, grads, dtype="float32", **options):
        """The optimizer, and the parameter after it has taken each gradient in turn."""
        optimizer, param = self.optimizer(**options), self.put(start, dtype)
        for grad in grads:
            param = optimizer.step(param, self.put(grad, dtype))
        return optimizer, self.get(param)
