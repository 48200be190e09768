"""Finds the scalar that a head's gradients are proportional to.

With it, the forward can compute them for a scalar of 1 while it has each chunk's logits, and the backward only scales
them. Otherwise the backward has to compute the logits again, which is a fourth matmul.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from typing import NamedTuple

from torch import fx

from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import product, shape_of

# Ops that are linear in these operands taken together. Each of them has to scale, or be zero.
_LINEAR = {
    "aten.add": (0, 1),
    "aten.sub": (0, 1),
    "aten.where": (1, 2),
    "aten.slice_scatter": (0, 1),
    "aten.select_scatter": (0, 1),
    "aten.scatter_add": (0, 3),
    **dict.fromkeys(("aten.neg", "aten.div", "aten.sum", "aten.slice", nodes.CAST), (0,)),
}


class Seed(NamedTuple):
    node: fx.Node
    scaled: set[fx.Node]  # the nodes from the seed to the gradients


def find_seed(gradients: Collection[fx.Node], backward: Container[fx.Node]) -> Seed | None:
    """`backward` holds the nodes that depend on an incoming gradient."""
    frontier = set(gradients)
    scaled: set[fx.Node] = set()
    for node in reversed(next(iter(gradients)).graph.nodes):
        if node not in frontier:
            continue
        if len(frontier) == 1 and node not in gradients and product(shape_of(node)) == 1:
            return Seed(node, scaled)
        # An autograd.Function may clip a gradient, so a backward pass is not linear by its nature.
        if not _is_linear(node, backward):
            return None
        frontier.remove(node)
        frontier.update(arg for arg in node.all_input_nodes if arg in backward)
        scaled.add(node)
    return None


def _is_linear(node: fx.Node, backward: Container[fx.Node]) -> bool:
    name = nodes.name(node)
    if not nodes.is_tensor(node) or not nodes.dtype_of(node).is_floating_point or node.kwargs.get("rounding_mode"):
        return False
    scaling = [i for i, arg in enumerate(node.args) if isinstance(arg, fx.Node) and arg in backward]
    if name in ("aten.mul", "aten.mm"):
        return len(scaling) == 1
    operands = (0,) if nodes.is_view(node) else _LINEAR.get(name, ())
    covered = bool(operands) and set(scaling) <= set(operands)
    return covered and all(i in scaling or nodes.fill_of(node.args[i]) == 0 for i in operands)
