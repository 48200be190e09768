"""Finds the regions of a graph. For each matmul it offers candidates to a judge, the largest first."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import fx

from fxfuse.ir import value as ir
from fxfuse.ir.extent import TILE, WHOLE, ProgramError
from fxfuse.ir.ops import REDUCTIONS
from fxfuse.ir.value import Value
from fxfuse.patterns import casts, nodes, reductions, rotary, softmax
from fxfuse.patterns.alignment import needs_its_gaps
from fxfuse.patterns.frame import COLUMNS, Uncuttable
from fxfuse.patterns.growth import Context, Growth
from fxfuse.patterns.matmul import recognise
from fxfuse.patterns.order import Order
from fxfuse.patterns.region import Region, close
from fxfuse.patterns.sizes import Symbols
from fxfuse.patterns.sums import Sum, alone, find_sums
from fxfuse.patterns.ties import find_ties
from fxfuse.reasons import Why

MAX_CUTS = 4  # the ways of cutting one product into samples that are tried

_Close = Callable[[Growth], "Region | None"]


class Judge(Protocol):
    may_pad: bool  # whether whatever runs the graph copes with outputs that have padded rows

    def precision(self, matmul: fx.Node) -> str:
        """How the product is to be computed. Raises ProgramError if no region of this matmul can be taken."""

    def refusal(self, region: Region) -> str | None:
        """Why the region should stay with Inductor, or None to take it."""


@dataclass
class Match:
    """What became of one matmul. Those that were paired, or are terms of one sum, share a region."""

    matmul: fx.Node
    region: Region | None  # the one taken; failing that, the largest offered
    refusal: str | None = None  # why no region was taken
    passed_over: str | None = None  # why a larger region was not


def match(graph: fx.Graph, judge: Judge) -> tuple[list[Match], Context]:
    """Changes nothing in the graph."""
    context = Context(Order(graph), Symbols(graph), {}, {tie.value for tie in find_ties(graph)})
    softmax.put_weights_first(context.order)
    found = [node for node in context.order.nodes if nodes.name(node) in nodes.SEEDS and node.users]
    matches: dict[fx.Node, Match] = {}
    for node in found:
        try:
            recognised = recognise(node, context.order)
            precision = judge.precision(node)  # so that no other region leaves a consumer to one that cannot be taken
            context.matmuls[node] = recognised
            context.widenings.update(casts.widenings(recognised, precision))
        except ProgramError as error:
            matches[node] = Match(node, None, error.reason)
    for matmul in _in_turn(context):
        if all(term.node not in matches for term in matmul.terms):
            result = _choose(context, matmul, judge)
            if result.region is not None and result.refusal is None:
                _claim(context.order, result.region)
                matches.update({other: Match(other, result.region) for other in result.region.matmuls})
                matches[result.matmul] = result
            elif len(matmul.terms) == 1:
                matches[result.matmul] = result
    return [matches[node] for node in found], context


def _claim(order: Order, region: Region) -> None:
    order.claim(region.members)
    for each in region.results:
        order.stored[each.node] = region.sizes[1] if region.program.outputs[each.output].padded else None


def _in_turn(context: Context) -> Iterator[Sum]:
    """In the graph's order. A sum stands where its last term does, and its terms come after it, for want of it."""
    sums = find_sums(context.matmuls, context.order, context.symbols)
    numbers = {node: number for number, node in enumerate(context.matmuls)}
    for node, matmul in context.matmuls.items():
        if (total := sums.get(node)) is None:
            yield alone(matmul)
        elif (terms := sorted((term.node for term in total.terms), key=numbers.__getitem__))[-1] is node:
            if context.order.claimed.isdisjoint([total.node, *total.inner]):
                yield total
            yield from (alone(context.matmuls[term]) for term in terms)


def _choose(context: Context, matmul: Sum, judge: Judge) -> Match:
    node, largest, first_refusal, offered = matmul.terms[0].node, None, None, set()
    try:
        precision = matmul.terms[0].precision or judge.precision(node)
        for region in _offers(context, matmul, lambda growth: _closed(growth, precision, judge.may_pad)):
            if region is None or region.program in offered:
                continue
            offered.add(region.program)
            if (refusal := judge.refusal(region)) is None:
                return Match(node, region, passed_over=first_refusal)
            largest, first_refusal = largest or region, first_refusal or refusal
    except ProgramError as error:
        first_refusal = first_refusal or error.reason
    return Match(node, largest, first_refusal or Why.UNUSED_PRODUCT())


def _closed(growth: Growth, precision: str, may_pad: bool) -> Region | None:
    """None if the region is not worth offering."""
    if growth.scope.rotary and not growth.is_joined:
        return None
    region = close(growth, precision, may_pad)
    if any(nodes.dtype_of(result.node) == torch.int32 for result in region.results):
        raise ProgramError(Why.INTEGER_PRODUCT())
    if any(needs_its_gaps(result.node) for result in region.results):
        raise ProgramError(Why.NEEDS_GAPS())
    if growth.scope.rotary and not rotary.has_join(region.program.results):
        return None
    # Samples that were cut along N are stored one after the other, so a tile would be copied to get the graph's layout.
    if growth.cut and growth.cut.along == COLUMNS and any(value.extent == TILE for value in region.program.results):
        return None
    return region if _hangs_together(growth, region) else None


def _offers(context: Context, matmul: Sum, closed: _Close) -> Iterator[Region | None]:
    """Sparing the wide copy of a weight gains more than a longer epilogue does, so all such regions come first."""
    if casts.is_widened(matmul.terms[0]):
        yield from (casts.narrowed(region, context.order) for region in _candidates(context, matmul, closed) if region)
    yield from _candidates(context, matmul, closed)


def _candidates(context: Context, matmul: Sum, closed: _Close) -> Iterator[Region | None]:
    whole = Growth(context, [matmul], halves=True)
    cuts = _cuts(whole)
    rivals = (rival for each in (whole, *cuts) for rival in each.rivals if len(matmul.terms) == 1)
    if partner := next(filter(matmul.terms[0].pairs_with, rivals), None):
        pair = Growth(context, [matmul, alone(partner)])
        yield from _best_first(pair, _cuts(pair), closed)
    if any(each.met_halves for each in (whole, *cuts)):
        with contextlib.suppress(ProgramError):  # it reads side inputs in its own way, which may fail for a bias
            joined = Growth(context, [matmul], joins=True)
            yield from _best_first(joined, _cuts(joined), closed)
    yield from _best_first(whole, cuts, closed)
    if any(each.was_halved for each in (whole, *cuts)):
        unhalved = Growth(context, [matmul])
        yield from _best_first(unhalved, _cuts(unhalved), closed)
    yield closed(Growth(context, [matmul], _only_the_product))


def _cuts(uncut: Growth) -> list[Growth]:
    """The region grown again, with its product cut into samples at each place where that might let it do more."""
    grown = []
    for cut in itertools.islice(uncut.scope.cuts, MAX_CUTS):
        with contextlib.suppress(Uncuttable, ProgramError):
            grown.append(Growth(uncut.context, uncut.matmuls, halves=uncut.halves, cut=cut, joins=uncut.scope.rotary))
    return grown


def _best_first(uncut: Growth, cuts: Sequence[Growth], closed: _Close) -> Iterator[Region | None]:
    """Short samples waste tiles, so a cut is offered only if it does more, and the uncut region still follows it."""
    plain = closed(uncut)
    for region, growth in sorted(((closed(each), each) for each in cuts), key=lambda x: _rank(x[0]), reverse=True):
        if _rank(region) > _rank(plain):
            yield region
            yield from (smaller for smaller in map(closed, _smaller(growth)) if _rank(smaller) > _rank(plain))
    yield plain
    yield from map(closed, _smaller(uncut))


def _rank(region: Region | None) -> tuple[bool, int]:
    """Best of all is to write no tile. After that, to take in more work."""
    if region is None:
        return False, 0
    return not _writes_tile(region), sum(not (nodes.is_view(node) or nodes.is_item(node)) for node in region.members)


def _writes_tile(region: Region) -> bool:
    """Whether a tile goes to memory: as an output, or to wait for a reduction that one tile cannot finish."""
    waiting: set[Value] = set()
    for value in region.program.values:
        if value.op in REDUCTIONS and value.extent.rows and reductions.spills(value.extent.span):
            return True
        crosses_tiles = value.op in REDUCTIONS and (value.extent.span == WHOLE or not value.extent.rows)
        if crosses_tiles or waiting.intersection(value.args):
            waiting.add(value)
    return any(value.extent == TILE for value in (*waiting, *region.program.results))


def _smaller(whole: Growth) -> Iterator[Growth]:
    """The region without the reductions that need a second pass over the tile."""
    applied = _applied_reductions(whole)
    across_tiles = [node for node in applied if _crosses_tiles(whole, node)]
    if len(whole.matmuls[0].terms) > 1 and any(nodes.name(node) == "aten.sum" for node in across_tiles):
        # Inductor does all of a norm's backward in one kernel, so taking a part of it spares nothing. One product's
        # estimate shows that, but the gain from a sum of products would hide it.
        return
    for banned in (_after_softmax(whole), across_tiles, applied):
        if banned:
            yield Growth(whole.context, whole.matmuls, _except(banned), whole.halves, whole.cut, whole.scope.rotary)


def _after_softmax(growth: Growth) -> list[fx.Node]:
    """The reductions of tiles that wait for a softmax. Without them the region still has its statistics."""
    placed, found = growth.scope.placed, []
    for node in placed:
        if nodes.name(node) in reductions.TARGETS and placed[nodes.source(node)].value.extent == TILE:
            tiles = [value for value in ir.ancestry([placed[node].value]) if value.extent == TILE]
            found += [node] * any(value.op == "sumexp" for value in ir.ancestry(tiles))
    return found


def _except(banned: Container[fx.Node]) -> Callable[[fx.Node], str | None]:
    return lambda node: Why.LARGER_DECLINED() if node in banned else None


def _only_the_product(node: fx.Node) -> str | None:
    return None if nodes.is_view(node) or nodes.name(node) in nodes.SLICES else Why.LARGER_DECLINED()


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
    if len(region.matmuls) != sum(len(each.terms) for each in growth.matmuls) or not region.program.terms:
        return False
    products = set(region.program.products)
    return len(products) < 2 or any(products <= set(ir.ancestry([result])) for result in region.program.results)
