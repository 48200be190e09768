"""A graph before and after the rewrite as plain data, cut into pieces that each end with a region."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import fx

from fxfuse.patterns import nodes
from fxfuse.patterns.matcher import Match
from fxfuse.report.entry import printable

_LONGEST_PERIOD = 64  # pieces in a layer that can be folded
_SHORT_DTYPES = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i"}


@dataclass(frozen=True)
class Row:
    """A node."""

    name: str
    op: str
    type: str
    inputs: tuple[str, ...]
    entry: int | None  # the number of the matmul whose region it belongs to, or which it is


@dataclass
class Piece:
    entry: int | None = None  # the matmul that it ends with; the graph's tail has none
    before: list[Row] = field(default_factory=list)
    after: list[Row] = field(default_factory=list)

    @property
    def signature(self) -> object:
        return [[(row.op, row.type) for row in side if row.entry is not None] for side in (self.before, self.after)]


class Outline:
    def __init__(self, order: Sequence[fx.Node], matches: Sequence[Match]) -> None:
        """`order` holds the nodes before the rewrite, with the members of each region together."""
        self._owners: dict[fx.Node, int] = {}
        for number, found in enumerate(matches):
            for node in found.region.members if found.region and not found.refusal else [found.matmul]:
                self._owners.setdefault(node, number)
        last = {self._owners[node]: node for node in order if node in self._owners}
        self.pieces, self._homes = [Piece()], {}
        for node in (node for node in order if node.op != "placeholder"):
            piece = self._homes[node] = self.pieces[-1]
            piece.before.append(_row(node, owner := self._owners.get(node)))
            if owner is not None and last[owner] is node:
                piece.entry = owner
                self.pieces.append(Piece())

    def add_rewritten(self, graph: fx.Graph, made: Mapping[fx.Node, fx.Node]) -> None:
        """`made` maps each new node to the first matmul of its region."""
        for node in (node for node in graph.nodes if node.op != "placeholder"):
            origin = made.get(node, node)
            self._homes[origin].after.append(_row(node, self._owners.get(origin)))

    def runs(self) -> Iterator[tuple[list[Piece], list[Piece]]]:
        """Yields pieces to show, and the pieces right after them that only repeat their regions."""
        distinct: dict[str, int] = {}
        kinds = [distinct.setdefault(repr(piece.signature), len(distinct)) for piece in self.pieces]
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


def _row(node: fx.Node, entry: int | None) -> Row:
    inputs = tuple(printable(arg.name) for arg in node.all_input_nodes)
    return Row(printable(node.name), printable(nodes.name(node)), _type(node.meta.get("val")), inputs, entry)


def _type(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return ""
    dtype = re.sub(r"torch\.([a-z]+)", lambda found: _SHORT_DTYPES.get(found[1], found[1]), str(value.dtype))
    return f"{dtype}[{','.join(map(str, value.shape))}]"
