"""DDP, ZeRO, FSDP, tensor parallelism and sharded checkpoints, on gloo ranks over loopback.

The scenarios are functions in support/rank*.py. Each group of processes serves many of them.
"""

import functools
import json
import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow
RECIPES = ["fp32", "fp16", "int8", "int4", "mixed", "adafactor"]
#: The ranks for each way to cut a model.
WORLDS = {"whole": 2, "fsdp": 2, "columns": 2, "hsdp": 4, "fsdp+tp": 4}


@pytest.fixture(scope="module")
def run(root, tmp_path_factory):
    """Has some number of ranks call a scenario, and fails if any does. All share a folder."""
    with subprocess.Popen(
        [sys.executable, root / "tests" / "support" / "rank_server.py"],
        cwd=tmp_path_factory.mktemp("ranks"),
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        text=True,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as server:

        def run(*words):
            print(json.dumps(words), file=server.stdin, flush=True)
            if error := json.loads(server.stdout.readline()):
                pytest.fail(error, pytrace=False)

        yield run


@pytest.fixture(scope="module")
def save(run):
    """Saves a checkpoint, unless an earlier test has."""
    return functools.cache(lambda recipe, how: run(WORLDS[how], "save", recipe, how))


@pytest.mark.parametrize(
    "scenario",
    [
        "ddp_replicas_stay_equal",
        "zero_redundancy",
        "every_rank_skips",
        "what_cannot_be_sharded_is_refused",
        "muon_adamw_clips_like_the_whole",
        "matrices_are_orthogonalised_once",
        "schedule_free_switches_modes",
        "cpu_offload_policy",
        "float8_weights",
        "a_bad_full_state_dict_changes_nothing",
        "released_checkpoints_load",
        "checkpoints_of_0_2_0_go_on",
        "deepspeed_slices",
        "other_libraries_state_in_and_out",
        "offloaded_master_weights_resume",
        "host_shards_stay_on_the_host",
    ],
)
def test_on_two_ranks(run, scenario):
    run(2, scenario)


@pytest.mark.parametrize("optimizer", ["AdamW", "LAMB", "LARS"])
def test_shards_step_like_the_whole(run, optimizer):
    run(2, "shards_step_like_the_whole", optimizer)


@pytest.mark.parametrize("optimizer", ["AdamW8bit", "LAMB"])
def test_shards_step_during_backward(run, optimizer):
    run(2, "shards_step_during_backward", optimizer)


@pytest.mark.parametrize("format", ["fp32", "int8"])
def test_shards_accumulate_during_backward(run, format):
    run(2, "shards_accumulate_during_backward", format)


@pytest.mark.parametrize("placement", ["replicated", "rows", "columns"])
def test_other_placements(run, placement):
    run(2, "other_placements", placement)


@pytest.mark.parametrize("rule", ["Muon", "Adafactor", "cautious"])
@pytest.mark.parametrize("how", ["fsdp", "columns", "hsdp", "fsdp+tp"])
def test_rules_that_need_whole_tensors(run, rule, how):
    run(WORLDS[how], "rule_steps_like_the_whole", rule, how)


@pytest.mark.parametrize(
    ("recipe", "saved", "loaded", "world"),
    [
        *((recipe, "fsdp", "fsdp", world) for recipe in RECIPES for world in (2, 3)),
        *((recipe, "fsdp", "whole", 2) for recipe in ("fp16", "mixed", "adafactor")),
        *((recipe, "whole", "fsdp", 2) for recipe in ("int4", "mixed", "adafactor")),
        *((recipe, "columns", "columns", 2) for recipe in RECIPES[1:]),
        ("int8", "whole", "whole", 2),
        ("int8", "columns", "columns", 3),
        ("int8", "fsdp", "hsdp", 4),
        ("int8", "fsdp+tp", "fsdp+tp", 4),
        ("adafactor", "fsdp+tp", "fsdp+tp", 4),
    ],
)
def test_dcp_resumes(run, save, recipe, saved, loaded, world):
    save(recipe, saved)
    run(world, "load", "sharded", recipe, saved, loaded, (saved, WORLDS[saved]) == (loaded, world))


@pytest.mark.parametrize(
    ("recipe", "loaded"), [("int8", "fsdp"), ("mixed", "fsdp"), ("adafactor", "whole")]
)
def test_flattened_dcp_resumes(run, save, recipe, loaded):
    save(recipe, "fsdp")
    run(2, "load", "flattened", recipe, "fsdp", loaded, loaded == "fsdp")


@pytest.mark.parametrize("recipe", ["int4", "mixed", "adafactor"])
@pytest.mark.parametrize("loaded", ["whole", "fsdp", "columns"])
@pytest.mark.parametrize("saved", ["whole", "fsdp", "columns"])
def test_a_full_state_dict_resumes_anywhere(run, save, recipe, saved, loaded):
    save(recipe, saved)
    form = "full" if recipe == "int4" else "broadcast"
    run(2, "load", form, recipe, saved, loaded, saved == loaded)


@pytest.mark.parametrize("saved", ["whole", "fsdp+tp"])
def test_a_full_state_dict_resumes_on_a_grid(run, save, saved):
    save("int8", saved)
    run(4, "load", "broadcast", "int8", saved, "fsdp+tp", saved == "fsdp+tp")


@pytest.mark.parametrize(("saved", "loaded"), [("fp32", "int8"), ("int8", "fp32")])
def test_a_full_state_dict_changes_format(run, saved, loaded):
    run(2, "full_state_dict_changes_format", saved, loaded)


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("form", ["sharded", "full", "broadcast", "numbered"])
def test_torchs_state_resumes(run, name, form):
    run(2, "from_torch", name, form)


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.parametrize("scenario", ["fsdp1_steps_and_resumes", "fsdp1_refuses"])
def test_fsdp1(run, scenario, use_orig_params):
    run(2, scenario, use_orig_params)
