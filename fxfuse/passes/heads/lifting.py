"""Writes a head's exits as the Values of a Program that may run on only some of the tokens.

The matcher grows forwards from a product, and stops at what it cannot take. Here every exit must be computed, and so
must the wide tensors on the way that do not follow from the product, such as the labels' gradient. So this walks
backwards from each exit, until it meets the product or a tensor that the Program can read as an input.

The walk carries two facts about each tensor: `rows`, which tokens it holds, and `wide`, whether it has an element for
each token and class or only one for each token.
"""

from __future__ import annotations

import functools
from collections.abc import Container

import torch
from torch import fx

from fxfuse.ir import idioms
from fxfuse.ir import value as ir
from fxfuse.ir.extent import COLUMN, LEFT, RIGHT, ROW, TILE, ProgramError
from fxfuse.ir.idioms import apply
from fxfuse.ir.ops import FLOAT
from fxfuse.ir.value import Value
from fxfuse.passes.heads.head import Exit, Head, Way, reduced_axes
from fxfuse.passes.heads.rows import Rows, slice_of, spread
from fxfuse.passes.heads.seed import Seed
from fxfuse.patterns import nodes
from fxfuse.patterns.frame import Frame
from fxfuse.patterns.operand import Operand, flatten
from fxfuse.patterns.order import Order
from fxfuse.patterns.pointwise import compute, constant
from fxfuse.patterns.reductions import reduce_rows
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.scope import Scope
from fxfuse.patterns.sizes import Shape, product, shape_of

aten, prims = torch.ops.aten, torch.ops.prims
_MAX_DEPTH = 96  # keeps the walk within Python's limit on recursion


class Lifter:
    """The walk for one Program. Inputs that the graph lacks are added to it through `emitter`.

    `own` holds the Program's exits and all that needs them. None of these exists before the call, so the Program has
    to compute any that it needs. With a `seed`, it computes the gradients that a seed of 1 would give.
    """

    def __init__(
        self,
        head: Head,
        own: Container[fx.Node],
        emitter: Emitter,
        seed: Seed | None = None,
        scope: Scope | None = None,
    ) -> None:
        self.head, self.own, self.emitter, self.seed = head, own, emitter, seed
        # The Program's M may be the length of a chunk. Were it the product's M, a loss that divides by the number of
        # tokens would be given the chunk's length in its place. So any constant stands for it here.
        self.scope = scope or Scope(Order(emitter.graph), emitter.symbols, (), head.matmul.node, [2, head.matmul.n])
        self.hits: dict[Value, Value] = {}  # each test of whether a class is a token's label, with that label
        self._known: dict[tuple[fx.Node, Rows, bool], Value] = {}
        self._depth = 0
        self._emit = functools.cache(emitter.call)  # asked twice, these give the same node and so the same input
        self._spread = functools.cache(functools.partial(spread, emitter))

    def result(self, out: Exit) -> Value:
        """The Program's part of an exit. A total still needs its rows combined, and a tile its sum or matmul."""
        if out.way in (Way.PER_TOKEN, Way.TOTAL):
            value = ir.expand(self._reduction(out.node, out.rows), ROW)
            return value if out.way is Way.TOTAL else ir.cast(value, nodes.dtype_of(out.node))
        return ir.cast(ir.expand(self._lift(out.wide, (), wide=True), TILE), nodes.dtype_of(out.wide))

    @property
    def products(self) -> list[Value]:
        """The result of each of the head's matmuls that the walk has met."""
        return [self._known[key] for each in self.head.matmuls if (key := (each.node, (), True)) in self._known]

    def operand(self, node: fx.Node) -> Operand:
        """A tensor of the graph as the call reads it."""
        return Operand.of(self.seed.unscaled(node, self.emitter) if self.seed else node)

    def _lift(self, node: fx.Node, rows: Rows, wide: bool) -> Value:
        if (node, rows, wide) not in self._known:
            if self._depth >= _MAX_DEPTH:
                raise ProgramError(f"a chain of more than {_MAX_DEPTH} ops leads to its results")
            self._depth += 1
            self._known[node, rows, wide] = self._compute(node, rows, wide)
            self._depth -= 1
        return self._known[node, rows, wide]

    def _compute(self, node: fx.Node, rows: Rows, wide: bool) -> Value:
        name, shape, scope = nodes.name(node), shape_of(node), self.scope
        lift_argument = functools.partial(self._broadcast, shape=shape, rows=rows, wide=wide)
        for matmul in self.head.matmuls:
            if node is matmul.node and not rows:
                return matmul.lift(scope.input(matmul.left, LEFT), scope.input(matmul.right, RIGHT), lift_argument)
        if not wide and self._must_reduce(node):
            return ir.cast(self._reduction(node, rows), nodes.dtype_of(node))
        if not wide and node not in self.own:  # it is small, and ready before the call
            return self._read(node, shape, rows, wide)
        if (source := nodes.reshaped(node)) is not None and (not wide or shape_of(source)[-1:] == shape[-1:]):
            return self._lift(source, rows, wide)
        if name == "aten.expand":
            return lift_argument(nodes.source(node))
        if nodes.is_pointwise(node):
            return compute(scope, node, lift_argument)
        if name == "aten.slice" and rows and rows[-1] == slice_of(node, wide):
            return self._lift(nodes.source(node), rows[:-1], wide)
        if name == "aten.slice_scatter":
            return self._slice_scatter(node, rows, wide)
        if wide and (scatter := nodes.one_hot(node)):
            return self._one_hot(node, *scatter, rows)
        return self._read(node, shape, rows, wide)

    def _broadcast(self, node: fx.Node, shape: Shape, rows: Rows, wide: bool) -> Value:
        """An argument of a node that has this `shape`. `rows` and `wide` are that node's too."""
        padded = (1,) * (len(shape) - len(shape_of(node))) + shape_of(node)
        if self.seed and node is self.seed.node:
            return ir.constant(1.0)
        if padded == shape or (wide and padded == (*shape[:-1], 1)):  # it holds the same tokens
            return self._lift(node, rows, wide and padded == shape)
        if product(padded) == 1 and node in self.own and nodes.is_pointwise(node):  # such as seed / count
            return compute(self.scope, node, lambda arg: self._broadcast(arg, shape, rows, wide))
        return self._read(node, shape, rows, wide)

    def _read(self, node: fx.Node, shape: Shape, rows: Rows, wide: bool) -> Value:
        """Ends the walk at a tensor that broadcasts to `shape`, which becomes a constant or an input."""
        if (fill := nodes.fill_of(node)) is not None:
            return constant(fill, nodes.dtype_of(node), stored=True)
        if node in self.own or node in self.head.wide:
            raise ProgramError(
                f"{nodes.name(node)} needs several tokens' results before it can be applied to the logits"
            )
        m, n = (product(shape[:-1]), shape[-1]) if wide else (product(shape), 1)
        frame = Frame.of_product(m, n).reshape(shape).narrow(shape_of(node))
        operand, extent = flatten(self.operand(node), frame, m, n, 1)
        if extent == TILE and (rows or product(frame.shape) != product(shape)):
            raise ProgramError("they meet a tensor that would have to be copied to their size")
        return self.scope.input(self._spread(operand, rows) if extent == ROW else operand, extent)

    def _must_reduce(self, node: fx.Node) -> bool:
        """Whether the node is a reduction over the classes that this Program computes, and cannot read."""
        if any(out.node is node and out.way is Way.PER_TOKEN for out in self.head.exits):
            return node in self.own  # if not, the forward's call has computed it
        if nodes.name(node) != "aten.sum" or (source := nodes.source(node)) in self.head.wide:
            return False
        # Log-softmax's backward sums the incoming gradient, which is wide but does not follow from the product.
        shape = shape_of(source)
        over_classes = len(shape) > 1 and shape[-1] == self.scope.n and reduced_axes(node) == {len(shape) - 1}
        return over_classes and nodes.dtype_of(source).is_floating_point

    def _reduction(self, node: fx.Node, rows: Rows) -> Value:
        name, tile = nodes.name(node), self._lift(nodes.source(node), rows, wide=True)
        if name == "aten.gather":
            index = self._lift(nodes.arguments(node)["index"], rows, wide=False)
            return idioms.reduce("pick", ir.expand(tile, TILE), ROW, index)
        if name == "aten.sum" and tile.kind == FLOAT and ROW.covers(tile.extent):  # N equal terms need no pass
            return apply("mul", tile, idioms.length(TILE, ROW))
        return reduce_rows(self.scope, node, ir.expand(tile, TILE))

    def _slice_scatter(self, node: fx.Node, rows: Rows, wide: bool) -> Value:
        """The gradient of a slice. A mask of the slice's tokens chooses between the two arguments."""
        inner = (*rows, window := slice_of(node, wide))
        part, rest = self._lift(nodes.arguments(node)["src"], inner, wide), self._lift(nodes.source(node), rows, wide)
        shape = tuple(map(self.emitter.size, (window.outer, window.count, window.inner)))
        ones = self._emit(aten.full.default, shape, True, dtype=torch.bool, device=self.scope.device)
        return apply("where", self.scope.input(self._spread(Operand.of(ones), inner), ROW), part, rest)

    def _one_hot(self, node: fx.Node, index: fx.Node, placed: fx.Node | float, rows: Rows) -> Value:
        """The gradient of a gather: `placed` where the number of the class is the token's `index`, and 0 elsewhere."""
        # The two are compared as float32, which takes half the registers of an int64.
        details = {"start": 0, "step": 1, "dtype": torch.int64, "device": self.scope.device, "requires_grad": False}
        numbers = self._emit(prims.iota.default, self.emitter.size(self.scope.n), **details)
        classes = Operand.of(self._emit(prims.convert_element_type.default, numbers, torch.float32))
        label = self._lift(index, rows, wide=False)
        hit = apply("eq", self.scope.input(classes.reshape((1, self.scope.n)), COLUMN), ir.cast(label, torch.float32))
        self.hits[hit] = label
        if isinstance(placed, fx.Node):
            return apply("where", hit, self._lift(placed, rows, wide=False), 0.0)
        return apply("where", hit, constant(placed, nodes.dtype_of(node), stored=True), 0.0)
