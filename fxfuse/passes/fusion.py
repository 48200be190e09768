"""The pass over one ATen graph: match, judge, build the kernels, rewrite."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from fxfuse.debug import verify
from fxfuse.failure import tolerated
from fxfuse.host import inductor, logs, lowering
from fxfuse.ir.program import parse
from fxfuse.options import Options
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory.chunks import chunked
from fxfuse.passes.saving import remove_marks
from fxfuse.patterns.matcher import Match, match
from fxfuse.patterns.region import Region
from fxfuse.patterns.rewrite import detach_sizes, rewrite
from fxfuse.patterns.spaced import SPACED
from fxfuse.report.dump import Dump
from fxfuse.report.entry import GraphBreak, describe
from fxfuse.report.report import Report
from fxfuse.runtime import device, op
from fxfuse.runtime.settings import Settings

log = logging.getLogger("fxfuse")

Observer = Callable[[Sequence[Match]], None]


@functools.cache
def teach_inductor() -> None:
    """Must come before Inductor looks in its cache, whose code calls the functions that this installs."""
    with tolerated("Inductor calls fxfuse's operators the slow way"):
        for name, function in op.IMPLEMENTATIONS.items():
            lowering.lower_to_call(getattr(torch.ops.fxfuse, name).default, function)
        for operator in (verify.verified, chunked):
            lowering.lower_to_call(operator)
        lowering.lower_to_row_stride(SPACED)


def fuse(
    graph: fx.Graph,
    judge: Judge,
    observer: Observer | None = None,
    kind: str | None = None,
    ended_by: GraphBreak | None = None,
) -> None:
    """Rewrites the graph in place. `observer` sees every decision, while the graph still has its old nodes.

    `kind` and `ended_by` are for reports, as in `describe`. A failure of ours is a warning, and leaves a graph that
    computes what it did before.
    """
    with contained():
        remove_marks(graph)
        options, kind = judge.options, kind or inductor.graph_kind()
        detach_sizes(graph)
        matches, context = match(graph, judge)
        regions = list({id(m.region): m.region for m in matches if m.region and not m.refusal}.values())
        failures = dict(zip(map(id, regions), judge.prepare(regions), strict=True))
        for found in matches:
            found.refusal = found.refusal or failures[id(found.region)]
        if observer is not None:
            observer(matches)

        report = Report()
        if options.verify or options.dump_dir or log.isEnabledFor(logging.INFO) or logs.is_tracing():
            report = Report([describe(found, kind, judge.gpu, ended_by) for found in matches])
            _announce(report, kind)
        dump = Dump(graph, context.order.nodes, matches) if options.dump_dir else None
        entries = dict(zip((found.matmul for found in matches), report.regions, strict=False))

        def call(region: Region) -> Sequence[Any]:
            if not options.verify or judge.gpu is not None:  # a graph for an imagined GPU is never run by us
                return [judge.operator]
            entry = entries[region.matmuls[0]]
            label = f"{entry.title}: {entry.dimensions}" + f", at {entry.source}" * bool(entry.source)
            return [verify.verified, *verify.arguments(judge.operator, label, options.dump_dir)]

        taken = [region for region in regions if not failures[id(region)]]
        taken = taken if options.verify else [*map(judge.as_taken, taken)]  # it is the kernels that are to be checked
        made = rewrite(graph, context, taken, call)
        if options.fp32 == "native" and judge.gpu is None:
            _forbid_splitting(graph)
        if dump and options.dump_dir:
            dump.write(options.dump_dir, kind, report, made)


def _forbid_splitting(graph: fx.Graph) -> None:
    """Makes each TF32 product fall back on cuBLAS, and not on the split, at a call that no longer allows TF32."""
    for operator in (op.fused, op.tuned, op.interpreted, verify.verified, chunked):
        for node in graph.find_nodes(op="call_function", target=operator):
            node.update_arg(2, dataclasses.replace(parse(node.args[2]), precision="native").line)


def overrides(options: Options) -> dict[str, Any]:
    """The settings of Inductor that our options overrule."""
    settings: dict[str, Any] = {}
    if options.verify or options.dump_dir:  # on a hit no pass runs, and the key leaves out the names of modules
        settings |= {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    if options.verify:  # a replay would run no check
        settings["triton.cudagraphs"] = False
    return settings


def _announce(report: Report, kind: str) -> None:
    log.info("%s graph: %s", kind, report.summary)
    log.debug("%s", report)
    logs.trace_artifact(f"fxfuse_{kind}_report", lambda: str(report))


def contained() -> contextlib._GeneratorContextManager[None]:
    """Keeps a failure of ours from failing the user's model."""
    return tolerated("a pass is skipped", inductor.keep_out_of_cache)


def fingerprint(options: Options, settings: Settings | None = None) -> str:
    """A hash of all that decides what the pass does to a graph, for Inductor's caches."""
    gpus: list[object] = []
    if options.executor != "reference" and torch.cuda.is_initialized() and not torch.version.hip:
        gpus = [device.unavailable(), *map(device.gpu_of, range(torch.cuda.device_count()))]
    return hashlib.sha256(repr((_sources(), options, settings or Settings.now(), gpus)).encode()).hexdigest()


@functools.cache
def _sources() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.cuh")]):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()
