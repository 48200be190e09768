"""Finds the softmaxes of a graph, and the order in which two heads that meet in a divergence are best computed."""

from __future__ import annotations

import torch
from torch import fx

from fxfuse.patterns import nodes
from fxfuse.patterns.order import Order
from fxfuse.patterns.sizes import shape_of

_FLOATS = {torch.float32, torch.bfloat16, torch.float16}
_MAX_NODES = 64  # between a product and its log-probabilities


def plain(node: fx.Node) -> fx.Node:
    """The node from before any casts between floats, and any reshapes that keep its rows."""
    while source := nodes.source(node) if nodes.name(node) == nodes.CAST else nodes.reshaped(node):
        if shape_of(source)[-1:] != shape_of(node)[-1:] or not _FLOATS.issuperset(map(nodes.dtype_of, (source, node))):
            break
        node = source
    return node


def is_row_sum(node: fx.Node) -> bool:
    """Whether it sums along the last axis alone, and keeps that axis."""
    if nodes.name(node) != "aten.sum":
        return False
    named, rank = nodes.arguments(node), len(shape_of(node))
    return bool(rank and named.get("keepdim")) and named["dtype"] is None and named["dim"] in ([-1], [rank - 1])


def is_exponential(node: fx.Node) -> bool:
    """As probabilities are, whether they come from a softmax or from log-probabilities."""
    node = plain(node)
    divided = nodes.name(node) == "aten.div" and nodes.is_tensor(node.args[0])
    return nodes.name(nodes.source(node) if divided else node) == "aten.exp"


def normaliser(node: fx.Node) -> fx.Node | None:
    """If the node is `softmax(x, -1)` or `log_softmax(x, -1).exp()`, the sum of exponentials in it."""
    node = plain(node)
    if nodes.name(node) == "aten.div" and is_exponential(node) and not node.kwargs:
        total = node.all_input_nodes[-1]
        return total if is_row_sum(total) and nodes.source(total) is node.args[0] else None
    if nodes.name(node) != "aten.exp" or nodes.name(logs := plain(nodes.source(node))) != "aten.sub" or logs.kwargs:
        return None
    shifted, log = logs.args
    if not isinstance(log, fx.Node) or nodes.name(log) != "aten.log" or not is_row_sum(total := nodes.source(log)):
        return None
    terms = nodes.source(total)
    return total if nodes.name(terms) == "aten.exp" and nodes.source(terms) is shifted else None


def put_weights_first(order: Order) -> None:
    """Where one product's probabilities weight another's log-probabilities, has the other computed later.

    Its epilogue can then take the weighted sum, which needs the weights' row statistics but not yet its own.
    """
    wanted: dict[tuple[fx.Node, fx.Node], None] = {}
    for node in order.nodes:
        factors = (
            [arg for arg in node.all_input_nodes if nodes.is_tensor(arg)] if nodes.name(node) == "aten.mul" else []
        )
        for weights, scores in (factors, factors[::-1]) if len(factors) == 2 else ():
            if is_exponential(weights) and any(nodes.name(x) == "aten.log" for x in _behind(scores)):
                firsts, seconds = (
                    [x for x in _behind(each) if nodes.name(x) in nodes.SEEDS] for each in (weights, scores)
                )
                wanted.update({(a, b): None for a in firsts for b in seconds if b not in firsts})
    for first, second in wanted:
        if (second, first) not in wanted and shape_of(first) == shape_of(second):
            order.postpone(second, first)


def _behind(node: fx.Node) -> list[fx.Node]:
    """The node, and what it is computed from element by element. The nearest come first."""
    found = [node]
    for each in found:
        if len(found) < _MAX_NODES and (nodes.is_pointwise(each) or nodes.is_part(each)):
            found += [arg for arg in each.all_input_nodes if arg not in found]
    return found
