"""What a pass is given beside its graph."""

from __future__ import annotations

from dataclasses import dataclass, field

from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from fxfuse.report.entry import GraphBreak
from fxfuse.report.report import PassReport, Report


@dataclass
class Job:
    """One graph from Dynamo, with all the graphs that come of it."""

    options: Options
    judge: Judge
    report: Report | None = None  # one that a caller wants filled in
    ended_by: GraphBreak | None = None
    kind: str | None = None  # of the final graph in hand, where Inductor is not there to say: "inference", "forward"...
    changes: list[PassReport] = field(default_factory=list)  # since the last final graph, for its dump and its log
