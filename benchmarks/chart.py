"""Draws the README's chart from a run: `python -m benchmarks.chart docs/results.csv docs/speedup.svg`."""

from __future__ import annotations

import argparse
import csv
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_GROUPS = {
    "transformers": "Transformers, as people run them",
    "experts": "Mixtures of experts",
    "batches": "Batched products",
    "blocks": "Blocks and vocabulary heads",
    "searches": "Searches, and heads for reinforcement learning",
    "quantised": "Eight bits",
    "founding": "One layer and a chain of ops",
}
_COLOURS = {"fusion": "#2a6fbb", "fp32 splitting": "#d9822b"}  # algebra is left out: it would dwarf the rest


def draw(results: Path, chart: Path) -> None:
    lines = list(csv.DictReader(results.read_text().splitlines()))
    shown = [line for line in lines if line["source"] in _COLOURS and not line["case"].endswith("tf32")]
    panels = {title: [x for x in shown if x["case"].startswith(group)] for group, title in _GROUPS.items()}
    panels = {title: cases for title, cases in panels.items() if cases}
    heights = [len(cases) for cases in panels.values()]
    figure = Figure(figsize=(8, 0.8 + 0.4 * len(panels) + 0.21 * sum(heights)), layout="constrained")
    column = figure.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for axes, (title, cases) in zip(column, panels.items(), strict=True):
        _panel(axes, title, sorted(cases, key=lambda case: float(case["speedup"])))
    column[-1].set_xlabel(f"Inductor's device time over fxfuse's. {lines[0]['GPU']}, torch {lines[0]['torch']}")
    bars = {label: bar for axes in column for bar, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    column[0].legend(bars.values(), bars.keys(), loc="center right", frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxfuse"}):  # text stays text, and ids stay the same
        figure.savefig(chart, metadata={"Date": None})


def _panel(axes: Axes, title: str, cases: list[dict[str, str]]) -> None:
    speedups = [float(case["speedup"]) for case in cases]
    for source, colour in _COLOURS.items():
        if rows := [row for row, case in enumerate(cases) if case["source"] == source]:
            label = "16-bit and 8-bit operands" if source == "fusion" else "float32 operands, on the tensor cores"
            bars = axes.barh(rows, [speedups[row] for row in rows], color=colour, label=label)
            axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(cases)), [", ".join(case["case"].split("/")[1:]) for case in cases], fontsize=9)
    axes.set_title(title, loc="left", fontsize=10)
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    draw(**vars(parser.parse_args()))
