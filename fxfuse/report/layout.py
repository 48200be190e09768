"""Places the boxes of an acyclic graph in rows, so that every edge runs down and passes between the boxes."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Point = tuple[float, float]

_ROW_GAP, _BOX_GAP = 18, 12  # pixels


@dataclass
class Box:
    width: float
    height: float
    x: float = 0  # of its centre
    y: float = 0  # of its top


class Layout(NamedTuple):
    width: float
    height: float
    edges: list[list[Point]]  # each goes straight down through a row, and sideways only between two rows


def arrange(boxes: Mapping[Hashable, Box], inputs: Mapping[Hashable, Sequence[Hashable]]) -> Layout:
    """Sets each box's place. The boxes come in topological order."""
    levels = _levels(boxes, inputs)
    rows: list[dict[Hashable, Box]] = [{} for _ in range(max(levels.values(), default=-1) + 1)]
    above: dict[Hashable, set[Hashable]] = {}
    routes = []
    for key, box in boxes.items():
        rows[levels[key]][key] = box
        for source in inputs[key]:
            # An edge gets a lane in each row that it passes. Those from one source share their lanes.
            route = [source, *((source, level) for level in range(levels[source] + 1, levels[key])), key]
            for level, (upper, lower) in enumerate(itertools.pairwise(route), levels[source] + 1):
                rows[level].setdefault(lower, Box(0, 0))
                above.setdefault(lower, set()).add(upper)
            routes.append(route)

    placed: dict[Hashable, Box] = {}
    bottoms: dict[Hashable, float] = {}
    top = 0.0
    for row in rows:
        _spread([(statistics.fmean([placed[x].x for x in above.get(key, ())] or [0]), box) for key, box in row.items()])
        height = max(box.height for box in row.values())
        for key, box in row.items():
            box.y, placed[key], bottoms[key] = top, box, top + height
        top += height + _ROW_GAP
    left = min((box.x - box.width / 2 for box in placed.values()), default=0)
    for box in placed.values():
        box.x -= left

    edges = []
    for route in routes:
        first = placed[route[0]]
        hops = (((placed[a].x, bottoms[a]), (placed[b].x, placed[b].y)) for a, b in itertools.pairwise(route))
        edges.append([(first.x, first.y + first.height), *itertools.chain(*hops)])
    return Layout(max((box.x + box.width / 2 for box in placed.values()), default=0), max(0, top - _ROW_GAP), edges)


def _levels(boxes: Mapping[Hashable, Box], inputs: Mapping[Hashable, Sequence[Hashable]]) -> dict[Hashable, int]:
    """Each box lies just above its first reader, or if it has none, just below its last input."""
    levels: dict[Hashable, int] = {}
    for key in boxes:
        levels[key] = 1 + max((levels[source] for source in inputs[key]), default=-1)
    latest: dict[Hashable, int] = {}
    for key in reversed([*boxes]):
        levels[key] = latest.get(key, levels[key])
        for source in inputs[key]:
            latest[source] = min(latest.get(source, levels[key]), levels[key] - 1)
    return levels


def _spread(wishes: Sequence[tuple[float, Box]]) -> None:
    """Puts each box as near to its wish as the others allow: boxes that would overlap move as one run."""
    runs: list[list[float]] = []  # for each box of a run, where it would have the whole row begin
    offsets, end = [], 0.0
    for wish, box in (ordered := sorted(wishes, key=lambda pair: pair[0])):
        offsets.append(end + box.width / 2)
        end += box.width + _BOX_GAP
        runs.append([wish - offsets[-1]])
        while len(runs) > 1 and statistics.fmean(runs[-2]) > statistics.fmean(runs[-1]):
            runs[-2:] = [runs[-2] + runs[-1]]
    starts = [start for run in runs for start in [statistics.fmean(run)] * len(run)]
    for (_, box), start, offset in zip(ordered, starts, offsets, strict=True):
        box.x = start + offset
