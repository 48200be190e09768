"""The table that a report opens with: a row for each kind of site, the slowest first."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from fxfuse.report.entry import RegionReport, in_units
from fxfuse.report.others import OtherOp

_HEADS = ("Site", "Where", "Count", "Inductor", "fxfuse", "Traffic saved", "Gain")
_NUMBERS = range(2, 6)  # the columns that are aligned to the right
_MOST_ROWS = 20
_WHERE_WIDTH = 32


@dataclass(frozen=True)
class Site:
    """All the matmuls of one kind of graph that have the same name and the same gain."""

    name: str
    graph: str
    where: tuple[str, ...]  # the ends of the modules' paths, or else files and lines
    count: int
    inductor_us: float | None  # predicted, for all of them together; None if the cost model does not know the op
    fxfuse_us: float | None
    saved_bytes: int
    gain: str

    @property
    def cells(self) -> tuple[str, ...]:
        name = self.name + " (backward)" * (self.graph == "backward")
        times = (in_microseconds(time) if time else "-" for time in (self.inductor_us, self.fxfuse_us))
        saved = in_units(self.saved_bytes) if self.saved_bytes else "-"
        return name, _few(self.where), str(self.count), *times, saved, self.gain


def sites_of(regions: Sequence[RegionReport], others: Sequence[OtherOp]) -> list[Site]:
    groups: dict[tuple[str, str, str], list[Site]] = {}
    for site in (*map(_of_region, regions), *map(_of_other, others)):
        groups.setdefault((site.name, site.graph, site.gain), []).append(site)
    return sorted((_sum(group, *key) for key, group in groups.items()), key=lambda site: -(site.inductor_us or 0))


def as_text(sites: Sequence[Site]) -> str:
    rows = [_HEADS, *_rows(sites)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    template = "  ".join(f"{{:{'>' if i in _NUMBERS else '<'}{width}}}" for i, width in enumerate(widths))
    return "\n".join(template.format(*row).rstrip() for row in rows)


def as_html(sites: Sequence[Site]) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        styles = ("right;white-space:nowrap" if i in _NUMBERS else "left" for i in range(len(cells)))
        pairs = zip(styles, map(escape, cells), strict=True)
        return "<tr>" + "".join(f'<{tag} style="text-align:{style}">{text}</{tag}>' for style, text in pairs) + "</tr>"

    return f"<table>{line('th', _HEADS)}{''.join(line('td', row) for row in _rows(sites))}</table>"


def in_microseconds(time: float) -> str:
    return f"{time:,.0f} us"


def short_source(source: str) -> str:
    """The file's name and the line, without the folders and the code."""
    found = re.match(r".*?:\d+", source)
    return os.path.basename(found[0]) if found else source


def _rows(sites: Sequence[Site]) -> list[tuple[str, ...]]:
    shown = list(sites)
    if len(sites) > _MOST_ROWS:
        rest = sites[_MOST_ROWS - 1 :]
        shown[_MOST_ROWS - 1 :] = [_sum(rest, f"{len(rest)} more kinds")]
    rows = [site.cells for site in shown]
    if len(sites) > 1:
        name, _, *numbers = _sum(sites, "total").cells
        rows.append((name, "", *numbers))
    return rows


def _of_region(entry: RegionReport) -> Site:
    inductor, ours = entry.inductor_us, entry.fxfuse_us
    return Site(entry.site, entry.graph, _where(entry), 1, inductor, ours, entry.saved_bytes, entry.gain)


def _of_other(op: OtherOp) -> Site:
    return Site(op.site, op.graph, _where(op), 1, None, None, 0, "none: PyTorch's kernel")


def _sum(sites: Sequence[Site], name: str, graph: str = "", gain: str = "") -> Site:
    return Site(
        name=name,
        graph=graph,
        where=tuple(dict.fromkeys(place for site in sites for place in site.where)),
        count=sum(site.count for site in sites),
        inductor_us=sum(site.inductor_us or 0 for site in sites) or None,
        fxfuse_us=sum(site.fxfuse_us or 0 for site in sites) or None,
        saved_bytes=sum(site.saved_bytes for site in sites),
        gain=gain,
    )


def _where(entry: RegionReport | OtherOp) -> tuple[str, ...]:
    """The last two names in a module's path, from after the number of its layer."""
    path = re.sub(r"^(.*\.)?\d+\.", "", entry.module)
    place = ".".join(path.split(".")[-2:]) or short_source(entry.source)
    return (place,) if place else ()


def _few(places: Sequence[str]) -> str:
    if len(", ".join(places)) <= _WHERE_WIDTH:
        return ", ".join(places)
    return places[0][-_WHERE_WIDTH:] + f" and {len(places) - 1} more" * (len(places) > 1)
