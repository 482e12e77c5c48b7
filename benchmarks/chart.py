"""Draws the suite's ratios."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure


def draw(machine: str, results: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(8, 0.3 * len(results) + 1.1), layout="constrained")
    axes = figure.subplots()
    ratios = [result["ratio"] for result in results.values()]
    colours = ["#2a78b5" if ratio >= 1 else "#c4452d" for ratio in ratios]
    bars = axes.barh(list(results), [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.use_sticky_edges = False
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("portakern's speed over the peer's")
    figure.suptitle(machine, fontsize="medium")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "portakern"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
