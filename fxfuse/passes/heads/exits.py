"""Puts new results in place of a head's exits."""

from __future__ import annotations

from collections.abc import Container

import networkx as nx
import torch
from torch import fx

from fxfuse.host import partitioner
from fxfuse.passes.heads.head import Exit, Way
from fxfuse.passes.heads.rows import select
from fxfuse.passes.heads.seed import Seed
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter, erase_unused, rearrange, replace
from fxfuse.patterns.sizes import shape_of

aten, prims = torch.ops.aten, torch.ops.prims


def finish(out: Exit, node: fx.Node, emitter: Emitter, seed: Seed | None = None, turns: bool = False) -> fx.Node:
    """Turns a call's result for an exit into the tensor that the graph expects. With `turns`, it is the transpose."""
    if out.way in (Way.PER_TOKEN, Way.TOTAL):
        node = emitter.operand(select(node, out.rows))
    if out.way is Way.TOTAL:
        node = emitter.call(aten.sum.default if nodes.name(out.node) == "aten.sum" else aten.mean.default, node)
    if seed and out.node in seed.scaled:
        node = emitter.call(prims.convert_element_type.default, node, torch.float32)
        # Where every label is ignored the seed is 1/0, and eager's gradients are zero.
        scaled = emitter.call(aten.mul.Tensor, node, emitter.operand(Operand.of(seed.node).reshape(())))
        node = emitter.call(aten.where.self, emitter.call(aten.eq.Scalar, node, 0), node, scaled)
    node = emitter.call(prims.convert_element_type.default, node, nodes.dtype_of(out.node))
    if turns:
        node = emitter.operand(Operand.of(node).permute((1, 0)))
        node = emitter.call(aten.clone.default, node, memory_format=torch.contiguous_format)
    return emitter.operand(Operand.of(node).reshape(shape_of(out.node)))


def splice(
    graph: fx.Graph, replacements: dict[fx.Node, fx.Node], made: dict[fx.Node, fx.Node], backward: Container[fx.Node]
) -> None:
    """`made` is as in an Emitter. A new node belongs to the pass that its origin does."""
    for node, origin in made.items():
        partitioner.assign_to_pass(node, backward=origin in backward)
    replace(graph, replacements)
    erase_unused(graph, [node for node in graph.nodes if node in made])
    # A call stands at its first exit, and may read later nodes. This delays it, and its users, until they are ready.
    network = nx.DiGraph({node: list(node.users) for node in graph.nodes})
    rearrange(list(nx.lexicographical_topological_sort(network, {node: i for i, node in enumerate(graph.nodes)}.get)))
