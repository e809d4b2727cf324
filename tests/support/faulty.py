"""The NumPy backend with the fault that the variable FAULT names, for conformance to catch."""

import dataclasses
import itertools
import os
from unittest import mock

import host_gpu

from slimstep.backends import DeviceId, Layout, hookimpl, numpy
from slimstep.backends.gpu.cuda import executor
from slimstep.core.quantization.rounding import Dither

BASE = numpy.slimstep_backend()


def with_function(wrap):
    """Compile each kernel's function as `wrap` changes it."""

    def compile(kernel, device):
        return BASE.compile(dataclasses.replace(kernel, function=wrap(kernel.function)), device)

    return {"compile": compile}


def decay_after_the_update():
    def wrap(function):
        def wrong(ops, inputs, scalars):
            undecayed = type(scalars)(weight_decay=0.0)
            results = dict(function(ops, inputs, undecayed))
            if "param" in results:
                results["param"] *= 1 - scalars["lr"] * scalars["weight_decay"]
            return results

        return wrong

    return with_function(wrap)


def rounding_to_nearest():
    without_noise = mock.patch.multiple(Dither, centred=lambda *_: 0.0, low_bits=lambda _: 0x8000)
    return with_function(without_noise)


def dropped_tail_block():
    def compile(kernel, device):
        launcher = BASE.compile(kernel, device)

        def wrong(batch):
            sizes = [size // kernel.block * kernel.block or size for size in batch.sizes]
            return launcher(dataclasses.replace(batch, sizes=sizes))

        return wrong

    return {"compile": compile}


def ignored_strides():
    return {
        "memory": dataclasses.replace(BASE.memory, layout=lambda x: Layout(x.strides, True, True))
    }


def unstable_device_id():
    numbers = itertools.count()
    return {"device_of": lambda array: DeviceId("cpu", next(numbers) % 2)}


def silent_fallback():
    return {
        "compile": lambda kernel, device: (
            None if "int8" in kernel.name else BASE.compile(kernel, device)
        )
    }


def _gpu(old, new):
    def edit(text):
        assert old in text
        return text.replace(old, new)

    return {"compile": host_gpu.backend("", "cuda", BASE, edit).compile}


def gpu_lanes_overlap():
    """Switches off the probe, which would catch it first."""
    executor.probe = lambda *_: None
    return _gpu("BLOCK + lane * 4", "BLOCK + lane / 2 * 8")


def gpu_overrun():
    """Reads past the end, and discards what it read: only AddressSanitizer can tell."""
    return _gpu(
        "AWAY(j) < at.left ? Kind::widen(base[AWAY(j)]) : 0",
        "Kind::widen(*(volatile typename Kind::Stored*)(base + AWAY(j))),"
        "out[j] = AWAY(j) < at.left ? out[j] : 0",
    )


@hookimpl
def slimstep_backend():
    return dataclasses.replace(BASE, name="faulty", priority=-1, **globals()[os.environ["FAULT"]]())
