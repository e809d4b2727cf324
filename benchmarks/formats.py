"""Held-out loss with low-bit state, against float32 state with the same seeds.

The tasks are the small transformer at a small and at a large batch, a bfloat16 fine-tune of
SmolLM2-135M, and the small transformer with every rule.
"""

import argparse
import collections
import dataclasses
import functools
import math
import pydoc_data.topics
import statistics

import torch
from language_model import Transformer, batches, tokens

import slimstep.optim as slim
from slimstep.cli.table import table


class UncorrectedAdamW(slim.AdamW):
    """Rounds m stochastically, and leaves the weights as they are."""

    rule = dataclasses.replace(slim.AdamW.rule, name="uncorrected", linear_in={})


#: The class and its options. The first is the baseline.
ADAMW = {
    "fp32": (slim.AdamW, {"state": "fp32"}),
    "int8": (slim.AdamW, {"state": "int8"}),
    "int4": (slim.AdamW, {"state": "int4"}),
    "int2": (slim.AdamW, {"state": "int2"}),
    "int4, uncorrected": (UncorrectedAdamW, {"state": "int4"}),
    "no momentum": (slim.AdamW, {"state": "fp32", "betas": (0.0, 0.999)}),
}
_ADAFACTOR = {"eps": (1e-30, 1e-3), "relative_step": False, "momentum": 0.9}
#: The class, its options and its learning rate. The rates are usual ones, and are not tuned.
RULES = {
    "AdamW, β 0.95, 0.95": (slim.AdamW, {"betas": (0.95, 0.95)}, 3e-3),
    "AdamW, β₁ 0.99": (slim.AdamW, {"betas": (0.99, 0.999)}, 3e-3),
    "AdamW, amsgrad": (slim.AdamW, {"amsgrad": True}, 3e-3),
    "AdamW, cautious": (slim.AdamW, {"cautious": True}, 3e-3),
    "NAdam": (slim.NAdam, {}, 3e-3),
    "RAdam": (slim.RAdam, {}, 6e-3),
    "Adamax": (slim.Adamax, {}, 6e-3),
    "AdEMAMix": (slim.AdEMAMix, {}, 3e-3),
    "LAMB": (slim.LAMB, {}, 1e-2),
    "SGD, momentum 0.9": (slim.SGD, {"momentum": 0.9}, 0.1),
    "LARS": (slim.LARS, {}, 3.0),
    "RMSprop, momentum 0.9": (slim.RMSprop, {"momentum": 0.9}, 2e-4),
    "Adafactor, momentum 0.9": (slim.Adafactor, _ADAFACTOR, 3e-2),
    "Adagrad": (slim.Adagrad, {}, 3e-2),
    "Adadelta": (slim.Adadelta, {}, 1.0),
    "Lion": (slim.Lion, {}, 5e-4),
    "MuonAdamW": (slim.MuonAdamW, {}, 4e-3),
    "ScheduleFreeAdamW": (slim.ScheduleFreeAdamW, {"warmup_steps": 50}, 4e-3),
}
SMOL, SMOL_CONTEXT = "HuggingFaceTB/SmolLM2-135M", 64
text_rows = functools.cache(tokens)


def train(optimizer, loss_of, data, held_out, steps):
    """Return the held-out loss after a warm-up over a tenth of the steps, and a linear decay."""
    is_free = isinstance(optimizer, slim.ScheduleFreeAdamW)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda t: 1 if is_free else min(10 * t / steps, (1 - t / steps) / 0.9)
    )
    for batch in data:
        loss_of(batch).backward()
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    if is_free:
        optimizer.eval()
    with torch.no_grad():
        return sum(loss_of(it).item() * len(it) for it in held_out.split(4)) / len(held_out)


def small_optimizer(kind, options, lr, model):
    return kind(model if kind is slim.MuonAdamW else model.parameters(), lr=lr, **options)


def from_scratch(kind, options, seed, lr, batch, steps):
    torch.manual_seed(seed)
    (rows, held_out), model = text_rows(), Transformer()
    optimizer = small_optimizer(kind, options, lr, model)
    return train(optimizer, model, batches(rows, steps, batch, seed), held_out, steps)


def fine_tune(kind, options, seed, steps):
    """Train on Python's reference manual. The seed orders the batches and picks the rounding noise."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = " ".join(" ".join(dict.fromkeys(pydoc_data.topics.topics.values())).split())
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOL)(text, verbose=False).input_ids)
    rows = ids[: len(ids) // SMOL_CONTEXT * SMOL_CONTEXT].view(-1, SMOL_CONTEXT)
    is_held_out = torch.arange(len(rows)) % 24 == 0
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16)
    optimizer = kind(model.parameters(), lr=2e-4, seed=seed, **options)
    data = batches(rows[~is_held_out], steps, 2, seed)
    return train(optimizer, lambda x: model(x, labels=x).loss, data, rows[is_held_out], steps)


#: The function, and its number of steps.
TASKS = {
    "small-batch": (functools.partial(from_scratch, lr=3e-3, batch=4), 1000),
    "large-batch": (functools.partial(from_scratch, lr=8e-3, batch=24), 1000),
    "fine-tune": (fine_tune, 100),
    "rules": (functools.partial(from_scratch, batch=4), 500),
}


def rule_runs(name):
    """The class and options for float32, and for each format's name that gives other arrays."""
    kind, options, lr = RULES[name]
    by_size = {}
    for state in ("fp32", "int8", "int4", "int2"):
        model = Transformer()
        model(text_rows()[0][:1]).backward()
        optimizer = small_optimizer(kind, options | {"state": state}, lr, model)
        optimizer.step()
        by_size.setdefault(optimizer.memory_usage(), state)
    return {state: (kind, options | {"state": state}) for state in by_size.values()}


def compare(subject, task, runs, seeds):
    """Return the rows of a table: each run's losses, less those of the first."""
    losses = collections.defaultdict(list)
    for seed in seeds:
        for name, (kind, options) in runs.items():
            losses[name].append(task(kind, options, seed))
            print(f"{subject}, seed {seed}, {name}: {losses[name][-1]:.4f}", flush=True)
    rows = []
    for name, own in losses.items():
        gaps = [a - b for a, b in zip(own, losses["fp32"])]
        error = statistics.stdev(gaps) / len(gaps) ** 0.5 if len(gaps) > 1 else math.nan
        gap = f"{statistics.fmean(gaps):+.4f} ± {error:.4f}"
        rows.append((subject, name, f"{statistics.fmean(own):.4f}", gap))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--only", nargs="+", choices=[*ADAMW, *RULES], help="runs, or rules")
    options = parser.parse_args()
    task, steps = TASKS[options.task]
    task, rows = functools.partial(task, steps=options.steps or steps), []
    if options.task == "rules":
        for name in options.only or RULES:
            at_its_rate = functools.partial(task, lr=RULES[name][2])
            rows += compare(name, at_its_rate, rule_runs(name), options.seeds)
    else:
        runs = {name: ADAMW[name] for name in ["fp32", *(options.only or ADAMW)]}
        rows = compare(options.task, task, runs, options.seeds)
    print(table(("", "state", "held-out loss", "over float32 ± standard error"), rows))


if __name__ == "__main__":
    main()
