"""What `explain` returns: a table of sites over an entry for each matmul, as text, HTML or JSON."""

from __future__ import annotations

import json
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape

from fxfuse.report import overview
from fxfuse.report.entry import GraphBreak, RegionReport, in_units
from fxfuse.report.measure import Measurement
from fxfuse.report.others import OtherOp
from fxfuse.report.overview import Site, short_source
from fxfuse.report.sites import BARE

_CELL = 'style="text-align:left;vertical-align:top;padding:4px 10px"'
_MOST_BREAKS = 3


@dataclass(frozen=True)
class PassReport:
    """A pass that changed something."""

    name: str
    graph: str  # the one that it runs on
    count: int
    what: str  # what was counted

    def __str__(self) -> str:
        return f"{self.name}: {self.what}: {self.count}"


@dataclass(repr=False)
class Report:
    regions: list[RegionReport] = field(default_factory=list)
    graph_breaks: list[GraphBreak] = field(default_factory=list)
    passes: list[PassReport] = field(default_factory=list)
    disabled: tuple[str, ...] = ()  # the passes that the option turns off, and those that need them
    others: list[OtherOp] = field(default_factory=list)
    eager_matmuls: int = 0  # those that ran outside every graph, and so have no entry
    measured: Measurement | None = None

    def note(self, change: PassReport) -> None:
        """A pass has one entry, however many graphs it changed."""
        for i, known in enumerate(self.passes):
            if known.name == change.name:
                self.passes[i] = replace(known, count=known.count + change.count)
                return
        self.passes.append(change)

    def about_passes(self) -> list[str]:
        return [*map(str, self.passes), *(f"{name}: disabled" for name in self.disabled)]

    @property
    def summary(self) -> str:
        fused, saved = [each for each in self.regions if each.fused], sum(each.saved_bytes for each in self.regions)
        bare = sum(each.site == BARE for each in fused)
        text = f"{len(fused)} of {_matmuls(len(self.regions))} fused"
        text += f", {bare} of them with nothing after the product" * bool(bare)
        return text + f", saving {in_units(saved)} of memory traffic" * bool(saved)

    @property
    def sites(self) -> list[Site]:
        """The rows of the opening table."""
        return overview.sites_of(self.regions, self.others)

    def groups(self) -> list[list[RegionReport]]:
        """The entries, with those that differ only in the numbers of their layers together."""
        groups: dict[object, list[RegionReport]] = {}
        for entry in self.regions:
            key = (re.sub(r"\d+", "", entry.title), entry.dimensions, entry.program, *entry.details())
            groups.setdefault(key, []).append(entry)
        return list(groups.values())

    def __str__(self) -> str:
        """It fits a screen."""
        sites = self.sites
        table = "\n".join([overview.as_text(sites), *self._about_times(sites)]) if sites else ""
        before, after = ([_text_list(*each) for each in lists.items()] for lists in self._notes())
        more = "For each matmul, see report.details(), or fxfuse explain --details." * bool(self.regions)
        return "\n\n".join(filter(None, [f"fxfuse: {self.summary}", *before, table, *after, more]))

    __repr__ = __str__

    def details(self) -> str:
        """Every matmul and every graph break. Equal layers are told once."""
        blocks = [str(group[0]) + f"\n    {repeats(group)}" * (len(group) > 1) for group in self.groups()]
        return "\n\n".join(filter(None, [*blocks, *(_text_list(*each) for each in self._appendices().items())]))

    def _repr_html_(self) -> str:
        rows = []
        for group in self.groups():
            entry = group[0]
            cells = (
                f"<b>{escape(entry.title)}</b><br>{escape(entry.dimensions)}<br>{escape(repeats(group))}",
                '<b style="color:#2a9d4b">fused</b>' if entry.fused else '<b style="color:#c77700">not&nbsp;fused</b>',
                "<br>".join(map(escape, entry.details())),
            )
            rows.append("<tr>" + "".join(f"<td {_CELL}>{cell}</td>" for cell in cells) + "</tr>")
        details = f"<table>{''.join(rows)}</table>" + "".join(html_list(*each) for each in self._appendices().items())
        body = f"{self.opening_html()}<details><summary>Each matmul</summary>{details}</details>"
        # The classes keep a notebook from setting what lies between two dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def opening_html(self) -> str:
        """What `str` gives, for a page."""
        sites = self.sites
        table = f'<div style="overflow-x:auto">{overview.as_html(sites)}</div>' if sites else ""
        before, after = ("".join(html_list(*each) for each in lists.items()) for lists in self._notes())
        about = escape(" ".join(self._about_times(sites)))
        return f"<p><b>fxfuse: {self.summary}</b></p>{before}{table}<p>{about}</p>{after}"

    def to_json(self) -> str:
        lists = {name: [vars(each) for each in getattr(self, name)] for name in ("graph_breaks", "passes", "others")}
        whole = {
            "regions": [entry.to_dict() for entry in self.regions],
            **lists,
            "disabled": self.disabled,
            "sites": [vars(site) for site in self.sites],
            "eager_matmuls": self.eager_matmuls,
            "measured": self.measured and vars(self.measured),
        }
        return json.dumps(whole, indent=2)

    def _about_times(self, sites: Sequence[Site]) -> list[str]:
        lines = []
        if any(site.inductor_us for site in sites):
            gpu = self.regions[0].gpu.name
            lines.append(f"Times are predicted for the {gpu}. They cover the matmuls, and what is fused with them.")
        if self.measured:
            share = sum(entry.inductor_us or 0 for entry in self.regions if entry.fused) / self.measured.inductor_us
            lines += [str(self.measured), f"The fused sites are about {min(share, 1):.0%} of Inductor's step."]
        return lines

    def _notes(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The lists that go before the table, and those that go after it."""
        cures = {entry.graph_break.cure for entry in self.regions if entry.graph_break}
        advised: dict[str, list[RegionReport]] = {}
        for entry in sorted(self.regions, key=lambda entry: -(entry.inductor_us or 0)):
            for text in (text for text in entry.advice if text not in cures):
                advised.setdefault(text, []).append(entry)
        advice = [f"{_named(entries)}: {text}" for text, entries in advised.items()]
        return {"Costly graph breaks": self._costly_breaks()}, {"Advice": advice, "Passes": self.about_passes()}

    def _costly_breaks(self) -> list[str]:
        parted: dict[GraphBreak, list[RegionReport]] = {}
        for entry in self.regions:
            if entry.graph_break and entry.graph_break.cure in entry.advice:
                parted.setdefault(entry.graph_break, []).append(entry)
        costs = {found: f"It parts {_named(entries)} from what follows. " for found, entries in parted.items()}
        lines = []
        if self.eager_matmuls and self.graph_breaks:  # Dynamo does not say which break made it give a function up
            lines.append(f"{_matmuls(self.eager_matmuls)} ran eagerly and unfused, as after a break in a loop.")
            known = {found.source for found in costs}
            costs |= {found: "" for found in self.graph_breaks if found.source not in known}
        for found, cost in list(costs.items())[:_MOST_BREAKS]:
            lines.append(f"{short_source(found.source)}: {found.reason}.\n    {cost}{found.cure}")
        return lines + [f"{len(costs) - _MOST_BREAKS} more are in the details."] * (len(costs) > _MOST_BREAKS)

    def _appendices(self) -> dict[str, list[str]]:
        others = Counter(f"{op.op} ({op.graph})" + f" at {op.source}" * bool(op.source) for op in self.others)
        return {
            "Left to PyTorch's kernels": [f"{count} x {text}" for text, count in others.items()],
            "Graph breaks, which no region crosses": [*map(str, self.graph_breaks)],
        }


def _matmuls(count: int) -> str:
    return f"{count} matmul{'s' * (count != 1)}"


def _named(entries: Sequence[RegionReport]) -> str:
    first = entries[0].module or short_source(entries[0].source) or "a matmul"
    return first + f" and {len(entries) - 1} more" * (len(entries) > 1)


def _text_list(title: str, items: Sequence[str]) -> str:
    """Nothing, if there are no items."""
    return "\n".join([title, *(textwrap.indent(item, "    ") for item in items)]) if items else ""


def html_list(title: str, items: Sequence[object]) -> str:
    """Nothing, if there are no items."""
    return f"<p>{title}</p><ul>{''.join(f'<li>{escape(str(item))}</li>' for item in items)}</ul>" if items else ""


def repeats(group: Sequence[RegionReport]) -> str:
    """Says what a group holds besides its first entry."""
    if len(group) == 1:
        return ""
    last = group[-1].module
    return f"and {len(group) - 1} more like it" + f", up to {last}" * (last != group[0].module)
