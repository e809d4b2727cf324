"""Draw the README's picture from the results of `slimstep bench` and accuracy.py."""

import json

import matplotlib.pyplot as plt
from common import RESULTS, ROOT

COLOURS = {
    "float32": "#444444", "slimstep int8": "#0072b2", "slimstep int4": "#56b4e9",
    "bitsandbytes 8-bit": "#d55e00", "torchao 4-bit": "#e69f00",
}  # fmt: skip
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "figure.dpi": 110})


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def comparison():
    speed, errors = load("bench"), load("accuracy")
    speed["float32"], errors["float32"] = speed["torch fused float32"], {"each": 0}
    names = [name for name in COLOURS if name in speed]
    figure, axes = plt.subplots(1, 3, figsize=(11, 2.7), sharey=True, layout="constrained")
    panels = {
        "CPU step time ÷ torch's fused AdamW": (
            [speed[name]["ratio"] for name in names],
            "{:.2f}×",
        ),
        "State bytes per parameter": ([speed[name]["bytes"] for name in names], "{:.2f}"),
        "Relative error of an update": ([errors[name]["each"] for name in names], "{:.3f}"),
    }
    for axis, (title, (values, form)) in zip(axes, panels.items()):
        axis.bar_label(
            axis.barh(names, values, color=[COLOURS[n] for n in names]), fmt=form, padding=3
        )
        axis.set(title=title, xlim=(0, 1.2 * max(values)))
    axes[0].invert_yaxis()
    figure.savefig(ROOT / "docs" / "comparison.png")


if __name__ == "__main__":
    comparison()
