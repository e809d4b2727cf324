"""Lightning, Accelerate and Hydra with `gradients=`, and no line changed but the optimizer's."""

import functools
import gc
import sys
import weakref

import diffusers
import hydra.utils
import lightning
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from diffusers.optimization import get_cosine_schedule_with_warmup
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner

import slimstep.optim as so
from slimstep.optim.hooks.placeholder import Placeholder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:::lightning")]

#: A large `eps` makes the step depend on the gradient's size, and so on clipping and unscaling.
TORCH = functools.partial(torch.optim.AdamW, eps=1e-2)
STORED = functools.partial(so.AdamW, eps=1e-2, gradients="fp32")


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def assert_trains_as_torchs(run, error=1e-3):
    """`run` takes the optimizer's class, and returns how far the weights have moved."""
    ours, theirs = run(STORED), run(TORCH)
    assert theirs.any() and (ours - theirs).norm() <= error * theirs.norm()


def lightning_module(make_optimizer):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.lr = torch.nn.Linear(80, 80), 1e-2
            self.start = weights(self)

        def train_dataloader(self):
            return torch.utils.data.DataLoader(torch.arange(1920.0).sin().view(24, 80), 2)

        def training_step(self, x, _):
            return (self.layer(x) - x).float().square().sum()

        def on_before_optimizer_step(self, optimizer):
            self.log_dict(lightning.pytorch.utilities.grad_norm(self, 2))
            is_stored = isinstance(self.layer.weight.grad, Placeholder)
            assert is_stored == (make_optimizer is STORED)

        def configure_optimizers(self):
            return make_optimizer(self.parameters(), lr=self.lr)

    return Module()


def lightning_trainer(**arguments):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    usual = {"max_epochs": 1, "accumulate_grad_batches": 3, "gradient_clip_val": 0.5}
    return lightning.Trainer(enable_model_summary=False, **quiet, **usual | arguments)


def fit(make_optimizer, fits=1, **arguments):
    module = lightning_module(make_optimizer)
    for _ in range(fits):
        lightning_trainer(**arguments).fit(module)
        module.lr /= 3
    return weights(module) - module.start


@pytest.mark.parametrize(
    "arguments",
    [
        {"fits": 2},
        {"gradient_clip_algorithm": "value", "gradient_clip_val": 0.01},
        {"precision": "bf16-mixed"},
    ],
    ids=str,
)
def test_lightning(arguments):
    assert_trains_as_torchs(functools.partial(fit, accelerator="cpu", **arguments))


def test_lightning_with_a_loss_scale_that_overflows_at_first():
    def run(make_optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-17)
        plugin = MixedPrecision("16-mixed", "cpu", scaler)
        moved = fit(make_optimizer, accelerator="cpu", plugins=plugin)
        assert scaler.get_scale() == 2.0**7
        return moved

    assert_trains_as_torchs(run)


@pytest.mark.second_device
def test_lightning_fits_twice_on_the_second_device():
    from second_device import lightning_arguments

    def run(make_optimizer):
        module = lightning_module(make_optimizer)
        for _ in range(2):
            lightning_trainer(**lightning_arguments()).fit(module)
        return weights(module) - module.start

    assert_trains_as_torchs(run)


def test_lightning_finds_a_learning_rate_and_then_trains(tmp_path):
    def run(make_optimizer):
        module = lightning_module(make_optimizer)
        trainer = lightning_trainer(accelerator="cpu", default_root_dir=tmp_path, max_epochs=4)
        Tuner(trainer).lr_find(module, max_lr=0.1, num_training=14, early_stop_threshold=None)
        assert module.lr != 1e-2
        trainer.fit(module)
        return weights(module) - module.start

    assert_trains_as_torchs(run)


def test_lightning_frees_a_fitted_module():
    lightning_trainer(accelerator="cpu").fit(module := lightning_module(STORED))
    reference = weakref.ref(module.layer.weight)
    del module
    gc.collect()
    assert reference() is None


def test_lightning_cli_has_the_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    arguments = [
        "fit", "--optimizer=slimstep.optim.AdamW", "--optimizer.gradients=int8",
        "--trainer.gradient_clip_val=1", "--trainer.max_steps=2", "--trainer.accelerator=cpu",
        "--trainer.enable_checkpointing=false", "--trainer.logger=false",
    ]  # fmt: skip
    with pytest.warns(UserWarning, match="will be overridden"):
        cli = LightningCLI(type(lightning_module(STORED)), None, None, args=arguments)
    (optimizer,) = cli.trainer.optimizers
    assert (optimizer.gradients, optimizer.step_count) == ("int8", 2)


def test_hydra_has_the_option():
    config = {"_target_": "slimstep.optim.SGD", "lr": 1.0, "gradients": "int8", "offload": "cpu"}
    param = torch.nn.Parameter(torch.zeros(5000))
    optimizer = hydra.utils.instantiate(config, params=iter([param]))
    param.sum().backward(), optimizer.step()
    assert isinstance(param.grad, Placeholder) and optimizer.estimate_memory().gradients == 0
    assert param.mean().item() == pytest.approx(-1, rel=0.01)


def train_diffusion_model(make_optimizer, scaled):
    """The loop of diffusers' training scripts."""
    accelerator = Accelerator(gradient_accumulation_steps=2)
    if scaled:  # Accelerate makes a scaler itself only for a GPU.
        accelerator.scaler = torch.amp.GradScaler(accelerator.device.type)
        accelerator.native_amp, accelerator.state._mixed_precision = True, "fp16"
    torch.manual_seed(0)
    model = diffusers.UNet2DModel(
        4, 1, 1, down_block_types=["AttnDownBlock2D"], up_block_types=["UpBlock2D"],
        block_out_channels=[24], layers_per_block=1, norm_num_groups=2, mid_block_type=None,
    )  # fmt: skip
    start, noising = weights(model), diffusers.DDPMScheduler(10)
    optimizer = make_optimizer(model.parameters(), lr=1e-2)
    schedule = get_cosine_schedule_with_warmup(optimizer, 1, 4)
    loader = torch.utils.data.DataLoader(torch.randn(12, 1, 4, 4), 2)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    for images in loader:
        noise, times = torch.randn(images.shape).to(images), torch.randint(10, (2,))
        with accelerator.accumulate(model):
            guess = model(noising.add_noise(images, noise, times), times.to(images.device)).sample
            accelerator.backward(torch.nn.functional.mse_loss(guess, noise))
            assert isinstance(model.conv_in.weight.grad, Placeholder) == (make_optimizer is STORED)
            if accelerator.sync_gradients:
                assert accelerator.clip_grad_norm_(model.parameters(), 0.1) > 0.1
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return weights(model) - start


@pytest.fixture
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True), GradientState._reset_state()


@pytest.mark.usefixtures("fresh_accelerate")
@pytest.mark.parametrize(
    "scaled", [False, True, pytest.param(False, marks=pytest.mark.second_device)]
)
def test_accelerate_trains_a_diffusion_model(scaled):
    assert_trains_as_torchs(functools.partial(train_diffusion_model, scaled=scaled), 0.01)
