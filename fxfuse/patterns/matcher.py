"""Finds the regions of a graph. For each matmul it offers candidates to a judge, the largest first."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import TILE, WHOLE, ProgramError
from fxfuse.patterns import nodes, reductions
from fxfuse.patterns.growth import Context, Growth
from fxfuse.patterns.matmul import Matmul, recognise
from fxfuse.patterns.order import Order
from fxfuse.patterns.region import Region, close
from fxfuse.patterns.sizes import Symbols
from fxfuse.patterns.ties import find_ties

_DECLINED = "a region that held it was declined"


class Judge(Protocol):
    may_pad: bool  # whether whatever runs the graph copes with outputs that have padded rows

    def precision(self, matmul: fx.Node) -> str:
        """How the product is to be computed. Raises ProgramError if no region of this matmul can be taken."""

    def refusal(self, region: Region) -> str | None:
        """Why the region should stay with Inductor, or None to take it."""


@dataclass
class Match:
    """What became of one matmul. Two matmuls that were paired share a region."""

    matmul: fx.Node
    region: Region | None  # the one taken; failing that, the largest offered
    refusal: str | None = None  # why no region was taken
    passed_over: str | None = None  # why a larger region was not


def match(graph: fx.Graph, judge: Judge) -> tuple[list[Match], Context]:
    """Changes nothing in the graph."""
    context = Context(Order(graph), Symbols(graph), {}, {tie.value for tie in find_ties(graph)})
    found = [node for node in graph.nodes if nodes.name(node) in nodes.MATMULS and node.users]
    matches: dict[fx.Node, Match] = {}
    for node in found:
        try:
            context.matmuls[node] = recognise(node)
        except ProgramError as error:
            matches[node] = Match(node, None, str(error))
    for node, matmul in context.matmuls.items():
        if node not in matches:
            matches[node] = result = _choose(context, matmul, judge)
            if result.region is not None and result.refusal is None:
                context.order.claim(result.region.members)
                matches.update({other: Match(other, result.region) for other in result.region.matmuls[1:]})
    return [matches[node] for node in found], context


def _choose(context: Context, matmul: Matmul, judge: Judge) -> Match:
    largest, first_refusal, offered = None, None, set()
    try:
        precision = judge.precision(matmul.node)
        for growth in _candidates(context, matmul):
            region = close(growth, precision, judge.may_pad)
            if region.program in offered or not _hangs_together(growth, region):
                continue
            offered.add(region.program)
            if (refusal := judge.refusal(region)) is None:
                return Match(matmul.node, region, passed_over=first_refusal)
            largest, first_refusal = largest or region, first_refusal or refusal
    except ProgramError as error:
        first_refusal = first_refusal or str(error)
    return Match(matmul.node, largest, first_refusal or "nothing reads its result")


def _candidates(context: Context, matmul: Matmul) -> Iterator[Growth]:
    whole = Growth(context, [matmul], halves=True)
    if partner := next(filter(matmul.pairs_with, whole.rivals), None):
        yield from _with_cuts(Growth(context, [matmul, partner]))
    yield from _with_cuts(whole)
    if whole.was_halved:
        yield from _with_cuts(Growth(context, [matmul]))
    yield Growth(context, [matmul], _only_the_product)


def _with_cuts(whole: Growth) -> Iterator[Growth]:
    """The region, then the region without the reductions that need a second pass over the tile."""
    yield whole
    applied = _applied_reductions(whole)
    across_tiles = [node for node in applied if _crosses_tiles(whole, node)]
    for banned in (across_tiles, applied):
        if banned:
            yield Growth(whole.context, whole.matmuls, _except(banned), whole.halves)


def _except(banned: Container[fx.Node]) -> Callable[[fx.Node], str | None]:
    return lambda node: _DECLINED if node in banned else None


def _only_the_product(node: fx.Node) -> str | None:
    return None if nodes.is_view(node) or nodes.name(node) in nodes.SLICES else _DECLINED


def _applied_reductions(growth: Growth) -> list[fx.Node]:
    placed, feeds_tile = growth.scope.placed, set()
    for node in reversed(growth.members):
        if node in feeds_tile or (node in placed and placed[node].value.extent == TILE):
            feeds_tile.update(node.all_input_nodes)
    return [node for node in growth.members if node in feeds_tile and nodes.name(node) in reductions.TARGETS]


def _crosses_tiles(growth: Growth, reduction: fx.Node) -> bool:
    results: Sequence[fx.Node] = [reduction] if nodes.is_tensor(reduction) else list(reduction.users)
    extents = (growth.scope.placed[node].value.extent for node in results)
    return any(extent.span == WHOLE or not extent.rows for extent in extents)


def _hangs_together(growth: Growth, region: Region) -> bool:
    """Whether the outputs need each of the matmuls. Two products belong together only if one output needs both."""
    if len(region.matmuls) != len(growth.matmuls) or not any(v.op in ("dot", "dot_sum") for v in region.program.values):
        return False
    products = set(region.program.products)
    return len(products) < 2 or any(products <= set(ir.ancestry([result])) for result in region.program.results)
