"""Every rule in every format against float64, over long runs of awkward gradients.

The gradients and the figures are defined in conformance/regimes.py. For each setting and format
this prints the worst figure over the regimes, and then every figure that misses its target.
"""

import argparse

import numpy as np

import slimstep as ss
from slimstep.cli.table import table
from slimstep.conformance import regimes
from slimstep.conformance.subject import FORMATS, Subject

SETTINGS = {
    "AdamW": (ss.AdamW, {}),
    "amsgrad": (ss.AdamW, {"amsgrad": True}),
    "AdEMAMix": (ss.AdEMAMix, {}),
    "AdamW-0.9-0.9999": (ss.AdamW, {"betas": (0.9, 0.9999), "eps": 1e-30}),
    "AdamW-0.99-0.999": (ss.AdamW, {"betas": (0.99, 0.999)}),
    "AdamW-0.99-0.9": (ss.AdamW, {"betas": (0.99, 0.9)}),
    "Adam-0.9-0.9": (ss.Adam, {"betas": (0.9, 0.9), "eps": 1e-3}),
    "LAMB": (ss.LAMB, {"betas": (0.95, 0.99)}),
    "SGD-0.9": (ss.SGD, {"momentum": 0.9}),
    "SGD-0.99": (ss.SGD, {"momentum": 0.99}),
    "LARS": (ss.LARS, {}),
    "RMSprop": (ss.RMSprop, {}),
    "centered": (ss.RMSprop, {"centered": True, "momentum": 0.9}),
    "Adagrad": (ss.Adagrad, {}),
    "Lion": (ss.Lion, {}),
    "Muon": (ss.Muon, {}),
    "cautious": (ss.AdamW, {"cautious": True}),
    "NAdam": (ss.NAdam, {}),
    "RAdam": (ss.RAdam, {}),
    "Adamax": (ss.Adamax, {}),
    "Adadelta": (ss.Adadelta, {}),
    "Adafactor": (ss.Adafactor, {"momentum": 0.9, "eps": (1e-18, 1.0), "relative_step": False}),
    "schedule-free": (ss.ScheduleFreeAdamW, {}),
}


def summary(figures):
    """The worst of each figure, with the error's greatest growth after the largest step."""
    errors, lengths, largest, sum_errors, travels = (np.array(x) for x in zip(*figures.values()))
    # The last window against the worst before it.
    growth = (errors[:, -1] - errors[:, :-1].max(axis=1)).max()
    return (
        f"{errors.max():.3f}",
        f"{lengths.min():.2f}–{lengths.max():.2f}",
        f"{largest.max():.2f}",
        f"{growth:+.3f}",
        f"{sum_errors.max():.3f}",
        f"{travels.min():.2f}–{travels.max():.2f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--settings", nargs="+", default=list(SETTINGS), choices=SETTINGS)
    parser.add_argument("--formats", nargs="+", default=list(FORMATS), choices=FORMATS)
    arguments = parser.parse_args()
    rows = []
    for setting in arguments.settings:
        kind, options = SETTINGS[setting]
        run = arguments.formats, regimes.well_posed(options), arguments.steps
        for format, figures in regimes.replay(Subject("numpy", None), kind, options, *run).items():
            rows.append((setting, format, *summary(figures)))
            print(*rows[-1], flush=True)
            if kind not in (ss.Lion, ss.Muon):
                for regime, x in figures.items():
                    if misses := regimes.missed_targets(x, format):
                        print(f"    {regime}: {', '.join(misses)}", flush=True)
    header = "error", "length", "largest step", "growth", "sum's error", "travel"
    print(table(("setting", "format", *header), rows))


if __name__ == "__main__":
    main()
