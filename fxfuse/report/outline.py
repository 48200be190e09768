"""A graph before the rewrite as plain data, cut into pieces that each end with a region."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from fxfuse.patterns import nodes
from fxfuse.patterns.matcher import Match
from fxfuse.report.entry import printable

_LONGEST_PERIOD = 64  # pieces in a layer that can be folded


@dataclass(frozen=True)
class Op:
    """A node that computes something."""

    name: str
    op: str
    type: str
    inputs: tuple[str, ...]  # the names of other Ops
    entry: int | None  # the number of the matmul whose region it belongs to, or which it is


@dataclass
class Piece:
    entry: int | None = None  # the matmul that it ends with; the graph's tail has none
    ops: list[Op] = field(default_factory=list)

    @property
    def signature(self) -> object:
        return tuple((op.op, op.type) for op in self.ops if op.entry is not None)


class Outline:
    """It leaves out the graph's inputs and output, and looks through views and casts."""

    def __init__(self, order: Sequence[fx.Node], matches: Sequence[Match]) -> None:
        """`order` holds the nodes before the rewrite, with the members of each region together."""
        owners: dict[fx.Node, int] = {}
        for number, found in enumerate(matches):
            if found.refusal or not found.region:
                owners[found.matmul] = number
            elif found.matmul is found.region.matmuls[0]:
                owners |= dict.fromkeys(found.region.members, number)
        last = {owners[node]: node for node in order if node in owners}
        live = nodes.ancestors(node for node in order if node.is_impure())  # a pass may leave a mask unused
        self.pieces = [Piece()]
        sources: dict[fx.Node, tuple[str, ...]] = {}  # the Ops that a node stands for
        for node in order:
            inputs = tuple(dict.fromkeys(name for arg in node.all_input_nodes for name in sources[arg]))
            sources[node], owner = inputs, owners.get(node)
            if node in live and _computes(node):
                op = Op(printable(node.name), printable(nodes.name(node)), _type(node), inputs, owner)
                self.pieces[-1].ops.append(op)
                sources[node] = (op.name,)
            if owner is not None and last[owner] is node:
                self.pieces[-1].entry = owner
                self.pieces.append(Piece())

    def runs(self) -> Iterator[tuple[list[Piece], list[Piece]]]:
        """Yields pieces to show, and the pieces right after them that only repeat their regions."""
        distinct: dict[object, int] = {}
        kinds = [distinct.setdefault(piece.signature, len(distinct)) for piece in self.pieces]
        start = 0
        while start < len(kinds):
            periods = range(1, min(_LONGEST_PERIOD, (len(kinds) - start) // 2) + 1)
            period = max(periods, key=lambda period: _repeated(kinds, start, period), default=1)
            end = start + period + _repeated(kinds, start, period)
            if end - start < 3 * period:  # a pair, such as the key and the value projection, is not worth hiding
                period, end = 1, start + 1
            yield self.pieces[start : start + period], self.pieces[start + period : end]
            start = end


def _repeated(kinds: Sequence[int], start: int, period: int) -> int:
    """How many pieces after the first `period` are whole copies of those."""
    end = start + period
    while end < len(kinds) and kinds[end] == kinds[end - period]:
        end += 1
    return (end - start - period) // period * period


def _computes(node: fx.Node) -> bool:
    on_sizes = isinstance(node.meta.get("val"), torch.SymInt | torch.SymBool | torch.SymFloat | int)
    moves = nodes.is_view(node) or nodes.is_item(node) or nodes.name(node) == nodes.CAST
    return node.op.startswith("call") and not (on_sizes or moves)


def _type(node: fx.Node) -> str:
    if not nodes.is_tensor(node):
        return ""
    return f"{str(nodes.dtype_of(node)).removeprefix('torch.')}[{','.join(map(str, node.meta['val'].shape))}]"
