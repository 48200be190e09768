"""The entry points: the torch.compile backend, and fusion alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from fxfuse.host import config, dynamo, inductor, saved, tracing
from fxfuse.passes.caching import overrides
from fxfuse.passes.fusion import teach_inductor
from fxfuse.passes.job import Job
from fxfuse.passes.judge import Judge
from fxfuse.passes.pipeline import Pipeline, parse_options
from fxfuse.report.entry import GraphBreak
from fxfuse.report.report import Report


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fxfuse")` calls: Inductor, with our passes installed."""
    pipeline, patches = configure(gm, mode, options)
    may_save_gaps = pipeline.job.judge.may_pad and dynamo.has_backward(gm.graph)
    compiled = inductor.compile_graph(gm, example_inputs, patches)
    return saved.keeping_strides(compiled) if may_save_gaps else compiled


backend.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


def configure(
    gm: fx.GraphModule,
    mode: str | None,
    options: Mapping[str, Any] | None,
    judge: Judge | None = None,
    report: Report | None = None,
) -> tuple[Pipeline, dict[str, Any]]:
    """Readies a graph from Dynamo for Inductor. Returns our passes, and Inductor's options with those among them."""
    ours, theirs = parse_options(options, config.option_names())
    patches = config.settings(mode, theirs | overrides(ours))
    pipeline = Pipeline(Job(ours, judge or Judge(ours), report, GraphBreak.ending(gm)), gm.graph)
    teach_inductor()
    pipeline.install(patches)
    pipeline.run("dynamo", gm.graph)
    for module in gm.modules() if pipeline.job.changes else ():
        if isinstance(module, fx.GraphModule):
            module.recompile()
    return pipeline, patches


def fuse_graph(gm: fx.GraphModule | ExportedProgram, options: Mapping[str, Any] | None = None) -> fx.GraphModule:
    """Fusion alone, for inference, on an ATen graph from `torch.export` or `make_fx`.

    Returns a new module that is called as `gm` or its `module()` is, and shares its parameters. It is decomposed as
    Inductor would decompose it, and has a call of `torch.ops.fxfuse` in place of each region.
    """
    ours, _ = parse_options(options)
    teach_inductor()
    fused = tracing.decompose(gm.module() if isinstance(gm, ExportedProgram) else gm)
    Pipeline(Job(ours, Judge(ours, may_pad=False), kind="inference"), fused.graph).run("final", fused.graph)
    fused.recompile()
    return fused
