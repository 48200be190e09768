"""Finds where two tiles of a region are put side by side, as in the backward of a gate on the halves of one product.

The region writes them straight into the halves of that tensor. It is twice as wide as the product, so the region takes
in nothing after it but a sum of its rows, which is the gradient of a bias.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch
from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, TILE
from fxfuse.ir.program import FIRST, SECOND, Output
from fxfuse.patterns import nodes
from fxfuse.patterns.frame import COLUMNS, Factor, Frame
from fxfuse.patterns.growth import Growth
from fxfuse.patterns.sizes import product, shape_of
from fxfuse.patterns.slices import side_by_side
from fxfuse.reasons import Why


@dataclass(frozen=True)
class Cat:
    members: tuple[fx.Node, ...]  # the nodes that spell it
    parts: tuple[fx.Node, ...]  # the members of the region that it has stored, as its halves
    outputs: tuple[Output, ...]
    frame: Frame  # on a product of twice the width

    @property
    def node(self) -> fx.Node:
        return self.members[-1]


def find_cats(growth: Growth) -> list[Cat]:
    """Among the consumers at which the region has stopped, and the sums of those."""
    ends = (end for stop in growth.stops for end in (stop.users if _is_scatter(stop) else [stop]))
    cats = [cat for end in dict.fromkeys(ends) if (cat := _cat(growth, end))]
    return cats + [total for cat in cats if (total := _summed(growth, cat))]


def stops_after(cats: Iterable[Cat]) -> dict[fx.Node, str]:
    readers = (reader for cat in cats for reader in nodes.readers(cat.node) if reader.op != "output")
    return {x: Why.OWN_REGION() if nodes.name(x) in nodes.SEEDS else Why.TWICE_AS_WIDE() for x in readers}


def _cat(growth: Growth, node: fx.Node) -> Cat | None:
    scope, halves = growth.scope, _halves(node)
    if len(halves) != 2 or not all(half in scope.placed for half in halves):
        return None
    frame, dtype = scope.placed[halves[0]].frame, nodes.dtype_of(node)
    in_order = frame.factors == frame.stored and frame.axes[-1] == (Factor(COLUMNS, scope.n, 1),)
    alike = all((scope.placed[half].frame, nodes.dtype_of(half)) == (frame, dtype) for half in halves)
    values, parts = [scope.placed[half].value for half in halves], [_computed(growth, half) for half in halves]
    if not (in_order and alike and dtype.is_floating_point and all(parts) and all(x.extent == TILE for x in values)):
        return None

    members = [*(arg for arg in node.all_input_nodes if arg not in halves), node]
    if dtype == torch.float32 and [nodes.name(user) for user in node.users] == [nodes.CAST]:
        members += [cast for cast in node.users if nodes.dtype_of(cast) in (torch.bfloat16, torch.float16)]
    absorbed = all(map(nodes.fuses_producers, nodes.readers(members[-1])))  # Inductor would not store it
    if absorbed or not _are_free(growth, members):
        return None
    first, second = (ir.cast(value, nodes.dtype_of(members[-1])) for value in values)
    outputs = Output(first, half=FIRST), Output(second, half=SECOND)
    wide = Frame((*frame.axes[:-1], (Factor(COLUMNS, product((2, scope.n)), 1),)))
    return Cat(tuple(members), tuple(filter(None, parts)), outputs, wide)


def _summed(growth: Growth, cat: Cat) -> Cat | None:
    """The sum of its rows, as a cat of the halves' sums. With dynamic sizes that would cost the region its fallback."""
    if growth.scope.batched or growth.scope.ends or not all(isinstance(size, int) for size in growth.scope.sizes):
        return None
    for total in (reader for reader in nodes.readers(cat.node) if nodes.name(reader) == "aten.sum"):
        members, source, shape = [total], nodes.source(total), shape_of(nodes.source(total))
        while nodes.is_view(source) and nodes.reshaped(source):
            members, source = [source, *members], nodes.source(source)
        axes, dtype = {axis % len(shape) for axis in nodes.arguments(total).get("dim") or ()}, nodes.dtype_of(total)
        of_rows = axes and axes == set(range(len(shape) - 1)) and shape[-1] == cat.frame.shape[-1]
        if source is cat.node and of_rows and dtype in (nodes.dtype_of(source), torch.float32):
            outputs = tuple(replace(x, value=ir.reduce("sum", x.value, COLUMN, dtype=dtype)) for x in cat.outputs)
            return Cat(tuple(members), (), outputs, Frame(cat.frame.axes[-1:])) if _are_free(growth, members) else None
    return None


def _are_free(growth: Growth, members: Iterable[fx.Node]) -> bool:
    order = growth.scope.order
    return all(order.within_reach(growth.scope.seed, node) and node not in order.claimed for node in members)


def _halves(node: fx.Node) -> list[fx.Node]:
    """The tensors that a node puts side by side: a `cat`, or the sum that is the gradient of two slices."""
    if nodes.name(node) == "aten.cat":
        named = nodes.arguments(node)
        return list(named["tensors"]) if named["dim"] in (-1, len(shape_of(node)) - 1) else []
    if nodes.name(node) != "aten.add" or nodes.arguments(node)["alpha"] != 1:
        return []
    scatters = [arg for arg in node.all_input_nodes if _is_scatter(arg) and shape_of(arg) == shape_of(node)]
    return [nodes.arguments(scatter)["src"] for scatter in side_by_side(scatters)]


def _is_scatter(node: fx.Node) -> bool:
    """Whether it lays a tensor on zeros of the same dtype, for one user."""
    if nodes.name(node) != "aten.slice_scatter" or len(node.users) != 1:
        return False
    return nodes.fill_of(node.args[0]) == 0 and nodes.dtype_of(node) == nodes.dtype_of(nodes.arguments(node)["src"])


def _computed(growth: Growth, half: fx.Node) -> fx.Node | None:
    """The member that a half is a view of. None if anything else reads it, which would need a tensor of its own."""
    while len(half.users) == 1 and half not in growth.roots and nodes.is_view(half):
        half = nodes.source(half)
    return half if len(half.users) == 1 else None
