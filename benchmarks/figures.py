"""Draw docs/memory.png from the results of device_memory.py."""

import json

import matplotlib.pyplot as plt
from common import RESULTS, ROOT
from matplotlib.patches import Patch

OURS, OTHERS = "#0072b2", "#444444"
plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False, "figure.dpi": 110})


def main():
    results = json.loads((RESULTS / "device_memory.json").read_text())
    names, sizes = list(results["bytes"]), results["bytes"].values()
    kept, peaks = ([it[key] / 1e6 for it in sizes] for key in ("kept", "passes"))
    colours = [OURS if "slimstep" in it else OTHERS for it in names]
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
    main()
