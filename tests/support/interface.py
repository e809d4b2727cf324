"""Describes the public interface: each name, with its parameters if it can be called.

fixtures/0.2.0/interface.json is this description of the release, less the members that neither its
manual nor that of 0.1.0 shows.
"""

import argparse
import dataclasses
import importlib
import inspect

import numpy as np
import torch

import slimstep as ss
import slimstep.backends
import slimstep.optim


def _parameters(function):
    def describe(it):
        default = "required" if it.default is it.empty else repr(it.default)
        return [it.name, it.kind.name, default]

    return [describe(it) for it in inspect.signature(function).parameters.values()]


def _members(name, kind):
    bases = [it for it in (tuple, Exception, torch.optim.Optimizer) if issubclass(kind, it)]
    for member in dir(kind):
        value = getattr(kind, member, None)
        if member.startswith("_") or any(getattr(it, member, ...) is value for it in bases):
            continue
        is_method = inspect.isroutine(value) and callable(value)  # A cached property is not.
        yield f"{name}.{member}", _parameters(value) if is_method else None
    if dataclasses.is_dataclass(kind):
        yield from ((f"{name}.{field.name}", None) for field in dataclasses.fields(kind))


def describe():
    found = {}
    for module in (ss, slimstep.optim, slimstep.backends):
        for member in module.__all__:
            name, value = f"{module.__name__}.{member}", getattr(module, member)
            is_class = inspect.isclass(value)
            signed = not issubclass(value, Exception) if is_class else inspect.isfunction(value)
            found[name] = _parameters(value) if signed and member != "Optimizer" else None
            found.update(_members(name, value) if is_class else ())
    optimizer, other = (slimstep.optim.SGD([torch.zeros(1)]) for _ in range(2))
    optimizer.step()
    instances = {
        "last_step": optimizer.last_step,
        "estimate_memory()": optimizer.estimate_memory(),
        "step_in_backward()": optimizer.step_in_backward(),
        "accumulate_in_backward()": other.accumulate_in_backward("int8"),
        "slimstep.AdamW()": ss.AdamW(),
        "slimstep.optim.SGD()": optimizer,
        "slimstep.LossScaler()": ss.LossScaler(),
        "slimstep.GradientAccumulator()": ss.GradientAccumulator(),
        "slimstep.LowPrecisionState()": ss.LowPrecisionState.from_f32(np.ones(1, "f"), "int8"),
    }
    for name, value in instances.items():
        members = (it for it in dir(value) if not it.startswith(("_", "Optimizer")))
        found.update((f"{name}.{it}", None) for it in members)
    for command in ("bench", "conformance", "devices", "estimate", "inspect", "kernel"):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"slimstep.cli.{command}").configure(parser)
        for action in parser._actions:
            for flag in action.option_strings:
                words = [(command, flag), *((command, flag, it) for it in action.choices or ())]
                found.update(dict.fromkeys(f"$ slimstep {' '.join(it)}" for it in words))
    return found
