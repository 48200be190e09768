"""Draws the README's chart from a run: `python -m benchmarks.chart build/benchmarks/results.json docs/speedup.svg`."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

_GROUPS = ("founding", "blocks", "models")
_COLOURS = {"fusion": "#2a6fbb", "fp32 splitting": "#d9822b"}  # algebra is left out: it would dwarf the rest


def draw(results: Path, chart: Path) -> None:
    run = json.loads(results.read_text())
    cases = {
        ", ".join(name.split("/")[1:]): case
        for name, case in run["cases"].items()
        if name.startswith(_GROUPS) and not name.endswith("tf32") and case["source"] in _COLOURS and case["speedup"]
    }
    labels = sorted(cases, key=lambda label: cases[label]["speedup"])
    figure = Figure(figsize=(8, 1.2 + 0.23 * len(labels)), layout="constrained")
    axes = figure.subplots()
    speedups = [cases[label]["speedup"] for label in labels]
    bars = axes.barh(range(len(labels)), speedups, color="#b8bec6", label="attention masks")
    axes.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
    for source, colour in _COLOURS.items():
        rows = [row for row, label in enumerate(labels) if cases[label]["source"] == source]
        axes.barh(rows, [_without_masks(cases[labels[row]]["device_us"]) for row in rows], color=colour, label=source)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(labels)), labels, fontsize=9)
    axes.set(xlabel="Inductor's device time over fxfuse's", ylim=(-0.7, len(labels) - 0.3))
    axes.set_title(f"{run['environment']['GPU']}, torch {run['environment']['torch']}", loc="left", fontsize=10)
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(title="Source", loc="lower right", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fxfuse"}):  # text stays text, and ids stay the same
        figure.savefig(chart, metadata={"Date": None})


def _without_masks(times: dict[str, float]) -> float:
    """The speedup that is left once Inductor's attention masks are mended too."""
    return min(times["inductor"], times.get("masks", math.inf)) / times["fxfuse"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    draw(**vars(parser.parse_args()))
