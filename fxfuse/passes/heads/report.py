"""How `explain` shows a head's matmul that has left the graph before the matcher sees it."""

from __future__ import annotations

from collections.abc import Sequence

from torch import fx

from fxfuse.ir.ops import POINTWISE, REDUCTIONS
from fxfuse.ir.program import Program
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import shape_of
from fxfuse.report.entry import RegionReport, module_of, source_of


def describe_call(node: fx.Node, kind: str, program: Program, inputs: Sequence[fx.Node], reason: str) -> RegionReport:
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
