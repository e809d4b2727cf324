"""Trainer and SFTTrainer with a streamed model, against the same with the model on the device."""

import gc

import pytest
import second_device
import torch
from trainers import (
    ARGUMENTS,
    DATA,
    ROWS,
    SAVING,
    assert_same_run,
    llama,
    make_trainer,
    tokenizer,
    train,
    weights,
)

import slimstep.optim as slim
from slimstep.integrations.transformers import configure

pytestmark = pytest.mark.second_device
LAYERS = 6


@pytest.fixture(autouse=True)
def _libraries_accept_the_device(monkeypatch):
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    monkeypatch.setattr("peft.peft_model.infer_device", lambda: "cpu")  # For safetensors.


def make_model(streams, layers=2):
    model = llama(layers)
    if streams:
        slim.stream(model, second_device.DEVICE)
    return model


def make(folder, streams, layers=2, **arguments):
    return make_trainer(folder, make_model(streams, layers), use_cpu=False, **arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("AdamW", {}, 1e-4),
        ("AdamW", {"activation_checkpointing": True, "bf16": True}, 1e-2),
        ("ScheduleFreeAdamW", {"eval_strategy": "steps", "eval_steps": 2, **SAVING}, 1e-4),
    ],
)
def test_it_trains_as_a_resident_model_does(tmp_path, name, arguments, error):
    def run(streams):
        trainer = make(tmp_path, streams, given={"eval_dataset": DATA[:2]}, **arguments)
        return train(trainer, name, gradients="fp32")

    assert_same_run(trainer := run(True), run(False), error, weights(llama(2)))
    assert all(it.is_cpu for it in trainer.model.parameters())


def test_fp16_unscales_gradients_on_the_host_with_a_scaler_on_the_device(tmp_path):
    def run(streams):
        trainer = make(tmp_path, streams, fp16=True)
        # Accelerate sets these itself only for a GPU. The first scale overflows.
        scaler = torch.amp.GradScaler(second_device.DEVICE, 2.0**22, backoff_factor=2.0**-12)
        trainer.accelerator.scaler, trainer.accelerator.native_amp = scaler, True
        train(trainer, "AdamW", gradients="fp32")
        assert trainer.optimizer.optimizer.step_count == 3
        trainer.state.log_history[0]["grad_norm"] = 0.0
        return trainer

    assert_same_run(run(True), run(False), 2e-3, weights(llama(2)))


def test_it_uses_the_store_and_resumes_to_the_bit_with_a_few_blocks_on_the_device(tmp_path):
    def run(resume=None, **options):
        gc.collect()
        start = second_device.counts().live
        second_device.reset_counts()
        trainer = make(tmp_path, True, LAYERS, activation_checkpointing=True, **SAVING)
        train(trainer, "AdamW8bit", resume, **options)
        assert second_device.counts().peak - start < weights(trainer.model).nbytes
        return trainer

    whole = run(gradients="int8")
    assert_same_run(run(tmp_path / "checkpoint-2"), whole, 0, weights(llama(LAYERS)))


@pytest.mark.parametrize("lora", [False, True])
def test_sft_trainer_trains_as_with_a_resident_model_and_resumes_to_the_bit(tmp_path, lora):
    import datasets
    import peft
    import trl

    def make(streams):
        arguments = ARGUMENTS | SAVING | {"use_cpu": False, "bf16": False, "max_grad_norm": 0.01}
        return trl.SFTTrainer(
            make_model(streams),
            trl.SFTConfig(str(tmp_path), **arguments),
            train_dataset=datasets.Dataset.from_dict({"input_ids": ROWS.tolist()}),
            processing_class=tokenizer(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM") if lora else None,
        )

    start = weights((reference := make(False)).model)
    train(reference, "AdamW", gradients="fp32")
    whole = train(make(True), "AdamW", gradients="fp32")
    assert all(it.is_cpu for it in whole.model.parameters())
    assert_same_run(whole, reference, start=start)
    resumed = train(make(True), "AdamW", tmp_path / "checkpoint-2", gradients="fp32")
    assert_same_run(resumed, whole, 0, start)


def test_what_cannot_train_a_streamed_model_is_refused(tmp_path, monkeypatch):
    trainer = make(tmp_path, False)
    slim.stream(trainer.model, "cpu")
    with pytest.raises(ValueError, match=r"streams to cpu, but .* use_cpu=True"):
        configure(trainer, "AdamW")
    trainer = make(tmp_path, True)
    for name, message in ("n_gpu", "CUDA_VISIBLE_DEVICES"), ("world_size", "CPUOffloadPolicy"):
        monkeypatch.setattr(type(trainer.args), name, 2)
        with pytest.raises(ValueError, match=message):
            configure(trainer, "AdamW")
