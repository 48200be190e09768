"""Lifts a head's tensors into Values, from its results back to the product.

A tensor is *wide*, with an element for each token and class, or else has one element for each token.
"""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

import torch
from torch import fx

from fxfuse.ir import idioms
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW, SCALAR, TILE, Extent, ProgramError
from fxfuse.ir.idioms import apply
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.value import Value
from fxfuse.passes.low_memory.head import REDUCTIONS, Exit, Head, Way, reduced_axes
from fxfuse.passes.low_memory.rows import Rows, cut_of
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.pointwise import compute, constant
from fxfuse.patterns.sizes import Shape, Size, product, shape_of

_MAX_DEPTH = 96


class Input(NamedTuple):
    operand: Operand | None  # None for the numbers of the classes as a column, and for True in each of `rows`
    extent: Extent
    rows: Rows = ()


class Lifter:
    """For one Program. `own` holds its results and all that needs them, which it cannot read as inputs.

    `seed`, a scalar, is taken to be 1.
    """

    def __init__(self, head: Head, own: Container[fx.Node], seed: fx.Node | None = None) -> None:
        self.head, self.own, self.seed = head, own, seed
        self.inputs: dict[Input, Value] = {}
        self.sizes: list[Size] = []  # the integers that the Program reads, after the chunk's M and N
        self._known: dict[tuple[fx.Node, Rows, bool], Value] = {}
        self._depth = 0

    def result(self, out: Exit) -> Value:
        if out.way in (Way.PER_TOKEN, Way.TOTAL):
            value = ir.expand(self._reduction(out.node, out.rows), ROW)
            return value if out.way is Way.TOTAL else ir.cast(value, nodes.dtype_of(out.node))
        tile = ir.cast(ir.expand(self._lift(out.wide, (), wide=True), TILE), nodes.dtype_of(out.wide))
        return idioms.reduce("sum", tile, COLUMN) if out.way is Way.PER_CLASS else tile

    def size(self, size: Size) -> Value:
        if isinstance(size, int):
            return ir.constant(size)
        if size not in self.sizes:
            self.sizes.append(size)
        return ir.size(2 + self.sizes.index(size))

    def _lift(self, node: fx.Node, rows: Rows, wide: bool) -> Value:
        if (node, rows, wide) not in self._known:
            if self._depth >= _MAX_DEPTH:
                raise ProgramError(f"a chain of more than {_MAX_DEPTH} ops leads to its results")
            self._depth += 1
            self._known[node, rows, wide] = self._compute(node, rows, wide)
            self._depth -= 1
        return self._known[node, rows, wide]

    def _compute(self, node: fx.Node, rows: Rows, wide: bool) -> Value:
        name, shape = nodes.name(node), shape_of(node)
        if node is self.head.matmul.node and not rows:
            return self._product()
        if not wide and name in REDUCTIONS and self._reduces_classes(node):
            return ir.cast(self._reduction(node, rows), nodes.dtype_of(node))
        if not wide and node not in self.own:
            return self._read(node, shape, rows, wide)
        if (fill := nodes.fill_of(node)) is not None:
            return constant(fill, nodes.dtype_of(node), stored=True)
        if (source := nodes.reshaped(node)) is not None and (not wide or shape_of(source)[-1:] == shape[-1:]):
            return self._lift(source, rows, wide)
        if name == "aten.expand":
            return self._operand(nodes.source(node), shape, rows, wide)
        if nodes.is_pointwise(node):
            return compute(self, node, lambda arg: self._operand(arg, shape, rows, wide))
        if name == "aten.slice" and rows and rows[-1] == cut_of(node, wide):
            return self._lift(nodes.source(node), rows[:-1], wide)
        if name == "aten.slice_scatter":
            inner = (*rows, cut_of(node, wide))
            part, rest = (
                self._lift(nodes.arguments(node)["src"], inner, wide),
                self._lift(nodes.source(node), rows, wide),
            )
            return apply("where", self._input(Input(None, ROW, inner), torch.bool), part, rest)
        if wide and (scatter := nodes.one_hot(node)):
            return self._one_hot(node, *scatter, rows)
        return self._read(node, shape, rows, wide)

    def _product(self) -> Value:
        matmul = self.head.matmul
        left, right = (self._input(Input(x, to), x.dtype) for x, to in ((matmul.left, LEFT), (matmul.right, RIGHT)))
        value = ir.dot(left, right) if matmul.alpha == 1 else apply("mul", ir.dot(left, right), matmul.alpha)
        if matmul.bias is not None:
            bias = self._operand(matmul.bias, shape_of(matmul.node), (), wide=True)
            value = apply("add", value, bias if matmul.beta == 1 else apply("mul", bias, matmul.beta))
        return ir.rounded(value, nodes.dtype_of(matmul.node))

    def _operand(self, node: fx.Node, shape: Shape, rows: Rows, wide: bool) -> Value:
        """A tensor that broadcasts to `shape`."""
        own = (1,) * (len(shape) - len(shape_of(node))) + shape_of(node)
        if node is self.seed:
            return ir.constant(1.0)
        if own == shape or (wide and own == (*shape[:-1], 1)):
            return self._lift(node, rows, wide and own == shape)
        if product(own) == 1 and node in self.own and nodes.is_pointwise(node):
            return compute(self, node, lambda arg: self._operand(arg, shape, rows, wide))
        return self._read(node, shape, rows, wide)

    def _read(self, node: fx.Node, shape: Shape, rows: Rows, wide: bool) -> Value:
        if (fill := nodes.fill_of(node)) is not None:
            return constant(fill, nodes.dtype_of(node), stored=True)
        if node in self.own or node in self.head.wide:
            raise ProgramError(
                f"{nodes.name(node)} needs several tokens' results before it can be applied to the logits"
            )
        operand, own, n = Operand.of(node), shape_of(node), self.head.matmul.n
        if product(own) == 1:
            device = self.head.matmul.node.meta["val"].device
            on_host = node.meta["val"].device != device
            found = Input(Operand(node, (1, 1), (), device) if on_host else operand.reshape((1, 1)), SCALAR)
        elif not wide or own[-1] == 1:
            found = Input(operand.expand((*shape[:-1], 1) if wide else shape), ROW, rows)
        elif product(own[:-1]) == 1:
            found = Input(operand.reshape((1, n)), COLUMN)
        elif not rows and product(own) == product(shape):
            found = Input(operand.reshape((self.head.matmul.m, n)), TILE)
        else:
            raise ProgramError("they meet a tensor that would have to be copied to their size")
        return self._input(found, operand.dtype)

    def _input(self, found: Input, dtype: torch.dtype) -> Value:
        return self.inputs.setdefault(found, ir.tensor(len(self.inputs), found.extent, dtype))

    def _reduces_classes(self, node: fx.Node) -> bool:
        """Whether it is a reduction for this Program: one of its results, or the sum in the gradient of a softmax."""
        source = nodes.source(node)
        if source in self.head.wide:
            return node in self.own and any(out.node is node and out.way is Way.PER_TOKEN for out in self.head.exits)
        shape = shape_of(source)
        over_classes = len(shape) > 1 and shape[-1] == self.head.matmul.n and reduced_axes(node) == {len(shape) - 1}
        return nodes.name(node) == "aten.sum" and over_classes and nodes.dtype_of(source).is_floating_point

    def _reduction(self, node: fx.Node, rows: Rows) -> Value:
        name, tile = REDUCTIONS[nodes.name(node)], self._lift(nodes.source(node), rows, wide=True)
        if name == "sum" and tile.kind == FLOAT and ROW.covers(tile.extent):
            return apply("mul", tile, idioms.length(TILE, ROW))
        index = [self._lift(nodes.arguments(node)["index"], rows, wide=False)] if name == "pick" else []
        return idioms.reduce(name, ir.expand(tile, TILE), ROW, *index)

    def _one_hot(self, node: fx.Node, index: fx.Node, placed: fx.Node | float, rows: Rows) -> Value:
        label = ir.cast(self._lift(index, rows, wide=False), torch.float32)  # half the registers of an int64
        hit = apply("eq", self._input(Input(None, COLUMN), torch.float32), label)
        if isinstance(placed, fx.Node):
            return apply("where", hit, self._lift(placed, rows, wide=False), 0.0)
        return apply("where", hit, constant(placed, nodes.dtype_of(node), stored=True), 0.0)
