"""How `explain` shows a chunked head."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fxfuse.ir.program import parse
from fxfuse.passes.heads.report import describe_call
from fxfuse.passes.low_memory import chunks
from fxfuse.patterns import nodes
from fxfuse.report.entry import RegionReport


def describe_chunks(graph: fx.Graph, kind: str) -> Iterator[RegionReport]:
    for node in graph.find_nodes(op="call_function", target=chunks.chunked):
        named = nodes.arguments(node)
        gradients, inputs = len(named["factors"]), named["inputs"]
        reason = f'memory="low": it works through the {"classes" if named["by_class"] else "tokens"} in chunks'
        if named["before"]:
            yield describe_call(node, kind, before := parse(named["before"]), inputs, reason)
            inputs = [None, *inputs[len(before.inputs) :]]
        products = f", and takes each chunk through {gradients} more matmul{'s' * (gradients > 1)}" * (gradients > 0)
        yield describe_call(node, kind, parse(named["program"]), inputs, reason + products)
