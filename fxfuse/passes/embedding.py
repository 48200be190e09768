"""Adds an embedding's gradient to only the rows that were looked up. This works on the joint graph.

Where a head shares its weight with the embedding, autograd sums the tokens' gradients into a float32 table of zeros,
casts that, and adds it to the head's gradient. That is several passes over the whole vocabulary, for a few of its rows.
Here each word's sum is made in the place of one of its tokens, with the same arithmetic, and then added to its row.
"""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import fx

from fxfuse.host import partitioner
from fxfuse.ir.extent import ProgramError
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes
from fxfuse.patterns.rewrite import replace
from fxfuse.patterns.sizes import Symbols, product, shape_of

aten, prims = torch.ops.aten, torch.ops.prims

_PUTS = (*nodes.PUTS, "aten._unsafe_masked_index_put_accumulate")
_RATIO = 8  # words for each token, at least
_MIN_BYTES = 1 << 26  # a pass over a smaller table takes no longer than the launches that are added


def run(joint: fx.Graph, job: Job) -> int:
    backward, symbols, changed = nodes.backward_of(joint), Symbols(joint, late=partitioner.tangents(joint)), 0
    for total in filter(backward.__contains__, joint.find_nodes(op="call_function", target=aten.add.Tensor)):
        for dense, sparse in (total.args, total.args[::-1]) if _adds_like_tensors(total) else ():
            with contextlib.suppress(ProgramError):  # a size depends on the data
                if (table := _table_in(sparse, masked=job.options.force)) and _pays(dense, table, symbols):
                    with joint.inserting_before(total):
                        result = _added(total, dense, table)
                    replace(joint, {total: result})
                    changed += 1
                    break
    return changed


def _adds_like_tensors(total: fx.Node) -> bool:
    addends = [arg for arg in total.all_input_nodes if nodes.is_tensor(arg)]
    kinds = {(shape_of(addend), nodes.dtype_of(addend)) for addend in addends}
    return nodes.arguments(total)["alpha"] == 1 and len(addends) == 2 and len(kinds) == 1


def _table_in(gradient: fx.Node, masked: bool) -> fx.Node | None:
    """The matrix of zeros into which rows are summed, if the gradient is that and has no other use."""
    table = nodes.source(gradient) if nodes.name(gradient) == nodes.CAST else gradient
    if nodes.name(table) not in _PUTS or len(table.users) > 1:
        return None
    named, shape = nodes.arguments(table), shape_of(table)
    if len(gradient.users) > 1 or not named.get("accumulate", True) or nodes.fill_of(named["self"]) != 0:
        return None
    if "mask" in named and not masked:  # that spelling has not run on a GPU
        return None
    index, *others = named["indices"]
    if others or len(shape) != 2 or not all(isinstance(size, int) for size in shape):
        return None
    whole_rows = nodes.dtype_of(index) == torch.int64 and shape_of(named["values"]) == (*shape_of(index), shape[1])
    beside = index.meta["val"].device == table.meta["val"].device
    return table if whole_rows and beside and nodes.dtype_of(gradient).is_floating_point else None


def _pays(dense: fx.Node, table: fx.Node, symbols: Symbols) -> bool:
    """A later call may have more tokens than words. What is lost then is little only beside a head's matmuls."""
    tokens = symbols.example(product(shape_of(nodes.arguments(table)["indices"][0])))
    return symbols.bytes(table) >= _MIN_BYTES and 0 < _RATIO * tokens <= shape_of(table)[0] and _holds_product(dense)


def _holds_product(gradient: fx.Node) -> bool:
    """Whether a matmul's result is a part of it."""
    steps = {x for x in gradient.graph.nodes if nodes.is_part(x) or nodes.is_pointwise(x) or nodes.name(x) in _PUTS}
    sources = (arg for node in nodes.ancestors([gradient], steps) for arg in node.all_input_nodes)
    return any(map(nodes.is_product, (gradient, *sources)))


def _added(total: fx.Node, dense: fx.Node, table: fx.Node) -> fx.Node:
    call, named, (words, width) = functools.partial(nodes.emit_beside, total), nodes.arguments(table), shape_of(table)
    floats, integers = ({"dtype": x, "device": total.meta["val"].device} for x in (nodes.dtype_of(table), torch.int32))
    index, values = named["indices"][0], named["values"]
    if "mask" in named:  # as newer releases spell it; a masked index may be out of range
        index = call(aten.clamp_max.default, call(aten.clamp_min.default, index, -words), words - 1)
        values = call(aten.where.self, named["mask"], values, call(aten.full.default, [], 0, **floats))
    index, values = call(aten.reshape.default, index, [-1]), call(aten.reshape.default, values, [-1, width])
    count = nodes.emit_length(total, index)
    tokens = call(prims.iota.default, count, start=0, step=1, requires_grad=False, **integers)
    # Each word keeps the number of one of its tokens, and it does not matter which.
    chosen = call(aten.index_put.default, call(aten.full.default, [words], 0, **integers), [index], tokens)
    places = call(aten.index.Tensor, chosen, [index])
    zeros = call(aten.full.default, [count, width], 0, **floats)
    sums = call(aten.index_put.default, zeros, [places], values, True)
    # The other tokens add zeros. They are spread over the rows, or those of a common word would queue for its row.
    spread = call(aten.remainder.Scalar, tokens, words)
    rows = call(aten.where.self, call(aten.eq.Tensor, places, tokens), index, spread)
    sums = call(prims.convert_element_type.default, sums, nodes.dtype_of(total))
    return call(aten.index_put.default, dense, [rows], sums, True)
