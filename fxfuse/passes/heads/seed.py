"""Finds the *seed*: the scalar that a head's gradients are proportional to, such as the gradient of a mean loss.

With it, the forward can compute them for a seed of 1 while it has each chunk's logits, and the backward only scales
them. Otherwise the backward has to compute the logits again, which is a fourth matmul.
"""

from __future__ import annotations

from collections.abc import Collection, Container
from dataclasses import dataclass, field

import torch
from torch import fx

from fxfuse.patterns import nodes
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.sizes import product, shape_of

# An op's result is proportional to the seed if each of these operands is, or is zero, and no other depends on it.
_LINEAR = {
    "aten.add": (0, 1),
    "aten.sub": (0, 1),
    "aten.where": (1, 2),
    "aten.slice_scatter": (0, 1),
    "aten.select_scatter": (0, 1),
    "aten.scatter_add": (0, 3),
    **dict.fromkeys(("aten.neg", "aten.div", "aten.sum", "aten.slice", nodes.CAST), (0,)),
}


@dataclass
class Seed:
    node: fx.Node
    scaled: set[fx.Node]  # the nodes from the seed to the gradients
    _copies: dict[fx.Node, fx.Node] = field(default_factory=dict)

    def unscaled(self, node: fx.Node, emitter: Emitter) -> fx.Node:
        """The node as it would be for a seed of 1, which the forward can compute."""
        if node is self.node and node not in self._copies:
            details = {"dtype": nodes.dtype_of(node), "device": node.meta["val"].device}
            self._copies[node] = emitter.call(torch.ops.aten.full.default, [*shape_of(node)], 1, **details)
        elif node in self.scaled and node not in self._copies:
            assert callable(node.target)
            args = fx.map_arg(node.args, lambda arg: self.unscaled(arg, emitter))
            self._copies[node] = emitter.call(node.target, *args, **node.kwargs)
        return self._copies.get(node, node)


def find_seed(gradients: Collection[fx.Node], backward: Container[fx.Node]) -> Seed | None:
    """Walks back from the gradients through linear ops, until all their paths meet in one scalar.

    `backward` holds the nodes that depend on an incoming gradient.
    """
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
