"""Hugging Face Trainer, Accelerate, Lightning and Hydra."""

import io
import sys

import pytest
import torch

import slimstep.optim as slim

pytestmark = pytest.mark.slow


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def test_trainer_with_accumulation_resumes_exactly(tmp_path):
    import transformers

    data = [{"input_ids": row, "labels": row} for row in torch.arange(320).view(40, 8) % 97]

    def run(**resume):
        torch.manual_seed(0)
        config = transformers.GPT2Config(
            vocab_size=97, n_positions=8, n_embd=64, n_layer=1, n_head=2
        )
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=6, save_steps=3, per_device_train_batch_size=2,
            gradient_accumulation_steps=2, learning_rate=1e-2, use_cpu=True, report_to=[],
        )  # fmt: skip
        model = transformers.GPT2LMHeadModel(config)
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=data,
            optimizer_cls_and_kwargs=(slim.AdamW8bit, {"lr": 1e-2}),
        )
        loss = trainer.train(**resume).training_loss
        optimizer = trainer.optimizer.optimizer
        assert optimizer.step_count == 6 and optimizer.memory_savings_vs_fp32() > 0.7
        return weights(model), loss

    (whole, early), (resumed, late) = (
        run(),
        run(resume_from_checkpoint=str(tmp_path / "checkpoint-3")),
    )
    assert torch.equal(whole, resumed) and late < early


def test_accelerate_sees_a_skipped_step_and_resumes(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")  # It makes one itself only for a GPU.
    model = torch.nn.Linear(80, 80)
    model, optimizer = accelerator.prepare(model, slim.AdamW8bit(model.parameters()))

    def step(value):
        optimizer.zero_grad()
        accelerator.backward(model(torch.full((80,), value)).square().mean())
        optimizer.step()
        return optimizer.step_was_skipped, weights(model)

    skipped, first = step(1.0)
    assert not skipped
    skipped, same = step(torch.inf)
    assert skipped and torch.equal(first, same)
    accelerator.save_state(tmp_path)
    _, expected = step(2.0)
    accelerator.load_state(tmp_path)
    assert torch.equal(step(2.0)[1], expected)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_resumes_exactly(tmp_path):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(80, 80)

        def training_step(self, x, _):
            return (self.layer(x) - x).square().mean()

        def configure_optimizers(self):
            optimizer = slim.AdamW8bit(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def run(epochs, start=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, module = (
            lightning.Trainer(max_epochs=epochs, accelerator="cpu", gradient_clip_val=1.0, **quiet),
            Module(),
        )
        trainer.fit(
            module,
            torch.utils.data.DataLoader(torch.arange(960.0).sin().view(12, 80), 4),
            ckpt_path=start,
        )
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return weights(module)

    assert not torch.equal(run(1), whole := run(2))
    assert torch.equal(run(2, tmp_path / "1.ckpt"), whole)


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_cli_trains_and_takes_its_own_config_back(tmp_path, monkeypatch):
    from lightning import LightningModule
    from lightning.pytorch.cli import LightningCLI

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(80, 80))

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.ones(3))

        def training_step(self, *_):
            return self.weight.sum()

    def fit(*arguments):
        cli = LightningCLI(Module, seed_everything_default=False, args=["fit", *arguments])
        (optimizer,) = cli.trainer.optimizers
        assert type(optimizer) is slim.AdamW8bit and optimizer.memory_savings_vs_fp32() > 0.7
        assert (optimizer.step_count, optimizer.max_grad_norm) == (3, 2.0)
        assert optimizer.param_groups[0]["betas"] == (0.8, 0.9)
        # Under a constant gradient, each of Adam's steps is the learning rate.
        assert (1 - weights(cli.model)).mean() == pytest.approx(3e-4, rel=0.02)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    fit(
        "--optimizer=slimstep.optim.AdamW8bit", "--optimizer.lr=1e-4", "--optimizer.weight_decay=0",
        "--optimizer.betas=[0.8,0.9]", "--optimizer.max_grad_norm=2", "--trainer.max_epochs=1",
        "--trainer.accelerator=cpu", "--trainer.enable_checkpointing=false",
    )  # fmt: skip
    fit("--config=lightning_logs/version_0/config.yaml")


@pytest.mark.parametrize("partial", [False, True])
def test_hydra_instantiates_what_trains_as_torchs(partial):
    import hydra.utils
    import omegaconf

    def run(target):
        config = omegaconf.OmegaConf.create(
            f"{{_target_: {target}, _partial_: {partial}, lr: 1e-2, betas: [0.5, 0.6], eps: 1e-3}}"
        )
        torch.manual_seed(0)
        model = torch.nn.Linear(80, 80)
        if partial:
            optimizer = hydra.utils.instantiate(config)(model.parameters())
        else:
            optimizer = hydra.utils.instantiate(config, params=model.parameters())
        for x in torch.randn(3, 80):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
        return weights(model), optimizer

    (got, optimizer), (expected, _) = run("slimstep.optim.AdamW"), run("torch.optim.AdamW")
    assert type(optimizer) is slim.AdamW and torch.allclose(got, expected, atol=1e-6)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    assert tuple(torch.load(file, weights_only=True)["param_groups"][0]["betas"]) == (0.5, 0.6)


def test_hydra_gives_muon_adamw_the_names_that_it_picks_by():
    import hydra.utils
    from trainers import llama

    def picks(optimizer):
        return {name: it["rule"] for it in optimizer.param_groups for name in it["param_names"]}

    model, config = llama(2), {"_target_": "slimstep.optim.MuonAdamW", "lr": 1e-2}
    named = picks(hydra.utils.instantiate(config, params=model.named_parameters()))
    assert named == picks(slim.MuonAdamW(model)) and {*named.values()} == {"muon", "adamw"}
