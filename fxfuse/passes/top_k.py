"""Has a `topk` along a product's rows search only the groups of columns that can matter. This works on the joint graph.

The k best elements of a row lie in the k groups whose own best elements are best. The matmul's epilogue finds each
group's best, so little of the product is read back. If those groups are cheap to compute again, it is not
written at all.
"""

from __future__ import annotations

import functools
import math
import operator

import torch
from torch import fx

from fxfuse.passes.columns import Chain
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.rewrite import replace
from fxfuse.patterns.sizes import shape_of
from fxfuse.patterns.ties import find_ties

aten, prims = torch.ops.aten, torch.ops.prims

_GROUPS = (64, 32, 16)  # columns; an epilogue reduces these in registers
_SHRINK = 8  # the two searches together must cover this many times fewer elements
_MIN_ELEMENTS = 1 << 26  # a smaller search takes little longer than the launches that are added
_MIN_COLUMNS = 8192  # a search of a short row takes about as long whatever its length
_SEARCH_COST = 7  # `topk` takes as long over an element as about this many terms take to be read and multiplied again


def run(joint: fx.Graph, job: Job) -> int:
    searches, changed = joint.find_nodes(op="call_function", target=aten.topk.default), 0
    tied = {tie.result for tie in find_ties(joint, nodes.outside_forward(joint))} if searches else ()
    for search in searches:
        if search not in tied and (group := _group_for(search, job.options.force)) and _ranks_a_product(search):
            again = _computed_again(search, 2 if job.options.memory == "low" else _SHRINK)
            with joint.inserting_before(search):
                results = _narrowed(search, *again or (group, None))
            replace(joint, {item: results[item.args[1]] for item in search.users})
            changed += 1
    return changed


def _group_for(search: fx.Node, force: bool) -> int | None:
    """The size of group that leaves the least to search, if that is worth it. A dynamic size might be too small."""
    named, shape = nodes.arguments(search), shape_of(nodes.source(search))
    if not shape or named["dim"] not in (-1, len(shape) - 1):
        return None
    k, columns = named["k"], shape[-1]
    if not all(isinstance(size, int) and size > 0 for size in (k, *shape)):
        return None
    searched, group = min((columns // group + k * group, group) for group in _GROUPS)
    large = columns >= _MIN_COLUMNS and math.prod(shape) >= _MIN_ELEMENTS
    return group if searched * _SHRINK <= columns and (large or force) else None


def _computed_again(search: fx.Node, shrink: int) -> tuple[int, Chain] | None:
    """The size of group and what to compute, if the product need not be stored, and the search shrinks this much."""
    scores, k = nodes.source(search), nodes.arguments(search)["k"]
    chain, columns = Chain.ending_in(scores), shape_of(scores)[-1]
    if chain is None or not chain.is_read_only_by(search) or not isinstance(chain.depth, int):
        return None
    # The smallest groups would leave too much to be stored.
    cost, group = min((columns / group + k * group * (1 + chain.depth / _SEARCH_COST), group) for group in _GROUPS[:-1])
    return (group, chain) if shrink * cost <= columns else None


def _ranks_a_product(search: fx.Node) -> bool:
    """If another op reads the ranked values, `topk` must go on making Inductor store them, or they could differ."""
    ranked = nodes.under_views(nodes.source(search))
    others = set(nodes.readers(ranked)) - {search, search.graph.output_node()} - nodes.outside_forward(search.graph)
    if not nodes.dtype_of(ranked).is_floating_point or (others and nodes.name(ranked) not in nodes.MATMULS):
        return False
    steps = {x for x in search.graph.nodes if nodes.is_view(x) or nodes.is_pointwise(x)}
    sources = (arg for node in nodes.ancestors([ranked], steps) for arg in node.all_input_nodes)
    return any(nodes.name(node) in nodes.MATMULS for node in (ranked, *sources))


def _narrowed(search: fx.Node, group: int, chain: Chain | None) -> dict[object, fx.Node]:
    """The values and the indices, by their places in the result."""
    named, scores = nodes.arguments(search), nodes.source(search)
    (*rows, columns), k, largest = shape_of(scores), named["k"], named["largest"]
    call, whole = functools.partial(nodes.emit_beside, scores), columns - columns % group
    integers = {"dtype": torch.int64, "device": scores.meta["val"].device, "requires_grad": False}

    def item(pair: fx.Node, place: int) -> fx.Node:
        return call(operator.getitem, pair, place)

    grouped = scores if whole == columns else call(aten.slice.Tensor, scores, -1, 0, whole)
    grouped = call(aten.reshape.default, grouped, [*rows, whole // group, group])
    best = call(aten.amax.default, grouped, [-1]) if largest else _least(grouped)
    # In rising order, the candidates break ties as the whole row would.
    chosen = item(call(aten.sort.default, item(call(aten.topk.default, best, k, -1, largest, False), 1)), 0)
    starts = call(aten.unsqueeze.default, call(aten.mul.Tensor, chosen, group), -1)
    places = call(aten.add.Tensor, starts, call(prims.iota.default, group, start=0, step=1, **integers))
    places = call(aten.reshape.default, places, [*rows, k * group])
    if rest := columns - whole:
        last = call(prims.iota.default, rest, start=whole, step=1, **integers)
        places = call(aten.cat.default, [places, call(aten.expand.default, last, [*rows, rest])], -1)
    candidates = chain.gather(places) if chain else call(aten.gather.default, scores, -1, places)
    found = call(aten.topk.default, candidates, k, -1, largest, named["sorted"])
    return {0: item(found, 0), 1: call(aten.gather.default, places, -1, item(found, 1))}


def _least(grouped: fx.Node) -> fx.Node:
    """`topk` ranks NaN above every number, so a group's least is NaN only if it holds nothing else."""
    call, example = functools.partial(nodes.emit_beside, grouped), grouped.meta["val"]

    def where(test: fx.Node, number: float, other: fx.Node) -> fx.Node:
        filler = call(aten.full.default, [], number, dtype=example.dtype, device=example.device)
        return call(aten.where.self, test, filler, other)

    least = call(aten.amin.default, where(call(aten.isnan.default, grouped), math.inf, grouped), [-1])
    any_number = call(aten.any.dim, call(aten.eq.Tensor, grouped, grouped), -1)
    return where(call(aten.logical_not.default, any_number), math.nan, least)
