"""A dump's pages: HTML with inline SVG, which runs no script and loads nothing."""

from __future__ import annotations

import importlib.resources
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape

from fxfuse.report import picture
from fxfuse.report.entry import RegionReport
from fxfuse.report.outline import Outline
from fxfuse.report.report import Report, repeats

_LEGEND = (
    "Data flows down. Each coloured cluster is a region, and links to its Program and its CUDA. A dashed box is a "
    "matmul that stays with Inductor. Inputs, views and casts are left out: before.py has them."
)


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
    users: dict[Listing, list[RegionReport]] = {}
    for entry, listing in zip(report.regions, listings, strict=True):
        if listing and not entry.paired:
            users.setdefault(listing, []).append(entry)
    drawing = picture.draw(outline, report.regions, [listing.number if listing else None for listing in listings])
    parts = (
        f"<h1>{escape(name)}</h1>{report.opening_html()}",
        '<nav><a href="#graph">Graph</a> <a href="#programs">Programs</a> <a href="#matmuls">Matmuls</a></nav>',
        f'<h2 id="graph">Graph</h2><p>{_LEGEND}</p><figure>{drawing}</figure>',
        '<h2 id="programs">Programs and kernels</h2>',
        *(_section(*each) for each in users.items()),
        f'<h2 id="matmuls">Matmuls</h2><pre>{escape(report.details())}</pre>',
    )
    return _document(name, "\n".join(parts))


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


def _section(listing: Listing, users: Sequence[RegionReport]) -> str:
    first = users[0]
    look = f'class="badge fused" {picture.hue(listing.number)}' if first.fused else 'class="badge declined"'
    badge = f"<span {look}>{escape(first.site)}{', not fused' * (not first.fused)}</span>"
    about = " ".join([first.module, first.dimensions, repeats(users)])
    sources = (
        f"<details><summary><code>{source.file}</code> {escape(source.note)}</summary>"
        f"<pre>{escape(source.text)}</pre></details>"
        for source in listing.sources
    )
    return (
        f'<section id="program-{listing.number}"><h3>{badge} <span>{escape(about)}</span></h3>'
        f"<code>{listing.file}</code><pre>{escape(listing.text)}</pre>{''.join(sources)}</section>"
    )
