"""Draws the manual's charts."""

import statistics
from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.figure import Figure

Ratios = Mapping[str, Mapping[str, float]]  # by model, then by peer


def draw(machine: str, panels: Mapping[str, Ratios], path: Path) -> None:
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    every = figure.subplots(1, len(panels), sharex=True, sharey=True)
    for axes, (title, models) in zip(every, panels.items(), strict=True):
        places = np.arange(len(models) + 1)
        peers = zip(next(iter(models.values())), (-0.2, 0.2), ("#2a78b5", "#e8a33d"), strict=False)
        for peer, offset, colour in peers:
            ratios = [each[peer] for each in models.values()]
            ratios.append(statistics.geometric_mean(ratios))
            bars = axes.barh(places + offset, np.subtract(ratios, 1), 0.4, 1, color=colour)
            bars.set_label(f"over {peer}")
            axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=3, size="small")
        axes.set_yticks(places, [*models, "Geometric mean"])
        axes.set_ylim(len(models) + 0.6, -0.6)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.use_sticky_edges = False
        axes.axvline(1, color="black", linewidth=1)
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(title)
    figure.legend(*every[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    figure.suptitle(f"Speed of a whole step under pk.accelerate\n{machine}", fontsize="medium")
    _save(figure, path)


def draw_losses(title: str, curves: Mapping[str, Mapping[int, float]], path: Path) -> None:
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.subplots()
    for (name, losses), marker in zip(curves.items(), "o+xs", strict=False):
        axes.plot(list(losses), list(losses.values()), marker=marker, fillstyle="none", label=name)
    axes.set(title=title, xlabel="Step", ylabel="Held-out loss")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "portakern"}):
        figure.savefig(path, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
