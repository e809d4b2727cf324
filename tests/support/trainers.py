"""Tiny Hugging Face trainers, and how to compare their runs."""

import pytest
import torch
import transformers

from slimstep.integrations.transformers import configure

ROWS = torch.randint(3, 97, (48, 8), generator=torch.Generator().manual_seed(0))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
#: Every step clips, and eps is large enough for the size of the gradients to matter.
ARGUMENTS = {
    "max_steps": 4, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2,
    "learning_rate": 1e-2, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-3,
    "weight_decay": 0.5, "max_grad_norm": 0.5, "warmup_steps": 1, "optim": "adamw_torch",
    "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "report_to": [],
    "disable_tqdm": True,
}  # fmt: skip
SAVING = {"save_strategy": "steps", "save_steps": 2}


def llama(layers=1):
    """It has tied embeddings, biases, norms, dropout and a frozen matrix."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=97, hidden_size=64, intermediate_size=128, num_hidden_layers=layers,
        num_attention_heads=2, attention_bias=True, attention_dropout=0.1, tie_word_embeddings=True,
    )  # fmt: skip
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[0].self_attn.k_proj.weight.requires_grad_(False)
    return model


def tokenizer():
    """Each number below 97 is a word."""
    import tokenizers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({str(it): it for it in range(97)}, "0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="1", eos_token="2"
    )


def make_trainer(folder, model=None, cls=transformers.Trainer, given=None, **arguments):
    """`given` is for the trainer. An argument of None keeps its default."""
    arguments = {name: it for name, it in (ARGUMENTS | arguments).items() if it is not None}
    given = {"args": transformers.TrainingArguments(folder, **arguments)} | (given or {})
    if model is None and "model_init" not in given:
        model = llama()
    return cls(model, train_dataset=DATA, **given)


def train(trainer, name=None, resume=None, **options):
    if name:
        configure(trainer, name, **options)
    trainer.train(resume and str(resume))
    return trainer


def weights(model):
    parts = (it.full_tensor() if hasattr(it, "full_tensor") else it for it in model.parameters())
    return torch.cat([it.detach().cpu().float().ravel() for it in parts])


def logged(trainer, key="grad_norm"):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_same_run(trainer, reference, error=1e-4, start=None):
    """The weights have moved alike, to this relative error, and the same norms were logged."""
    got, expected = weights(trainer.model), weights(reference.model)
    moved = (expected - (weights(llama()) if start is None else start)).norm()
    assert moved > 0 and (got - expected).norm() <= error * moved, (got - expected).norm() / moved
    assert logged(trainer) == pytest.approx(logged(reference), rel=error, abs=0, nan_ok=True)
    assert len(logged(trainer)) == trainer.state.global_step
