"""Steers what a training graph saves for its backward. This works on the joint graph, before it is cut in two."""

from __future__ import annotations

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fxfuse.patterns import nodes

_EXTREMA = ("aten.amax", "aten.amin", "aten.max", "aten.min")
# An identity that the partitioner neither recomputes nor takes for a view. Inductor's own graphs never hold it.
_MARK = torch.ops.aten.alias_copy.default


def steer(joint: fx.Graph) -> None:
    for node in list(joint.nodes):
        if nodes.name(node) == "aten.eq":
            _save_operand_of_extreme(node)
        elif nodes.name(node) in nodes.MATMULS and "recompute" not in node.meta:
            _save_slice_of_product(node)


def remove_marks(graph: fx.Graph) -> None:
    """Takes out of a forward graph what `steer` put in."""
    for mark in graph.find_nodes(op="call_function", target=_MARK):
        if mark.meta.get("fxfuse_mark"):
            mark.replace_all_uses_with(nodes.source(mark))
            graph.erase_node(mark)


def _save_slice_of_product(matmul: fx.Node) -> None:
    """The partitioner would save the whole product and slice it again, so the slice could not move onto an operand.

    That would cost every head with an odd vocabulary its fusion, because Inductor pads such a matmul.
    """
    node, last_slice = matmul, None
    while len(node.users) == 1:
        (node,) = node.users
        if nodes.name(node) == "aten.slice" and not nodes.is_view(node):
            last_slice = node
        elif not nodes.is_view(node):
            break
    # A saved tensor that seems to share no memory with a result may be overwritten by the backward.
    if last_slice is None or not all(map(nodes.fuses_producers, nodes.readers(last_slice))):
        return
    with matmul.graph.inserting_after(last_slice):
        mark = matmul.graph.call_function(_MARK, (last_slice,))
    mark.meta = {**last_slice.meta, "recompute": CheckpointPolicy.MUST_SAVE, "fxfuse_mark": True}
    last_slice.replace_all_uses_with(mark, lambda user: user is not mark)


def _save_operand_of_extreme(comparison: fx.Node) -> None:
    """The backward of `amax` finds the winners by comparing its operand with the saved maximum.

    If it recomputed the operand, Inductor's rounding could differ from that of the kernel that took the maximum.
    No element would be equal, and the gradient would be 0/0.
    """
    for extreme in map(_before_exact_ops, filter(nodes.is_tensor, comparison.all_input_nodes)):
        if nodes.name(extreme) in _EXTREMA:
            operand = _before_exact_ops(nodes.source(extreme))
            if operand.op == "call_function":
                operand.meta["recompute"] = CheckpointPolicy.MUST_SAVE


def _before_exact_ops(node: fx.Node) -> fx.Node:
    """Steps back over the ops that give the same bits whoever computes them."""
    while True:
        name = nodes.name(node)
        widens = name == nodes.CAST and nodes.dtype_of(node).itemsize > nodes.dtype_of(nodes.source(node)).itemsize
        if not (widens or nodes.is_view(node) or name in ("aten.abs", "aten.neg")):
            return node
        node = nodes.source(node)
