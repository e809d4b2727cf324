"""DDP, ZeRO, FSDP2 and sharded checkpoints, on gloo ranks over loopback."""

import concurrent.futures
import functools

import pytest


@pytest.fixture
def ranks(python):
    def run(world, *names):
        launch = functools.partial(
            python, "-m", "ranks", *names, WORLD_SIZE=str(world), GLOO_SOCKET_IFNAME="lo"
        )
        with concurrent.futures.ThreadPoolExecutor(world) as pool:
            runs = [pool.submit(launch, RANK=str(rank)) for rank in range(world)]
        assert all("finished" in run.result() for run in runs)

    return run


def test_training_on_two_ranks(ranks):
    ranks(
        2, "ddp_replicas_stay_equal", "zero_redundancy", "shards_step_like_the_whole", "every_rank_skips",
        "what_cannot_be_sharded_is_refused", "other_placements", "from_torchs_sharded_state",
    )  # fmt: skip


def test_saved_on_two_ranks_and_loaded_on_two_one_and_three(ranks):
    ranks(2, "save", "load")
    ranks(1, "load")
    ranks(3, "load")
