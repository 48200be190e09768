"""A dump's pages: HTML with inline SVG, which runs no script and loads nothing."""

from __future__ import annotations

import importlib.resources
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from fxfuse.report.entry import RegionReport
from fxfuse.report.outline import Outline, Piece, Row
from fxfuse.report.report import Report, html_list, repeats

_ROW, _BOX, _MARGIN, _WIDTH = 26, 20, 44, 620  # pixels
_CHARACTERS = 77  # that fit a box
_GOLDEN_ANGLE = 137.5  # keeps the hues of successive Programs far apart


@dataclass(frozen=True)
class Source:
    file: str
    text: str
    note: str  # ptxas's registers and spills


@dataclass(frozen=True)
class Listing:
    """A Program and its kernels. Equal layers share one."""

    number: int
    file: str
    text: str
    sources: tuple[Source, ...]


def graph_page(name: str, report: Report, outline: Outline, listings: Sequence[Listing | None]) -> str:
    """`listings` has an item for each entry of the report."""
    return _document(name, _GraphPage(report, listings).body(name, outline))


def run_page(name: str, graphs: Iterable[tuple[str, str]]) -> str:
    """`graphs` holds the folder and the summary of each."""
    items = (f'<li><a href="{folder}/index.html">{folder}</a>: {escape(summary)}</li>' for folder, summary in graphs)
    return _document(name, f"<h1>fxfuse: {escape(name)}</h1><ul>{''.join(items)}</ul>")


def _document(title: str, body: str) -> str:
    style = (importlib.resources.files("fxfuse.report") / "page.css").read_text(encoding="utf-8")
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>fxfuse: {escape(title)}</title><style>{style}</style></head>\n<body>{body}</body></html>\n"
    )


class _GraphPage:
    def __init__(self, report: Report, listings: Sequence[Listing | None]) -> None:
        self.report, self.entries, self.listings = report, report.regions, listings

    def body(self, name: str, outline: Outline) -> str:
        distinct = {listing.number: i for i, listing in reversed(list(enumerate(self.listings))) if listing}
        return "\n".join(
            [
                f"<h1>fxfuse: {escape(name)}</h1><p>{self.report.summary}.</p>",
                html_list("Earlier passes", self.report.about_passes()),
                '<nav><a href="#matmuls">Matmuls</a> <a href="#graph">Graph</a> <a href="#programs">Programs</a></nav>',
                f'<h2 id="matmuls">Matmuls</h2><table>{"".join(self._summary_rows())}</table>',
                '<h2 id="graph">Graph</h2><p>Data flows down. Each region has the colour of its Program, and links to '
                "it. A dashed box is a matmul that stays with Inductor. Inputs from further away follow a ←.</p>",
                '<div class="sides heads"><b>Before</b><b>After</b></div>',
                *(self._run(shown, folded) for shown, folded in outline.runs()),
                '<h2 id="programs">Programs and kernels</h2>',
                *(self._listing(distinct[number]) for number in sorted(distinct)),
            ]
        )

    def _summary_rows(self) -> Iterable[str]:
        numbers = {id(entry): number for number, entry in enumerate(self.entries)}
        for group in self.report.groups():
            entry, number = group[0], numbers[id(group[0])]
            yield (
                f"<tr><td><b>{escape(entry.title)}</b><br>{escape(entry.dimensions)}<br>{escape(repeats(group))}</td>"
                f"<td>{self._badge(number)}</td><td>{'<br>'.join(map(escape, entry.details()))}</td></tr>"
            )

    def _badge(self, number: int) -> str:
        listing, words = self.listings[number], "fused" if self.entries[number].fused else "not fused"
        if listing is None:
            return f'<span class="badge declined">{words}</span>'
        return (
            f'<a {self._look(number, "badge")} href="#program-{listing.number}">{words}: Program {listing.number}</a>'
        )

    def _look(self, number: int | None, kind: str) -> str:
        if number is None:
            return f'class="{kind}"'
        listing = self.listings[number]
        if listing is None or not self.entries[number].fused:
            return f'class="{kind} declined"'
        return f'class="{kind} fused" style="--hue:{(140 + listing.number * _GOLDEN_ANGLE) % 360:.0f}"'

    def _run(self, shown: Sequence[Piece], folded: Sequence[Piece]) -> str:
        html = "".join(map(self._piece, shown))
        if not folded:
            return html
        names = [self.entries[piece.entry].module for piece in folded if piece.entry is not None]
        span = f": {names[0]} to {names[-1]}" if names and names[0] and names[-1] else ""
        what = f"The {len(shown)} steps above repeat" if len(shown) > 1 else "The step above repeats"
        summary = f"{what} {len(folded) // len(shown)} more times{span}"
        inside = "".join(map(self._piece, folded))
        return f'<div class="run">{html}<details><summary>{escape(summary)}</summary>{inside}</details></div>'

    def _piece(self, piece: Piece) -> str:
        caption = "" if piece.entry is None else f"{self._badge(piece.entry)} {_caption(self.entries[piece.entry])}"
        drawings = self._drawing(piece.before) + self._drawing(piece.after)
        return f'<section><h3>{caption or "The end of the graph"}</h3><div class="sides">{drawings}</div></section>\n'

    def _drawing(self, rows: Sequence[Row]) -> str:
        places, edges, boxes = {row.name: place for place, row in enumerate(rows)}, [], []
        for place, row in enumerate(rows):
            edges += [_edge(places[name], place) for name in row.inputs if name in places]
            outside = ", ".join(name for name in row.inputs if name not in places)
            boxes.append(self._box(row, place * _ROW, f"{row.type}{'  ← ' * bool(outside)}{outside}"))
        size = f'viewBox="0 -1 {_WIDTH} {max(1, len(rows) * _ROW)}"'
        return f'<svg {size}><path d="{"".join(edges)}"/>{"".join(boxes)}</svg>'

    def _box(self, row: Row, top: int, rest: str) -> str:
        head = f"{row.name} = {row.op} "[:_CHARACTERS]
        room = _CHARACTERS - len(head)
        tail = rest if len(rest) <= room else rest[: max(0, room - 1)] + "…"
        box = (
            f"<g {self._look(row.entry, 'node')}><title>{escape(f'{row.name} = {row.op}')}"
            f"({escape(', '.join(row.inputs))}) {escape(row.type)}</title>"
            f'<rect x="{_MARGIN}" y="{top}" width="{_WIDTH - _MARGIN - 2}" height="{_BOX}" rx="4"/>'
            f'<text x="{_MARGIN + 7}" y="{top + 14}">{escape(head)}<tspan>{escape(tail)}</tspan></text></g>'
        )
        listing = None if row.entry is None else self.listings[row.entry]
        return f'<a href="#program-{listing.number}">{box}</a>' if listing else box

    def _listing(self, number: int) -> str:
        listing = self.listings[number]
        assert listing is not None
        users = [entry for entry, each in zip(self.entries, self.listings, strict=True) if each is listing]
        sources = (
            f"<details><summary><code>{source.file}</code> {escape(source.note)}</summary>"
            f"<pre>{escape(source.text)}</pre></details>"
            for source in listing.sources
        )
        return (
            f'<section id="program-{listing.number}"><h3>{self._badge(number)} {_caption(users[0])} '
            f"<span>{escape(repeats(users))}</span></h3><code>{listing.file}</code>"
            f"<pre>{escape(listing.text)}</pre>{''.join(sources)}</section>"
        )


def _caption(entry: RegionReport) -> str:
    return f"{escape(entry.module or 'matmul')} <span>· {escape(entry.dimensions)}</span>"


def _edge(source: int, target: int) -> str:
    """Straight down to the next row, and otherwise an arc in the margin that bulges with its length."""
    if target == source + 1:
        return f"M{_MARGIN + 24} {source * _ROW + _BOX}v{_ROW - _BOX}"
    start, end = source * _ROW + _BOX - 6, target * _ROW + 6
    x = _MARGIN - min(_MARGIN + 10, 10 + 5 * (target - source))
    return f"M{_MARGIN} {start}C{x} {start} {x} {end} {_MARGIN} {end}m-5 -3l5 3l-5 3"
