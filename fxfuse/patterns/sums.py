"""Finds sums of products, which can share one accumulator.

A low-rank adapter is one: x W + s (x A) B. So is the gradient of an input that several linear layers read.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.idioms import apply
from fxfuse.patterns import nodes
from fxfuse.patterns.matmul import Matmul
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.order import Order
from fxfuse.patterns.sizes import Shape, Size, Symbols, shape_of

MAX_TERMS = 6  # the gradient of q, k and v with an adapter on each
_MAX_DEPTH = 8  # times N: an operand has to be kept until the last term's is ready, in place of its product
_MAX_SCALE = 2.0**16


@dataclass(frozen=True)
class Sum:
    """A node that is the sum of products of one shape, each read by nothing else, and perhaps of other tensors."""

    node: fx.Node
    terms: tuple[Matmul, ...]
    others: tuple[fx.Node, ...] = ()  # each has the node's shape
    inner: tuple[fx.Node, ...] = ()  # the matmuls, and all that lies between them and the node

    @property
    def m(self) -> Size:
        return self.terms[0].m

    @property
    def n(self) -> Size:
        return self.terms[0].n

    @property
    def b(self) -> Size:
        return self.terms[0].b

    def lift(
        self, operands: Callable[[Matmul], tuple[ir.Value, ir.Value]], read: Callable[[fx.Node, Shape], ir.Value]
    ) -> ir.Value:
        """The Value of the node. `read` gives that of an outside tensor, which broadcasts to the given shape."""
        if len(self.terms) == 1:
            return self.terms[0].lift(*operands(self.terms[0]), lambda bias: read(bias, shape_of(self.node)))
        value = ir.dot(*(operand for term in self.terms for operand in operands(term)))
        for term in self.terms:
            value = apply("add", value, read(term.bias, shape_of(term.node))) if term.bias else value
        # One rounding stands for those of the terms. A sum in float32 may be past float16's range, though.
        narrow, wide = self.terms[0].left.dtype, nodes.dtype_of(self.node)
        value = ir.rounded(value, wide if narrow == torch.float16 else narrow)
        for other in self.others:
            value = apply("add", value, read(other, shape_of(self.node)), dtype=wide)
        return value


def alone(matmul: Matmul) -> Sum:
    return Sum(matmul.node, (matmul,))


def find_sums(matmuls: Mapping[fx.Node, Matmul], order: Order, symbols: Symbols) -> dict[fx.Node, Sum]:
    """For each matmul that is one of several terms, the largest such sum."""
    partial: dict[fx.Node, Sum] = {}
    found: dict[fx.Node, Sum] = {}
    for node in order.nodes:
        if (matmul := matmuls.get(node)) and (matmul.alpha, matmul.beta) == (1, 1) and matmul.precision is None:
            partial[node] = alone(matmul)
        elif parts := [partial[arg] for arg in node.all_input_nodes if arg in partial and len(arg.users) == 1]:
            if (total := _extended(node, parts, symbols)) is None:
                continue
            if all(order.within_reach(term.node, node) for term in total.terms):
                partial[node] = total
                found |= {term.node: total for term in total.terms if len(parts) > 1}
    return found


def _extended(node: fx.Node, parts: list[Sum], symbols: Symbols) -> Sum | None:
    """The sum that a node makes of the sums that it alone reads, if it makes one."""
    inner = tuple(each for part in parts for each in (*part.inner, part.node))
    first, name = replace(parts[0], node=node, inner=inner), nodes.name(node)
    if nodes.reshaped(node) is parts[0].node and nodes.is_view(node):
        return None if first.others else first
    if name == nodes.CAST:
        return first if nodes.dtype_of(node) in (torch.float32, first.terms[0].left.dtype) else None
    if name not in ("aten.add", "aten.mul") or nodes.dtype_of(node) != nodes.dtype_of(parts[0].node):
        return None
    if name == "aten.mul":
        scaled = len(first.terms) == 1 and not first.others and _scaled(first.terms[0], node.args[1], symbols)
        return replace(first, terms=(scaled,)) if scaled else None
    if node.args[1] == 0:  # Python's `sum` starts so
        return first
    alike = [arg for arg in node.all_input_nodes if nodes.is_tensor(arg) and shape_of(arg) == shape_of(node)]
    if len(alike) != 2 or nodes.arguments(node)["alpha"] != 1:
        return None
    terms = tuple(term for part in parts for term in part.terms)
    if len(terms) > MAX_TERMS or len({(term.b, term.m, term.n, term.left.dtype, term.ends) for term in terms}) > 1:
        return None
    if any(symbols.example(term.left.shape[-1]) > _MAX_DEPTH * symbols.example(term.n) for term in terms):
        return None
    others = [other for part in parts for other in part.others]
    return replace(first, terms=terms, others=(*others, *(arg for arg in node.all_input_nodes if arg not in inner)))


def _scaled(term: Matmul, factor: object, symbols: Symbols) -> Matmul | None:
    """The product with its smaller operand scaled in its place."""
    if factor == 1:
        return term
    if term.bias or not may_move(factor, term.left.dtype):
        return None

    def elements(operand: Operand) -> int:
        return math.prod(map(symbols.example, operand.shape))

    if elements(term.left) < elements(term.right):
        return replace(term, left=term.left.scaled(factor))
    return replace(term, right=term.right.scaled(factor))


def may_move(factor: object, dtype: torch.dtype) -> bool:
    """Whether a factor may be applied to another of a product's three tensors. Float16 has too little range."""
    return isinstance(factor, int | float) and 1 / _MAX_SCALE <= abs(factor) <= _MAX_SCALE and dtype != torch.float16
