"""Fully fine-tune a language model that is larger than the GPU, on a text file.

python examples/stream_finetune.py Qwen/Qwen3-14B notes.txt --length 2048 --save tuned
"""

import argparse
import sys
from pathlib import Path

import torch
from text import read_text
from transformers import AutoModelForCausalLM, AutoTokenizer

import slimstep.optim

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("text", nargs="?", type=Path, help="by default, Python's reference manual")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
parser.add_argument("--offload", choices=["disk"], help="for a model larger than the host's memory")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--length", type=int, default=64, help="tokens in a micro-batch")
parser.add_argument("--micro-batches", type=int, default=2)
parser.add_argument("--save", type=Path, help="a folder for the result")
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)
ids = torch.tensor(tokenizer(read_text(options.text), verbose=False).input_ids)
if len(ids) < options.length:
    sys.exit(f"the text has {len(ids)} tokens; expected at least {options.length}")
rows = ids.unfold(0, options.length, options.length)

model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16).train()
model.gradient_checkpointing_enable()
slimstep.optim.stream(model, options.device, offload=options.offload)
optimizer = slimstep.optim.AdamW4bit(
    model.parameters(), 2e-5, gradients="int8", max_grad_norm=1.0, offload=options.offload
)

torch.manual_seed(0)
for step in range(1, options.steps + 1):
    total = 0.0
    for tokens in rows[torch.randint(len(rows), (options.micro_batches, 1))].to(model.device):
        loss = model(tokens, labels=tokens, use_cache=False).loss / options.micro_batches
        loss.backward()
        total += loss.item()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {total:.3f}", flush=True)

if options.save:
    model.save_pretrained(options.save)
    tokenizer.save_pretrained(options.save)
