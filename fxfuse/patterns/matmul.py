"""Recognises the nodes that are a matrix product or a batch of them, whatever Inductor has wrapped around them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import ProgramError
from fxfuse.ir.idioms import apply
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.value import KINDS
from fxfuse.patterns import nodes
from fxfuse.patterns.alignment import before_padding
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.order import Order
from fxfuse.patterns.sizes import Size, product, shape_of, strides_of
from fxfuse.reasons import Why

_KEEP_ORDER = ("aten.clone", "aten.expand", "aten.reshape", "aten.view", "aten._unsafe_view", "aten.unsqueeze")


@dataclass(frozen=True)
class Matmul:
    """alpha * left @ right + beta * bias. An operand is 3-D if each sample has its own, and 2-D otherwise."""

    node: fx.Node
    left: Operand
    right: Operand
    bias: fx.Node | None
    alpha: float
    beta: float

    @property
    def m(self) -> Size:
        return self.left.shape[-2]

    @property
    def n(self) -> Size:
        return self.right.shape[-1]

    @property
    def b(self) -> Size:
        return next((operand.shape[0] for operand in (self.left, self.right) if len(operand.shape) == 3), 1)

    def lift(self, left: ir.Value, right: ir.Value, read: Callable[[fx.Node], ir.Value]) -> ir.Value:
        """The Value of the node, from those of its operands. `read` gives that of its bias."""
        value = ir.dot(left, right)
        if self.alpha != 1:
            value = apply("mul", value, self.alpha)
        if self.bias is not None:
            bias = read(self.bias)
            value = apply("add", value, bias if self.beta == 1 else apply("mul", bias, self.beta))
        return ir.rounded(value, nodes.dtype_of(self.node))

    def pairs_with(self, other: Matmul) -> bool:
        """Whether one kernel can compute both, reading the left operand once."""
        same_left = _identity(self.left.node) == _identity(other.left.node) and self.left.steps == other.left.steps
        return same_left and self.right.shape == other.right.shape


def recognise(node: fx.Node, order: Order | None = None) -> Matmul:
    """Raises ProgramError if a node of `nodes.MATMULS` is not a product that a Program can hold.

    With `order`, which tells where tensors are changed in place, it looks through copies that only repeat a matrix.
    """
    named = nodes.arguments(node)
    bias = named["self"] if "beta" in named else None
    first, second = (arg for arg in node.args[1 if bias else 0 :][:2] if isinstance(arg, fx.Node))
    left, right = Operand.of(first), Operand.of(second)
    if KINDS.get(left.dtype) != FLOAT or nodes.dtype_of(node) != left.dtype:
        raise ProgramError(Why.PRODUCT_DTYPE(operands=left.dtype, result=nodes.dtype_of(node)))
    if 0 in (*left.shape, *right.shape):
        raise ProgramError(Why.EMPTY_PRODUCT())
    alpha, beta = named.get("alpha", 1), named.get("beta", 1)
    if not all(isinstance(number, int | float) for number in (alpha, beta)) or alpha == 0:
        raise ProgramError(Why.ALPHA_OR_BETA())
    bias = bias if beta != 0 else None
    if len(left.shape) == 3 and (shared := _shared(second, node, order)):
        right = shared
        if bias is None or _folds(bias, *left.shape[:2]):
            left = left.reshape((product(left.shape[:2]), left.shape[2]))
    elif len(left.shape) == 3 and (shared := _shared(first, node, order)):
        left = shared
    elif (depth := _depth_before_padding(first, second)) is not None:
        last = len(left.shape) - 1
        left, right = left.slice(last, 0, depth), right.slice(last - 1, 0, depth)
    return Matmul(node, left, right, bias, float(alpha), float(beta))


def _shared(batch: fx.Node, matmul: fx.Node, order: Order | None) -> Operand | None:
    """The one matrix that a batch repeats, if it does."""
    shape, node = shape_of(batch)[-2:], batch
    while any(size != 1 and stride != 0 for size, stride in zip(shape_of(node)[:-2], strides_of(node), strict=False)):
        if order is None or nodes.name(node) not in _KEEP_ORDER or not nodes.is_view(node):
            return None
        node = nodes.source(node)
        if shape_of(node)[-2:] != shape or not order.undisturbed(node, matmul):
            return None
    operand = Operand.of(node)
    for axis in range(len(operand.shape) - 2):
        operand = operand.slice(axis, 0, 1)
    return operand.reshape(shape)


def _folds(bias: fx.Node, b: Size, m: Size) -> bool:
    """Whether a bias still lines up with the product once the samples are folded into its rows."""
    steps = [0 if size == 1 else stride for size, stride in zip(shape_of(bias), strides_of(bias), strict=True)]
    sample, row, column = [0, 0, 0, *steps][-3:]
    return 1 in (b, m) or column == 0 or sample == product((row, m))


def _depth_before_padding(left: fx.Node, right: fx.Node) -> Size | None:
    a, b = before_padding(left), before_padding(right)
    return shape_of(a)[-1] if a is not None and b is not None and shape_of(a)[-1] == shape_of(b)[-2] else None


def _identity(node: fx.Node) -> Any:
    """Equal for nodes that are the same views and casts of one tensor. Each linear layer makes its own."""
    if nodes.is_view(node) or nodes.name(node) in (nodes.CAST, "aten.constant_pad_nd"):
        detail = node.args[1:] if nodes.name(node) in ("aten.permute", "aten.constant_pad_nd") else ()
        return (node.target, detail, shape_of(node), nodes.dtype_of(node), _identity(nodes.source(node)))
    return node
