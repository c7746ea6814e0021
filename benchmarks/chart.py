"""Draws the chart of docs/PERFORMANCE.md: python -m benchmarks.chart FIGURES.json OUT.svg (needs matplotlib)."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


def main(source: Path, out: Path) -> None:
    mtp = json.loads(source.read_text())["mtp"]  # one table, so that the bars are from one run
    models = list(mtp)
    bars = [  # label, column, colour
        ("llama.cpp, plain", "llama.cpp, plain", "#b8b8b8"),
        *((column, column, "#7d7d7d") for column in mtp[models[0]] if column.endswith(", best MTP")),
        ("dotspec, plain", "plain", "#8fb8de"),
        ("dotspec, MTP", "MTP", "#1f6fb2"),
    ]
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "dotspec"}
    figure, axes = plt.subplots(1, len(models), figsize=(9, 2.4), sharex=True, sharey=True, layout="constrained")
    for axis, model in zip(np.atleast_1d(axes), models, strict=True):
        speeds = [mtp[model][column] for _, column, _ in bars]
        drawn = axis.barh([bar[0] for bar in bars], speeds, color=[bar[2] for bar in bars])
        axis.bar_label(drawn, fmt="%.1f", padding=3)
        axis.set(title=model, xlabel="tokens a second", ylim=(len(bars) - 0.5, -0.5))
        axis.margins(x=0.12)
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(out, metadata={"Date": None})


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
