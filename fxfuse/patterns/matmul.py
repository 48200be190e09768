"""Recognises the nodes that are a matrix product or a batch of them, whatever Inductor has wrapped around them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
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

_QUANTISER_NODES = 64  # at most
_KEEP_ORDER = ("aten.clone", "aten.expand", "aten.reshape", "aten.view", "aten._unsafe_view", "aten.unsqueeze")


@dataclass(frozen=True)
class Matmul:
    """alpha * scales * left @ right + beta * bias. An operand is 3-D if each sample, or expert, has its own."""

    node: fx.Node
    left: Operand
    right: Operand
    bias: fx.Node | None
    alpha: float
    beta: float
    scales: tuple[fx.Node, ...] = ()
    precision: str | None = None  # of an 8-bit product, whose operator settles it
    ends: fx.Node | None = None  # of the experts' runs of rows, if the product is routed

    @property
    def m(self) -> Size:
        return self.left.shape[-2]

    @property
    def n(self) -> Size:
        return self.right.shape[-1]

    @property
    def b(self) -> Size:
        return 1 if self.ends else next((x.shape[0] for x in (self.left, self.right) if len(x.shape) == 3), 1)

    def lift(self, left: ir.Value, right: ir.Value, read: Callable[[fx.Node], ir.Value]) -> ir.Value:
        """The Value of the node, from those of its operands. `read` gives those of its bias and its scales."""
        value = ir.dot(left, right)
        for scale in self.scales:
            value = apply("mul", value, read(scale))
        if self.alpha != 1:
            value = apply("mul", value, self.alpha)
        if self.bias is not None:
            bias = read(self.bias)
            value = apply("add", value, bias if self.beta == 1 else apply("mul", bias, self.beta))
        dtype = nodes.dtype_of(self.node)
        return ir.rounded(value, dtype) if dtype.is_floating_point else value

    def pairs_with(self, other: Matmul) -> bool:
        """Whether one kernel can compute both, reading the left operand once."""
        same_left = _identity(self.left.node) == _identity(other.left.node) and self.left.steps == other.left.steps
        same_left |= bool(self.precision) and _are_copies(self.left.node, other.left.node, set())
        kinds = {(each.right.shape, each.right.dtype, each.precision, each.ends) for each in (self, other)}
        return same_left and len(kinds) == 1


def recognise(node: fx.Node, order: Order | None = None) -> Matmul:
    """Raises ProgramError if a node of `nodes.SEEDS` is not a product that a Program can hold.

    With `order`, which tells where tensors are changed in place, it looks through copies that only repeat a matrix.
    """
    named = nodes.arguments(node)
    bias = named["self"] if "beta" in named else None
    first, second = nodes.operands(node)
    left, right = Operand.of(first), Operand.of(second)
    if 0 in (*left.shape, *right.shape):
        raise ProgramError(Why.EMPTY_PRODUCT())
    if nodes.name(node) == nodes.GROUPED_MM:
        return _routed(node, left, right)
    if nodes.name(node) not in nodes.MATMULS:
        return _quantised(node, left, right)
    if KINDS.get(left.dtype) != FLOAT or nodes.dtype_of(node) != left.dtype:
        raise ProgramError(Why.PRODUCT_DTYPE(operands=left.dtype, result=nodes.dtype_of(node)))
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


def _routed(node: fx.Node, left: Operand, right: Operand) -> Matmul:
    named, result = nodes.arguments(node), nodes.dtype_of(node)
    if (len(left.shape), len(right.shape)) != (2, 3):
        raise ProgramError(Why.NOT_ROUTED())
    if {left.dtype, right.dtype, result} not in ({torch.bfloat16}, {torch.float16}):
        raise ProgramError(Why.PRODUCT_DTYPE(operands=left.dtype, result=result))
    if named["bias"] is not None or named["offs"].meta["val"].device != node.meta["val"].device:
        raise ProgramError(Why.EAGER_REFUSES(what="a bias, or offsets on another device"))
    return Matmul(node, left, right, None, 1, 1, ends=named["offs"])


def _quantised(node: fx.Node, left: Operand, right: Operand) -> Matmul:
    named, dtypes, result = nodes.arguments(node), {left.dtype, right.dtype}, nodes.dtype_of(node)
    if dtypes == {torch.int8}:
        # Past 2^24 the region's float32 is not exact, so it can stand only where the graph makes a float of it too.
        if not all(nodes.is_pointwise(x) and nodes.dtype_of(x).is_floating_point for x in nodes.readers(node)):
            raise ProgramError(Why.INTEGER_PRODUCT())
        m, *widths = *left.shape, right.shape[1]
        if (isinstance(m, int) and m <= 16) or any(isinstance(width, int) and width % 8 for width in widths):
            raise ProgramError(Why.EAGER_REFUSES(what="these sizes"))
        return Matmul(node, left, right, None, 1, 1, precision="native")
    if dtypes - {torch.float8_e5m2} != {torch.float8_e4m3fn} or KINDS.get(result) != FLOAT:
        raise ProgramError(Why.PRODUCT_DTYPE(operands=left.dtype, result=result))
    scales = named["scale_a"], named["scale_b"]
    for scale, vector in zip(scales, ((left.shape[0], 1), (1, right.shape[1])), strict=True):
        fits = shape_of(scale) in (vector, (), (1,), (1, 1)) and nodes.dtype_of(scale) == torch.float32
        if not fits or named["scale_result"] is not None:
            raise ProgramError(Why.SCALING())
        if scale.meta["val"].device != node.meta["val"].device:
            raise ProgramError(Why.EAGER_REFUSES(what="scales on another device"))
    if (bias := named["bias"]) is not None:
        along_columns = shape_of(bias) in (right.shape[1:], (1, right.shape[1]))
        if not along_columns or nodes.dtype_of(bias) != result or result == torch.float32:
            raise ProgramError(Why.EAGER_REFUSES(what="this bias"))
    return Matmul(node, left, right, bias, 1, 1, scales, "fp8_fast" if named["use_fast_accum"] else "fp8")


def _are_copies(a: Any, b: Any, met: set[tuple[fx.Node, fx.Node]]) -> bool:
    """Whether the graph computes one thing twice, as each layer does that quantises the same input."""
    if isinstance(a, fx.Node) and isinstance(b, fx.Node) and a is not b:
        if (a, b) in met:
            return True
        met.add((a, b))
        pure = nodes.is_view(a) or nodes.is_pointwise(a) or nodes.name(a) in ("aten.amax", "aten.amin", *nodes.FILLS)
        alike = pure and len(met) <= _QUANTISER_NODES and (a.target, a.kwargs) == (b.target, b.kwargs)
        return alike and _are_copies(a.args, b.args, met)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(_are_copies(*pair, met) for pair in zip(a, b, strict=True))
    return bool(a == b)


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
