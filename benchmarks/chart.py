"""Draws the named workloads of a `steps.py --json` file as the chart in the documentation."""

import argparse
import json
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.contenders import OURS
from benchmarks.workloads import SMALL

BARS = {
    "torch-compile": ("torch.compile + CUDA graph", "#b9c0cb"),
    "jax": ("JAX, lax.scan", "#7f8a9b"),
    OURS: ("convforge", "#d9480f"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurements", type=Path)
    parser.add_argument("chart", type=Path, help="its ending picks the format, such as .svg")
    options = parser.parse_args()
    outcomes = json.loads(options.measurements.read_text())["outcomes"]
    times = {(each["workload"], each["contender"]): each["microseconds"] for each in outcomes}
    hardware = next(each["hardware"] for each in outcomes if each["contender"] == OURS)
    names = [workload.name for workload in SMALL]

    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(names))
    for place, (contender, (label, colour)) in enumerate(BARS.items()):
        values = [times[name, contender] for name in names]
        bars = axes.barh(rows + 0.27 * (place - 1), values, 0.25, label=label, color=colour)
        axes.bar_label(bars, fmt="%.0f", padding=3, fontsize=8)
    axes.set_yticks(rows, names)
    axes.invert_yaxis()
    axes.set_xlabel(f"Microseconds a training step on an {hardware} (less is better)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "convforge"}):
        figure.savefig(options.chart, metadata={"Date": None})


if __name__ == "__main__":
    main()
