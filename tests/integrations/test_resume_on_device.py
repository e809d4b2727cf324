"""An offloading run resumes with its state still on the host, on the strict second device."""

import accelerate
import lightning
import pytest
import second_device
import torch
from second_device import DEVICE, counts, reset_counts
from torch import nn
from trainers import SAVING, assert_same_run, make_trainer, train

import slimstep.optim as so
from slimstep.core.runtime.offload import is_offloaded
from slimstep.integrations.transformers import configure

pytestmark = pytest.mark.second_device
OPTIONS = {"offload": "cpu", "backend": "portable"}
#: The bytes of one layer's matrix, and so of each of its two float32 states.
ARRAY = 64 * 64 * 4


def layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(6)))


def step(model, optimizer):
    model(torch.ones(64, device=DEVICE)).sum().backward()
    optimizer.step(), optimizer.zero_grad()


def assert_offloaded(optimizer):
    arrays = [x for state in optimizer.state.values() for x in state.arrays.values()]
    assert arrays and all(x.is_cpu and is_offloaded(x) for x in arrays)


def assert_same_weights(model, reference):
    torch.testing.assert_close(
        *([it.cpu() for it in m.parameters()] for m in (model, reference)), rtol=0, atol=0
    )


@pytest.mark.parametrize("loads", ["before prepare", "after prepare"])
def test_accelerate(loads, tmp_path):
    accelerator, reference = accelerate.Accelerator(), layers()
    reference, first = accelerator.prepare(reference, so.AdamW(reference.parameters(), **OPTIONS))
    step(reference, first)
    accelerator.save_state(tmp_path)
    accelerator, model = accelerate.Accelerator(), layers().to(DEVICE)
    optimizer = so.AdamW(model.parameters(), **OPTIONS)
    reset_counts()
    if loads == "before prepare":
        model.load_state_dict(reference.state_dict())
        optimizer.load_state_dict(torch.load(tmp_path / "optimizer.bin"))
    model, optimizer = accelerator.prepare(model, optimizer)
    assert counts().uploaded == 0
    if loads == "after prepare":
        accelerator.load_state(tmp_path)
        assert counts().uploaded <= 6 * ARRAY  # The weights.
    assert_offloaded(optimizer)
    step(model, optimizer), step(reference, first)
    assert_same_weights(model, reference)


def test_accelerate_leaves_a_streamed_models_state_on_the_host():
    so.stream(model := layers(), DEVICE)
    step(model, optimizer := so.AdamW(model.parameters(), backend="portable"))
    reset_counts()
    accelerate.Accelerator().prepare(optimizer)
    assert counts().uploaded == 0 and len(optimizer.state) == 6


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def training_step(self, batch):
        return self.layers(batch).sum()

    def configure_optimizers(self):
        return so.AdamW(self.parameters(), **OPTIONS)

    def on_train_start(self):
        self.live, self.peak = counts().live - self.before, counts().peak - self.before
        if self.global_step:
            assert_offloaded(self.trainer.optimizers[0])


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_lightning(tmp_path):
    def fit(epochs, resume=None):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            max_epochs=epochs,
            enable_checkpointing=False,
            **quiet,
            **second_device.lightning_arguments(),
        )
        (module := Module()).before = counts().live
        reset_counts()
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(1, 64)), ckpt_path=resume)
        return trainer, module

    fit(1)[0].save_checkpoint(tmp_path / "first.ckpt")
    resumed, whole = fit(2, tmp_path / "first.ckpt")[1], fit(2)[1]
    assert resumed.live <= whole.live and resumed.peak <= whole.peak + ARRAY
    assert_same_weights(resumed, whole)


def test_trainer_on_one_of_several_processes(tmp_path, monkeypatch):
    """There Trainer itself would load the optimizer's file onto the device."""

    def make(**arguments):
        return make_trainer(tmp_path, use_cpu=False, **arguments)

    whole, resumed, uploads = train(make(**SAVING), "AdamW", **OPTIONS), make(), []

    def count_uploads(self, checkpoint):
        with monkeypatch.context() as patch:
            patch.setattr(type(self.args), "world_size", 2)
            reset_counts()
            super(type(self), self)._load_optimizer_and_scheduler(checkpoint)
        uploads.append(counts().uploaded)

    configure(resumed, "AdamW", **OPTIONS)
    resumed.__class__ = type(
        "Counting", (type(resumed),), {"_load_optimizer_and_scheduler": count_uploads}
    )
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert uploads == [0]
    assert_offloaded(resumed.optimizer)
    assert_same_run(resumed, whole, 0)
