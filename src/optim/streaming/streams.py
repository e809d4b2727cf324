"""A second queue of work on a device, so that copies overlap compute."""

import contextlib
from collections.abc import Iterator

import torch


def has_streams(device: torch.device) -> bool:
    """Whether the device has side streams and pinned memory."""
    return device.type not in ("cpu", "mps")


def work_so_far(device: torch.device) -> torch.Event:
    """An event for all that this thread's current stream has been given."""
    event: torch.Event = torch.accelerator.current_stream(device.index).record_event()
    return event


@contextlib.contextmanager
def running_on(side: torch.Stream, after: torch.Event) -> Iterator[None]:
    """Queue this thread's work on a side stream, behind an event."""
    accelerator = torch.accelerator
    previous, main = accelerator.current_stream(), accelerator.current_stream(side.device_index)
    side.wait_event(after)
    try:  # A stream is a context manager only from torch 2.7 on.
        accelerator.set_stream(side)
        yield
    finally:
        accelerator.set_stream(main)
        accelerator.set_stream(previous)  # `set_stream` changes the current device too.
