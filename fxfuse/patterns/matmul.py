"""Recognises the nodes that are a plain matrix product, whatever Inductor has wrapped around their operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from fxfuse.ir.extent import ProgramError
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.value import KINDS
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.sizes import Size, product, shape_of, strides_of

_ALIGNMENT = 16  # bytes; Inductor pads a matmul's operands to a multiple of this


@dataclass(frozen=True)
class Matmul:
    """alpha * left @ right + beta * bias."""

    node: fx.Node
    left: Operand
    right: Operand
    bias: fx.Node | None
    alpha: float
    beta: float

    @property
    def m(self) -> Size:
        return self.left.shape[0]

    @property
    def n(self) -> Size:
        return self.right.shape[1]

    def pairs_with(self, other: Matmul) -> bool:
        """Whether one kernel can compute both, reading the left operand once."""
        same_left = _identity(self.left.node) == _identity(other.left.node) and self.left.steps == other.left.steps
        return same_left and self.right.shape == other.right.shape


def recognise(node: fx.Node) -> Matmul:
    """Raises ProgramError if a node of `nodes.MATMULS` is not one product that a Program can hold."""
    named = nodes.arguments(node)
    bias = named["self"] if "beta" in named else None
    first, second = (arg for arg in node.args[1 if bias else 0 :][:2] if isinstance(arg, fx.Node))
    left, right = Operand.of(first), Operand.of(second)
    if KINDS.get(left.dtype) != FLOAT or nodes.dtype_of(node) != left.dtype:
        raise ProgramError(f"a product of {left.dtype} into {nodes.dtype_of(node)} is not supported")
    if 0 in (*left.shape, *right.shape):
        raise ProgramError("the product is empty")
    alpha, beta = named.get("alpha", 1), named.get("beta", 1)
    if not all(isinstance(number, int | float) for number in (alpha, beta)) or alpha == 0:
        raise ProgramError("its alpha is zero, or its alpha or beta is not a constant")
    if len(left.shape) == 3:
        if right.shape[0] != 1 and strides_of(second)[0] != 0:
            raise ProgramError("it is a batch of matmuls, each with its own right operand")
        left = left.reshape((product(left.shape[:2]), left.shape[2]))
        right = right.slice(0, 0, 1).reshape(right.shape[1:])
    elif (depth := _depth_before_padding(first, second)) is not None:
        left, right = left.slice(1, 0, depth), right.slice(0, 0, depth)
    return Matmul(node, left, right, bias if beta != 0 else None, float(alpha), float(beta))


def unpadded(operand: Operand) -> Operand:
    """Reads the tensor that Inductor padded, where the operand slices all of the padding off again.

    A matrix with unaligned rows keeps its padded copy, which the kernels load faster.
    """
    inner = _before_padding(operand.node)
    if inner is None or not operand.steps:
        return operand
    shape = list(shape_of(operand.node))
    for view, *args in operand.steps:
        if view is torch.ops.aten.slice.Tensor and (args[1], args[3]) == (0, 1):
            shape[args[0]] = args[2]
        else:
            return operand
    if tuple(shape) != shape_of(inner):
        return operand
    pitches = [stride for stride, size in zip(strides_of(inner), shape, strict=True) if size != 1 and stride != 1]
    aligned = all(isinstance(pitch, int) and pitch * operand.dtype.itemsize % _ALIGNMENT == 0 for pitch in pitches)
    return Operand.of(inner) if aligned else operand


def _before_padding(node: fx.Node) -> fx.Node | None:
    """The tensor that this node extends with zeros at the ends of its axes."""
    if nodes.name(node) != "aten.constant_pad_nd":
        return None
    named = nodes.arguments(node)
    widths = named["pad"]
    if named["value"] != 0 or not all(isinstance(width, int) and width >= 0 for width in widths) or any(widths[::2]):
        return None
    return nodes.source(node)


def _depth_before_padding(left: fx.Node, right: fx.Node) -> Size | None:
    a, b = _before_padding(left), _before_padding(right)
    return shape_of(a)[1] if a is not None and b is not None and shape_of(a)[1] == shape_of(b)[0] else None


def _identity(node: fx.Node) -> Any:
    """Equal for nodes that are the same views and casts of one tensor. Each linear layer makes its own."""
    if nodes.is_view(node) or nodes.name(node) in (nodes.CAST, "aten.constant_pad_nd"):
        detail = node.args[1:] if nodes.name(node) in ("aten.permute", "aten.constant_pad_nd") else ()
        return (node.target, detail, shape_of(node), nodes.dtype_of(node), _identity(nodes.source(node)))
    return node
