"""Reads rows through the inverse of a sort's order, where the graph writes them through the order itself.

A mixture of experts sorts its tokens' k choices, reads `x[order // k]`, and puts the results back by `order`. That
write, and the gradient of each such read, takes a buffer of its own, often zeroed and added to atomically. But an order
names each place once, so each row of the result can fetch its own k terms, in whichever kernel needs it.

Those terms are added by a pointwise kernel. As a reduction across rows, they would be read in short pieces.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import fx

from fxfuse.host import wide
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.rewrite import replace
from fxfuse.patterns.sizes import is_contiguous, product, shape_of, strides_of

aten, prims = torch.ops.aten, torch.ops.prims
_UNROLLED = range(8, 17)  # terms; Inductor unrolls fewer by itself


class _Scatter(NamedTuple):
    """base[places] = rows, or += if it `adds`."""

    base: fx.Node
    places: fx.Node
    rows: fx.Node
    adds: bool


def run(joint: fx.Graph, job: Job) -> int:
    inverses: dict[fx.Node, fx.Node] = {}  # of orders, and of the inverses that the model makes itself
    changed = 0
    for node in list(joint.nodes):
        if (scatter := _scatter(node)) is None:
            continue
        order, k = _quotient(scatter.places)
        if not (order in inverses or _is_order(order)) or shape_of(order) != (product((shape_of(node)[0], k)),):
            continue
        if k == 1 and not scatter.adds and _counts(scatter.rows):  # the model inverts the order itself
            inverses[node] = order
        elif (k == 1 or scatter.adds) and nodes.dtype_of(node).is_floating_point and is_contiguous(node):
            if order not in inverses or not inverses[order].users:  # it was erased with its last reader
                inverses[order] = _inverse(order)
            with joint.inserting_before(node):
                replace(joint, {node: _gathered(node, scatter, inverses[order], k)})
            changed += 1
    return changed + _unroll_sums(joint, {*inverses, *inverses.values()}) if inverses else 0


def _unroll_sums(joint: fx.Graph, orders: set[fx.Node]) -> int:
    reads = joint.find_nodes(op="call_function", target=aten.index.Tensor)
    queue = [x for x in reads if any(nodes.under_views(index) in orders for index in x.all_input_nodes[1:])]
    unrolled = 0
    for node in queue:
        if nodes.name(node) != "aten.sum":
            follow = (x for x in node.users if nodes.is_view(x) or nodes.is_pointwise(x) or nodes.name(x) == "aten.sum")
            queue += [x for x in follow if x not in queue]
            continue
        shape, axes = shape_of(nodes.source(node)), nodes.arguments(node).get("dim")
        if len(shape) == 3 and axes in ([1], [-2]) and isinstance(shape[1], int) and shape[1] in _UNROLLED:
            wide.unroll(node, shape[1])
            unrolled += 1
    return unrolled


def _scatter(node: fx.Node) -> _Scatter | None:
    """If the node writes whole rows."""
    name = nodes.name(node)
    if name not in (*nodes.PUTS, "aten.index_add", "aten.scatter", "aten.scatter_add") or not node.users:
        return None
    # Inductor would copy a transpose of the read into strides that a grouped matmul refuses.
    if any(nodes.name(reader) == nodes.GROUPED_MM for reader in nodes.readers(node)):
        return None
    named = nodes.arguments(node)
    if name in nodes.PUTS and len(named["indices"]) == 1:
        found = _Scatter(named["self"], named["indices"][0], named["values"], named["accumulate"])
    elif name == "aten.index_add" and (named["dim"], named["alpha"]) == (0, 1):  # Inductor keeps it in bfloat16
        found = _Scatter(named["self"], named["index"], named["source"], True)
    elif "src" in named and "reduce" not in named and named["dim"] == 0 and (index := _column(named)):
        found = _Scatter(named["self"], index, named["src"], name == "aten.scatter_add")
    else:
        return None
    whole = shape_of(found.rows) == (*shape_of(found.places), *shape_of(node)[1:])
    beside = len({each.meta["val"].device for each in found[:3]}) == 1
    return found if whole and beside and nodes.dtype_of(found.rows) == nodes.dtype_of(node) else None


def _column(scatter: dict[str, fx.Node]) -> fx.Node | None:
    """The vector that a scatter's index repeats along each row."""
    index = scatter["index"]
    if shape_of(index) != shape_of(scatter["src"]) or any(strides_of(index)[1:]) or nodes.name(index) != "aten.expand":
        return None
    vector = nodes.source(index)
    while source := nodes.reshaped(vector):
        vector = source
    return vector if shape_of(vector) == shape_of(index)[:1] and strides_of(index)[0] != 0 else None


def _quotient(index: fx.Node) -> tuple[fx.Node, int]:
    """The index as a tensor // k."""
    if nodes.name(index) == "aten.div" and (named := nodes.arguments(index)).get("rounding_mode"):
        return (named["self"], k) if isinstance(k := named["other"], int) and k > 0 else (index, 1)
    return index, 1


def _is_order(node: fx.Node) -> bool:
    return nodes.is_item(node) and node.args[1:] == (1,) and nodes.name(nodes.source(node)) == "aten.sort"


def _counts(node: fx.Node) -> bool:
    named = nodes.arguments(node) if nodes.name(node) == "prims.iota" else {}
    return (named.get("start"), named.get("step")) == (0, 1) and nodes.dtype_of(node) == torch.int64


def _inverse(order: fx.Node) -> fx.Node:
    call, kind = functools.partial(nodes.emit_beside, order), {"dtype": torch.int64, "device": order.meta["val"].device}
    with order.graph.inserting_before(order.next):
        count = nodes.emit_length(order, order)
        places = call(prims.iota.default, count, start=0, step=1, requires_grad=False, **kind)
        return call(aten.index_put.default, call(aten.full.default, [count], 0, **kind), [order], places)


def _gathered(node: fx.Node, scatter: _Scatter, inverse: fx.Node, k: int) -> fx.Node:
    call = functools.partial(nodes.emit_beside, node)
    if k > 1:
        inverse = call(aten.view.default, inverse, [-1, k])
    result = call(aten.index.Tensor, scatter.rows, [inverse])
    if k > 1:
        result = call(aten.sum.dim_IntList, result, [1])
    if scatter.adds and nodes.fill_of(scatter.base) != 0:
        result = call(aten.add.Tensor, scatter.base, result)
    return result if is_contiguous(result) else call(aten.clone.default, result, memory_format=torch.contiguous_format)
