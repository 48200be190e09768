"""Finds the tokens that a head's results do not depend on, and moves the others, the *live* ones, to the front."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import fx

from fxfuse.ir.program import LIVE_STEP
from fxfuse.passes.heads.head import Exit, Head, reduced_axes
from fxfuse.passes.heads.rows import Rows, slice_of, spread
from fxfuse.patterns import nodes
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter
from fxfuse.patterns.sizes import Size, product, shape_of

aten, prims = torch.ops.aten, torch.ops.prims


def identity(node: object) -> Hashable:
    """The same for two tensors of integers or bools that are computed alike, as the two passes' labels are."""
    if not isinstance(node, fx.Node) or not nodes.is_tensor(node):
        return node if isinstance(node, Hashable) else repr(node)
    while source := nodes.reshaped(node):
        node = source
    if (fill := nodes.fill_of(node)) is not None:
        return fill, nodes.dtype_of(node), product(shape_of(node))
    shapes = [shape_of(arg) for arg in node.all_input_nodes if nodes.is_tensor(arg)]
    one_to_one = nodes.is_pointwise(node) and all(shape in ((), shape_of(node)) for shape in shapes)
    if nodes.dtype_of(node).is_floating_point or not (one_to_one or nodes.name(node) == "aten.slice_scatter"):
        return node
    return node.target, *map(identity, node.args), repr(node.kwargs), *([] if one_to_one else shapes)


def live_tokens(head: Head, early: Sequence[Exit], late: Sequence[Exit], emitter: Emitter) -> fx.Node | None:
    """A [M,1] mask of the tokens that count, if a test of the labels provably drops the others from every result."""
    slicings = {rows for rows in head.wide.values() if rows}
    if len(slicings) > 1:  # two runs of tokens could be as long as each other
        return None
    runs: dict[Size, Rows] = {product((x.outer, x.count, x.inner)): (x,) for (x,) in slicings} | {head.matmul.m: ()}
    later = nodes.descendants(out.node for out in early)
    for test in emitter.graph.find_nodes(op="call_function", target=aten.ne.Scalar):
        if test in later or (rows := runs.get(product(shape_of(test)))) is None:
            continue
        proof = _Proof(head, test, rows)
        if all(proof.is_dropped(out.node) for out in early) and all(proof.is_zero(out.wide) for out in late):
            return emitter.operand(spread(emitter, Operand.of(test), rows))
    return None


class _Proof:
    """Its questions are about the tokens for which `test` is false. A tensor has one element or one row for each.

    The test has an element for each token of `rows`, and counts as false for the others.
    """

    def __init__(self, head: Head, test: fx.Node, rows: Rows) -> None:
        self.head, self.test, self.rows = head, test, rows
        self.is_dropped, self.is_zero = functools.cache(self._is_dropped), functools.cache(self._is_zero)

    def _is_dropped(self, node: fx.Node) -> bool:
        """Whether nothing outside the head reads its values."""

        def drops(user: fx.Node) -> bool:
            aligned = nodes.is_pointwise(user) and shape_of(user) == shape_of(node)
            if user in self.head.wide or (aligned and self._chosen(user) not in (None, node)):
                return True
            return (aligned or nodes.reshaped(user) is node) and self.is_dropped(user)

        return all(map(drops, node.users))

    def _is_zero(self, node: fx.Node) -> bool:
        name, shape = nodes.name(node), shape_of(node)

        def zero(arg: object) -> bool:
            if not isinstance(arg, fx.Node) or not nodes.is_tensor(arg):
                return False
            return nodes.fill_of(arg) == 0 or (shape_of(arg) in (shape, (*shape[:-1], 1)) and self.is_zero(arg))

        if source := nodes.reshaped(node):
            return self.is_zero(source)
        if name == "aten.where":
            return zero(chosen) if (chosen := self._chosen(node)) else all(map(zero, node.args[1:]))
        if scatter := nodes.one_hot(node):
            return zero(scatter[1])
        if name == "aten.sum":
            *tokens, _ = shape_of(nodes.source(node)) or (1,)
            apart = product(tokens) in (self.head.matmul.m, product(shape_of(self.test)))
            return apart and reduced_axes(node) == {len(tokens)} and self.is_zero(nodes.source(node))
        if name == "aten.slice_scatter":
            same = shape[-1] == self.head.matmul.n and (slice_of(node, wide=True),) == self.rows
            return same and zero(node.args[0]) and self.is_zero(nodes.arguments(node)["src"])
        if name in ("aten.add", "aten.sub", "aten.mul"):
            return (any if name == "aten.mul" else all)(map(zero, node.args[:2]))
        return name in ("aten.neg", "aten.div", "aten.expand", nodes.CAST) and zero(node.args[0])

    def _chosen(self, node: fx.Node) -> fx.Node | None:
        """The operand that a `where` takes, if its condition is the test or the test's opposite."""
        if nodes.name(node) != "aten.where":
            return None
        condition, first, second = (nodes.arguments(node)[key] for key in ("condition", "self", "other"))
        if shape_of(condition) not in (shape_of(node), (*shape_of(node)[:-1], 1)):
            return None
        while source := nodes.reshaped(condition):
            condition = source
        if [*map(identity, condition.args)] != [*map(identity, self.test.args)]:
            return None
        return {aten.ne.Scalar: second, aten.eq.Scalar: first}.get(condition.target)


@dataclass(frozen=True)
class Order:
    """The tokens as the head's calls have them. Without a `mask` they all count, and stay in their places."""

    count: fx.Node  # int32 [1,1]: the rows to compute, which is whole steps of a live K
    numbers: fx.Node  # [M,1]
    mask: fx.Node | None = None  # in the graph's order
    live: fx.Node | None = None  # the same in ours
    places: fx.Node | None = None  # ours for each of the graph's
    # The inverse, but the first token stands in for all that do not count. Those up to `count` are computed and then
    # multiplied by zero, so they must be finite. Their own operands may not be, nor a loss's slope at logits of zero.
    tokens: fx.Node | None = None

    @staticmethod
    def of(mask: fx.Node | None, m: Size, emitter: Emitter) -> Order:
        call, length, device = emitter.call, emitter.size(m), emitter.origin.meta["val"].device
        numbers = call(
            prims.iota.default, length, start=0, step=1, dtype=torch.int64, device=device, requires_grad=False
        )
        column = call(aten.reshape.default, numbers, [length, 1])
        if mask is None:
            return Order(call(aten.full.default, [1, 1], length, dtype=torch.int32, device=device), column)
        flat = call(aten.reshape.default, mask, [length])
        seen, total = call(aten.cumsum.default, flat, 0), call(aten.sum.default, flat)
        behind = call(aten.add.Tensor, call(aten.sub.Tensor, numbers, seen), total)
        places = call(aten.where.self, flat, call(aten.sub.Tensor, seen, 1), behind)
        steps = call(aten.add.Tensor, call(aten.clamp_min.default, total, 1), LIVE_STEP - 1)
        count = call(prims.convert_element_type.default, call(aten.bitwise_and.Scalar, steps, -LIVE_STEP), torch.int32)
        tokens, live = call(aten.scatter.src, numbers, 0, places, numbers), call(aten.lt.Tensor, column, total)
        first = call(aten.slice.Tensor, tokens, 0, 0, 1)
        tokens = call(aten.where.self, call(aten.reshape.default, live, [length]), tokens, first)
        return Order(call(aten.reshape.default, count, [1, 1]), column, mask, live, places, tokens)

    def ours(self, rows: fx.Node, emitter: Emitter) -> fx.Node:
        return rows if self.mask is None else emitter.call(aten.index.Tensor, rows, [self.tokens])

    def theirs(self, rows: fx.Node, emitter: Emitter) -> fx.Node:
        """The tokens that do not count get zeros."""
        if self.mask is None:
            return rows
        zero = emitter.call(aten.full.default, [], 0, dtype=nodes.dtype_of(rows), device=rows.meta["val"].device)
        return emitter.call(aten.where.self, self.mask, emitter.call(aten.index.Tensor, rows, [self.places]), zero)
