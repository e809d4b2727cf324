"""How closely each optimizer's updates follow those of its float32 form, on real gradients.

A small transformer trains under torch's AdamW. Each step's weights and gradients are replayed
into every optimizer, so all see the same inputs and errors do not feed back.
"""

import argparse
import functools

import bitsandbytes.optim as bnb
import torch
import torchao.optim as ao
from language_model import Transformer, batches, tokens

import slimstep.optim as slim
from slimstep.cli.table import table

#: Ours, its options, and bitsandbytes' form. On the CPU that library's 8-bit LAMB and LARS apply
#: no trust ratio, so there is nothing of theirs to compare in those rows.
RULES = {
    "AdamW": (slim.AdamW, {}, bnb.AdamW8bit),
    "amsgrad": (slim.AdamW, {"amsgrad": True}, None),
    "SGD": (slim.SGD, {"lr": 1.0, "momentum": 0.9}, bnb.SGD8bit),
    "RMSprop": (slim.RMSprop, {}, bnb.RMSprop8bit),
    "Adagrad": (slim.Adagrad, {}, bnb.Adagrad8bit),
    "Lion": (slim.Lion, {}, bnb.Lion8bit),
    "AdEMAMix": (slim.AdEMAMix, {}, bnb.AdEMAMix8bit),
    "LAMB": (slim.LAMB, {"lr": 0.1}, None),
    "LARS": (slim.LARS, {}, None),
    "Muon": (slim.Muon, {}, None),
    "cautious": (slim.AdamW, {"cautious": True}, None),
    "NAdam": (slim.NAdam, {}, None),
    "RAdam": (slim.RAdam, {}, None),
    "Adamax": (slim.Adamax, {}, None),
    "Adadelta": (slim.Adadelta, {}, None),
    "Adafactor": (slim.Adafactor, {"momentum": 0.9}, None),
    "schedule-free": (slim.ScheduleFreeAdamW, {}, None),
}


class Replay:
    """One optimizer on its own copy of the weights."""

    def __init__(self, make, params):
        self.params = [torch.nn.Parameter(p.detach().clone()) for p in params]
        self.optimizer = make(self.params, weight_decay=0.0)
        self.total, self.errors = 0, []

    @torch.no_grad()
    def update(self, params):
        for mine, theirs in zip(self.params, params):
            mine.copy_(theirs).grad = theirs.grad.clone()
        self.optimizer.step()
        update = torch.cat([(a - b).flatten() for a, b in zip(self.params, params)])
        self.total = self.total + update
        return update


def optimizers_for(rule):
    """The reference first."""
    ours, options, theirs = RULES[rule]
    states = ("fp32", "int8", "int4", *(("int2", "fp16", "bf16") if rule == "AdamW" else ()))
    makers = {f"slimstep {state}": functools.partial(ours, state=state) for state in states}
    if theirs:
        makers["bitsandbytes 8-bit"] = theirs
    if rule == "AdamW":
        makers = {"torch": torch.optim.AdamW, **makers, "torchao 4-bit": ao.AdamW4bit}
    return {name: functools.partial(make, **options) for name, make in makers.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3000)
    parser.add_argument("--rules", nargs="+", default=list(RULES), choices=RULES)
    options = parser.parse_args()
    torch.manual_seed(0)
    model = Transformer()
    trainer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    params = [p for p in model.parameters() if p.numel() >= 4096]  # Nobody compresses the rest.
    replays = {
        rule: {name: Replay(make, params) for name, make in optimizers_for(rule).items()}
        for rule in options.rules
    }
    for batch in batches(tokens()[0], options.steps, 8, seed=0):
        trainer.zero_grad()
        model(batch).backward()
        for reference, *others in map(dict.values, replays.values()):
            expected = reference.update(params)
            for other in others:
                other.errors.append(
                    float((other.update(params) - expected).norm() / expected.norm())
                )
        trainer.step()

    rows = []
    for rule, group in replays.items():
        (_, reference), *others = group.items()
        for name, other in others:
            each = sum(other.errors) / len(other.errors)
            total = float((other.total - reference.total).norm() / reference.total.norm())
            rows.append((rule, name, f"{each:.3g}", f"{total:.3g}"))
    print(table(("rule", "optimizer", "error of an update", "error of their sum"), rows))


if __name__ == "__main__":
    main()
