"""What the gradient store costs: in an update's error, and in held-out loss."""

import argparse
import statistics

import torch
from language_model import Transformer, batches, tokens

import slimstep
import slimstep.optim
from slimstep.cli.table import table

FORMATS = ("bf16", "int8")
#: For each study of the loss: the optimizer with the int8 store, and the one without.
PAIRS = {
    "adamw": (
        lambda model: slimstep.optim.AdamW8bit(model.parameters(), 3e-3, gradients="int8"),
        lambda model: torch.optim.AdamW(model.parameters(), 3e-3),
    ),
    "muon": (
        lambda model: slimstep.optim.MuonAdamW(model, 4e-3, gradients="int8"),
        lambda model: slimstep.optim.MuonAdamW(model, 4e-3),
    ),
}


def update_errors(micro_batches, steps, rows):
    """By format: the mean error of float32 AdamW's update, against that from exact sums."""
    torch.manual_seed(0)
    model = Transformer()
    trainer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    params = [p for p in model.parameters() if p.numel() >= 4096]  # Nothing compresses the rest.
    stores = {it: slimstep.GradientAccumulator(format=it) for it in ("fp32", *FORMATS)}
    optimizers = {format: slimstep.AdamW(weight_decay=0.0) for format in stores}
    errors = {format: [] for format in FORMATS}
    for batch in batches(rows, steps, 2 * micro_batches, seed=0):
        for part in batch.split(2):
            grads = torch.autograd.grad(model(part), params)
            for store in stores.values():
                store.add(grads)
        updates = {
            format: torch.cat(
                [x.ravel() for x in it.step(list(map(torch.zeros_like, params)), stores[format])]
            )
            for format, it in optimizers.items()
        }
        for format in FORMATS:
            errors[format].append(
                float((updates[format] - updates["fp32"]).norm() / updates["fp32"].norm())
            )
        model(batch).backward(), trainer.step(), trainer.zero_grad()
    return [f"{statistics.fmean(errors[format]):.3f}" for format in FORMATS]


def held_out_loss(make_optimizer, seed, steps, rows, held_out):
    """The loss after training with four micro-batches to a step, and clipping."""
    torch.manual_seed(seed)
    optimizer = make_optimizer(model := Transformer())
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 100, 1 - 0.9 * step / steps)
    )
    for batch in batches(rows, steps, 4, seed):
        for part in batch.split(1):
            (model(part) / 4).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), schedule.step()
    return sum(model(it).item() * len(it) for it in held_out.split(20)) / len(held_out)


def print_loss_gap(study, steps, seeds):
    data = tokens()
    stored, exact = (
        [held_out_loss(make, seed, steps, *data) for seed in range(seeds)] for make in PAIRS[study]
    )
    gaps = [ours - theirs for ours, theirs in zip(stored, exact)]
    print(
        f"held-out loss over that with ordinary gradients: {statistics.fmean(gaps):+.4f} ± "
        f"{statistics.stdev(gaps) / seeds**0.5:.4f}; that one is "
        f"{statistics.fmean(exact):.3f}, with a standard deviation of {statistics.stdev(exact):.4f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("error", *PAIRS))
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=8)
    options = parser.parse_args()
    if options.study == "error":
        rows, _ = tokens()
        errors = [(count, *update_errors(count, options.steps // 4, rows)) for count in (1, 8, 32)]
        print(table(("micro-batches", *(f"update error, {it}" for it in FORMATS)), errors))
    else:
        print_loss_gap(options.study, options.steps, options.seeds)
