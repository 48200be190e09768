"""Shortens the backward of a cross-entropy or a `gather` of log-probabilities. This works on the joint graph.

Log-softmax's backward sums the incoming gradient along each row. When that gradient is zero but for one label, the
sum needs no pass over the row, and what is left of the backward is one pointwise kernel. Inductor would tune that
kernel at random, and lose most of what fusing the head gained, so its launch is settled here too.

This runs before `low_memory`, whose Programs are spared the same pass.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

import torch
from torch import fx

from fxfuse.host import partitioner, wide
from fxfuse.ir.extent import ProgramError
from fxfuse.passes.job import Job
from fxfuse.patterns import nodes, softmax
from fxfuse.patterns.operand import Operand
from fxfuse.patterns.rewrite import Emitter, all_or_nothing
from fxfuse.patterns.sizes import Shape, Symbols, shape_of

aten, convert = torch.ops.aten, torch.ops.prims.convert_element_type.default
WIDE = 4096  # columns


def run(joint: fx.Graph, job: Job) -> int:
    """Only in the backward: there the forward has checked the indices, and a result may share an input's memory."""
    backward, symbols, shortened = nodes.backward_of(joint), Symbols(joint, late=partitioner.tangents(joint)), 0
    for total in filter(backward.__contains__, joint.find_nodes(op="call_function", target=aten.sum.dim_IntList)):
        if softmax.is_row_sum(total):
            if not job.options.force and _may_lose(shape_of(nodes.source(total))):
                continue
            with contextlib.suppress(ProgramError):
                _shorten(total, symbols)
                shortened += 1
    return shortened


def _may_lose(shape: Shape) -> bool:
    """With no sum along its rows, the gradient's kernel may be merged into the bias's sum down its columns.

    Inductor shares that sum among CTAs by the first call's rows. If those were few, only the columns fill the GPU.
    """
    return isinstance(shape[-1], int) and shape[-1] < WIDE and not all(isinstance(size, int) for size in shape)


def _shorten(total: fx.Node, symbols: Symbols) -> None:
    joint, scatters = total.graph, list[fx.Node]()
    with joint.inserting_before(total), all_or_nothing(joint) as made:
        short = row_sum(nodes.source(total), Emitter(joint, symbols, total, made), scatters)
        if not scatters:
            raise ProgramError("it sums no label's gradient")
    replace_sum(total, short, made)


def replace_sum(total: fx.Node, short: fx.Node, made: Iterable[fx.Node]) -> None:
    """Puts `short` in its place. `made` are the nodes that the backward gains."""
    for node in made:  # by the sum's tags, the partitioner knows them for nodes of the backward
        node.meta = {key: value for key, value in total.meta.items() if key != "tensor_meta"} | node.meta
    for user in total.users:
        wide.launch_wide(user)
    total.replace_all_uses_with(short)
    total.graph.erase_node(total)


def row_sum(node: fx.Node, emitter: Emitter, scatters: list[fx.Node]) -> fx.Node:
    """The sum of `node` along its last axis, from tensors with one element for each row. Notes the scatters it meets.

    Raises ProgramError unless `node` adds and scales scatters of one element in each row, and rows of equal elements.
    """
    name, shape, dtype, call = nodes.name(node), shape_of(node), nodes.dtype_of(node), emitter.call
    column = (*shape[:-1], 1)
    whole = [arg for arg in node.args if isinstance(arg, fx.Node) and nodes.is_tensor(arg) and shape_of(arg) == shape]
    if not dtype.is_floating_point or node.kwargs.keys() - {"memory_format"}:
        raise ProgramError("it is not a plain op on floats")
    if scatter := nodes.one_hot(node):
        scatters.append(node)
        index, placed = scatter
        if isinstance(placed, fx.Node):
            return placed
        return call(aten.mul.Tensor, call(convert, call(aten.ge.Scalar, index, 0), dtype), placed)
    if name == nodes.CAST:
        return call(convert, row_sum(whole[0], emitter, scatters), dtype)
    if (source := nodes.reshaped(node)) and shape_of(source)[-1:] == shape[-1:]:
        return emitter.operand(Operand.of(row_sum(source, emitter, scatters)).reshape(column))
    if name == "aten.expand" and same_along_rows(nodes.source(node)):  # label smoothing adds such a term
        each = emitter.operand(Operand.of(nodes.source(node)).expand(column))
        return call(aten.mul.Tensor, call(convert, each, nodes.dtype_of(emitter.origin)), emitter.size(shape[-1]))
    if name == "aten.add" and len(whole) == 2:
        return call(aten.add.Tensor, *(row_sum(term, emitter, scatters) for term in whole))
    if name == "aten.div" and not nodes.is_tensor(node.args[1]):
        return call(aten.div.Tensor, row_sum(whole[0], emitter, scatters), node.args[1])
    for term, factor in (node.args, node.args[::-1]) if name == "aten.mul" else ():
        if isinstance(term, fx.Node) and term in whole and same_along_rows(factor):
            inner = row_sum(term, emitter, scatters)
            if nodes.is_tensor(factor):  # the row's zeros still count: times an infinity, they make the sum NaN
                factor = call(aten.add.Tensor, factor, call(aten.mul.Tensor, factor, 0))
            return call(aten.mul.Tensor, inner, factor)
    raise ProgramError(f"the sum of {name} needs the whole row")


def same_along_rows(operand: object) -> bool:
    return not (isinstance(operand, fx.Node) and nodes.is_tensor(operand)) or shape_of(operand)[-1:] in ((), (1,))
