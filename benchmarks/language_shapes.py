"""Published language models' architectures, with random weights, so that nothing is downloaded."""

import torch
import transformers

_SIZES = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "vocab_size tie_word_embeddings"
)
SHAPES = {
    "TinyLlama-1.1B": ("llama", (2048, 5632, 22, 32, 4, 32000, False)),
    "Llama-3.2-1B": ("llama", (2048, 8192, 16, 32, 8, 128256, True)),
    "Qwen3-14B": ("qwen3", (5120, 17408, 40, 40, 8, 151936, False)),
    "tiny": ("llama", (64, 128, 2, 2, 2, 128, False)),
}


def meta_model(name):
    """The model in bfloat16 on the meta device, set to train with activation checkpointing."""
    kind, sizes = SHAPES[name]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES.split(), sizes)))
    config.use_cache = False
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.gradient_checkpointing_enable()
    return model.train()


def random_model(name):
    """The model on the host. Its matrices repeat one run of random numbers, which is quick."""
    torch.manual_seed(0)
    model, noise = meta_model(name).to_empty(device="cpu"), (torch.randn(999_983) / 50).bfloat16()
    model.tie_weights()
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    for param in model.parameters():
        for piece in param.detach().view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)] if param.ndim > 1 else 1)
    return model


def step(model, optimizer, batches):
    """One step over these micro-batches of tokens. Returns the last one's loss."""
    for tokens in batches:
        loss = model(tokens, labels=tokens).loss
        (loss / len(batches)).backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()
