"""`slimstep estimate`, against the peak that training takes on the second device."""

import peak_memory
import pytest
import torch
import transformers
from estimates import LLAMA, estimate, way, write_json

pytestmark = pytest.mark.second_device

CONFIGS = {
    "llama": LLAMA,
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "vocab_size": 500,
        "n_embd": 128, "n_layer": 2, "n_head": 4,
    },
    "t5": {
        "architectures": ["T5ForConditionalGeneration"], "model_type": "t5", "vocab_size": 500,
        "d_model": 128, "d_ff": 256, "d_kv": 32, "num_layers": 2, "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "mixtral": LLAMA | {
        "architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "vocab_size": 500,
        "num_local_experts": 4,
    },
}  # fmt: skip


def compare(folder, name, options, length, micro_batches=2, checkpointing=True):
    """The estimate of the peak, over that of the second step's forward and backward passes."""
    write_json(folder / "config.json", CONFIGS[name])
    flags = ["--batch", 2, "--length", length, "--micro-batches", micro_batches]
    flags += ["--dtype", "float32"] + ["--no-checkpointing"] * (not checkpointing)
    expected = way(estimate(folder, *flags), **options)["device"]
    before = peak_memory.live_bytes()
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = getattr(transformers, config.architectures[0])(config)
    if checkpointing:
        model.activation_checkpointing_enable()
    optimizer = peak_memory.prepare(model, **options)
    tokens = torch.randint(3, 500, (1 + micro_batches, 2, length))
    return expected / (peak_memory.train(model, optimizer, tokens)["passes"] - before)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("micro_batches", "checkpointing"), [(2, True), (1, False)])
def test_each_architectures_peak(tmp_path, name, micro_batches, checkpointing):
    options = {"optimizer": "torch.optim.AdamW"}
    ratio = compare(tmp_path, name, options, 128, micro_batches, checkpointing)
    assert ratio == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    "options",
    [{}, {"offload": "cpu"}, {"stream": True}],
    ids=["store", "offloaded", "streamed"],
)
def test_each_ways_peak(tmp_path, options):
    # This device has no fused kernel. So many tokens keep the portable path's scratch below the peak.
    options = {"optimizer": "AdamW8bit", "gradients": "int8", **options}
    assert compare(tmp_path, "llama", options, 384) == pytest.approx(1, abs=0.06)
