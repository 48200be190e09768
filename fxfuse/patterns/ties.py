"""Finds the values that must be computed only once, because something tests them against a function of themselves.

The backward of `amax` finds the winners by `v == top`, and so do those of `median`, `scatter_reduce` and many a
user's function. Our kernels round differently from Inductor's. If `top` came from one's `v` and the test read the
other's, no element would win, and the gradient would be 0/0.

The lists below name only ops that are known to be harmless, so an op that nobody has thought of is handled safely.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator
from typing import NamedTuple

import torch
from torch import fx

from fxfuse.patterns import nodes, softmax

_MAX_NODES = 256  # of each walk, which keeps the time linear in the size of the graph

# Like products, these round their own results, so no model can count on one being equal to an operand.
_SUMS = ("aten.sum", "aten.mean", "aten.var", "aten.var_mean", "aten.cumsum", "aten.avg_pool2d")
# A small change in an operand of these makes a small change in the result.
_CONTINUOUS = {
    *(nodes.TABLE.keys() - {"aten.sign", "aten.floor", "aten.ceil", "aten.round"}),
    *(nodes.CAST, *nodes.SLICES, *_SUMS, "aten.amax", "aten.amin", "aten.cat", "aten.constant_pad_nd"),
    *(f"aten.{op}" for op in ("gather", "index", "index_put", "scatter", "scatter_add", "copy", "copy_")),
    *(f"aten.{op}" for op in ("slice_scatter", "select_scatter", "embedding_dense_backward")),
}


class Tie(NamedTuple):
    test: fx.Node  # an op whose result may jump when `value` changes in its last bit
    result: fx.Node  # a function of `value` that is not pointwise, and that `test` sees too
    value: fx.Node


def find_ties(graph: fx.Graph, backward: Container[fx.Node] = ()) -> Iterator[Tie]:
    """For a joint graph, `backward` holds the ops that are not part of its forward."""

    def is_fresh(node: fx.Node) -> bool:
        """Whether a test that reads the node may compute it afresh, from the node's operands."""
        # The backward keeps the result of a forward op such as a sort, and does not decide again.
        return _is_local(node) or (node in backward and not nodes.is_product(node))

    for test in graph.nodes:
        if is_fresh(test) and _may_jump(test) and not _guards_logarithm(test):
            yield from _ties_of(test, is_fresh)


def _ties_of(test: fx.Node, is_fresh: Callable[[fx.Node], bool]) -> Iterator[Tie]:
    seen = _walk(test, is_fresh)
    # A sum may pick one element, as (v * one_hot).sum() does. Only a test for equality could depend on that.
    sums = () if nodes.name(test) in ("aten.eq", "aten.ne") else _SUMS

    def may_select(node: fx.Node) -> bool:
        return not nodes.is_product(node) and nodes.name(node) not in sums

    results = [node for node in seen if not is_fresh(node) and may_select(node)]
    behind = {result: _walk(result, lambda x: x not in seen and may_select(x)) for result in results}
    for result, sources in behind.items():
        if shared := [node for node in sources if node in seen]:
            # The backward may spell an operand a second time, and the partitioner will merge the two.
            values = [*shared, *_operands(result)]
        elif any(other is not result and sources.keys() & behind[other].keys() for other in behind):
            values = [result, *_operands(result)]  # as in v.gather(1, label) == v.amax(1)
        else:
            continue
        for value in map(_before_exact_ops, values):
            if value.op == "call_function" and nodes.name(value) not in nodes.FILLS:
                yield Tie(test, result, value)


def _may_jump(node: fx.Node) -> bool:
    reads_layout = nodes.name(node).startswith("aten.sym_")
    if node.op != "call_function" or nodes.is_view(node) or nodes.is_item(node) or reads_layout:
        return False
    rounds = node.kwargs.get("rounding_mode") is not None
    return rounds or not _holds_floats(node) or nodes.name(node) not in _CONTINUOUS


def _guards_logarithm(test: fx.Node) -> bool:
    """Whether it tests probabilities for zero or NaN, as `xlogy` does. No element lies just at that edge by design."""
    name = nodes.name(test)
    guards = name == "aten.isnan" or (name in ("aten.eq", "aten.ne", "aten.gt", "aten.le") and test.args[1:] == (0,))
    return guards and softmax.is_exponential(nodes.source(test))


def _is_local(node: fx.Node) -> bool:
    """Whether each element of the result needs just one element of each operand."""
    return nodes.is_pointwise(node) or nodes.has_pointwise_tag(node) or nodes.is_part(node)


def _holds_floats(node: fx.Node) -> bool:
    value = node.meta.get("val")
    parts = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(part, torch.Tensor) and part.is_floating_point() for part in parts)


def _operands(node: fx.Node) -> Iterator[fx.Node]:
    """Integers and bools have no rounding. The op that made them of floats is a test in its own right."""
    return filter(_holds_floats, node.all_input_nodes)


def _walk(start: fx.Node, through: Callable[[fx.Node], bool]) -> dict[fx.Node, None]:
    """The operands of `start`, and in turn those of each node that `through` accepts. The nearest come first."""
    found: dict[fx.Node, None] = {}
    queue = [start]
    for node in queue:
        if len(found) >= _MAX_NODES:
            break
        new = [operand for operand in _operands(node) if operand not in found]
        found.update(dict.fromkeys(new))
        queue.extend(filter(through, new))
    return found


def _before_exact_ops(node: fx.Node) -> fx.Node:
    """Steps back over the ops that give the same bits whoever computes them."""
    while True:
        name = nodes.name(node)
        widens = name == nodes.CAST and nodes.dtype_of(node).itemsize > nodes.dtype_of(nodes.source(node)).itemsize
        is_part = name in nodes.SLICES or nodes.is_item(node)
        if not (widens or is_part or nodes.is_view(node) or name in ("aten.abs", "aten.neg")):
            return node
        node = nodes.source(node)
