"""Tiny real models, and how to compare a streamed run with a resident one."""

import contextlib
import copy

import torch
import transformers
from second_device import DEVICE
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimstep.optim as so

TOKENS = torch.randint(3, 97, (2, 8), generator=torch.Generator().manual_seed(0))
SIZES = {
    "vocab_size": 97, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3,
    "num_attention_heads": 2, "num_key_value_heads": 2,
}  # fmt: skip


def llama(**sizes):
    config = transformers.LlamaConfig(**SIZES | sizes, attention_dropout=0.1)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    sizes = {"vocab_size": 97, "n_embd": 32, "n_layer": 3, "n_head": 2, "n_positions": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=2)
    return transformers.GPT2LMHeadModel(config)


def t5():
    sizes = {
        "vocab_size": 97,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 64,
        "num_layers": 2,
        "num_heads": 2,
    }
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    """Its loss has a term from inside each block, the routers' balance."""
    config = transformers.MixtralConfig(**SIZES, num_local_experts=4, output_router_logits=True)
    config._experts_implementation = "eager"
    return transformers.MixtralForCausalLM(config)


def albert():
    """One layer, called three times."""
    return transformers.AlbertForMaskedLM(transformers.AlbertConfig(**SIZES, embedding_size=16))


def lora():
    import peft

    config = peft.LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


def unet():
    import diffusers

    return diffusers.UNet2DConditionModel(
        sample_size=8, block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), cross_attention_dim=8,
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"), attention_head_dim=2,
    )  # fmt: skip


def dit():
    """Its last layer calls a part of its first block again."""
    import diffusers

    return diffusers.DiTTransformer2DModel(
        num_attention_heads=2, attention_head_dim=8, num_layers=3, sample_size=8, norm_num_groups=4,
        num_embeds_ada_norm=10,
    )  # fmt: skip


class Layer(nn.Module):
    """It has a parameter of its own, a child that it reads and never calls, and running means."""

    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width))
        self.up, self.down = nn.Linear(width, width), nn.Linear(width, width, bias=False)
        self.norm = nn.BatchNorm1d(width)

    def forward(self, x):
        return x + self.gain * nn.functional.linear(self.norm(self.up(x)).tanh(), self.down.weight)


class Stack(nn.Module):
    """Layers that run in `order`, each inside a checkpoint if `reentrant` is not None."""

    def __init__(self, width=32, depth=6, order=None, reentrant=None):
        super().__init__()
        self.order, self.reentrant = order or range(depth), reentrant
        self.embedding = nn.Embedding(97, width)
        self.layers = nn.ModuleList(Layer(width) for _ in range(depth))

    def forward(self, tokens):
        x = self.embedding(tokens.flatten())
        for layer in (self.layers[index] for index in self.order):
            is_plain = self.reentrant is None
            x = layer(x) if is_plain else checkpoint(layer, x, use_reentrant=self.reentrant)
        return nn.functional.cross_entropy(x @ self.embedding.weight.T, tokens.flatten().flip(0))


def loss_of(model, device=DEVICE):
    tokens = TOKENS.to(device)
    if isinstance(model, Stack):
        return model(tokens)
    if "2D" not in type(model).__name__:
        return model(input_ids=tokens, labels=tokens).loss
    image, times = torch.randn(2, 4, 8, 8).to(device), tokens[:, 0] % 10
    given = times if "DiT" in type(model).__name__ else torch.randn(2, 3, 8).to(device)
    return model(image, times, given).sample.square().mean()


def pair(make, resident_on=DEVICE, **options):
    """A model on the device, and an equal one that is streamed to it."""
    torch.manual_seed(0)
    model = make()
    resident = copy.deepcopy(model).to(resident_on)
    so.stream(model, DEVICE, **options)
    return resident, model


def train(
    model, optimizer=None, device=DEVICE, context=contextlib.nullcontext, steps=2, micro_batches=2
):
    """Take some steps, and return each micro-batch's loss."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1, foreach=False)
    torch.manual_seed(1)
    losses = []
    for _ in range(steps):
        for _ in range(micro_batches):
            with context():
                loss = loss_of(model, device)
            loss.backward()
            losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses


def assert_same_state(actual, expected, **tolerances):
    states = [it.state_dict() for it in (actual, expected)]
    torch.testing.assert_close(*states, check_device=False, **tolerances)


def assert_trains_alike(resident, streamed, **options):
    """By default with one micro-batch a step, as the second device is slow."""
    options = {"micro_batches": 1} | options
    expected = train(resident, **options)
    assert len(set(expected)) > 1
    torch.testing.assert_close(train(streamed, **options), expected, rtol=1e-5, atol=0)
    assert_same_state(streamed, resident)
    assert all(type(it) is nn.Parameter and it.is_cpu for it in streamed.parameters())
