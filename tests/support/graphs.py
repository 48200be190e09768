"""Matching without torch.compile: quick, and the test chooses the judge."""

from torch.fx.experimental.proxy_tensor import make_fx

from fxfuse.host import tracing
from fxfuse.options import Options
from fxfuse.passes.fusion import fuse
from fxfuse.passes.judge import Judge
from fxfuse.report.entry import describe
from tests.support.target import compare


def trace(function, *inputs, functional=True):
    """With `functional`, the graph as Inductor would have it. Otherwise as the function ran, mutations and all."""
    gm = make_fx(function, tracing_mode="fake")(*inputs)
    return tracing.decompose(gm) if functional else gm


def fuse_traced(gm, judge=None):
    """Rewrites for the reference executor, and returns an entry of a report for each matmul."""
    entries = []
    judge = judge or Judge(Options(executor="reference"))
    fuse(gm.graph, judge, lambda found: entries.extend(describe(match, "inference") for match in found))
    gm.graph.lint()
    gm.recompile()
    return entries


def regions_of(function, *inputs, judge=None, functional=True):
    """Also holds the rewritten graph to the numerics test."""
    gm = trace(function, *inputs, functional=functional)
    entries = fuse_traced(gm, judge)
    compare(function, gm, inputs)
    return entries
