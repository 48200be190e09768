"""The pass over one ATen graph: match, judge, build the kernels, rewrite."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxfuse.debug import verify
from fxfuse.failure import tolerated
from fxfuse.host import inductor, logs, lowering
from fxfuse.ir.program import parse
from fxfuse.passes.exponentials.mend import mend
from fxfuse.passes.job import Job
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory.chunks import chunked
from fxfuse.passes.saving import remove_marks
from fxfuse.patterns import nodes
from fxfuse.patterns.matcher import Match, match
from fxfuse.patterns.region import Region
from fxfuse.patterns.rewrite import detach_sizes, rewrite
from fxfuse.patterns.spaced import SPACED
from fxfuse.report.dump import Dump
from fxfuse.report.entry import GraphBreak, describe
from fxfuse.report.others import others_in
from fxfuse.report.report import PassReport, Report
from fxfuse.report.sites import name_of
from fxfuse.runtime import op

log = logging.getLogger("fxfuse")

Observer = Callable[[Sequence[Match]], None]


@functools.cache
def teach_inductor() -> None:
    """Must come before Inductor looks in its cache, whose code calls the functions that this installs."""
    with tolerated("Inductor calls fxfuse's operators the slow way"):
        for name, function in op.IMPLEMENTATIONS.items():
            lowering.lower_to_call(getattr(torch.ops.fxfuse, name).default, _logged(function))
        for operator in (verify.verified, chunked, mend):
            lowering.lower_to_call(operator)
        lowering.lower_to_row_stride(SPACED)


def _logged(function: Callable[..., Any]) -> Callable[..., Any]:
    """No pass runs on a graph from Inductor's cache, so only its calls can tell the log that it has regions."""
    seen: set[tuple[str, int]] = set()

    def call(inputs: Sequence[torch.Tensor], sizes: Sequence[int], program: str) -> Any:
        if log.isEnabledFor(logging.INFO) and (program, sizes[1]) not in seen:
            seen.add((program, sizes[1]))
            log.info("a region runs on a %d x %d product: %s", *sizes[:2], name_of(parse(program)))
        return function(inputs, sizes, program)

    return call


def run(graph: fx.Graph, job: Job) -> int:
    def observe(matches: Sequence[Match]) -> None:
        if job.report is not None and job.kind is not None:
            job.report.regions.extend(describe(found, job.kind, job.judge.gpu, job.ended_by) for found in matches)
            job.report.others.extend(others_in(graph, job.kind))

    earlier, job.changes = job.changes, []
    return fuse(graph, job.judge, None if job.report is None else observe, job.kind, job.ended_by, earlier)


def fuse(
    graph: fx.Graph,
    judge: Judge,
    observer: Observer | None = None,
    kind: str | None = None,
    ended_by: GraphBreak | None = None,
    earlier: Sequence[PassReport] = (),
) -> int:
    """Rewrites the graph in place, and counts the regions. If it raises, the graph computes what it did before.

    `observer` sees every decision, while the graph still has its old nodes. The rest is for reports: `kind` and
    `ended_by` are as in `describe`, and `earlier` is what other passes have changed.
    """
    remove_marks(graph)
    options, kind = judge.options, kind or inductor.graph_kind()
    detach_sizes(graph)
    matches, context = match(graph, judge)
    regions = list({id(m.region): m.region for m in matches if m.region and not m.refusal}.values())
    reported = bool(options.verify or options.dump_dir or log.isEnabledFor(logging.INFO) or logs.is_tracing())
    wait = reported or observer is not None  # a report must not call a region fused before its kernels are built
    failures = dict(zip(map(id, regions), judge.prepare(regions, wait), strict=True))
    for found in matches:
        found.refusal = found.refusal or failures[id(found.region)]
    if observer is not None:
        observer(matches)

    report, dump = Report(), None
    if reported:
        report = Report([describe(found, kind, judge.gpu, ended_by) for found in matches], passes=[*earlier])
        report.others.extend(others_in(graph, kind))
        with tolerated("a graph's report is not logged"):
            _announce(report, kind)
    if options.dump_dir:
        with tolerated("a graph is not dumped"):
            dump = Dump(graph, context.order.nodes, matches)
    entries = dict(zip((found.matmul for found in matches), report.regions, strict=False))

    def call(region: Region) -> Sequence[Any]:
        if not options.verify or judge.gpu is not None:  # a graph for an imagined GPU is never run by us
            return [judge.operator]
        entry = entries[region.matmuls[0]]
        label = f"{entry.title}: {entry.dimensions}" + f", at {entry.source}" * bool(entry.source)
        return [verify.verified, *verify.arguments(judge.operator, label, options.dump_dir)]

    taken = [region for region in regions if not failures[id(region)]]
    taken = taken if options.verify else [*map(judge.as_taken, taken)]  # it is the kernels that are to be checked
    rewrite(graph, context, taken, call)
    if options.fp32 == "native" and judge.gpu is None:
        _forbid_splitting(graph)
    if dump and options.dump_dir:
        with tolerated("a graph is not dumped"):
            dump.write(options.dump_dir, kind, report)
    return len(taken)


def _forbid_splitting(graph: fx.Graph) -> None:
    """Makes each TF32 product fall back on cuBLAS, and not on the split, at a call that no longer allows TF32."""
    for operator in (op.fused, op.tuned, op.interpreted, verify.verified, chunked):
        for node in graph.find_nodes(op="call_function", target=operator):
            for place, (name, text) in enumerate(nodes.arguments(node).items()):
                if name in ("program", "before") and text:
                    node.update_arg(place, dataclasses.replace(parse(text), precision="native").line)


def _announce(report: Report, kind: str) -> None:
    log.info("%s graph: %s", kind, report.summary)
    if log.isEnabledFor(logging.DEBUG) or logs.is_tracing():
        text = f"{report}\n\n{report.details()}"
        log.debug("%s", text)
        logs.trace_artifact(f"fxfuse_{kind}_report", lambda: text)
