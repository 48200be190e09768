"""The list of passes. To add one, write its file and give it a line here, and a row in docs/passes.md."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import fx

from fxfuse.passes import (
    angles,
    attention,
    cats,
    causal,
    divergence,
    embedding,
    fusion,
    key_heads,
    one_hot,
    padded,
    permutations,
    saving,
    scales,
    sizes,
    ties,
    top_k,
    windows,
)
from fxfuse.passes.exponentials import rewrite as exponentials
from fxfuse.passes.job import Job
from fxfuse.passes.low_memory import rewrite as low_memory

# The graphs, in the order in which a compile makes them:
#   dynamo      Python's own calls, with mutations. It is the only one whose pass must look into subgraphs itself.
#   joint       The forward and the backward as one ATen graph, before Inductor pads matmuls and respells softmax.
#   late joint  The same after that, just before it is cut in two.
#   final       Each inference, forward and backward graph, functional and decomposed.
Graph = Literal["dynamo", "joint", "late joint", "final"]


@dataclass(frozen=True)
class Pass:
    name: str
    graph: Graph
    run: Callable[[fx.Graph, Job], int]  # rewrites in place, and counts its changes; if it raises, the graph is sound
    counts: str  # what that number is of, for reports
    needs: tuple[str, ...] = ()  # it is skipped if any of these is disabled, or has failed
    reorders_sums: bool = False  # it is skipped if a setting of Inductor's asks for particular bits
    explains: bool = False  # with no GPU it runs on a copy of the graph, to tell the user why it does nothing


# Fusing without `ties` could give wrong gradients, and only `fusion` takes out the marks that `saving` puts in.
PASSES = (
    Pass("sizes", "dynamo", sizes.run, "sizes found to be equal"),
    Pass("attention", "dynamo", attention.run, "repeated masks dropped or written out"),
    Pass("windows", "dynamo", windows.run, "convolutions made linear layers", reorders_sums=True),
    Pass("causal", "joint", causal.run, "masks replaced by is_causal", reorders_sums=True),
    Pass("one_hot", "joint", one_hot.run, "row sums taken from the label alone", reorders_sums=True),
    Pass("padded", "joint", padded.run, "masks parted into is_causal and one row", reorders_sums=True),
    Pass("key_heads", "joint", key_heads.run, "calls given their keys unrepeated", reorders_sums=True),
    Pass("scales", "joint", scales.run, "factors moved to narrow products", reorders_sums=True),
    Pass("low_memory", "joint", low_memory.run, "calls that work in chunks", explains=True),
    Pass(
        "exponentials",
        "joint",
        exponentials.run,
        "heads spared a pass",
        ("ties", "fusion"),
        reorders_sums=True,
    ),
    Pass("divergence", "joint", divergence.run, "row sums moved to the forward", reorders_sums=True),
    Pass("top_k", "joint", top_k.run, "searches narrowed to the best groups", reorders_sums=True),
    Pass("embedding", "joint", embedding.run, "gradients added to only their rows", reorders_sums=True),
    Pass("permutations", "joint", permutations.run, "reads and writes of sorted rows", reorders_sums=True),
    Pass("cats", "joint", cats.run, "masks moved onto the parts of a cat"),
    Pass("angles", "late joint", angles.run, "tables of sines or cosines saved"),
    Pass("ties", "late joint", ties.run, "values kept from being computed twice", needs=("fusion",)),
    Pass("saving", "late joint", saving.run, "parts saved in place of their product", needs=("ties", "fusion")),
    Pass("fusion", "final", fusion.run, "regions fused", needs=("ties",), explains=True),
)
NAMES = tuple(each.name for each in PASSES)
