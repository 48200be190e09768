"""The entry points: the torch.compile backend, and the pass alone."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import fx
from torch.export import ExportedProgram

from fxfuse.failure import tolerated
from fxfuse.host import config, inductor, tracing
from fxfuse.options import Options, parse
from fxfuse.passes.attention import mend_masks
from fxfuse.passes.causal import drop_causal_masks
from fxfuse.passes.fusion import contained, fingerprint, fuse, overrides, teach_inductor
from fxfuse.passes.judge import Judge
from fxfuse.passes.low_memory.rewrite import chunk_heads
from fxfuse.passes.names import unify_sizes
from fxfuse.passes.one_hot import shorten_sums
from fxfuse.passes.saving import steer
from fxfuse.report.entry import GraphBreak


def backend(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fxfuse")` calls: Inductor, with our passes installed."""
    _, patches = configure(gm, mode, options)
    return inductor.compile_graph(gm, example_inputs, patches)


backend.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]  # torch.compiler.reset() calls it


def configure(
    gm: fx.GraphModule, mode: str | None, options: Mapping[str, Any] | None, judge: Judge | None = None
) -> tuple[Options, dict[str, Any]]:
    """Readies a graph from Dynamo for Inductor. Returns our options, and Inductor's with our passes among them."""
    ours, theirs = parse(options, config.option_names())
    judge = judge or Judge(ours)
    with contained():
        unify_sizes(gm)
        for module in gm.modules():
            if isinstance(module, fx.GraphModule) and mend_masks(module.graph):
                module.recompile()
    passes: dict[str, config.GraphPass] = {
        "joint_custom_pre_pass": contained()(functools.partial(_prepare, ours, judge)),
        "joint_custom_post_pass": contained()(steer),
        "post_grad_custom_pre_pass": functools.partial(fuse, judge=judge, ended_by=GraphBreak.ending(gm)),
    }
    key = functools.partial(fingerprint, ours, judge.settings)
    patches = config.settings(mode, theirs | overrides(ours))
    teach_inductor()
    with tolerated("a graph stays with Inductor"):
        hooked = dict(patches)
        for hook, step in passes.items():
            config.hang(hooked, hook, step, key)
        return ours, hooked
    return ours, patches


def _prepare(options: Options, judge: Judge, joint: fx.Graph) -> None:
    """Runs before Inductor pads a head's matmuls, and respells its softmax and its scatter."""
    may_reorder_sums = not config.exacting_option()
    if may_reorder_sums:
        drop_causal_masks(joint)
    if options.memory == "low":
        chunk_heads(joint, judge)
    if may_reorder_sums:
        shorten_sums(joint)


def fuse_graph(gm: fx.GraphModule | ExportedProgram, options: Mapping[str, Any] | None = None) -> fx.GraphModule:
    """The pass alone, for inference, on an ATen graph from `torch.export` or `make_fx`.

    Returns a new module that is called as `gm` or its `module()` is, and shares its parameters. It is decomposed as
    Inductor would decompose it, and has a call of `torch.ops.fxfuse` in place of each region.
    """
    ours, _ = parse(options)
    teach_inductor()
    fused = tracing.decompose(gm.module() if isinstance(gm, ExportedProgram) else gm)
    fuse(fused.graph, Judge(ours, may_pad=False))
    fused.recompile()
    return fused
