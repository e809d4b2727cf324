"""`stream`, and the handle that it returns."""

import contextlib
import os
import weakref
from collections.abc import Iterable
from typing import Literal, Self

import torch
from torch import nn

from ...core.runtime.placement import parse_offload
from ...core.step.signals import DeferredSignals
from ..hooks.obstacles import compiled_by_block
from . import checks, host, modules
from .blocks import size_of
from .plan import MemoryPlan
from .runner import Runner
from .streams import has_streams


class Streaming:
    """The result of `stream`. It is also a context manager that calls `remove`.

    The model stays streamed whether or not this is kept, and this does not keep the model alive.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = weakref.ref(runner)
        #: Where the model computes.
        self.device = runner.device

    def remove(self) -> None:
        """Stop streaming and free the device. That leaves an ordinary model on the host.

        Weights in a scratch file come back into memory, unless there is no room for them.
        """
        if (runner := self._runner()) is None or not runner.modules:
            return
        with DeferredSignals():
            streamed = list(runner.modules)
            runner.modules.clear()
            for module in streamed:
                modules.release(module)
                compiled_by_block.discard(module)
            runner.cache.clear()
            runner.cache.downloader.abandon()
            for module in streamed:
                _move_buffers(module, torch.device("cpu"))
        params = list(
            dict.fromkeys(it for block in runner.cache.plan.blocks for it in block.params)
        )
        if runner.offload and size_of(params) <= host.memory_for_this_process()[0]:
            host.rehouse([it for it in params if it.is_cpu], None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def stream(
    model: nn.Module,
    device: torch.device | str | int,
    *,
    blocks: Iterable[nn.Module] | None = None,
    budget: float | None = None,
    offload: Literal["cpu", "disk"] | None = None,
    offload_dir: str | os.PathLike[str] | None = None,
) -> Streaming:
    """Keep a model's parameters on the host, and have it compute on a device, a block at a time.

    Each block is copied to the device ahead of its forward and its backward, and each gradient goes
    to its parameter as soon as it is made. Buffers move to the device, and inputs belong there.

    Args:
        model: The model, which is changed in place.
        device: Where it computes.
        blocks: The modules whose weights travel together. None finds the model's repeated layers.
        budget: The device's bytes for weights and their gradients. Blocks that fit stay there.
            None or 0 uses as little as possible.
        offload: "disk" keeps the weights in a scratch file. None or "cpu" keeps them in memory.
        offload_dir: The folder for that file.

    Raises:
        ValueError: The model cannot be streamed, or not within the budget.
        MemoryError: The host has too little memory.
    """
    device, budget = checks.check_device(device), checks.check_budget(budget)
    checks.check_model(model, device)
    layers = None if blocks is None else checks.check_blocks(model, blocks)
    place = parse_offload(offload, offload_dir)
    disk = place if offload == "disk" else None
    moving = {name: it for name, it in model.named_parameters() if disk or not it.is_cpu}
    checks.check_separate(moving)
    buffer_bytes = MemoryPlan(model, layers).host_bytes if has_streams(device) else 0
    host.check_room([] if disk else list(model.parameters()), buffer_bytes)

    runner = Runner(model, device, layers, budget, disk)
    host.rehouse(list(moving.values()), disk)
    with contextlib.ExitStack() as undo:
        undo.callback(Streaming(runner).remove)
        runner.adopt(model)
        compiled_by_block.update(runner.modules)
        _move_buffers(model, device)
        undo.pop_all()
    return Streaming(runner)


def streaming_of(model: nn.Module) -> Streaming | None:
    """The handle of a streamed model, or of one inside a wrapper. None if there is none."""
    runner = next(filter(None, map(modules.runner_of, model.modules())), None)
    return None if runner is None else Streaming(runner)


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            with torch.inference_mode(False):
                setattr(module, name, buffer.to(device))
