"""Train a small NumPy language model on real text, with float32 state and with 8-bit state."""

import argparse
import copy
import itertools
import os
import sys
import time
from pathlib import Path

# Read as NumPy loads. Without it, OpenBLAS's idle threads spin on the cores that the step needs.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

import numpy as np
from text import read_text
from tqdm import trange

import slimstep as ss

CONTEXT, EMBEDDING, BATCH = 12, 32, 64


def start(rng, width):
    """A multilayer perceptron that predicts a byte from the twelve before it."""
    sizes = [CONTEXT * EMBEDDING, width, width, 256]
    layers = [
        rng.standard_normal(it, np.float32) / it[0] ** 0.5 for it in itertools.pairwise(sizes)
    ]
    return {"embed": 0.3 * rng.standard_normal((256, EMBEDDING), np.float32), "layers": layers}


def forward(params, context):
    """The input of each layer, and the log-probabilities of the next byte."""
    inputs = [params["embed"][context].reshape(len(context), -1)]
    for layer in params["layers"][:-1]:
        inputs.append(np.maximum(inputs[-1] @ layer, 0))
    logits = inputs[-1] @ params["layers"][-1]
    logits -= logits.max(axis=1, keepdims=True)
    return inputs, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def loss_of(log_probabilities, target):
    return -log_probabilities[np.arange(len(target)), target].mean()


def backward(params, windows, grads):
    """Write the gradients into `grads`, and return the loss."""
    context, target = windows[:, :-1], windows[:, -1]
    inputs, log_probabilities = forward(params, context)
    error = (np.exp(log_probabilities) - np.eye(256, dtype=np.float32)[target]) / len(windows)
    for at in reversed(range(len(inputs))):
        np.matmul(inputs[at].T, error, out=grads["layers"][at])
        error = error @ params["layers"][at].T * (inputs[at] > 0 if at else 1)
    grads["embed"][:] = 0
    np.add.at(grads["embed"], context, error.reshape(*context.shape, -1))
    return loss_of(log_probabilities, target)


def train(state, windows, held_out, steps, width):
    rng = np.random.default_rng(0)
    params, optimizer, times = start(rng, width), ss.AdamW(state=state), []
    grads = copy.deepcopy(params)
    for step in (progress := trange(steps, desc=f"{state} state")):
        loss = backward(params, windows[rng.integers(len(windows), size=BATCH)], grads)
        optimizer.lr = 0.1 / width**0.5 * min((step + 1) / 20, 1 - step / steps)
        began = time.perf_counter()
        optimizer.step(params, grads)
        times.append(time.perf_counter() - began)
        progress.set_postfix_str(f"loss {loss:.2f}", refresh=False)
    loss = loss_of(forward(params, held_out[:, :-1])[1], held_out[:, -1])
    return f"{state:<6}{loss:>14.3f}{optimizer.memory_usage():>14,}{np.median(times) * 1e3:>11.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, help="by default, Python's reference manual")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--width", type=int, default=3072, help="the default has 11M parameters")
    options = parser.parse_args()
    data = np.frombuffer(read_text(options.text).encode(), np.uint8)
    if min(options.steps, options.width) < 1:
        parser.error("--steps and --width must be at least 1")
    if len(data) < 200:
        sys.exit(f"expected 200 bytes of text at least; got {len(data)}")
    windows = np.lib.stride_tricks.sliding_window_view(data, CONTEXT + 1)
    cut = len(windows) * 9 // 10
    held_out = windows[cut + CONTEXT :][:: 1 + len(windows) // 30_000]
    run = windows[:cut], held_out, options.steps, options.width
    rows = [train(state, *run) for state in ("fp32", "int8")]
    print(
        f"\n{'state':<6}{'held-out loss':>14}{'state bytes':>14}{'ms a step':>11}", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()
