"""What kohya's sd-scripts and musubi-tuner do with an optimizer, against the same with torch's."""

import ast
import importlib
import itertools
import re
import shlex

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState

pytestmark = pytest.mark.slow
BLOCKS, SWAPPED, WIDTH = 4, 2, 96
STORED = "state='int8' gradients='int8' offload='cpu'"


def make_optimizer(path, arguments, groups):
    """They take the class by its path, and each argument as `key=literal`."""
    assert not path.lower().endswith("8bit"), "that would import bitsandbytes"
    module, _, name = path.rpartition(".")
    pairs = (it.split("=") for it in arguments.split())
    options = {key: ast.literal_eval(value) for key, value in pairs}
    cls = getattr(importlib.import_module(module), name)
    optimizer = cls(groups, lr=1e-2, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


class Swapping(torch.nn.Module):
    """Keeps the weights of `swapped` blocks on the host. Gradients stay where they were made."""

    def __init__(self, swapped):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(BLOCKS))
        self.swapped = swapped

    def park(self, device, indexes):
        for index, block in enumerate(self.blocks):
            block.to(device)
            if index in indexes:
                block.weight.data = block.weight.data.cpu()

    def fetch(self, index, going):
        """Give a block the device memory of the first of `going` that has some."""
        arriving = self.blocks[index].weight
        if self.swapped and arriving.is_cpu:
            leaving = next(it.weight for it in going if not it.weight.is_cpu)
            memory = leaving.data
            leaving.data = memory.cpu()
            arriving.data = memory.copy_(arriving.data)

    def run_block(self, index, hidden):
        """With activation checkpointing, as there, this runs again in backward."""
        others = [it for it in self.blocks if it is not self.blocks[index]]
        self.fetch(index, others[::-1] if torch.is_grad_enabled() else others)
        return hidden + self.blocks[index](hidden).tanh()

    def forward(self, hidden):
        for index in range(BLOCKS):
            hidden = torch.utils.checkpoint.checkpoint(
                self.run_block, index, hidden.requires_grad_(), use_reentrant=True
            )
        return hidden


def train(path, arguments="", swapped=0, moves_gradients=False, resume=None, save=None, cpu=True):
    """Their loop. Returns how far each weight has moved, and the norms that clipping gave."""
    AcceleratorState._reset_state(True)
    accelerator, model = Accelerator(cpu=cpu, gradient_accumulation_steps=2), Swapping(swapped)
    device, params, norms = accelerator.device, list(model.parameters()), []
    start = torch.cat([it.detach().ravel() for it in params])
    groups = [{"params": params[:2], "lr": 5e-3}, {"params": params[2:]}]
    optimizer = make_optimizer(path, arguments, groups)
    model = accelerator.prepare(model, device_placement=[not swapped])
    model.park(device, range(BLOCKS - swapped, BLOCKS))
    optimizer = accelerator.prepare(optimizer)
    if resume:
        accelerator.load_state(resume)
    batches = torch.randn(6, 2, 8, WIDTH, generator=torch.Generator().manual_seed(1))
    for step, batch in itertools.islice(enumerate(batches), 3 if resume else 0, None):
        for inputs in batch:
            model.park(device, range(BLOCKS - swapped, BLOCKS))  # Also with gradients in place.
            with accelerator.accumulate(model):
                accelerator.backward(model(inputs.to(device)).square().mean())
                if accelerator.sync_gradients:
                    # Each weight is stepped now on the host, and now on the device.
                    model.park(device, [(step + it) % BLOCKS for it in range(swapped)])
                    norms.append(float(accelerator.clip_grad_norm_(params, 0.1)))
                    for param in params if moves_gradients else ():
                        if param.grad is not None and param.grad.device != param.device:
                            param.grad = param.grad.to(param.device, non_blocking=False)
                optimizer.step()
                optimizer.zero_grad(set_to_none=True)
        if step == 2 and save:
            accelerator.save_state(save)
    if path.lower().endswith("schedulefree"):
        optimizer.eval()
    return torch.cat([it.detach().cpu().ravel() for it in params]) - start, norms


def assert_close(run, reference, error):
    assert (run[0] - reference[0]).norm() <= error * reference[0].norm()
    assert run[1] == pytest.approx(reference[1], rel=error, abs=0) and min(run[1]) > 0.1


def test_the_manuals_lines_train_as_the_optimizers_that_they_replace(root):
    page = (root / "docs" / "tools.md").read_text()
    lines = re.findall(r"--optimizer_type (\S+) --optimizer_args (.*)", page)
    assert len(lines) == 3
    for path, arguments in lines:
        is_schedule_free = path.endswith("ScheduleFree")
        reference = "schedulefree.AdamWScheduleFree" if is_schedule_free else "torch.optim.AdamW"
        assert_close(train(path, " ".join(shlex.split(arguments))), train(reference), 0.1)


@pytest.mark.second_device
@pytest.mark.parametrize("moves_gradients", [False, True])
@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("offload='cpu'", 1e-4),
        ("offload='cpu' gradients='fp32'", 1e-4),
        ("offload='cpu' state='int8'", 0.05),
        (STORED, 0.1),
    ],
)
def test_swapped_blocks_train_as_resident_ones_do(arguments, error, moves_gradients):
    run = train("slimstep.optim.AdamW", arguments, SWAPPED, moves_gradients, cpu=False)
    assert_close(run, train("torch.optim.AdamW", cpu=False), error)


@pytest.mark.second_device
def test_swapped_blocks_train_schedule_free():
    run = train("slimstep.optim.AdamWScheduleFree", "offload='cpu'", SWAPPED, cpu=False)
    assert_close(run, train("schedulefree.AdamWScheduleFree", cpu=False), 1e-4)


@pytest.mark.second_device
def test_swapped_blocks_resume(tmp_path):
    whole, norms = train("slimstep.optim.AdamW", STORED, SWAPPED, save=tmp_path, cpu=False)
    resumed = train("slimstep.optim.AdamW", STORED, SWAPPED, resume=tmp_path, cpu=False)
    assert_close(resumed, (whole, norms[3:]), 0)
