"""The ops that multiply matrices and that no region starts from, such as attention."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import fx

from fxfuse.patterns import nodes
from fxfuse.report.entry import module_of, source_of

# Each site, and a part of its operators' names. The first match counts.
_SITES = {
    "attention": ("_attention",),
    "convolution": ("aten.convolution", "aten._convolution"),
    "grouped matmul": ("grouped_mm",),
    "quantised matmul": ("._scaled_mm", "pack_mm"),
    "recurrent layer": ("_rnn",),
    "other matmul": ("aten.addbmm", "aten._addmm_activation", "aten._trilinear", "_sparse_mm", "_sparse_addmm"),
}


@dataclass(frozen=True)
class OtherOp:
    """It keeps PyTorch's own kernel. The first three fields are as in `RegionReport`."""

    graph: str
    module: str
    source: str
    op: str
    site: str


def others_in(graph: fx.Graph, kind: str) -> Iterator[OtherOp]:
    for node in graph.nodes:
        op = nodes.name(node)
        site = next((site for site, parts in _SITES.items() if any(part in op for part in parts)), None)
        if site and op not in nodes.SEEDS:
            yield OtherOp(kind, module_of(node), source_of(node), op, site)
