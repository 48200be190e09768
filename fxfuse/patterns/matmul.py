"""Recognises the nodes that are a plain matrix product, whatever Inductor has wrapped around their operands."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import fx

from fxfuse.ir.extent import ProgramError
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.value import KINDS
from fxfuse.patterns import nodes
from fxfuse.patterns.alignment import before_padding
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.sizes import Size, product, shape_of, strides_of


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


def _depth_before_padding(left: fx.Node, right: fx.Node) -> Size | None:
    a, b = before_padding(left), before_padding(right)
    return shape_of(a)[1] if a is not None and b is not None and shape_of(a)[1] == shape_of(b)[0] else None


def _identity(node: fx.Node) -> Any:
    """Equal for nodes that are the same views and casts of one tensor. Each linear layer makes its own."""
    if nodes.is_view(node) or nodes.name(node) in (nodes.CAST, "aten.constant_pad_nd"):
        detail = node.args[1:] if nodes.name(node) in ("aten.permute", "aten.constant_pad_nd") else ()
        return (node.target, detail, shape_of(node), nodes.dtype_of(node), _identity(nodes.source(node)))
    return node
