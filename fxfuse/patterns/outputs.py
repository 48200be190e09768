"""Chooses what a region stores.

A value that leaves for a matmul or for the caller has to be stored. One that leaves for a pointwise op or a
reduction does not: Inductor can recompute it there from something narrower, at no cost in memory traffic. The
cheapest set of tensors to store is a minimum cut between the products and those values.
"""

from __future__ import annotations

from collections.abc import Iterable

import networkx as nx
from torch import fx

from fxfuse.ir.extent import TILE
from fxfuse.patterns import nodes
from fxfuse.patterns.growth import Growth

_PER_TENSOR = 1024  # bytes that stand for the cost of one more output, however small


def choose_outputs(growth: Growth, given: Iterable[fx.Node] = ()) -> list[fx.Node]:
    """Those that are `given` are stored whoever reads them."""
    placed = growth.scope.placed
    computed = [node for node in placed if node in growth.roots or not nodes.is_view(node)]
    outside = {node: outside_readers(growth, node) for node in computed}
    required = {node for node in computed if not all(map(_may_recompute, outside[node]))}.union(given)
    optional = [node for node in computed if outside[node] and node not in required]
    if optional:
        required |= _minimum_cut(growth, computed, required, optional)
    return [node for node in computed if node in required]


def outside_readers(growth: Growth, node: fx.Node) -> list[fx.Node]:
    return [reader for reader in nodes.readers(node, among=growth.computing) if reader not in growth.computing]


def _may_recompute(reader: fx.Node) -> bool:
    # Inductor's math rounds differently from ours, and a comparison might set its value against one that we made.
    op = nodes.TABLE.get(nodes.name(reader))
    return nodes.fuses_producers(reader) and not (op and op.predicate)


def _minimum_cut(
    growth: Growth, computed: list[fx.Node], required: set[fx.Node], optional: list[fx.Node]
) -> set[fx.Node]:
    scope, network = growth.scope, nx.DiGraph()
    unplaced = growth.members.keys() - scope.placed.keys()
    for node in computed:
        cost = 0 if node in required else scope.symbols.bytes(node) + _PER_TENSOR
        network.add_edge((node, "in"), (node, "out"), capacity=cost)
        joins = nodes.name(node) == "aten.cat"  # its halves cannot be stored, so they are recomputed with it
        steps = {node} | nodes.ancestors(node.all_input_nodes if joins else (), unplaced)
        once = any(step in scope.tied or nodes.is_stepped(step) for step in steps)
        if node in growth.roots or once or not (joins or nodes.is_pointwise(node)):
            network.add_edge("source", (node, "in"))
            continue
        for arg in filter(nodes.is_tensor, {arg for step in steps for arg in step.all_input_nodes} - steps):
            if arg in scope.placed:
                while arg not in growth.roots and nodes.is_view(arg):
                    arg = nodes.source(arg)
            elif scope.placed[node].value.extent == TILE and nodes.name(arg) not in nodes.FILLS:
                network.add_edge("source", (arg, "out"), capacity=scope.symbols.bytes(arg))  # Inductor would read it
            else:
                continue
            network.add_edge((arg, "out"), (node, "in"))
    network.add_edges_from(((node, "out"), "sink") for node in optional)
    # Of equal cuts this finds the one nearest the sink, which leaves the most work in the region.
    _, (ours, theirs) = nx.minimum_cut(network, "source", "sink")
    return {node for node in computed if (node, "in") in ours and (node, "out") in theirs}
