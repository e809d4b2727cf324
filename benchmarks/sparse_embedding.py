"""Sparse state for a million-row embedding of which 1% is in use."""

import torch

import slimstep as ss
import slimstep.optim
from slimstep.cli.table import table
from slimstep.cli.timing import interleaved

ROWS, WIDTH = 1_000_000, 32


def measure(sparse):
    torch.manual_seed(0)
    embedding = torch.nn.Embedding(ROWS, WIDTH, sparse=sparse)
    optimizer = slimstep.optim.Adam(embedding.parameters(), state=ss.Sparse())
    for rows in torch.randperm(ROWS)[: ROWS // 100].split(2500):
        optimizer.zero_grad()
        embedding(rows).square().sum().backward()
        optimizer.step()
    seconds = interleaved({"step": optimizer.step}, 3)["step"]
    saved = optimizer.memory_savings_vs_fp32()
    return f"{optimizer.memory_usage():,}", f"{saved:.1%}", f"{seconds * 1e3:.0f}"


if __name__ == "__main__":
    rows = [("dense", *measure(False)), ("torch's sparse", *measure(True))]
    print(table(("gradients", "state bytes", "saved against float32", "ms a step"), rows))
