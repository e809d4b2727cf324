"""`Trainer` under DDP and FSDP2, on two gloo ranks. The arguments name scenarios, in order."""

import faulthandler
import functools
import gc
import multiprocessing
import os
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin, PartialState
from accelerate.state import AcceleratorState
from trainers import DATA, SAVING, assert_same_run, llama, make_trainer, train, weights

from slimstep.integrations.transformers import configure
from slimstep.optim.hooks.placeholder import Placeholder

SMALL = {"gradients": "int8", "offload": "cpu"}


class ShardedTrainer(transformers.Trainer):
    """Accelerate turns FSDP on only for accelerators, so this sets what it would have."""

    state_dict_type = "SHARDED_STATE_DICT"

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        state, self.is_fsdp_enabled = self.accelerator.state, True
        state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
        state.fsdp_plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            state_dict_type=self.state_dict_type,
            cpu_ram_efficient_loading=False,
        )


def ddp():
    def make(**arguments):
        return make_trainer("ddp", ddp_find_unused_parameters=False, **arguments)

    trainer = train(make(**SAVING), "AdamW")
    assert type(trainer.model_wrapped) is torch.nn.parallel.DistributedDataParallel
    assert_same_run(trainer, train(make()))
    assert_same_run(train(make(), "AdamW", "ddp/checkpoint-2"), trainer, 0)
    dist.broadcast(first := weights(trainer.model), 0)
    assert torch.equal(first, weights(trainer.model))
    with pytest.raises(ValueError, match="DDP"):
        configure(make(), "AdamW8bit", gradients="int8")


def sharded(folder, model=None, **arguments):
    return make_trainer(folder, model, ShardedTrainer, **arguments)


@functools.cache
def torchs_run(kind):
    ShardedTrainer.state_dict_type = kind
    return train(sharded(f"torch{kind}", **SAVING))


def fsdp2():
    class Probe(transformers.TrainerCallback):
        def on_substep_end(self, *_, model, **__):
            kept.append(isinstance(model.lm_head.weight.grad.to_local(), Placeholder))

    reference, kept = torchs_run("SHARDED_STATE_DICT"), []
    assert reference.model.lm_head.weight.to_local().shape[0] < 97
    stored = train(sharded("ours", given={"callbacks": [Probe]}), "AdamW", gradients="fp32")
    assert_same_run(stored, reference)
    assert kept == [True] * 4  # Each micro-batch was reduced into the store.


def fsdp2_evaluates_schedule_free():
    def run(**arguments):
        model = llama()
        model.model.layers[0].self_attn.attention_dropout = 0.0  # Evaluation draws a seed.
        trainer = sharded("ours", model, given={"eval_dataset": DATA[:4]}, **arguments)
        return train(trainer, "ScheduleFreeAdamW")

    assert_same_run(run(eval_strategy="steps", eval_steps=3), run())


def fsdp2_resumes(kind):
    ShardedTrainer.state_dict_type = kind
    whole = train(sharded(kind, llama().bfloat16(), **SAVING), "AdamW8bit", **SMALL)
    dist.barrier()
    resumed = train(sharded(kind, llama().bfloat16()), "AdamW8bit", f"{kind}/checkpoint-2", **SMALL)
    assert_same_run(resumed, whole, 0)


def fsdp2_resumes_from_torch(kind):
    ShardedTrainer.state_dict_type, reference = kind, torchs_run(kind)
    dist.barrier()
    assert_same_run(train(sharded("ours"), "AdamW", f"torch{kind}/checkpoint-2"), reference)


def run(rank):
    faulthandler.dump_traceback_later(600, exit=True)  # Ranks that disagree wait forever.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    for scenario in sys.argv[1:]:
        name, *arguments = scenario.split(":")
        globals()[name](*arguments)
        print(f"passed {scenario}.", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    gc.collect = lambda: 0  # Accelerate collects at each start, which takes longer than the run.
    # The ranks are forked after a first run, so that they share its imports and kernels.
    train(make_trainer("first", llama().bfloat16(), max_steps=1, **SAVING), "AdamW8bit", **SMALL)
    train(make_trainer("first", max_steps=1), "AdamW")
    AcceleratorState._reset_state(True)
    ranks = [multiprocessing.get_context("fork").Process(target=run, args=[it]) for it in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    raise SystemExit(any(it.exitcode for it in ranks))
