"""`slimstep run`, against the same programs with `configure`, and under the real launchers."""

import json
import sys
import textwrap

import pytest
import safetensors.torch
import torch
import transformers
from trainers import ROWS, assert_same_run, llama, make_trainer, tokenizer, train, weights

import slimstep.optim as slim
from slimstep.cli import main

pytestmark = pytest.mark.slow
PRELUDE = """\
import sys, torch, transformers
from trainers import DATA, llama, make_trainer
from slimstep.integrations.transformers import configure
"""
TRAINS = "trainer = make_trainer('out', max_steps=1)\ntrainer.train()\n"
TRL_CONFIG = """\
model_name_or_path: model
dataset_name: data
output_dir: out
max_steps: 2
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 0.01
bf16: false
report_to: none
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a program in this process, and returns its variables."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])

    def run(source, *options, after=(), optimizer="AdamW8bit"):
        (tmp_path / "program.py").write_text(PRELUDE + textwrap.dedent(source))
        assert main(["run", "--optimizer", optimizer, *options, "program.py", *after]) == 0
        return vars(sys.modules["__main__"])

    before = dict(vars(transformers.Trainer)), list(sys.meta_path[:1])
    yield run
    assert (dict(vars(transformers.Trainer)), sys.meta_path[:1]) == before


@pytest.fixture
def trl_files(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    llama(2).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "data").mkdir()
    rows = (json.dumps({"text": " ".join(map(str, row))}) for row in ROWS.tolist())
    (tmp_path / "data" / "train.jsonl").write_text("\n".join(rows))
    (tmp_path / "run.yaml").write_text(TRL_CONFIG)


@pytest.fixture
def device_maps(monkeypatch):
    """What TRL asks for as it loads. Neither "auto" nor the hub's kernels know the second device."""

    def spy(*args, **kwargs):
        asked.append(kwargs["device_map"])
        return load(*args, **kwargs | {"device_map": None, "use_kernels": False})

    load, asked = transformers.LlamaForCausalLM.from_pretrained, []
    monkeypatch.setattr(transformers.LlamaForCausalLM, "from_pretrained", spy)
    monkeypatch.setattr("transformers.training_args.is_torch_bf16_gpu_available", lambda: True)
    return asked


def assert_fails(capsys, message, function, *args, **kwargs):
    with pytest.raises(SystemExit) as exit:
        function(*args, **kwargs)
    assert exit.value.code == 2 and message in capsys.readouterr().err


def test_each_trainer_trains_as_with_configure(run, tmp_path, capsys):
    source = """
        class Subclass(transformers.Trainer):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)
                self.args.learning_rate = 0.02

            def train(self):
                return super().train()

        make_trainer("out", llama().requires_grad_(False)).evaluate(DATA[:2])
        (first := make_trainer("out", cls=Subclass)).train()
        (second := make_trainer("out", learning_rate=0.02)).train()
    """
    options = "--gradients", "int8", "--offload", "cpu", "--option", "amsgrad=True"
    program = run(source, *options)
    assert [it for it in capsys.readouterr().err.splitlines() if "slimstep" in it] == [
        f"slimstep: {name} trains with AdamW8bit(gradients='int8', offload='cpu', amsgrad=True)"
        for name in ("Subclass", "Trainer")
    ]
    reference = make_trainer(tmp_path, learning_rate=0.02)
    train(reference, "AdamW8bit", gradients="int8", offload="cpu", amsgrad=True)
    assert_same_run(program["first"], reference, 0)
    assert_same_run(program["second"], reference, 0)


def test_the_program_sees_what_it_would_under_python(run, tmp_path):
    after = ["--optimizer", "sgd", "-m", "--o", "--", "--stream", "-h", "a b", ""]
    program = run(TRAINS + "seen = sys.argv[:], sys.path[0], __name__, __file__", after=after)
    path = tmp_path.resolve()
    assert program["seen"] == (
        ["program.py", *after],
        str(path),
        "__main__",
        str(path / "program.py"),
    )


@pytest.mark.parametrize(
    "error", ["SystemExit(3)", "SystemExit('why')", "KeyboardInterrupt()", "ValueError('own')"]
)
def test_the_programs_end_passes_through(run, error):
    with pytest.raises(BaseException) as raised:
        run(f"raise {error}")
    assert repr(raised.value) == error


@pytest.mark.parametrize("source", ["", "sys.exit(0)", "make_trainer('out').evaluate(DATA[:2])"])
def test_a_program_that_trains_no_trainer_fails(run, capsys, source):
    assert_fails(capsys, "no Hugging Face Trainer had trained", run, source)


@pytest.mark.parametrize(
    ("given", "later", "message"),
    [
        ("optimizers=(sgd, None)", "", "an optimizer of its own"),
        ("optimizer_cls_and_kwargs=(torch.optim.SGD, {})", "", "an optimizer of its own"),
        ("", "trainer.optimizer_cls_and_kwargs = torch.optim.SGD, {}", "an optimizer of its own"),
        ("", "configure(trainer, 'AdamW')", "an optimizer of its own"),
        ("", "trainer.optimizer = sgd", "has been given another optimizer"),
    ],
)
def test_a_program_with_its_own_optimizer_fails_before_a_step(run, given, later, message):
    source = f"""
        sgd = torch.optim.SGD((model := llama()).parameters())
        trainer = make_trainer("out", model, given=dict({given}))
        {later}
        trainer.train()
    """
    with pytest.raises((ValueError, RuntimeError), match=message):
        run(source)
    assert weights(sys.modules["__main__"].model).equal(weights(llama()))


def test_options_are_literals_words_or_paths(run, tmp_path):
    texts = (
        "betas=(0.8, 0.9)",
        "state=int8",
        "nonfinite='skip'",
        f"offload_dir={tmp_path}",
        "seed=3",
    )
    options = [word for text in texts for word in ("--option", text)]
    program = run(TRAINS + "sys.exit()", "--offload=disk", *options, optimizer="AdamW")
    optimizer = program["trainer"].optimizer.optimizer
    assert (type(optimizer), optimizer.nonfinite, optimizer.seed) == (slim.AdamW, "skip", 3)
    assert optimizer.memory_savings_vs_fp32() > 0.5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--option", "lr=open('made', 'w')"], "must be a Python literal"),
        (["--option", "betas=(0.9,"], "must be a Python literal"),
        (["--option", "lr=" + "(" * 4000 + ")" * 4000], "must be a Python literal"),
        (["--option", "lr=" + "1" * 20_000], "at most 10,000"),
        (["--option", "lr"], "expected KEY=VALUE"),
        (["--option", "=1"], "expected KEY=VALUE"),
        (["--offload=cpu", "--option", "offload=disk"], "offload is given twice"),
        (["--optimizer=adamw_8bit"], "unknown optimizer 'adamw_8bit'"),
        (["absent.py"], "no script named 'absent.py'"),
        (["-m", "absent.module"], "no module named 'absent.module'"),
    ],
)
def test_a_bad_command_line_is_refused(run, capsys, tmp_path, options, message):
    assert_fails(capsys, message, run, "open('made', 'w')", *options)
    assert not (tmp_path / "made").exists()


def test_a_command_line_with_no_program_is_refused(run, capsys):
    assert_fails(capsys, "expected a script", main, ["run", "--optimizer", "AdamW"])


@pytest.mark.parametrize("option", ["amsgrad=false", "ofload=cpu", "gradients=int4"])
def test_a_bad_option_is_refused_before_a_step(run, option):
    with pytest.raises((TypeError, ValueError), match=option.partition("=")[0][:4] + "|int4"):
        run(TRAINS, "--option", option)
    assert sys.modules["__main__"].trainer.state.global_step == 0


def saved_weights(folder):
    tensors = safetensors.torch.load_file(f"{folder}/model.safetensors")
    return torch.cat([tensors[name].ravel() for name in sorted(tensors)])


def sft(*options):
    """Runs TRL's own script, and returns the weights that it saved."""
    program = ["-m", "trl.scripts.sft", "--config", "run.yaml"]
    assert main(["run", "--optimizer", "AdamW8bit", "--gradients", "int8", *options, *program]) == 0
    return saved_weights("out")


@pytest.mark.second_device
def test_trls_script_trains_a_streamed_model_that_it_loads_on_the_host(
    run, trl_files, device_maps, capsys
):
    resident, streamed = sft(), sft("--stream")
    start = saved_weights("model")
    assert (
        device_maps == ["auto", None] and "streaming its model to second" in capsys.readouterr().err
    )
    assert (streamed - resident).norm() < 0.05 * (resident - start).norm()


@pytest.mark.second_device
@pytest.mark.parametrize(
    "making",
    [
        "make_trainer('out', use_cpu=False)",
        "make_trainer('out', given={'model_init': lambda: llama()}, use_cpu=False)",
        "Subclass('model', train_dataset=rows)",
        "Subclass(model='model', args=transformers.TrainingArguments(max_steps=1), train_dataset=rows)",
    ],
)
def test_a_streamed_model_never_goes_to_the_device_whole(run, trl_files, device_maps, making):
    source = f"""
        import datasets, second_device, trl

        class Subclass(trl.SFTTrainer):
            def __init__(self, *args, **kwargs):
                super().__init__(*args, **kwargs)

        rows = datasets.Dataset.from_list(DATA[:2])
        second_device.reset_counts()
        trainer = {making}
        uploaded = second_device.counts().uploaded
        trainer.train()
    """
    program = run(source, "--stream")
    assert program["uploaded"] < 10_000 and "auto" not in device_maps
    assert program["trainer"].state.global_step > 0
    assert all(it.is_cpu for it in program["trainer"].model.parameters())


def test_a_model_that_cannot_fit_in_float32_is_refused_before_it_loads(run, trl_files, tmp_path):
    config = transformers.AutoConfig.from_pretrained("model")
    config.intermediate_size = 10**10
    config.save_pretrained("model")
    with pytest.raises(
        MemoryError, match=r"needs 2\d{4}\.\d GB .* saves 7680.0 GB.* --dtype bfloat16"
    ):
        sft("--stream")


def test_under_accelerate_launch_with_trl(python, trl_files, tmp_path):
    launch = "-m", "accelerate.commands.launch", "--num_processes=1", "--cpu"
    command = [
        "-m",
        "slimstep",
        "run",
        "--optimizer",
        "AdamW8bit",
        "--gradients",
        "int8",
        "-m",
        "trl.scripts.sft",
    ]
    cache = {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    output = python(*launch, *command, "--config", "run.yaml", **cache)
    assert output.count("slimstep: SFTTrainer trains with AdamW8bit(gradients='int8')\n") == 1
    saved = torch.load(tmp_path / "out" / "checkpoint-2" / "optimizer.pt")
    assert {it["format"] for it in saved["state"].values()} == {"fp32", "int8"}


def test_under_torchrun(python, tmp_path):
    source = """
        import sys
        assert "torch" not in sys.modules  # So that a script can set variables before the import.
        from trainers import make_trainer, weights
        import torch

        trainer = make_trainer("out", max_steps=2, ddp_find_unused_parameters=False)
        trainer.train()
        torch.distributed.broadcast(first := weights(trainer.model), 0)
        assert first.equal(weights(trainer.model))
        print(f"stepped {trainer.optimizer.optimizer.step_count} of {trainer.args.world_size}.")
        torch.distributed.destroy_process_group()
    """
    (tmp_path / "program.py").write_text(textwrap.dedent(source))
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    address = "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    command = ["-m", "slimstep", "run", "--optimizer", "AdamW", "program.py"]
    output = python(*launch, *address, *command, GLOO_SOCKET_IFNAME="lo")
    assert output.count("stepped 2 of 2.") == 2 and output.count("slimstep: Trainer trains") == 1
