"""`slimstep estimate` on configs: where it finds them, what it builds, and what it advises."""

import http.server
import json
import shlex
import sys
import threading

import huggingface_hub
import pytest
import torch
from estimates import LLAMA, LLAMA_PARAMETERS, estimate, text_of, way, write_header, write_json

import slimstep.optim
from slimstep.cli import main
from slimstep.cli.estimate.ways import WAYS

pytestmark = pytest.mark.slow

UNET = {
    "_class_name": "UNet2DConditionModel", "sample_size": 8, "block_out_channels": [32],
    "down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["UpBlock2D"],
    "layers_per_block": 1, "cross_attention_dim": 16, "mid_block_type": None,
}  # fmt: skip
FLUX = {
    "_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1,
    "num_attention_heads": 1, "guidance_embeds": True,
}  # fmt: skip
#: Were it run, it would leave a file beside itself.
REPOSITORY_CODE = "import pathlib; pathlib.Path(__file__).with_name('ran').touch()"


def is_followed(result):
    return result["uncounted"] is None and result["ways"][0]["fits"]


@pytest.fixture
def llama(tmp_path):
    return write_json(tmp_path / "llama" / "config.json", LLAMA).parent


def test_each_way_to_name_a_model_gives_the_same_estimate(tmp_path, llama):
    cache = tmp_path / "models--a--b"
    write_json(cache / "snapshots" / "new" / "config.json", LLAMA)
    write_json(cache / "snapshots" / "old" / "config.json", LLAMA | {"num_hidden_layers": 1})
    (cache / "refs").mkdir()
    (cache / "refs" / "main").write_text("new")
    index = {"weight_map": {"w": "model-00001-of-00002.safetensors"}}
    index = write_json(llama / "model.safetensors.index.json", index)
    edited = tmp_path / "saved by an editor.json"
    edited.write_text(json.dumps(LLAMA, indent="\t"), "utf-16", newline="\r\n")
    expected = estimate(llama)
    assert expected["parameters"] == LLAMA_PARAMETERS and is_followed(expected)
    for name in llama / "config.json", index, cache, edited:
        assert estimate(name) == expected


def test_a_file_of_another_name_is_not_the_configs_model(llama):
    path = write_header(llama / "adapter_model.safetensors", {"a": ("F32", [8, 128])})
    assert estimate(path)["parameters"] == 1024


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that a local server offers as the hub, and the paths that were asked for."""
    root, requests = tmp_path / "hub", []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            repository, _, name = self.path.partition("/resolve/")
            folder = root / repository.lstrip("/")
            path = folder / name.partition("/")[2]
            body = path.read_bytes() if path.is_file() else b""
            self.send_response(200 if body else 404)
            self.send_header("X-Error-Code", "EntryNotFound" if folder.exists() else "RepoNotFound")
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{abs(hash(body))}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield root, requests
        server.shutdown()


def test_a_hub_name_downloads_only_the_config_and_then_works_offline(hub, monkeypatch):
    root, requests = hub
    write_json(root / "team" / "llama" / "config.json", LLAMA)
    result = estimate("team/llama")
    assert result["parameters"] == LLAMA_PARAMETERS and is_followed(result)
    assert {it.rpartition("/")[2] for it in requests if "team" in it} == {"config.json"}
    assert "No such file or directory: 'team/absent'" in text_of("team/absent", status=2)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert estimate("team/llama") == result


def test_a_model_with_code_of_its_own_is_counted_from_its_headers(hub):
    folder = hub[0] / "team" / "own"
    code = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    write_header(
        write_json(folder / "config.json", {}).with_name("model.safetensors"), {"w": ("F32", [50])}
    )
    (folder / "own.py").write_text(REPOSITORY_CODE)
    for kind in "own", "llama":
        config = {"model_type": kind, "architectures": ["OwnForCausalLM"], "auto_map": code}
        write_json(folder / "config.json", config)
        for name in folder, "team/own":
            result = estimate(name, "--budget", "1TB")
            assert result["parameters"] == 50 and "no code" in result["uncounted"]
            assert not any(it["fits"] for it in result["ways"])
    assert not (folder / "ran").exists() and not any(".py" in it for it in hub[1])


@pytest.mark.parametrize("key", ["_attn_implementation", "attn_implementation"])
def test_a_config_cannot_ask_for_a_kernel_from_the_hub(hub, llama, key):
    expected = estimate(llama)
    asking = {key: "kernels-community/flash-attn", "auto_map": {"AutoModel": "own.Model"}}
    write_json(llama / "config.json", LLAMA | asking)
    assert estimate(llama) == expected and hub[1] == []


@pytest.mark.parametrize(("component", "config"), [("unet", UNET), ("transformer", FLUX)])
def test_a_diffusers_pipeline_trains_its_denoiser(hub, component, config):
    import diffusers

    folder = hub[0] / "team" / "pipeline"
    write_json(folder / "model_index.json", {component: ["own", "Model"], "vae": ["own", "Model"]})
    write_json(folder / component / "config.json", config)
    with torch.device("meta"):
        count = getattr(diffusers, config["_class_name"]).from_config(config).num_parameters()
    result = estimate(folder if component == "unet" else "team/pipeline")
    assert result["parameters"] == count and is_followed(result) and component in result["notes"][0]


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "bert", "architectures": ["BertForSequenceClassification"]},
        {"model_type": "vit"},
        {"model_type": "whisper", "encoder_layers": 1, "decoder_layers": 1},
        # Its experts run in a loop, whose bounds are the router's values.
        {"model_type": "jetmoe", "num_local_experts": 2},
    ],
    ids=lambda it: it["model_type"],
)
def test_other_kinds_of_model_are_followed(tmp_path, config):
    assert is_followed(estimate(write_json(tmp_path / "c.json", config | {"num_hidden_layers": 1})))


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        (LLAMA | {"num_hidden_layers": 10**9}, [], "over the limit of 2,000"),
        (LLAMA | {"hidden_size": "wide"}, [], "hidden_size"),
        ({"model_type": "unheard-of"}, [], "has no model 'unheard-of'"),
        ({"_class_name": "DiffusionPipeline"}, [], "has no model 'DiffusionPipeline'"),
        ({"model_type": "vit", "num_hidden_layers": 1}, ["--length", 5], "does not apply"),
    ],
)
def test_a_config_that_cannot_be_used_is_refused(tmp_path, config, options, reason):
    assert reason in text_of(write_json(tmp_path / "config.json", config), *options, status=2)


def test_a_length_that_the_model_cannot_take_does_not_fit(tmp_path):
    path = write_json(tmp_path / "config.json", {"model_type": "gpt2", "n_layer": 1})
    result = estimate(path, "--length", 1025)
    assert "1,024 rows" in result["uncounted"] and not any(it["fits"] for it in result["ways"])


def test_without_transformers_the_files_are_counted(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install transformers" in text_of(llama, status=2)
    write_header(llama / "model.safetensors", {"w": ("F32", [50])})
    assert estimate(llama)["parameters"] == 50


def test_a_quantized_model_is_trained_in_bfloat16(llama):
    expected = estimate(llama)
    quantized = {"dtype": "float8_e4m3fn", "quantization_config": {"quant_method": "fp8"}}
    write_json(llama / "config.json", LLAMA | quantized)
    assert estimate(llama) == expected


def test_smollm2s_logits_do_not_fit_half_a_gigabyte(tmp_path):
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536}
    sizes |= {"num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3}
    path = write_json(tmp_path / "config.json", LLAMA | sizes)
    result = estimate(path, "--length", 1024, "--budget", "0.5GB")
    assert result["parameters"] == 134_515_008 and not any(it["fits"] for it in result["ways"])
    assert way(result, "AdamW8bit")["peak"]["logits"] == 12 * 1024 * 49152


def test_it_advises_the_first_way_within_both_limits(llama):
    ways = estimate(llama)["ways"]
    for limits, ending in [
        ((ways[0]["device"], 0), "AdamW8bit train.py"),
        ((ways[1]["device"] - 1, 0), "AdamW8bit --gradients int8 train.py"),
        ((ways[4]["device"], ways[5]["host"]), "AdamW4bit --gradients int8 --offload cpu train.py"),
        ((ways[4]["device"], 0), "AdamW8bit --gradients int8 --offload disk train.py"),
        ((ways[6]["device"], 10**12), "AdamW8bit --gradients int8 --stream train.py"),
    ]:
        text = text_of(llama, "--budget", limits[0], "--host", limits[1])
        assert text.splitlines()[-1].strip() == f"slimstep run --optimizer {ending}"


def test_it_says_what_to_shorten(llama):
    budget = min(it["device"] for it in estimate(llama, "--length", 512)["ways"])
    text = text_of(llama, "--batch", 2, "--no-checkpointing", "--budget", budget)
    assert "Shorten the micro-batch to 1 × 512 tokens, with activation checkpointing" in text
    assert "chunked loss" in text and "--stream" in text.splitlines()[-1]
    assert "however short" in text_of(llama, "--budget", "1KB")


@pytest.mark.parametrize("chosen", WAYS[1:], ids=str)
def test_the_lines_for_a_loop_train(chosen):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Linear(64, 64))
    names = {"slimstep": slimstep, "model": model, "device": "cpu", "lr": 0.01}
    exec("\n".join(chosen.as_python()), names)
    losses = []
    for _ in range(2):
        (loss := model(torch.ones(64)).square().mean()).backward()
        names["optimizer"].step(), names["optimizer"].zero_grad()
        losses.append(loss.item())
    assert losses[1] < losses[0] and names["optimizer"].gradients == chosen.gradients


@pytest.mark.parametrize("chosen", [it for it in WAYS[1:] if it.as_command()], ids=str)
def test_the_command_for_a_trainer_trains(chosen, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(
        "import trainers\n"
        "trainer = trainers.make_trainer('out', max_steps=1)\n"
        "trainer.train()\n"
        "optimizer = trainer.optimizer.optimizer\n"
        "print('stepped', type(optimizer).__name__, optimizer.step_count)\n"
    )
    assert main(shlex.split(chosen.as_command())[1:]) == 0
    output, errors = capsys.readouterr()
    assert f"stepped {chosen.optimizer} 1" in output and ("streaming" in errors) == chosen.stream
    assert all(f"={it!r}" in errors for it in (chosen.gradients, chosen.offload) if it)
