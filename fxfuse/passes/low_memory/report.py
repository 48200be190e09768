"""How `explain` shows a chunked head, whose matmuls have left the graph before the matcher sees it."""

from __future__ import annotations

from collections.abc import Iterator

from torch import fx

from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.program import parse
from fxfuse.passes.low_memory import chunks
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import shape_of
from fxfuse.report.entry import RegionReport, module_of, source_of


def describe_chunks(graph: fx.Graph, kind: str) -> Iterator[RegionReport]:
    for node in graph.find_nodes(op="call_function", target=chunks.chunked):
        named = nodes.arguments(node)
        program, gradients = parse(named["program"]), len(named["factors"])
        left, right = (named["inputs"][operand.position] for operand in program.products[0].args)
        products = f", and takes each chunk through {gradients} more matmul{'s' * (gradients > 1)}" * (gradients > 0)
        yield RegionReport(
            graph=kind,
            module=module_of(node),
            source=source_of(node),
            shape=tuple(size if isinstance(size, int) else str(size) for size in (*shape_of(left), shape_of(right)[1])),
            dtype=str(nodes.dtype_of(left)).removeprefix("torch."),
            fused=True,
            reason=f'memory="low": it works through the tokens in chunks{products}',
            ops=tuple(value.op for value in program.values if value.op in (*POINTWISE, *REDUCTIONS)),
            program=program,
        )
