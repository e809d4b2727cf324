"""Resumes a `Trainer`'s optimizer with no second copy of its state, on the host or on a device."""

from pathlib import Path

import torch
from transformers import Trainer


def load_optimizer_and_scheduler(trainer: Trainer, checkpoint: str) -> bool:
    """Load them if the checkpoint has the whole optimizer in one file. Returns whether it has.

    Trainer would read all of the file into memory, and with several processes onto the device.
    Under FSDP2 it would broadcast into the optimizer's arrays, which needs the same state format.
    """
    state = trainer.accelerator.state
    if trainer.is_deepspeed_enabled or (trainer.is_fsdp_enabled and not state.is_fsdp2):
        return False
    optimizer = Path(checkpoint, "optimizer.bin" if trainer.is_fsdp_enabled else "optimizer.pt")
    scheduler = Path(checkpoint, "scheduler.pt")
    if not (optimizer.is_file() and scheduler.is_file()):
        return False
    trainer.optimizer.load_state_dict(torch.load(optimizer, "cpu", weights_only=True, mmap=True))
    trainer.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))
    return True
