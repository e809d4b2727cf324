"""Peak memory of a distilgpt2 training step, with and without stepping during backward."""

import torch
from transformers import AutoModelForCausalLM

import slimstep.optim
from slimstep.cli.table import table
from slimstep.cli.timing import peak_growth


def measure(in_backward):
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    optimizer = slimstep.optim.AdamW8bit(model.parameters())
    if in_backward:
        optimizer.step_in_backward()
    batch = torch.arange(32)[None]

    def step():
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return f"{peak_growth(step) / 2**20:.0f}"


if __name__ == "__main__":
    rows = [("after backward", measure(False)), ("during backward", measure(True))]
    print(table(("stepping", "peak MiB beyond weights and state"), rows))
