"""What `explain` returns: one entry for each matmul, as text, as HTML for a notebook, or as JSON."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from html import escape

from fxfuse.report.entry import GraphBreak, RegionReport, in_units

_CELL = 'style="text-align:left;vertical-align:top;padding:4px 10px"'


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
        fused, saved = sum(each.fused for each in self.regions), sum(each.saved_bytes for each in self.regions)
        saving = f", saving {in_units(saved)} of memory traffic" if saved else ""
        return f"{fused} of {len(self.regions)} matmul{'s' * (len(self.regions) != 1)} fused{saving}"

    def groups(self) -> list[list[RegionReport]]:
        """The entries, with those that differ only in the numbers of their layers together."""
        groups: dict[object, list[RegionReport]] = {}
        for entry in self.regions:
            key = (re.sub(r"\d+", "", entry.title), entry.dimensions, entry.program, *entry.details())
            groups.setdefault(key, []).append(entry)
        return list(groups.values())

    def __str__(self) -> str:
        blocks = [f"fxfuse: {self.summary}"]
        for group in self.groups():
            blocks.append(str(group[0]) + f"\n    {repeats(group)}" * (len(group) > 1))
        if lines := self.about_passes():
            blocks.append("\n    ".join(["Passes", *lines]))
        if self.graph_breaks:
            blocks.append("\n    ".join([self._about_breaks, *map(str, self.graph_breaks)]))
        return "\n\n".join(blocks)

    __repr__ = __str__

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
        footer = html_list("Passes", self.about_passes()) + html_list(self._about_breaks, self.graph_breaks)
        # The classes keep a notebook from setting what lies between two dollar signs as mathematics.
        body = f"<p><b>fxfuse: {self.summary}</b></p><table>{''.join(rows)}</table>{footer}"
        return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'

    def to_json(self) -> str:
        regions, breaks = [entry.to_dict() for entry in self.regions], [vars(each) for each in self.graph_breaks]
        passes = {"passes": [vars(each) for each in self.passes], "disabled": self.disabled}
        return json.dumps({"regions": regions, "graph_breaks": breaks, **passes}, indent=2)

    @property
    def _about_breaks(self) -> str:
        return "Graph breaks. No region crosses one, and matmuls that Dynamo leaves to eager PyTorch are not listed."


def html_list(title: str, items: Sequence[object]) -> str:
    """Nothing, if there are no items."""
    return f"<p>{title}</p><ul>{''.join(f'<li>{escape(str(item))}</li>' for item in items)}</ul>" if items else ""


def repeats(group: Sequence[RegionReport]) -> str:
    """Says what a group holds besides its first entry."""
    if len(group) == 1:
        return ""
    last = group[-1].module
    return f"and {len(group) - 1} more like it" + f", up to {last}" * (last != group[0].module)
