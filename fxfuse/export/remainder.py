"""Prepares what is not fused to run one operator at a time, with no Inductor to clean up after it."""

from __future__ import annotations

import operator

import torch
from torch import fx

from fxfuse.host import dispatch
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, ROW, TILE
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.program import Output, Program
from fxfuse.patterns import nodes
from fxfuse.runtime import op

aten = torch.ops.aten
_ARITHMETIC = {aten.add.Tensor: "add", aten.sub.Tensor: "sub", aten.mul.Tensor: "mul", aten.div.Tensor: "div"}
_FLOATS = [dtype for dtype, kind in ir.KINDS.items() if kind == FLOAT]
_LARGE = range(1 << 20, 1 << 31)  # elements: enough to outweigh a launch from Python, and few enough for the kernels


def tidy(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        if _is_needless_copy(node):
            node.replace_all_uses_with(nodes.source(node))
            graph.erase_node(node)
    for node in list(graph.nodes):
        if program := _broadcast_tail(node):
            with graph.inserting_before(node), dispatch.fake_tensors(node.meta["val"]):
                arguments = (list(node.args), list(node.meta["val"].shape), program.line)
                call = graph.call_function(op.fused, arguments)
                call.meta["val"] = op.fused(*fx.map_arg(arguments, lambda arg: arg.meta["val"]))
            node.target, node.args = operator.getitem, (call, 0)


def _is_needless_copy(node: fx.Node) -> bool:
    """The graph writes to its inputs only at its end, so a copy matters only to a result or to such a write."""
    if nodes.name(node) not in ("aten.clone", "aten.alias", "aten.detach"):
        return False
    copy, original = node.meta["val"], nodes.source(node).meta["val"]
    if (copy.stride(), copy.storage_offset()) != (original.stride(), original.storage_offset()):
        return False
    return nodes.name(node) != "aten.clone" or all(
        reader.target is op.fused or nodes.is_pointwise(reader) or nodes.name(reader) in nodes.MATMULS
        for reader in nodes.readers(node)
    )


def _broadcast_tail(node: fx.Node) -> Program | None:
    """A large matrix combined with a vector from a region. Eager PyTorch does not vectorize an op that broadcasts."""
    if node.target not in _ARITHMETIC or node.kwargs or len(node.args) != 2 or not all(map(nodes.is_tensor, node.args)):
        return None
    result, operands = node.meta["val"], [arg for arg in node.args if isinstance(arg, fx.Node)]
    if result.dim() != 2 or result.numel() not in _LARGE or result.dtype not in _FLOATS or not result.is_contiguous():
        return None
    rows, columns = result.shape
    extents = {(rows, 1): ROW, (1, columns): COLUMN, (rows, columns): TILE}
    values = []
    for position, operand in enumerate(operands):
        x = operand.meta["val"]
        extent = extents.get(tuple(x.shape))
        if extent is None or x.dtype != result.dtype or not x.is_cuda or not (extent == TILE or _is_fused(operand)):
            return None
        values.append(ir.tensor(position, extent, x.dtype))
    if sum(value.extent == TILE for value in values) != 1:
        return None
    return Program((Output(ir.pointwise(_ARITHMETIC[node.target], *values, dtype=result.dtype)),))


def _is_fused(node: fx.Node) -> bool:
    item = nodes.under_views(node)
    return nodes.is_item(item) and nodes.source(item).target is op.fused
