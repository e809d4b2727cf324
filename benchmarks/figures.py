"""Draw the manual's pictures from the results of device_memory.py, accuracy.py and `slimstep bench`."""

import argparse
import json

import matplotlib.pyplot as plt
from common import RESULTS, ROOT
from matplotlib.patches import Patch

COLOURS = {
    "float32": "#444444", "slimstep int8": "#0072b2", "slimstep int4": "#56b4e9",
    "bitsandbytes 8-bit": "#d55e00", "torchao 4-bit": "#e69f00",
}  # fmt: skip
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "figure.dpi": 110})


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def comparison():
    speed, errors = load("bench"), load("accuracy")
    speed["float32"], errors["float32"] = speed["torch fused float32"], {"sum": 0}
    names = [name for name in COLOURS if name in speed]
    figure, axes = plt.subplots(1, 3, figsize=(11, 2.7), sharey=True, layout="constrained")
    panels = {
        "CPU step time ÷ torch's fused AdamW": (
            [speed[name]["ratio"] for name in names],
            "{:.2f}×",
        ),
        "State bytes per parameter": ([speed[name]["bytes"] for name in names], "{:.2f}"),
        "Relative error of the updates' sum": ([errors[name]["sum"] for name in names], "{:.3f}"),
    }
    for axis, (title, (values, form)) in zip(axes, panels.items()):
        axis.bar_label(
            axis.barh(names, values, color=[COLOURS[n] for n in names]), fmt=form, padding=3
        )
        axis.set(title=title, xlim=(0, 1.2 * max(values)))
    axes[0].invert_yaxis()
    figure.savefig(ROOT / "docs" / "comparison.png")


def memory():
    results = load("device_memory")
    names, sizes = list(results["bytes"]), results["bytes"].values()
    kept, peaks = ([it[key] / 1e6 for it in sizes] for key in ("kept", "passes"))
    colours = [COLOURS["slimstep int8" if "slimstep" in it else "float32"] for it in names]
    figure, axis = plt.subplots(figsize=(9, 4.4), layout="constrained")
    axis.bar_label(axis.barh(names, peaks, color=colours, alpha=0.3), fmt="{:,.0f}", padding=3)
    axis.barh(names, kept, color=colours)
    axis.invert_yaxis()
    axis.tick_params(axis="y", length=0)
    axis.set(xlabel="MB, counted on a simulated device", xlim=(0, 1.08 * max(peaks)))
    parts = {"kept between micro-batches": 1.0, "more in forward and backward": 0.3}
    handles = [Patch(color=colours[-1], alpha=alpha, label=it) for it, alpha in parts.items()]
    axis.legend(handles=handles, loc="lower right", frameon=False)
    figure.suptitle(
        f"Peak device memory: fine-tuning SmolLM2-135M in bfloat16, {results['length']:,} tokens "
        "a micro-batch"
    )
    figure.savefig(ROOT / "docs" / "memory.png")


if __name__ == "__main__":
    pictures = {"memory": memory, "comparison": comparison}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=pictures, default=list(pictures))
    for name in parser.parse_args().only:
        pictures[name]()
