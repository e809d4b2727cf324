"""The optimizers that the benchmarks compare, and where results go."""

import json
from pathlib import Path

import bitsandbytes.optim as bnb
import torch
import torchao.optim as ao

import slimstep.optim as slim

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "build" / "benchmarks"

ADAMW = {
    "float32": lambda params, **options: torch.optim.AdamW(params, fused=True, **options),
    "slimstep int8": slim.AdamW8bit,
    "slimstep int4": slim.AdamW4bit,
    "slimstep int2": slim.AdamW2bit,
    "slimstep pure bf16": lambda params, **options: slim.AdamW(params, state="bf16", **options),
    "slimstep bf16, master_bits=24": lambda params, **options: slim.AdamW(
        params, state="bf16", master_bits=24, **options
    ),
    "bitsandbytes 8-bit": bnb.AdamW8bit,
    "torchao 4-bit": ao.AdamW4bit,
}


def save(name: str, results: object) -> None:
    RESULTS.mkdir(parents=True, exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(results, indent=1))


class Trainer:
    """Steps a float32 model. For pure bf16 the weights and gradients that count are bfloat16.

    The model then only borrows the weights for its arithmetic, as many CPUs are very slow at
    bfloat16 products. Nothing survives a step in float32.
    """

    def __init__(self, model: torch.nn.Module, name: str, **options: float) -> None:
        self.model = model
        self.weights = list(model.parameters())
        self.pairs = []
        if "bf16" in name:
            self.weights = [torch.nn.Parameter(p.detach().bfloat16()) for p in self.weights]
            self.pairs = list(zip(model.parameters(), self.weights))
        self.optimizer = ADAMW[name](self.weights, **options)
        self._lend()

    def _lend(self) -> None:
        for param, weight in self.pairs:
            param.data.copy_(weight.data)

    def step(self, loss: torch.Tensor, lr: float) -> None:
        loss.backward()
        for param, weight in self.pairs:
            weight.grad = param.grad.bfloat16()
        for group in self.optimizer.param_groups:
            if isinstance(group["lr"], torch.Tensor):  # torchao insists on keeping its tensor.
                group["lr"].fill_(lr)
            else:
                group["lr"] = lr
        self.optimizer.step()
        self.model.zero_grad()
        self._lend()
