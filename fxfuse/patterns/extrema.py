"""Keeps the gradients of max and min right.

The backward of `amax` finds the winners by comparing its operand with the saved maximum. If it recomputed the
operand, Inductor's rounding could differ from that of the kernel that took the maximum; no element would be equal,
and the gradient would be 0/0. So such an operand is saved instead.
"""

from __future__ import annotations

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from fxfuse.patterns import nodes

_EXTREMA = ("aten.amax", "aten.amin", "aten.max", "aten.min")


def save_compared_operands(joint: fx.Graph) -> None:
    for node in joint.nodes:
        if nodes.name(node) == "aten.eq":
            for extreme in map(_before_exact_ops, filter(nodes.is_tensor, node.all_input_nodes)):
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
