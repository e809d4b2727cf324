"""DeepSpeed's own ZeRO, on its CPU accelerator. `make test-deepspeed` installs it and runs these."""

import os

import pytest
import torch
import torch.distributed as dist
from ranks import Model, assert_near, ranks, train
from test_flat_slices import SHAPES, WHOLE

import slimstep.optim as slim

pytestmark = ranks(2)


def engine(stage, cls, **options):
    rank = str(dist.get_rank())
    os.environ.update(DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    model = Model(SHAPES)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = cls(model.parameters(), 0.1, **options)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def advance(engine, seeds):
    """How far each whole parameter moved."""
    import deepspeed

    def weights():
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            return [p.detach().clone() for p in engine.parameters()]

    before = weights()
    for seed in seeds:
        engine.backward(engine(seed))
        engine.step()
    return [after - start for after, start in zip(weights(), before)]


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_it_steps_like_torch_and_resumes_to_the_bit(stage):
    first, resumed = (engine(stage, slim.AdamW8bit, min_size=100) for _ in "ab")
    reference = torch.optim.AdamW((plain := Model(SHAPES)).parameters(), 0.1)
    assert_near(advance(first, range(3)), train(plain, reference, range(3)), 0.02)
    first.save_checkpoint(f"deepspeed-{stage}")
    resumed.load_checkpoint(f"deepspeed-{stage}")
    assert_near(advance(resumed, [7, 8]), advance(first, [7, 8]), 0)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_what_needs_more_than_a_slice_is_refused(stage):
    for cls, options, words in WHOLE[:-1]:  # Muon refuses the model's vectors at once.
        with pytest.raises(ValueError, match=f"(?=.*DeepSpeed).*{words}"):
            advance(engine(stage, cls, **options), [0])
