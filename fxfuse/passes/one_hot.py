"""Shortens the backward of a cross-entropy or a `gather` of log-probabilities. This works on the joint graph.

Log-softmax's backward sums the incoming gradient along each row. When that gradient is zero but for one label, the
sum needs no pass over the row, and what is left of the backward is one pointwise kernel. Inductor would tune that
kernel at random, and lose most of what fusing the head gained, so its launch is settled here too.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fxfuse.host import wide
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import shape_of

aten = torch.ops.aten


def run(joint: fx.Graph, job: Job) -> int:
    """Only in the backward: there the forward has checked the indices, and a result may share an input's memory."""
    backward, shortened = nodes.backward_of(joint), 0
    for total in filter(backward.__contains__, joint.find_nodes(op="call_function", target=aten.sum.dim_IntList)):
        named, rank = nodes.arguments(total), len(shape_of(total))
        if named["keepdim"] and named["dtype"] is None and named["dim"] in ([-1], [rank - 1]):
            with joint.inserting_before(total):
                if short := _row_sum(nodes.source(total), total):
                    for user in total.users:
                        wide.launch_wide(user)
                    total.replace_all_uses_with(short)
                    joint.erase_node(total)
                    shortened += 1
    return shortened


def _row_sum(node: fx.Node, total: fx.Node) -> fx.Node | None:
    """The sum of `node` along its last axis, if that is a scatter of one element in each row, scaled by row."""
    name, column, dtype = nodes.name(node), shape_of(total), nodes.dtype_of(node)
    if not dtype.is_floating_point:
        return None
    if name in ("aten.scatter", "aten.scatter_add"):
        zeros, axis, index, placed = node.args[:4]
        if (
            nodes.fill_of(zeros) != 0
            or axis not in (-1, len(column) - 1)
            or not _has_shape(index, column)
            or node.kwargs
        ):
            return None
        if isinstance(placed, fx.Node):
            return placed if _has_shape(placed, column) else None
        ones = _call(total, torch.ops.prims.convert_element_type.default, _call(total, aten.ge.Scalar, index, 0), dtype)
        return _call(total, aten.mul.Tensor, ones, placed)
    if name == nodes.CAST:
        inner = _row_sum(nodes.source(node), total)
        return inner and _call(total, node.target, inner, *node.args[1:])
    if (
        name == "aten.mul"
        and _has_shape(factor := node.args[1], column)
        and (inner := _row_sum(nodes.source(node), total))
    ):
        # The row's zeros still count: times a factor that is not finite, they make the sum NaN.
        zeros = _call(total, aten.mul.Tensor, factor, 0)
        return _call(total, aten.add.Tensor, _call(total, aten.mul.Tensor, inner, factor), zeros)
    return None


def _has_shape(node: Any, shape: Any) -> bool:
    return nodes.is_tensor(node) and shape_of(node) == shape


def _call(total: fx.Node, target: Any, *args: Any) -> fx.Node:
    """A part of the sum. It keeps the sum's tags, by which the partitioner knows it for a node of the backward."""
    return nodes.emit(total, total.meta.keys() - {"tensor_meta"}, target, *args)
