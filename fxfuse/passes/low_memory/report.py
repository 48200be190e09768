"""How `explain` shows a chunked head, whose matmuls have left the graph before the matcher sees it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import fx

from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.program import Program, parse
from fxfuse.passes.low_memory import chunks
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import shape_of
from fxfuse.report.entry import RegionReport, module_of, source_of


def describe_chunks(graph: fx.Graph, kind: str) -> Iterator[RegionReport]:
    for node in graph.find_nodes(op="call_function", target=chunks.chunked):
        named = nodes.arguments(node)
        gradients, inputs = len(named["factors"]), named["inputs"]
        reason = f'memory="low": it works through the {"classes" if named["by_class"] else "tokens"} in chunks'
        if named["before"]:
            yield _describe(node, kind, before := parse(named["before"]), inputs, reason)
            inputs = [None, *inputs[len(before.inputs) :]]
        products = f", and takes each chunk through {gradients} more matmul{'s' * (gradients > 1)}" * (gradients > 0)
        yield _describe(node, kind, parse(named["program"]), inputs, reason + products)


def _describe(node: fx.Node, kind: str, program: Program, inputs: Sequence[fx.Node], reason: str) -> RegionReport:
    left, right = (inputs[operand.position] for operand in program.products[0].args)
    return RegionReport(
        graph=kind,
        module=module_of(node),
        source=source_of(node),
        shape=tuple(size if isinstance(size, int) else str(size) for size in (*shape_of(left), shape_of(right)[1])),
        dtype=str(nodes.dtype_of(left)).removeprefix("torch."),
        fused=True,
        reason=reason,
        ops=tuple(value.op for value in program.values if value.op in (*POINTWISE, *REDUCTIONS)),
        program=program,
    )
