"""A configured Trainer on the strict second device."""

import gc

import pytest
import second_device
from trainers import SAVING, assert_same_run, make_trainer, train, weights

pytestmark = pytest.mark.second_device


def on_device(folder, **arguments):
    trainer = make_trainer(folder, use_cpu=False, **arguments)
    assert trainer.model.device.type == second_device.DEVICE
    return trainer


def test_it_trains_as_with_torch(tmp_path):
    reference = train(on_device(tmp_path))
    assert_same_run(train(on_device(tmp_path), "AdamW", gradients="fp32", offload="cpu"), reference)


@pytest.mark.parametrize("options", [{}, {"gradients": "int8", "offload": "cpu"}])
def test_it_resumes_to_the_bit_in_the_memory_that_it_trained_in(tmp_path, options):
    def run(resume=None):
        gc.collect()
        start = second_device.counts().live
        second_device.reset_counts()
        trainer = train(on_device(tmp_path, **SAVING), "AdamW8bit", resume, **options)
        return weights(trainer.model), second_device.counts().peak - start

    (expected, trained_in), (got, resumed_in) = run(), run(tmp_path / "checkpoint-2")
    assert got.equal(expected) and resumed_in <= trained_in
