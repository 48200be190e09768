"""Shortens the backward of a loss that weights by probabilities, such as a KL. This works on the joint graph.

The backward of a softmax or a log-softmax sums along each row. Under such a loss it sums the row's gradient times
tiles of the forward. The gradient comes out of the sum, and the forward takes what is left while it has those tiles
in hand. As after `one_hot`, the logits' gradient is then one pointwise kernel.

This runs after `low_memory`, whose heads have no tiles to read again.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Container
from dataclasses import dataclass, field

import torch
from torch import fx

from fxfuse.host import partitioner
from fxfuse.ir.extent import ProgramError
from fxfuse.passes import one_hot
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes, softmax
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter, all_or_nothing, replace
from fxfuse.patterns.sizes import Shape, Symbols, product, shape_of

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default


def run(joint: fx.Graph, job: Job) -> int:
    backward, symbols, shortened = nodes.backward_of(joint), Symbols(joint, late=partitioner.tangents(joint)), 0
    for total in [node for node in joint.nodes if node in backward and softmax.is_row_sum(node)]:
        with contextlib.suppress(ProgramError):
            # Inductor holds a short row in registers, and reads it only once.
            if job.options.force or symbols.example(shape_of(nodes.source(total))[-1]) >= one_hot.WIDE:
                _shorten(total, symbols, backward)
                shortened += 1
    return shortened


def _shorten(total: fx.Node, symbols: Symbols, backward: set[fx.Node]) -> None:
    joint = total.graph
    with joint.inserting_before(total), all_or_nothing(joint) as made:
        summer = _Summer(Emitter(joint, symbols, total, made), backward)
        short = summer.cast(summer.of(nodes.source(total), ()))
        if not summer.weighted:
            raise ProgramError("it sums no probabilities")
    one_hot.replace_sum(total, short, made.keys() - summer.early)
    for node in summer.early:
        partitioner.assign_to_pass(node, backward=False)
    replace(joint, summer.respelt)


@dataclass
class _Summer:
    """Its methods raise ProgramError where the sum needs a pass over the row in the backward."""

    emitter: Emitter
    backward: Container[fx.Node]  # the nodes that need an incoming gradient
    weighted: bool = False  # whether it has met any probabilities
    early: set[fx.Node] = field(default_factory=set)  # the new nodes of the forward
    respelt: dict[fx.Node, fx.Node] = field(default_factory=dict)  # sums of the forward, and what is to replace them

    def of(self, node: fx.Node, tiles: tuple[fx.Node, ...]) -> fx.Node:
        """The sum along the last axis of a gradient times some tiles of the forward."""
        name, shape, call = nodes.name(node), shape_of(node), self.emitter.call
        column = (*shape[:-1], 1)
        if tiles and _is_level(node):
            return call(aten.mul.Tensor, self._column(node), self._shaped(self._of_tiles(tiles), column))
        if (source := softmax.plain(node)) is not node:
            return self._shaped(self.of(source, tiles), column)
        whole = [x for x in node.args if isinstance(x, fx.Node) and x in self.backward and shape_of(x) == shape]
        if name in ("aten.neg", "aten.add", "aten.sub") and len(whole) == len(node.args) and not node.kwargs:
            return call(node.target, *(self.of(term, tiles) for term in whole))  # type: ignore[arg-type]
        for term, factor in (node.args, node.args[::-1]) if name == "aten.mul" and len(whole) == 1 else ():
            if term is whole[0] and _is_level(factor):
                return call(aten.mul.Tensor, self.of(whole[0], tiles), self._column(factor))
            if term is whole[0] and isinstance(factor, fx.Node) and shape_of(factor) == shape:
                return self.of(whole[0], (*tiles, softmax.plain(factor)))
        if tiles:
            raise ProgramError(f"the sum of {name} needs the whole row")
        return one_hot.row_sum(node, self.emitter, [])

    def _column(self, level: fx.node.Argument) -> fx.node.Argument:
        """One element of each row of an operand that `_is_level`."""
        if one_hot.same_along_rows(level):
            return level
        assert isinstance(level, fx.Node)
        column = (*shape_of(level)[:-1], 1)
        if nodes.is_pointwise(level):
            return self.emitter.call(level.target, *map(self._column, level.args), **level.kwargs)  # type: ignore[arg-type]
        return self.emitter.operand(Operand.of(nodes.source(level)).expand(column))

    def _shaped(self, node: fx.Node, shape: Shape) -> fx.Node:
        return node if shape_of(node) == shape else self.emitter.operand(Operand.of(node).reshape(shape))

    def _of_tiles(self, tiles: tuple[fx.Node, ...]) -> fx.Node:
        """The sum of their product along each row."""
        self.weighted = True
        if len(tiles) == 1 and (total := softmax.normaliser(tiles[0])):
            return self.emitter.call(aten.div.Tensor, total, total)  # 1, or NaN as the probabilities are
        if len(tiles) == 2 and any(map(softmax.is_exponential, tiles)):
            for loss in itertools.takewhile(lambda node: node is not self.emitter.origin, self.emitter.graph.nodes):
                if loss not in self.backward and loss not in self.respelt and _sums_product(loss, tiles):
                    return self._split(loss)
        raise ProgramError("the forward does not take that sum")

    def _split(self, loss: fx.Node) -> fx.Node:
        """Has a sum of the forward go by way of the sums of its rows, which the partitioner then saves."""
        call, count = self.emitter.call, len(self.emitter.made)
        with loss.graph.inserting_before(loss):
            exact = torch.promote_types(nodes.dtype_of(loss), torch.float32)  # the backward's sum may have 16 bits
            rows = call(aten.sum.dim_IntList, self.cast(nodes.source(loss), exact), [-1], True)
            assert callable(loss.target)
            self.respelt[loss] = self.cast(call(loss.target, rows, *loss.args[1:]), nodes.dtype_of(loss))
        self.early.update(list(self.emitter.made)[count:])
        return rows

    def cast(self, node: fx.Node, dtype: torch.dtype | None = None) -> fx.Node:
        """By default to the dtype of the backward's sum."""
        dtype = dtype or nodes.dtype_of(self.emitter.origin)
        return node if nodes.dtype_of(node) == dtype else self.emitter.call(convert, node, dtype)


def _sums_product(loss: fx.Node, tiles: tuple[fx.Node, ...]) -> bool:
    """Whether it sums just their product, along rows at least."""
    if nodes.name(loss) != "aten.sum" or loss.kwargs or partitioner.is_checkpointed(loss):
        return False
    terms, axes = nodes.source(loss), nodes.arguments(loss).get("dim")
    source, rank = softmax.plain(terms), len(shape_of(terms))
    same = nodes.name(source) == "aten.mul" and (*map(softmax.plain, source.all_input_nodes),) in (tiles, tiles[::-1])
    whole = all(product(shape_of(tile)) == product(shape_of(terms)) for tile in tiles)
    return same and whole and (not axes or -1 in axes or rank - 1 in axes)


def _is_level(operand: object) -> bool:
    """Whether all the elements of each row are equal."""
    if one_hot.same_along_rows(operand):
        return True
    assert isinstance(operand, fx.Node)
    if nodes.is_pointwise(operand):
        return all(map(_is_level, operand.all_input_nodes))
    return nodes.name(operand) == "aten.expand" and one_hot.same_along_rows(nodes.source(operand))
