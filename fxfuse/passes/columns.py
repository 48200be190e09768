"""Computes a few chosen elements of each row of a product, and of the pointwise ops after it, from the operands."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import fx

from fxfuse.patterns import nodes
from fxfuse.patterns.sizes import Size, product, shape_of

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default


@dataclass(frozen=True)
class Chain:
    """A matmul, and the pointwise ops and reshapes that lead from it to `last`. All keep its rows."""

    matmul: fx.Node
    last: fx.Node
    members: frozenset[fx.Node]

    @staticmethod
    def ending_in(last: fx.Node) -> Chain | None:
        """None unless there is exactly one such matmul."""
        alike = {x for x in last.graph.nodes if nodes.is_tensor(x) and shape_of(x)[-1:] == shape_of(last)[-1:]}
        steps = nodes.ancestors([last], {x for x in alike if nodes.is_pointwise(x) or nodes.reshaped(x) in alike})
        sources = {last, *(arg for step in steps for arg in step.all_input_nodes)} & alike
        elements = product(shape_of(last))
        whole = [x for x in sources if nodes.name(x) in nodes.MATMULS and product(shape_of(x)) == elements]
        if len(whole) != 1:
            return None
        return Chain(whole[0], last, frozenset(nodes.descendants(whole) & {*whole, *steps}))

    @property
    def depth(self) -> Size:
        return shape_of(nodes.operands(self.matmul)[0])[-1]

    def is_read_only_by(self, reader: fx.Node) -> bool:
        return all(user is reader or user in self.members for member in self.members for user in member.users)

    def gather(self, places: fx.Node) -> fx.Node:
        """`last.gather(-1, places)`, but for the order of its sums. Inductor makes one reduction of it all."""
        call, count = functools.partial(nodes.emit_beside, self.last), shape_of(places)[-1]

        def index(like: fx.Node) -> fx.Node:
            return call(aten.reshape.default, places, [*shape_of(like)[:-1], count])

        def argument(arg: fx.Node, user: fx.Node) -> fx.Node:
            if arg in self.members:
                return member(arg)
            if not nodes.is_tensor(arg) or shape_of(arg)[-1:] in ((), (1,)):
                return arg
            return call(aten.gather.default, call(aten.expand.default, arg, [*shape_of(user)]), -1, index(user))

        @functools.cache
        def member(node: fx.Node) -> fx.Node:
            if node is self.matmul:
                return _product_at(node, index(node), argument)
            if source := nodes.reshaped(node):
                return call(aten.reshape.default, member(source), [*shape_of(node)[:-1], count])
            assert callable(node.target)
            return call(node.target, *fx.map_arg(node.args, lambda arg: argument(arg, node)), **node.kwargs)

        return member(self.last)


def _product_at(matmul: fx.Node, places: fx.Node, read: Callable[[fx.Node, fx.Node], fx.Node]) -> fx.Node:
    """`read(bias, matmul)` gives the bias at these places."""
    call, named = functools.partial(nodes.emit_beside, matmul), nodes.arguments(matmul)
    (left, right), (*rows, n) = nodes.operands(matmul), shape_of(matmul)
    depth, wide = shape_of(left)[-1], torch.promote_types(nodes.dtype_of(matmul), torch.float32)
    columns = call(aten.permute.default, right, [*range(len(rows) - 1), len(rows), len(rows) - 1])
    columns = call(aten.expand.default, call(aten.unsqueeze.default, columns, -3), [*rows, n, depth])
    chosen = call(aten.expand.default, call(aten.unsqueeze.default, places, -1), [*shape_of(places), depth])
    factors = call(aten.unsqueeze.default, left, -2), call(aten.gather.default, columns, -2, chosen)
    total = call(aten.sum.dim_IntList, call(aten.mul.Tensor, *(call(convert, x, wide) for x in factors)), [-1])
    total = call(aten.mul.Tensor, total, named.get("alpha", 1))
    if named.get("beta", 0) != 0:
        total = call(aten.add.Tensor, total, read(named["self"], matmul), alpha=named["beta"])
    return call(convert, total, nodes.dtype_of(matmul))
