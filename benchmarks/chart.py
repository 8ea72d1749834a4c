"""Draws the README's chart from the table in docs/performance.md: `python -m benchmarks.chart`."""

import itertools
import pathlib

import matplotlib.pyplot as plt
import numpy as np

DOCS = pathlib.Path(__file__).parent.parent / "docs"
COLOURS = {
    "Cached": "#0b4f8a",
    "Compiled": "#1f78c1",
    "Uncached": "#7fbdf0",
    "TFDS": "#e69f00",
    "DALI": "#6aa84f",
    "Grain": "#999999",
}

lines = itertools.dropwhile(
    lambda line: not line.startswith("| Workload"), (DOCS / "performance.md").read_text().splitlines()
)
header, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in itertools.takewhile(bool, lines))

plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9})
figure, axes = plt.subplots(figsize=(8, 3.2), layout="constrained")
for number, (name, colour) in enumerate(COLOURS.items()):
    cells = [row[header.index(name)].split()[0].strip("*x") for row in rows]
    heights = [np.nan if cell == "-" else float(cell) for cell in cells]
    bars = axes.bar(np.arange(len(rows)) + (number - 2.5) * 0.15, heights, 0.15, label=name, color=colour)
    axes.bar_label(bars, [cell.strip("-") if cell == "-" else cell for cell in cells], fontsize=5.5)
axes.axhline(1, color="black", linewidth=0.8, zorder=0)
axes.set(yscale="log", ylabel="times the fastest stock tf.data")
axes.set_xticks(range(len(rows)), [row[0].replace(", ", "\n", 1) for row in rows])
axes.yaxis.set_major_formatter("{x:g}")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(ncols=6, loc="outside upper center", frameon=False)
figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})
